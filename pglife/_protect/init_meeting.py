"""Takes a protected script from its ``init_process_group`` to a job whose ranks have met."""

import os
from typing import Any

import attrs
import torch.distributed as dist

from pglife._core import keys
from pglife._errors import RendezvousError, UsageError
from pglife._groups import torch_support
from pglife._options.options import WARN_AFTER, WorldOptions
from pglife._protect.init_placement import agents_port, at, place
from pglife._protect.protected_world import ProtectedWorld
from pglife._rendezvous import postings, rendezvous
from pglife._rendezvous.ancestry import this_process
from pglife._rendezvous.leader import PortTaken
from pglife._rendezvous.meeting import meet
from pglife._rendezvous.placement import Placement
from pglife._rendezvous.roster import LocalFacts
from pglife._rendezvous.values import Variables
from pglife._resume import folders
from pglife._torch import backends, creation, init_call
from pglife._torch.init_call import InitCall
from pglife._world import opening


def prepare(given: dict[str, Any], launched: dict[str, str], worlds: int) -> ProtectedWorld | None:
    """Meet the other ranks, and return a world that is ready to open.

    Return None to leave the call to torch, errors and all. ``given`` are the call's arguments, and
    ``launched`` is the environment before the script could change it.
    """
    env = Variables(os.environ)
    arguments = dict(given)
    if arguments.get("backend") is None and env.has("PGLIFE_BACKEND"):
        arguments["backend"] = opening.backend_from(env)
    if arguments.get("timeout") is None:
        seconds = env.duration("PGLIFE_TIMEOUT")
        if seconds:
            arguments["timeout"] = creation.as_timedelta(seconds)
    call = init_call.read(arguments, os.environ)
    if not (call and call.is_usual and backends.can_follow(call.real_backend)):
        return None
    agent = agents_port(launched) or agents_port(os.environ)
    found = _place(call, agent) if torch_support.can_protect() else None
    if found is None:
        return None
    placement, posting = found
    backend = call.real_backend
    timeout = call.timeout or backends.default_timeout(backend)
    patience = env.duration("PGLIFE_RENDEZVOUS_TIMEOUT") or timeout
    warn_after = env.duration("PGLIFE_WARN_AFTER") or WARN_AFTER
    strict = env.flag("PGLIFE_STRICT")
    trace = opening.trace_path(env, placement)
    folder = folders.from_environment()
    if placement.warning and not worlds:
        opening.logger.warning("pglife: %s", placement.warning)
    opening.warn_of_variables(placement)
    opening.warn_a_helper(placement, worlds)
    try:
        session = meet(placement, patience, LocalFacts(worlds=worlds), posting)
    except PortTaken as error:  # Scripts catch torch's error, and try another port.
        raise dist.DistNetworkError(f"{error} (EADDRINUSE: address already in use)") from None
    except RendezvousError as error:
        if not rendezvous.has_timed_out(error):
            raise
        raise _timeout_class(placement, posting, error)(str(error)) from None
    arguments |= {"rank": call.rank, "world_size": call.size, "store": call.store}
    arguments.pop("init_method", None)
    settings = WorldOptions(
        backend=backend,
        timeout=timeout,
        devices_per_rank=1,
        grace=opening.GRACE,
        warn_after=warn_after,
        strict=strict,
        folder=folder,
    )
    return ProtectedWorld(session, settings, arguments, trace=trace)


def _timeout_class(
    placement: Placement, posting: postings.Posting | None, error: RendezvousError
) -> type[Exception]:
    """Return torch's error for a store that cannot be reached, or for a wait in one."""
    must_dial = placement.rank != 0 and placement.server == "pglife" and posting is None
    return dist.DistNetworkError if must_dial and 0 in error.ranks else dist.DistStoreError


def _place(call: InitCall, agent: int | None) -> tuple[Placement, postings.Posting | None] | None:
    """Return where and how the ranks meet, or None if the call does not say so in a usable way.

    ``agent`` is the port of the store that torchrun's agent hosts, if it does.
    """
    if call.rank is None or call.size is None or not 0 <= call.rank < call.size:
        return None
    is_agents = call.store is None and agent is not None and call.port == agent
    found = place(os.environ, this_process(), call.rank, call.size, is_agents)
    if call.store is None and not call.file:
        if not (call.host and call.port and 0 < call.port < 2**16):
            return None
        return at(found, call.host, call.port), None
    found = attrs.evolve(found, job=None, family=None, one_host=call.size == 1)
    if call.size == 1:
        return found, None
    if call.store is not None:
        timeout = call.timeout or backends.default_timeout(call.real_backend)
        return _in_store(found, call.store, timeout)
    try:
        return found, postings.posting_for(attrs.evolve(found, file=call.file))
    except UsageError:
        return None


def _in_store(
    found: Placement, store: Any, timeout: float
) -> tuple[Placement, postings.Posting | None]:
    """Return how the ranks meet in a store that the script has made itself."""
    bare = store
    while isinstance(bare, dist.PrefixStore):
        bare = bare.underlying_store
    if type(bare) is not dist.TCPStore:
        return found, postings.StorePosting(store, timeout)
    rendezvous_key = keys.INVITATION
    if bare is not store:  # Other jobs may meet there, each under a prefix of its own.
        token = store.compare_set(keys.INVITATION, "", os.urandom(6).hex())
        rendezvous_key = keys.rendezvous_key(token.decode())
    found = attrs.evolve(found, server="user", rendezvous_key=rendezvous_key)
    return at(found, bare.host, bare.port), None
