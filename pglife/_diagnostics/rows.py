"""Makes the table of a report, in which the ranks that are in one place share a row."""

import collections
from collections.abc import Iterable, Mapping, Sequence

import attrs

from pglife._diagnostics.calls import Call
from pglife._diagnostics.rank_snapshot import Snapshot, Snapshots
from pglife._text import name_ranks, one_line, shown, table

_MOST_ROWS = 12

Row = tuple[str, str, str]  # what a rank is doing, its place, and the source there


def activity(snapshot: Snapshot) -> str:
    """Say what the rank is doing, as in ``all_reduce, backward``."""
    doing = snapshot.doing or snapshot.condition or "running"
    both = snapshot.context and snapshot.context != doing
    return one_line(f"{doing}, {snapshot.context}" if both else doing, 400)


def row_of(snapshot: Snapshot | None) -> Row:
    """Return a rank's row. ``snapshot`` is None if the rank gave no answer."""
    if snapshot is None:
        return "busy or stopped: no answer", "", ""
    source = one_line(snapshot.source)
    if snapshot.inside:
        source += f"  (in {one_line(snapshot.inside)})"
    return activity(snapshot), one_line(snapshot.place), source


def fold_rows(rows: Mapping[int, Row]) -> list[tuple[list[int], Row]]:
    """Return each distinct row with its ranks, the rarest row first."""
    places = collections.defaultdict(list)
    for rank in sorted(rows):
        places[rows[rank]].append(rank)
    return sorted(((ranks, row) for row, ranks in places.items()), key=lambda each: len(each[0]))


def fold(ranks: Iterable[int], snapshots: Snapshots) -> list[tuple[list[int], Row]]:
    """Return the rows of these ranks, with those in one place together and the odd ones first."""
    return fold_rows({rank: row_of(snapshots.get(rank)) for rank in ranks})


def whereabouts(ranks: Iterable[int], snapshots: Snapshots) -> str:
    """Return the table of where these ranks are."""
    return as_table(fold(ranks, snapshots))


def as_table(folded: Sequence[tuple[list[int], Row]]) -> str:
    """Lay folded rows out as text. Of too many, the first ones and the last are shown."""
    rows = [(name_ranks(ranks), *row) for ranks, row in folded]
    if len(rows) > _MOST_ROWS:
        hidden = [rank for ranks, _ in folded[_MOST_ROWS - 2 : -1] for rank in ranks]
        summary = (name_ranks(hidden), f"{len(rows) - _MOST_ROWS + 1} other places", "", "")
        rows[_MOST_ROWS - 2 : -1] = [summary]
    return table(rows)


def in_call(snapshot: Snapshot, call: Call, *, whole: bool) -> Snapshot:
    """Return the snapshot changed to show a call, which need not be the one that it waits in.

    With ``whole``, the call's arguments are shown too.
    """
    op = call.op.removesuffix("_coalesced")
    doing = call.describe() if whole else op
    if call.place and snapshot.op != op:  # The snapshot describes another of the rank's calls.
        snapshot = attrs.evolve(snapshot, doing=doing, context="")
    if call.thread:
        snapshot = attrs.evolve(snapshot, context=f"on thread {shown(call.thread)}")
    if call.place:
        inside = snapshot.inside if call.place == snapshot.place else ""
        snapshot = attrs.evolve(snapshot, place=call.place, source=call.source, inside=inside)
    elif whole and not call.is_pending:
        snapshot = attrs.evolve(snapshot, context="finished, and went on to")
    return attrs.evolve(snapshot, doing=doing) if whole or call.thread else snapshot
