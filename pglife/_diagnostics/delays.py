"""Writes the warning that a job stands still, which the timekeeper gives before any timeout."""

from collections.abc import Sequence

import attrs

from pglife._diagnostics import chains, diagnosis, report
from pglife._diagnostics.rank_snapshot import Activity, Snapshot, Snapshots
from pglife._diagnostics.rows import activity, whereabouts
from pglife._text import duration, shown


@attrs.frozen
class Delay:
    """The warning that a job stands still."""

    text: str
    ranks: Sequence[int]  # those that hold the job up


def _state_of(rank: int, snapshots: Snapshots) -> str:
    """Return the kernel's state of a rank, as another on its host has seen it, or ''."""
    states = (each.neighbours.get(str(rank)) for each in snapshots.values())
    return next(filter(None, states), "")


def silence_of(rank: int, snapshots: Snapshots) -> str:
    """Say why a rank gives no answer, as far as another on its host can tell."""
    state = _state_of(rank, snapshots)
    if state in ("computing", "sleeping"):  # Its watcher would answer, if it could run.
        return "holding the GIL"
    return state or "stopped, or holding the GIL"


def _order(each: Snapshot) -> tuple[object, ...]:
    """Return a sort key. Of two ranks that wait in different stages or parts, the lesser warns."""
    inner = each.stages[-1]
    return not inner.is_member, -len(each.stages), inner.key, inner.part or ""


def warning(
    me: int, size: int, ranks: Sequence[int], snapshots: Snapshots, after: float
) -> Delay | None:
    """Return the warning of the rank ``me``, which has stood still for ``after`` seconds.

    It is None if that is no longer true, or if it is another rank's to give. ``ranks`` are the
    stage's, and ``size`` is the job's.
    """
    mine = snapshots.get(me)
    if not (mine and mine.stages):
        return None
    still = [each for each in snapshots.values() if each.stages and each.still > after / 2]
    waiting = [each for each in still if each.activity is not Activity.RUNNING]
    if any(_order(each) < _order(mine) for each in waiting):
        return None
    seen = _with_the_silent(size, snapshots)
    stage = shown(mine.stages[-1].name)
    if mine.activity is Activity.RUNNING:  # It only seemed to wait, as in a backward.
        held = [each for each in waiting if each.rank in ranks]
        if not held:
            return None
        mine = max(held, key=lambda each: each.still)
    chain = chains.reached([mine.rank], ranks, seen)
    late = chains.ends(chain, seen) or sorted(chain - {mine.rank}) or ranks
    lines = [
        f"rank {mine.rank} has waited {duration(mine.still)} in stage {stage} "
        f"({activity(attrs.evolve(mine, condition=''))}) for:",
        whereabouts(late, seen),
    ]
    if cycle := diagnosis.suspect(snapshots, snapshots):
        lines.append(report.unproven(cycle, snapshots))
    return Delay("\n".join(lines), tuple(late))


def _with_the_silent(size: int, snapshots: Snapshots) -> dict[int, Snapshot]:
    """Return the snapshots, and for each rank that gave none, one that says why."""
    seen = dict(snapshots)
    for rank in set(range(size)) - seen.keys():
        seen[rank] = Snapshot(rank=rank, condition=silence_of(rank, snapshots))
    return seen


def are_all_dormant(snapshots: Snapshots) -> bool:
    """Return whether every rank that has answered is dormant in its own code, or has left."""
    present = (each for each in snapshots.values() if not each.is_farewell)
    return all(each.is_dormant and (each.inferred or not each.blocked) for each in present)


def standstill(
    me: int, size: int, snapshots: Snapshots, seconds: float, *, is_in_lockstep: bool
) -> Delay | None:
    """Return the warning that every rank is stuck in its own code, as ``me`` is for ``seconds``.

    It is None if any rank may be at work, or waits for another and so gives its own warning.
    """
    mine = snapshots.get(me)
    if not (mine and mine.stages and are_all_dormant(snapshots)):
        return None
    present = [each for each in snapshots.values() if not each.is_farewell]
    if any(each.blocked and each.activity is not Activity.RUNNING for each in present):
        return None
    silent = set(range(size)) - snapshots.keys()
    if any(_state_of(rank, snapshots) in ("computing", "") for rank in silent):
        return None
    stuck = sorted({each.rank for each in present} | silent)
    stage = shown(mine.stages[-1].name)
    said = f"rank {me} has stood still for {duration(seconds)} in stage {stage}"
    if is_in_lockstep:
        said = f"no rank has finished a lockstep step of stage {stage} for {duration(seconds)}"
    rows = whereabouts(stuck, _with_the_silent(size, snapshots))
    return Delay(f"{said}, and no rank is computing:\n{rows}", stuck)
