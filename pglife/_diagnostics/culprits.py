"""Which of the ranks that disagree is the odd one. Pure."""

import collections
from collections.abc import Mapping

from pglife._diagnostics.calls import Term
from pglife._diagnostics.diagnosis import Deadlock
from pglife._diagnostics.rank_snapshot import Activity, Snapshot, Snapshots

_APART = Activity.FINISHED, Activity.BARRIER, Activity.STEP


def odd_ones(proof: Deadlock, snapshots: Snapshots) -> list[int]:
    """The minority. In a tie, those that have left the common work; failing that, all of them."""

    def side(each: Snapshot) -> object:
        return each.through or each.is_training or (each.activity, each.op, each.place)

    def oddness(each: Snapshot) -> tuple[int, ...]:
        call = proof.calls.get(each.rank)
        is_alone = each.through or (each.activity is Activity.BUFFER_SYNC and each.is_evaluating)
        kind = (
            0 if is_alone else 1 if each.activity in _APART else 3 - (each.activity is Activity.ANY)
        )
        return votes[call.value(Term.OP)] if call else 0, sides[side(each)], kind

    stuck = {rank: snapshots[rank] for rank in proof.ends or proof.ranks}
    # A rank outside the proof counts if it has made the same call, or is further on in the same.
    alike = {r: s for r, s in snapshots.items() if r in stuck or s.through or s.is_training}
    sides = collections.Counter(map(side, alike.values()))
    at = {(call.owner, call.number) for call in proof.calls.values()}
    made = {r: c for r, s in snapshots.items() for c in s.calls if (c.owner, c.number) in at}
    ops = (each.value(Term.OP) for each in {**made, **proof.calls}.values() if not each.is_p2p)
    votes = collections.Counter(ops)
    least = min(map(oddness, stuck.values()))
    return sorted(rank for rank, each in stuck.items() if oddness(each) == least)


def minority(values: Mapping[int, object]) -> list[int]:
    """In a tie, all of them."""
    counts = collections.Counter(value for value in values.values() if value is not None)
    least = min(counts.values(), default=0)
    return sorted(rank for rank, value in values.items() if counts[value] == least)
