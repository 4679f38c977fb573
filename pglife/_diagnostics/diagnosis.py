"""From two rounds of snapshots to a proof of deadlock, or to nothing. Pure.

The snapshots of one round are taken at different moments. But the second round begins after the
first has ended, so the ranks that did not move between the two were all in those states at once.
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
    stage: OpenStage  # the innermost that holds every rank of the proof
    ranks: tuple[int, ...]
    ends: tuple[int, ...] = ()  # of a cycle, those that wait for each other directly
    # If the ranks' collectives of one number cannot match:
    number: int | None = None
    term: Term | None = None
    calls: Mapping[int, Call] = attrs.field(factory=dict)


def diagnose(before: Snapshots, after: Snapshots) -> Deadlock | None:
    steady = {r: now for r, now in after.items() if r in before and before[r].mark == now.mark}
    ends, (number, term, calls) = list[int](), _mismatch(steady) or _unlike(before, steady)
    if not (ranks := sorted(calls)):
        blocked = {r: now for r, now in steady.items() if _is_blocked(before[r], now)}
        ranks = _cycle(blocked)
        ends = _mutual({rank: blocked[rank] for rank in ranks})
    if not ranks:
        ranks = _left_behind(before, steady)
    paths = [[stage.key for stage in steady[rank].stages] for rank in ranks]
    # A key names its stage's whole path, so the levels that agree are the outermost ones.
    depth = sum(len(set(keys)) == 1 for keys in zip(*paths, strict=False))
    if not depth:
        return None
    return Deadlock(
        steady[ranks[0]].stages[depth - 1], tuple(ranks), tuple(ends), number, term, calls
    )


def deserted(waiter: Snapshot, gone: Snapshots, *, is_p2p: bool) -> Deadlock | None:
    """``waiter``'s connection has broken. The ranks that have left the job without that call."""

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
    """What would be a deadlock, but for other threads that may yet break it."""
    first = {rank: attrs.evolve(each, alone=True) for rank, each in before.items()}
    later = {r: attrs.evolve(each, alone=True, is_idle=True) for r, each in after.items()}
    found = diagnose(first, later)
    return found if found and not all(after[rank].alone for rank in found.ranks) else None


Mismatch = tuple[int | None, Term | None, Mapping[int, Call]]


def _mismatch(steady: Snapshots) -> Mismatch | None:
    """An unfinished collective, and one of another kind at its number."""
    alike: dict[tuple[int, str], dict[int, Call]] = collections.defaultdict(dict)
    for rank, snapshot in steady.items():
        known = {(call.number, call.owner): call for call in snapshot.calls if not call.is_p2p}
        for need in snapshot.pending:
            at = need.number, need.owner
            alike[at][rank] = attrs.evolve(known.get(at) or Call(op=""), op=need.op)
    # On a device, a rooted collective can finish on a rank whatever its peers have called.
    for rank, snapshot in steady.items():
        for call in snapshot.calls:
            if call.op in ROOTED and (at := (call.number, call.owner)) in alike:
                alike[at].setdefault(rank, call)
    for (number, _), calls in sorted(alike.items()):
        if difference(calls.values(), [Term.OP]):
            return number, Term.OP, calls
    return None


def _unlike(before: Snapshots, steady: Snapshots) -> Mismatch:
    """A collective that is stuck, and that its ranks gave different roots, dtypes or sizes."""
    alike: dict[tuple[int, str, object], dict[int, Call]] = collections.defaultdict(dict)
    for rank, snapshot in steady.items():
        for call in (each for each in snapshot.calls if each.number and not each.is_p2p):
            alike[call.number, call.owner, call.value(Term.OP)][rank] = call
    for (number, _, op), calls in sorted(alike.items(), key=lambda item: item[0][0]):
        stuck = [r for r, call in calls.items() if call.is_pending and call in before[r].calls]
        if not stuck:
            continue
        # A receiver's larger tensor can work by luck, so only a call that all have made is stuck.
        has_all = len(calls) == len(unpack_ranks(calls[stuck[0]].ranks))
        is_idle = all(steady[rank].needs_all or steady[rank].is_idle for rank in stuck)
        amounts = [Term.DTYPE, Term.SIZE] if op not in ROOTED or (has_all and is_idle) else []
        if term := difference(calls.values(), [Term.ROOT, *amounts]):
            return number, term, calls
    return None, None, {}


def _left_behind(before: Snapshots, steady: Snapshots) -> list[int]:
    """Ranks with queued work for one that has finished their stage, wherever they may block."""
    finished: dict[str, dict[int, Snapshot]] = collections.defaultdict(dict)
    for rank, now in steady.items():
        if now.activity is Activity.FINISHED and now.stages and _is_blocked(before[rank], now):
            finished[now.stages[-1].key][rank] = now
    for key, gone in finished.items():
        awaited = functools.cache(functools.partial(lacking, snapshots=gone))
        stuck = {
            rank: frozenset[int]().union(*map(awaited, set(now.queued) & set(before[rank].queued)))
            for rank, now in steady.items()
            if now.queued and now.stages[-1].key == key
        }
        if ranks := [rank for rank in stuck if stuck[rank]]:
            return sorted(frozenset(ranks).union(*set(stuck.values())))
    return []


def _is_blocked(then: Snapshot, now: Snapshot) -> bool:
    if not (then.blocked and now.blocked and then.alone and now.alone and now.needs):
        return False
    if (then.needs, then.needs_all) != (now.needs, now.needs_all):
        return False
    if now.needs_all:
        return True  # a wait for a device spins, so the CPU says nothing
    rooted = any(need.counter == COLLECTIVE and need.op in ROOTED for need in now.needs)
    return not (now.inferred or rooted) or now.is_idle


def lacking(need: Need, snapshots: Snapshots) -> frozenset[int]:
    """The ranks that are known not to have done what ``need`` waits for."""
    return frozenset(
        rank
        for rank in unpack_ranks(need.ranks)
        if rank in snapshots
        and (counters := snapshots[rank].progress.get(need.owner)) is not None
        and counters.get(need.counter, 0) < need.number
    )


def _cycle(blocked: Snapshots) -> list[int]:
    """The smallest set of ranks that wait only for each other."""
    awaited = functools.cache(lambda need: lacking(need, blocked))
    # Ranks with the same needs share their fate, which keeps a large job's graph small.
    alike: dict[tuple[tuple[Need, ...], bool], set[int]] = collections.defaultdict(set)
    for rank, snapshot in blocked.items():
        alike[snapshot.needs, snapshot.needs_all].add(rank)
    stuck = set(blocked)

    def may_go_on(needs: tuple[Need, ...], needs_all: bool) -> bool:
        return (all if needs_all else any)(awaited(need).isdisjoint(stuck) for need in needs)

    while free := [wait for wait in alike if may_go_on(*wait)]:
        for wait in free:
            stuck -= alike.pop(wait)

    def reach(start: Iterable[Need]) -> set[int]:
        found: set[int] = set()
        seen, todo = set(start), list(start)
        while todo:
            ranks = (awaited(todo.pop()) & stuck) - found
            found |= ranks
            fresh = {need for rank in ranks for need in blocked[rank].needs} - seen
            seen |= fresh
            todo += fresh
        return found

    return min((sorted(reach(needs)) for needs, _ in alike), key=len, default=[])


def _mutual(cycle: Snapshots) -> list[int]:
    """Those that wait for a rank which waits for them. The rest only wait behind such a pair."""
    alike: dict[tuple[Need, ...], list[int]] = collections.defaultdict(list)
    for rank, snapshot in cycle.items():
        alike[snapshot.needs].append(rank)
    awaited = {
        needs: {cycle[rank].needs for need in needs for rank in lacking(need, cycle)}
        for needs in alike
    }
    paired = (a for a in alike if any(a in awaited[b] for b in awaited[a]))
    return sorted(rank for needs in paired for rank in alike[needs])
