"""Follows waits to their end, since a rank that only waits for another is not at fault. Pure."""

from collections.abc import Collection, Iterable, Sequence

from pglife._diagnostics.rank_snapshot import Activity, Need, Snapshots
from pglife._text import unpack_ranks


def behind(need: Need, snapshots: Snapshots) -> list[int]:
    """The ranks that are not known to have done their part."""

    def has_done(rank: int) -> bool:
        counters = snapshots[rank].progress.get(need.owner, {}) if rank in snapshots else {}
        return counters.get(need.counter, 0) >= need.number

    ranks = unpack_ranks(need.ranks)
    return [rank for rank in ranks if not has_done(rank)] or ranks


def reached(start: Iterable[int], ranks: Sequence[int], snapshots: Snapshots) -> set[int]:
    """``start``, and all that they wait for. A wait that says no more is for any of ``ranks``."""
    found, seen = set(start), set[Need | None]()
    todo = list(found)
    while todo:
        each = snapshots.get(todo.pop())
        if each and each.activity is not Activity.RUNNING and each.awaits not in seen:
            seen.add(each.awaits)
            todo += set(behind(each.awaits, snapshots) if each.awaits else ranks) - found
            found.update(todo)
    return found


def ends(chain: Collection[int], snapshots: Snapshots) -> list[int]:
    """Those that wait for nobody, or do not answer."""
    return sorted(
        r for r in chain if r not in snapshots or snapshots[r].activity is Activity.RUNNING
    )
