"""How ranks leave a scope: vote, acknowledge a failure, and see to the keys."""

import contextlib
import enum
import functools
import math
from collections.abc import Callable, Collection

from pglife._core import entry, keys, ops, pages, voting
from pglife._core.barrier import OBJECTED, Barrier, comparing, sign, stand_in, wait
from pglife._core.job import BRIEFLY, SUCCESS, Job
from pglife._core.scope import Scope
from pglife._diagnostics.rank_snapshot import FINISHED, Activity, Detail
from pglife._errors import StageError

_OF_A_RANK = keys.inbox, keys.answer, keys.answer_body


class NextAction(enum.Enum):
    """What follows a failure."""

    RETRY = b"retry"
    RAISE = OBJECTED
    AWAY = b"away"  # they raise, and some rank is still inside


def await_all(job: Job, scope: Scope, votes: Collection[str]) -> voting.Votes:
    """Say that this rank has finished, and wait for the others, with the verdict still open."""
    barrier = Barrier(keys.barrier(scope.key, "finished"), scope.plan.ranks)
    scope.garbage.update(barrier.keys(job.rank))
    return voting.split(_finish(job, scope, barrier, votes))[1]


def vote(job: Job, scope: Scope, votes: Collection[str]) -> None:
    """The same, but the last rank to come writes success."""
    barrier = Barrier(keys.barrier(scope.key, "exit"), scope.plan.ranks, SUCCESS + b"%d" % job.rank)
    job.learn(scope, _finish(job, scope, barrier, votes))
    if scope.failure:
        job.check()


def _finish(job: Job, scope: Scope, barrier: Barrier, votes: Collection[str]) -> bytes:
    plan = scope.plan
    within = plan.patience if plan.times_exit else math.inf
    job.check()
    for loop in list(scope.loops):
        loop.stop("left the loop")
    need = barrier.need(plan.key, "exit", scope.count("exit"))
    # Leaving takes the place of the next entry, where it meets any rank that goes on.
    slot = keys.barrier(keys.child(plan.space, scope.counts["enter"] + 1), "entry")
    has_peers, first = len(plan.members) > 1, list[bytes]()
    comparison = has_peers and comparing(job, scope, Barrier(slot, plan.members), entry.LEAVING)
    before = [comparison[0]] if comparison else []
    if result := sign(job, barrier, within, votes=votes, before=before, replies=first):
        return result
    if comparison and (sides := comparison[1](first[0])):
        entry.disagree(job, scope, scope, sides)
        job.check()
    limits = plan.limits(plan.members) if plan.times_exit else []
    return wait(job, scope, barrier, FINISHED, need, limits, activity=Activity.FINISHED)


def acknowledge(
    job: Job, scope: Scope, *, retry: bool, within: float, again: bool = False
) -> NextAction:
    """After a failure and this rank's teardown, wait for the others' for ``within`` seconds."""
    barrier, result = acknowledgements(scope), None
    try:
        # After an outer failure some ranks may never enter. The outer scope waits for them.
        if not job.outer_failure(scope):
            result = sign(job, barrier, max(within, BRIEFLY), objects=not retry, again=again)
        if not result:
            with job.waiting("waiting for the others after a failure"), job.reaching_store(within):
                stop = functools.partial(job.outer_failure, scope)
                result = job.store.wait(barrier.result, within, stop, max(within, BRIEFLY))
        # By now every group that the failure has cost is known.
        claim = ops.claim(barrier.result, NextAction.AWAY.value)
        has_waited = not (result or job.outer_failure(scope))
        (result,) = job.hear(claim, within=BRIEFLY if has_waited else max(within, BRIEFLY))
    except StageError:
        pass  # the store is gone
    return NextAction(voting.split(result or NextAction.AWAY.value)[0])


def acknowledgements(scope: Scope) -> Barrier:
    key = keys.barrier(scope.key, "ack")
    return Barrier(key, scope.plan.ranks, NextAction.RETRY.value, has_stand_ins=True)


def departures(scope: Scope) -> Barrier:
    return Barrier(keys.barrier(scope.key, "left"), scope.plan.ranks, has_stand_ins=True)


def _last_keys(scope: Scope) -> list[str]:
    """The keys that are read to the very end."""
    first, last = (Barrier(keys.barrier(scope.key, n), scope.plan.ranks) for n in ("entry", "exit"))
    found = [first.first, *first.keys(), *last.keys()]
    if scope.failure:
        found += acknowledgements(scope).keys() + departures(scope).keys()
        found.append(keys.abandoned(scope.key))
    return found


def _own_keys(scope: Scope) -> list[str]:
    scope.garbage.update(*scope.take_remains(), *(loop.keys() for loop in scope.loops))
    return [*scope.garbage, keys.cuts(scope.plan.space)] if scope.cuts else list(scope.garbage)


def depart(job: Job, parent: Scope, scope: Scope, *, settled: bool) -> None:
    """See to the scope's keys. ``settled``: every rank has finished, or acknowledged."""
    job.pop(scope)
    own, last = _own_keys(scope), _last_keys(scope)
    if settled and not scope.failure:
        parent.remains = own, last
        return
    parent.garbage.update(own, last)  # by the parent's end, nobody is left in here
    if settled:
        # A report can be large, so the last to leave deletes it now. The stage's outcome stands;
        # if the store has gone, the next call says so.
        with contextlib.suppress(StageError):
            within, before = max(scope.plan.timeout, job.grace), list(map(ops.delete, own))
            sign(job, departures(scope), within, before=before, discard=last)
            parent.garbage.difference_update(own, last)


def sign_for_lost(job: Job, root: Scope, rank: int) -> None:
    """Acknowledge and leave in a dead rank's name, so that nobody waits for it."""
    for barrier in (acknowledgements(root), departures(root)):
        stand_in(job, barrier, rank)


def leave_job(
    job: Job,
    root: Scope,
    *,
    settled: bool,
    stop_watcher: Callable[[], None],
    stop_liveness: Callable[[], None],
) -> bool:
    """Rank 0 leaves last, for its store may be the job's. Returns whether it saw all leave."""
    stop_watcher()
    if job.rank != 0:  # rank 0 goes on signing for any rank that dies
        stop_liveness()
    barrier, within, own = departures(root), BRIEFLY, []
    if settled:
        own = [*_own_keys(root), *(name(job.key, job.rank) for name in _OF_A_RANK)]
        within = job.grace if root.failure else max(root.plan.timeout, job.grace)
    try:
        with contextlib.suppress(StageError), job.reaching_store(within):
            gone = sign(job, barrier, within, before=list(map(ops.delete, own)))
            return job.rank == 0 and bool(gone or job.store.wait(barrier.result, within))
        return False
    finally:
        stop_liveness()


def sweep(job: Job, root: Scope, more: list[str]) -> None:
    """Delete the world's last keys from a store that outlives it."""
    found = [*more, *_last_keys(root), *acknowledgements(root).keys(), *departures(root).keys()]
    found += [keys.stop(job.key), keys.overdue(job.key)]
    found += [keys.question(job.key, detail) for detail in Detail]
    found += [keys.inbox(job.key, rank) for rank in range(job.size)]  # votes may have come late
    if folds := [keys.fold(job.key, page.start) for page in pages.of(job.size)]:
        everyone = keys.everyone(job.key)
        found += [*folds, keys.to_fold(job.key), everyone, keys.rings(everyone)]
    with contextlib.suppress(StageError):
        job.call(*map(ops.delete, found), within=BRIEFLY)
