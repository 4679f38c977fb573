"""Decides which of the ranks that disagree are the odd ones, and so are blamed."""

import collections
from collections.abc import Mapping

from pglife._diagnostics.calls import Term
from pglife._diagnostics.diagnosis import Deadlock, awaited_by
from pglife._diagnostics.rank_snapshot import Activity, Snapshot, Snapshots

# A rank in one of these has left the work that the others are doing.
_APART = Activity.FINISHED, Activity.BARRIER, Activity.STEP


def odd_ones(proof: Deadlock, snapshots: Snapshots) -> list[int]:
    """Return the minority of a deadlock's ranks.

    In a tie, it returns those that have left the common work, and failing that, all of them.
    """

    def side(each: Snapshot) -> object:
        """Return a value that is equal for ranks that are doing the same thing."""
        return each.through or each.is_training or (each.activity, each.op, each.place)

    def usualness(each: Snapshot) -> tuple[int, ...]:
        """Return a sort key that is least for the oddest rank."""
        call = proof.calls.get(each.rank)
        in_same_op = op_counts[call.value(Term.OP)] if call else 0
        return in_same_op, side_counts[side(each)], _tie_breaker(each)

    stuck = {rank: snapshots[rank] for rank in proof.ends or proof.ranks}
    # A rank outside the proof counts if it came too late for it, if it has made the same call, or
    # if it is further on in the same.
    parties = stuck.keys() | awaited_by(stuck, snapshots)
    side_counts = collections.Counter(
        side(each)
        for rank, each in snapshots.items()
        if rank in parties or each.through or each.is_training
    )
    disputed = {(call.owner, call.number) for call in proof.calls.values()}
    made = {
        rank: call
        for rank, each in snapshots.items()
        for call in each.calls
        if (call.owner, call.number) in disputed
    }
    calls = {**made, **proof.calls}.values()
    op_counts = collections.Counter(call.value(Term.OP) for call in calls if not call.is_p2p)
    least = min(map(usualness, stuck.values()))
    odd = {rank for rank, each in stuck.items() if usualness(each) == least}
    if all(stuck[rank].activity is Activity.FINISHED for rank in odd):
        # A rank that finished too late for the proof has left out the same call.
        awaited = awaited_by(stuck.keys() - odd, snapshots)
        odd |= {rank for rank in awaited if _has_finished(snapshots[rank], proof)}
    return sorted(odd)


def _has_finished(snapshot: Snapshot, proof: Deadlock) -> bool:
    """Return whether a rank has come to the end of the stage that the proof is about."""
    is_there = [stage.key for stage in snapshot.stages[-1:]] == [proof.stage.key]
    return is_there and snapshot.activity is Activity.FINISHED


def _tie_breaker(snapshot: Snapshot) -> int:
    """Rank what a rank is doing by how likely that is the mistake, from 0 for the likeliest."""
    is_apart = snapshot.is_evaluating or snapshot.branch
    evaluates_with_ddp = snapshot.activity is Activity.BUFFER_SYNC and is_apart
    if snapshot.through or evaluates_with_ddp:
        return 0
    if snapshot.activity in _APART:
        return 1
    if snapshot.activity is Activity.ANY:
        return 2
    return 3


def minority(values: Mapping[int, object]) -> list[int]:
    """Return the ranks that have the rarest value, or each of the rarest in a tie."""
    counts = collections.Counter(value for value in values.values() if value is not None)
    least = min(counts.values(), default=0)
    return sorted(rank for rank, value in values.items() if counts[value] == least)
