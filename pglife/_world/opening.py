"""Takes a process from the options of ``world`` to a job whose ranks have met."""

import logging
import os
from collections.abc import Callable
from typing import Any

import attrs
import torch.distributed as dist

from pglife._errors import UsageError
from pglife._groups import hardware, torch_support
from pglife._history import timeline
from pglife._options import variables
from pglife._options.options import WARN_AFTER, WorldOptions
from pglife._rendezvous import job_notes, postings
from pglife._rendezvous.addresses import is_loopback
from pglife._rendezvous.ancestry import this_process
from pglife._rendezvous.locating import place
from pglife._rendezvous.meeting import meet
from pglife._rendezvous.placement import Placement
from pglife._rendezvous.roster import LocalFacts
from pglife._rendezvous.values import Variables
from pglife._resume import folders
from pglife._text import shown
from pglife._torch import backends, creation, registry
from pglife._world.runtime import Runtime

logger = logging.getLogger("pglife")

GRACE = 30.0
_ADOPTED = "an existing group"
_DEFAULT_TRACE = "trace.json"
_RENDEZVOUS_TIMEOUT = 600.0


@attrs.frozen
class Assignment:
    """A rank's place and options from ``pglife.spawn`` or the pytest plugin, which start ranks."""

    placement: Placement
    options: WorldOptions


def prepare(
    options: WorldOptions,
    assigned: Assignment | None,
    worlds: int,
    *,
    implicit: bool,
    on_adopted_destroy: Callable[[], None] | None,
) -> Runtime:
    """Meet the other ranks, and return a runtime that is ready to open.

    If torch has a default group already, the world adopts it. ``worlds`` counts those that this
    process has been in before.
    """
    torch_support.prepare_torch()
    env = Variables(os.environ)
    adopted = creation.has_default()
    posting = None
    if assigned:
        options = attrs.evolve(assigned.options, **options.given())
    if adopted:
        placement, posting = _place_adopted(env)
        backend = creation.resolved(str(dist.get_backend()))
    else:
        backend = options.backend or backend_from(env)
        placement = assigned.placement if assigned else _place(options)
    settings = _settings(options, env, placement, backend, adopted=adopted)
    require_no_conflict(options, settings)
    trace = trace_path(env, placement)
    if placement.warning:
        logger.warning("pglife: %s", placement.warning)
    warn_of_variables(placement)
    warn_a_helper(placement, worlds)
    assert settings.rendezvous_timeout
    device = hardware.device_in_use(backend) if adopted else None
    local_facts = LocalFacts(
        gpus=hardware.identities(backend),
        gpus_wanted=options.devices_per_rank or 1,
        device=device,
        worlds=worlds,
    )
    session = meet(placement, settings.rendezvous_timeout, local_facts, posting)
    if adopted:
        # The user's server lives only as long as something refers to it.
        session.resources.callback([registry.default_store()].clear)
    return Runtime(
        session,
        settings,
        trace=trace,
        implicit=implicit,
        adopted=adopted,
        on_adopted_destroy=on_adopted_destroy,
    )


def _place(options: WorldOptions) -> Placement:
    return place(
        os.environ,
        this_process(),
        rank=options.rank,
        world_size=options.world_size,
        init_method=options.init_method,
    )


def _settings(
    options: WorldOptions, env: Variables, placement: Placement, backend: str, *, adopted: bool
) -> WorldOptions:
    """Return the options with each gap filled from a variable, or else with the default."""
    default = creation.group_timeout(dist.group.WORLD, backend) if adopted else None
    return WorldOptions(
        backend=backend,
        timeout=options.timeout
        or env.duration("PGLIFE_TIMEOUT")
        or default
        or backends.default_timeout(backend),
        rendezvous_timeout=options.rendezvous_timeout
        or env.duration("PGLIFE_RENDEZVOUS_TIMEOUT")
        or _RENDEZVOUS_TIMEOUT,
        rank=placement.rank,
        world_size=placement.size,
        init_method=options.init_method,
        devices_per_rank=options.devices_per_rank or 1,
        grace=options.grace or GRACE,
        warn_after=options.warn_after or env.duration("PGLIFE_WARN_AFTER") or WARN_AFTER,
        strict=env.flag("PGLIFE_STRICT") if options.strict is None else options.strict,
        folder=options.folder.anchored() if options.folder else folders.from_environment(),
    )


def trace_path(env: Variables, placement: Placement) -> str | None:
    """Return the path of the timeline, if one is asked for. Rank 0 checks it."""
    trace = env.text("PGLIFE_TRACE")
    if env.is_switch("PGLIFE_TRACE"):
        trace = _DEFAULT_TRACE if env.flag("PGLIFE_TRACE") else None
    if trace and placement.rank == 0:
        timeline.checked_path(trace)
    return trace


def warn_of_variables(placement: Placement) -> None:
    """Warn of misspelt variables. One rank on each host does, since its others have the same."""
    if placement.rank == 0 or placement.local_rank == 0:
        variables.warn_of_unknown(os.environ)


def warn_a_helper(placement: Placement, worlds: int) -> None:
    """Warn a process that a rank has started, and that takes that rank's variables for its own."""
    if worlds or placement.size == 1 or placement.source in ("arguments", "pglife", _ADOPTED):
        return
    if starter := job_notes.starter(placement.port):
        logger.warning(
            "pglife: this process was started by rank %d of a running job (%s), and has its "
            "variables. So it takes itself for rank %d of %d, and waits for peers that may never "
            "come. To run it alone, start it without RANK, WORLD_SIZE and the launcher's "
            "variables, or open pglife.world(rank=0, world_size=1) in it.",
            starter.rank,
            starter,
            placement.rank,
            placement.size,
        )


def conflicts(options: WorldOptions, settings: WorldOptions) -> list[tuple[str, Any, Any]]:
    """Return the name, the given value and the value in force of each option that differs.

    How the ranks met no longer matters, so that is no conflict.
    """
    found = []
    for name, value in options.given().items():
        actual = getattr(settings, name)
        if name == "folder":
            continue  # A world inside another may name a folder of its own.
        if name == "backend" and value in actual.replace(":", ",").split(","):
            continue
        if value != actual and name != "rendezvous_timeout" and actual is not None:
            found.append((name, value, actual))
    return found


def require_no_conflict(options: WorldOptions, settings: WorldOptions) -> None:
    """Raise about the first option that differs from the one in force."""
    for name, value, actual in conflicts(options, settings):
        raise UsageError(
            f"world({name}={shown(value)}) conflicts with the default group that is already open, "
            f"which has {name}={shown(actual)}. Leave the option out, give it where that group is "
            "opened, or close that one first (pglife.shutdown() closes an implicit world)."
        )


def backend_from(env: Variables) -> str:
    """Return the backend that ``PGLIFE_BACKEND`` names, or else the default for this machine."""
    value = env.text("PGLIFE_BACKEND")
    if value:
        return backends.checked_backend(value, "PGLIFE_BACKEND")
    return backends.default_backend()


def _place_adopted(env: Variables) -> tuple[Placement, postings.Posting | None]:
    """Return this rank's place in the user's default group, whose store the ranks meet through."""
    rank = dist.get_rank()
    size = dist.get_world_size()
    store = registry.default_store()
    local = env.text("LOCAL_RANK") or ""
    found = Placement(
        source=_ADOPTED,
        rank=rank,
        size=size,
        local_rank=int(local) if local.isdecimal() else None,
        node=env.text("GROUP_RANK") or "",
    )
    if size == 1:
        return attrs.evolve(found, one_host=True), None
    if not isinstance(store, dist.TCPStore):
        return found, postings.StorePosting(store, _RENDEZVOUS_TIMEOUT)
    uses_agent = env.text("TORCHELASTIC_USE_AGENT_STORE") == "True"
    is_agents = uses_agent and env.text("MASTER_PORT") == str(store.port)
    placement = attrs.evolve(
        found,
        host=store.host,
        port=store.port,
        one_host=is_loopback(store.host),
        server="launcher" if is_agents else "user",
    )
    return placement, None
