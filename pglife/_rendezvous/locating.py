"""Works out this rank's placement from its arguments and its environment.

``launchers`` gives the rank and the size, and ``addresses`` the store's address. This module joins
the two, and refuses what would silently run as a job of one. None of them does any I/O.
"""

from collections.abc import Mapping

import attrs

from pglife._errors import UsageError
from pglife._rendezvous import claims
from pglife._rendezvous.addresses import parse_init_method, with_address
from pglife._rendezvous.launchers import ALONE, BY_HAND, alone, contradiction, launched
from pglife._rendezvous.placement import Ancestry, Placement
from pglife._rendezvous.values import MOST_RANKS, Variables
from pglife._text import shown

_TO_RUN_ALONE = "If each process is meant to run alone, open pglife.world(rank=0, world_size=1)."


def place(
    environ: Mapping[str, str],
    process: Ancestry,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    init_method: str | None = None,
) -> Placement:
    """Return this process's placement. Raise ``UsageError`` if its sources disagree.

    ``rank`` and ``world_size`` decide if both are given, and otherwise the launcher does.
    """
    env = Variables(environ)
    url = parse_init_method(init_method)
    rank = url.rank if rank is None else rank
    world_size = url.size if world_size is None else world_size
    if rank is not None and world_size is not None:
        found = Placement(source="arguments", rank=rank, size=world_size)
        found = attrs.evolve(found, local_rank=process.spawn_index)
    else:
        found = launched(env, process) or alone(env)
        _require_ranks_in_spawned_workers(found, process)
        found = _compared_with_other_launchers(found, env, process)
        if rank not in (None, found.rank) or world_size not in (None, found.size):
            given = f"rank={rank}" if rank is not None else f"world_size={world_size}"
            raise UsageError(
                f"{given} was given alone, and {found.source} makes this rank {found.rank} of "
                f"{found.size}. Give both rank and world_size, or neither."
            )
    if found.size > MOST_RANKS:
        raise UsageError(
            f"a world of {found.size:,} ranks (from {found.source}) is above the limit of "
            f"{MOST_RANKS:,}. Check the size."
        )
    if found.rank >= found.size:
        read = ", ".join(f"{name}={shown(value)}" for name, value in env.used.items())
        raise UsageError(
            f"rank {found.rank} is out of range for a world of {found.size} (from "
            f"{read or found.source}). Ranks count from 0 to {found.size - 1}."
        )
    # A rank that is not its own index has a rank 0 among some other parent's children.
    family = process.parent if process.spawn_index in (None, found.rank) else None
    found = attrs.evolve(found, family=family, job=env.text("PGLIFE_JOB_ID") or found.job)
    return attrs.evolve(with_address(found, env, url), variables=env.used)


def _require_a_size(env: Variables, process: Ancestry) -> None:
    """Refuse the first rank of a launcher that does not say how many it has started."""
    if env.has("SLURM_PTY_PORT"):  # The variables are those of an interactive shell.
        return
    for claim in claims.all_claims(env, process.pals_application):
        if claim.size is None:
            raise UsageError(
                f"{claim.launcher} has set {claim.variables} and no size, so this process may be "
                "the first of several. Set RANK, WORLD_SIZE and MASTER_ADDR in each process, or "
                f"give them to pglife.world. {_TO_RUN_ALONE}"
            )


def _compared_with_other_launchers(
    found: Placement, env: Variables, process: Ancestry
) -> Placement:
    """Refuse a job of one in a process that some launcher has started as one of several."""
    problem = contradiction(found, env, process)
    if not problem and found.source == ALONE:
        _require_a_size(env, process)
    if not problem or found.size > 1:
        return attrs.evolve(found, doubt=problem)
    if found.source == ALONE:
        remedy = (
            "Set RANK, WORLD_SIZE and MASTER_ADDR in each process, or give them to pglife.world."
        )
    else:
        remedy = "Unset the variables that were inherited, so that the ranks form one job."
    raise UsageError(
        f"{problem}. It would run alone, and average nothing. {remedy} {_TO_RUN_ALONE}"
    )


def _require_ranks_in_spawned_workers(found: Placement, process: Ancestry) -> None:
    """Refuse a job of one in a worker of ``mp.spawn``, which sets no variables."""
    if process.spawn_index is None or found.size > 1:
        return
    # The only worker may have set RANK and WORLD_SIZE itself. If there are more, they raise.
    if process.spawn_index == 0 and found.source in (BY_HAND, "torchrun"):
        return
    cause = "has no rank"
    if found.source != ALONE:
        cause = f"has no rank of its own, but only rank 0 of 1 from {found.source}"
    raise UsageError(
        f"worker {process.spawn_index} of mp.spawn {cause}, so it would run alone, and average "
        "nothing. Open pglife.world(rank=index, world_size=nprocs) in the worker before its first "
        f"stage, or use pglife.spawn(fn, nprocs). {_TO_RUN_ALONE}"
    )
