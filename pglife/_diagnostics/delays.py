"""Writes the warning that a job stands still, which the timekeeper gives before any timeout."""

from collections.abc import Sequence

import attrs

from pglife._diagnostics import chains, diagnosis, report
from pglife._diagnostics.rank_snapshot import Activity, Snapshot, Snapshots
from pglife._diagnostics.rows import activity, whereabouts
from pglife._text import duration, shown


def silence_of(rank: int, snapshots: Snapshots) -> str:
    """Say why a rank gives no answer, as far as another on its host can tell."""
    states = (each.neighbours.get(str(rank)) for each in snapshots.values())
    state = next(filter(None, states), "")
    if state in ("computing", "sleeping"):  # Its watcher would answer, if it could run.
        return "holding the GIL"
    return state or "stopped, or holding the GIL"


def _order(each: Snapshot) -> tuple[object, ...]:
    """Return a sort key. Of two ranks that wait in different stages or parts, the lesser warns."""
    inner = each.stages[-1]
    return not inner.is_member, -len(each.stages), inner.key, inner.part or ""


def warning(me: int, size: int, ranks: Sequence[int], snapshots: Snapshots, after: float) -> str:
    """Return the warning of the rank ``me``, which has stood still for ``after`` seconds.

    It is empty if that is no longer true, or if it is another rank's to give. ``ranks`` are the
    stage's, and ``size`` is the job's.
    """
    mine = snapshots.get(me)
    if not (mine and mine.stages):
        return ""
    still = [each for each in snapshots.values() if each.stages and each.still > after / 2]
    waiting = [each for each in still if each.activity is not Activity.RUNNING]
    if any(_order(each) < _order(mine) for each in waiting):
        return ""
    seen = dict(snapshots)
    for rank in set(range(size)) - seen.keys():
        seen[rank] = Snapshot(rank=rank, condition=silence_of(rank, snapshots))
    stage = shown(mine.stages[-1].name)
    if mine.activity is Activity.RUNNING:  # It is in a lockstep loop, and waits for nobody.
        held = [each for each in waiting if each.rank in ranks]
        if not held:
            if any(snapshots[rank].still <= after / 2 for rank in ranks if rank in snapshots):
                return ""
            said = (
                f"no rank has finished a lockstep step of stage {stage} for {duration(mine.still)}"
            )
            return f"{said}:\n{whereabouts(ranks, seen)}"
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
    return "\n".join(lines)
