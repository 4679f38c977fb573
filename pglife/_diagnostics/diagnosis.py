"""Proves a deadlock from two rounds of snapshots, or finds nothing.

The snapshots of one round are taken at different moments. But the second round begins after the
first has ended, so the ranks that did not move between the two were all in those states at once.
The code calls these ranks steady, and a proof uses no others.
"""

import collections
import functools
import sys
from collections.abc import Iterable, Mapping

import attrs

from pglife._diagnostics.calls import ROOTED, Call, Term, difference
from pglife._diagnostics.rank_snapshot import (
    COLLECTIVE,
    Activity,
    Need,
    OpenStage,
    Snapshot,
    Snapshots,
)
from pglife._text import unpack_ranks


@attrs.frozen
class Deadlock:
    """A proof that some ranks can never go on."""

    stage: OpenStage  # the innermost stage that holds every rank of the proof
    ranks: tuple[int, ...]
    ends: tuple[int, ...] = ()  # in a cycle, the ranks that wait for each other directly
    # These are set if the ranks' collectives of one number cannot match.
    number: int | None = None
    term: Term | None = None
    calls: Mapping[int, Call] = attrs.field(factory=dict)


@attrs.frozen
class _Mismatch:
    """The collectives of one number, by rank, and the term that they differ in."""

    number: int
    term: Term
    calls: Mapping[int, Call]


def diagnose(before: Snapshots, after: Snapshots) -> Deadlock | None:
    """Look for calls that cannot match, then for a cycle, then for work that was left behind."""
    steady = {
        rank: now for rank, now in after.items() if rank in before and before[rank].mark == now.mark
    }
    if mismatch := _different_ops(steady) or _different_terms(before, steady):
        proof = _proof_for(sorted(mismatch.calls), steady)
        if proof is None:
            return None
        return attrs.evolve(proof, number=mismatch.number, term=mismatch.term, calls=mismatch.calls)
    blocked = {rank: now for rank, now in steady.items() if _is_blocked(before[rank], now)}
    if cycle := _cycle(blocked):
        return _proof_for(cycle, steady, ends=_mutual({rank: blocked[rank] for rank in cycle}))
    return _proof_for(_left_behind(before, steady), steady)


def _proof_for(ranks: list[int], steady: Snapshots, ends: Iterable[int] = ()) -> Deadlock | None:
    """Return the deadlock of these ranks, or None if there are none or they share no stage."""
    paths = [[stage.key for stage in steady[rank].stages] for rank in ranks]
    # A key names its stage's whole path, so the levels that agree are the outermost ones.
    depth = sum(len(set(keys)) == 1 for keys in zip(*paths, strict=False))
    if not depth:
        return None
    return Deadlock(steady[ranks[0]].stages[depth - 1], tuple(ranks), tuple(ends))


def deserted(waiter: Snapshot, gone: Snapshots, *, is_p2p: bool) -> Deadlock | None:
    """Explain ``waiter``'s broken connection by the ranks that left the job without its call.

    ``gone`` has the farewells of the ranks that have left.
    """

    def is_behind(last: Snapshot) -> bool:
        shared = waiter.progress.keys() & last.progress.keys()
        counts = (
            (last.progress[each].get(COLLECTIVE, 0), waiter.progress[each].get(COLLECTIVE, 0))
            for each in shared
        )
        return any(theirs < mine < sys.maxsize for theirs, mine in counts)

    finished = [rank for rank, last in gone.items() if last.activity is Activity.FINISHED]
    ranks = [rank for rank in finished if is_behind(gone[rank])]
    if not ranks and waiter.activity is not Activity.RUNNING and is_p2p:
        ranks = finished
    return Deadlock(waiter.stages[0], (waiter.rank, *ranks)) if ranks and waiter.stages else None


def suspect(before: Snapshots, after: Snapshots) -> Deadlock | None:
    """Return what would be a deadlock, but for other threads that may yet break it."""
    first = {rank: attrs.evolve(each, alone=True) for rank, each in before.items()}
    later = {rank: attrs.evolve(each, alone=True, is_idle=True) for rank, each in after.items()}
    found = diagnose(first, later)
    return found if found and not all(after[rank].alone for rank in found.ranks) else None


def _different_ops(steady: Snapshots) -> _Mismatch | None:
    """Find an unfinished collective for which another rank has one of another kind."""
    alike: dict[tuple[int, str], dict[int, Call]] = collections.defaultdict(dict)
    for rank, snapshot in steady.items():
        known = {(call.number, call.owner): call for call in snapshot.calls if not call.is_p2p}
        for need in snapshot.pending:
            at = need.number, need.owner
            alike[at][rank] = attrs.evolve(known.get(at) or Call(op=""), op=need.op)
    # On a device, a rooted collective can finish on a rank whatever its peers have called.
    for rank, snapshot in steady.items():
        for call in snapshot.calls:
            at = call.number, call.owner
            if call.op in ROOTED and at in alike:
                alike[at].setdefault(rank, call)
    for (number, _), calls in sorted(alike.items()):
        if difference(calls.values(), [Term.OP]):
            return _Mismatch(number, Term.OP, calls)
    return None


def _different_terms(before: Snapshots, steady: Snapshots) -> _Mismatch | None:
    """Find a collective that is stuck, and that its ranks gave different roots, dtypes or sizes."""
    alike: dict[tuple[int, str, object], dict[int, Call]] = collections.defaultdict(dict)
    for rank, snapshot in steady.items():
        for call in snapshot.calls:
            if call.number and not call.is_p2p:
                alike[call.number, call.owner, call.value(Term.OP)][rank] = call
    for (number, _, op), calls in sorted(alike.items(), key=lambda item: item[0][0]):
        stuck = [
            rank for rank, call in calls.items() if call.is_pending and call in before[rank].calls
        ]
        if not stuck:
            continue
        # A receiver's larger tensor can work by luck, so only a call that all have made is stuck.
        has_all = len(calls) == len(unpack_ranks(calls[stuck[0]].ranks))
        is_idle = all(steady[rank].needs_all or steady[rank].is_idle for rank in stuck)
        amounts = [Term.DTYPE, Term.SIZE] if op not in ROOTED or (has_all and is_idle) else []
        if term := difference(calls.values(), [Term.ROOT, *amounts]):
            return _Mismatch(number, term, calls)
    return None


def _left_behind(before: Snapshots, steady: Snapshots) -> list[int]:
    """Find ranks whose queued work needs one that has finished their stage. Return both.

    It does not matter where they block, since they cannot leave the stage before that work ends.
    """
    finished: dict[str, dict[int, Snapshot]] = collections.defaultdict(dict)
    for rank, now in steady.items():
        if now.activity is Activity.FINISHED and now.stages and _is_blocked(before[rank], now):
            finished[now.stages[-1].key][rank] = now
    for key, gone in finished.items():
        awaited = functools.cache(functools.partial(lacking, snapshots=gone))
        involved: set[int] = set()
        unmet: set[Need] = set()
        for rank, now in steady.items():
            if now.queued and now.stages[-1].key == key:
                lasting = set(now.queued) & set(before[rank].queued)
                if own_unmet := {need for need in lasting if awaited(need)}:
                    involved.add(rank)
                    unmet |= own_unmet
        if involved:
            return sorted(involved.union(*map(awaited, unmet)))
    return []


def _is_blocked(then: Snapshot, now: Snapshot) -> bool:
    """Return whether a rank is certain to stay where it is until one of its needs is met."""
    if not (then.blocked and now.blocked and then.alone and now.alone and now.needs):
        return False
    if (then.needs, then.needs_all) != (now.needs, now.needs_all):
        return False
    if now.needs_all:
        return True  # A wait for a device spins, so the CPU says nothing.
    # An inferred wait may be computing, and a rooted collective may be moving data.
    rooted = any(need.counter == COLLECTIVE and need.op in ROOTED for need in now.needs)
    return not (now.inferred or rooted) or now.is_idle


def lacking(need: Need, snapshots: Snapshots) -> frozenset[int]:
    """Return the ranks that are known not to have done what ``need`` waits for."""

    def is_lacking(rank: int) -> bool:
        counters = snapshots[rank].progress.get(need.owner)
        return counters is not None and counters.get(need.counter, 0) < need.number

    ranks = unpack_ranks(need.ranks)
    return frozenset(rank for rank in ranks if rank in snapshots and is_lacking(rank))


def awaited_by(ranks: Iterable[int], snapshots: Snapshots) -> set[int]:
    """Return the ranks that any of these wait for directly."""
    needs = {need for rank in ranks for need in snapshots[rank].needs}
    return set[int]().union(*(lacking(need, snapshots) for need in needs))


def _cycle(blocked: Snapshots) -> list[int]:
    """Return the smallest set of ranks that wait only for each other."""
    awaited = functools.cache(lambda need: lacking(need, blocked))
    # Ranks with the same needs share their fate, which keeps a large job's graph small.
    alike: dict[tuple[tuple[Need, ...], bool], set[int]] = collections.defaultdict(set)
    for rank, snapshot in blocked.items():
        alike[snapshot.needs, snapshot.needs_all].add(rank)
    stuck = set(blocked)

    def may_go_on(needs: tuple[Need, ...], needs_all: bool) -> bool:
        may_be_met = (awaited(need).isdisjoint(stuck) for need in needs)
        return all(may_be_met) if needs_all else any(may_be_met)

    # Strike out the ranks that may go on, until only those are left that never can.
    while free := [wait for wait in alike if may_go_on(*wait)]:
        for wait in free:
            stuck -= alike.pop(wait)

    def reach(start: Iterable[Need]) -> set[int]:
        """Return the stuck ranks that these needs wait for, directly or through others."""
        found: set[int] = set()
        seen = set(start)
        todo = list(start)
        while todo:
            ranks = (awaited(todo.pop()) & stuck) - found
            found |= ranks
            fresh = {need for rank in ranks for need in blocked[rank].needs} - seen
            seen |= fresh
            todo += fresh
        return found

    return min((sorted(reach(needs)) for needs, _ in alike), key=len, default=[])


def _mutual(cycle: Snapshots) -> list[int]:
    """Return the ranks that wait for one which waits for them. The rest wait behind such pairs."""
    alike: dict[tuple[Need, ...], list[int]] = collections.defaultdict(list)
    for rank, snapshot in cycle.items():
        alike[snapshot.needs].append(rank)
    awaited = {
        needs: {cycle[rank].needs for need in needs for rank in lacking(need, cycle)}
        for needs in alike
    }
    paired = (own for own in alike if any(own in awaited[other] for other in awaited[own]))
    return sorted(rank for needs in paired for rank in alike[needs])
