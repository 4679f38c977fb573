"""Follows a chain of waits to its end, to find whom to blame for a timeout or a stall.

A rank that only waits for another is not at fault. This uses each snapshot's rough need, so it
proves nothing.
"""

from collections.abc import Collection, Iterable, Sequence

from pglife._diagnostics.rank_snapshot import Activity, Need, Snapshots
from pglife._text import unpack_ranks


def behind(need: Need, snapshots: Snapshots) -> list[int]:
    """Return the need's ranks that are not known to have done their part, or else all of them."""

    def has_done(rank: int) -> bool:
        counters = snapshots[rank].progress.get(need.owner, {}) if rank in snapshots else {}
        return counters.get(need.counter, 0) >= need.number

    ranks = unpack_ranks(need.ranks)
    return [rank for rank in ranks if not has_done(rank)] or ranks


def reached(start: Iterable[int], ranks: Sequence[int], snapshots: Snapshots) -> set[int]:
    """Return the ranks of ``start``, and all that they wait for, directly or through others.

    A wait that does not say whom it needs is taken to be for any of ``ranks``.
    """
    found = set(start)
    seen = set[Need | None]()
    todo = list(found)
    while todo:
        each = snapshots.get(todo.pop())
        if each and each.activity is not Activity.RUNNING and each.awaits not in seen:
            seen.add(each.awaits)
            awaited = behind(each.awaits, snapshots) if each.awaits else ranks
            todo += set(awaited) - found
            found.update(todo)
    return found


def ends(chain: Collection[int], snapshots: Snapshots) -> list[int]:
    """Return the ranks of the chain that wait for nobody, or do not answer."""
    return sorted(
        rank
        for rank in chain
        if rank not in snapshots or snapshots[rank].activity is Activity.RUNNING
    )
