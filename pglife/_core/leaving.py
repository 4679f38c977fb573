"""How ranks leave a scope: they vote on its success, acknowledge a failure, and delete its keys."""

import contextlib
import enum
import functools
import math
from collections.abc import Callable, Collection

from pglife._core import entry, keys, ops, pages, voting
from pglife._core.barrier import OBJECTED, Barrier, sign, stand_in, wait
from pglife._core.comparing import Statement
from pglife._core.job import BRIEFLY, SUCCESS, Job
from pglife._core.scope import Scope
from pglife._diagnostics.rank_snapshot import FINISHED, Activity, Detail
from pglife._errors import StageError

_KEYS_OF_A_RANK = keys.inbox, keys.answer, keys.answer_body


class NextAction(enum.Enum):
    """What the ranks do after a failure. Each value is a result of ``acknowledgements``."""

    RETRY = b"retry"  # Every rank has voted for another attempt.
    RAISE = OBJECTED  # Every rank has torn the scope down, and some rank wants no retry.
    AWAY = b"away"  # The ranks raise, although one of them is still inside the scope.


def await_all(job: Job, scope: Scope, votes: Collection[str]) -> voting.Votes:
    """Wait until every rank has finished, and return their votes. The verdict is still open."""
    barrier = Barrier(keys.barrier(scope.key, "finished"), scope.plan.ranks)
    scope.written_keys.update(barrier.keys(job.rank))
    _, everyones = voting.split(_finish(job, scope, barrier, votes))
    return everyones


def vote(job: Job, scope: Scope, votes: Collection[str]) -> None:
    """Wait until every rank has finished. The last one writes success as the verdict."""
    last = job.rank if scope.plan.members else -1
    barrier = Barrier(keys.barrier(scope.key, "exit"), scope.plan.ranks, SUCCESS + b"%d" % last)
    job.learn(scope, _finish(job, scope, barrier, votes))
    if scope.failure:
        job.check()


def _finish(job: Job, scope: Scope, barrier: Barrier, votes: Collection[str]) -> bytes:
    """Pass a barrier at the scope's end, and fail if another member enters a new scope instead."""
    plan = scope.plan
    within = plan.patience if plan.times_exit else math.inf
    job.check()
    for loop in list(scope.loops):
        loop.stop("left the loop")
    need = barrier.need(plan.key, "exit", scope.count("exit"))
    # Leaving takes the place of the next entry, where it meets any member that goes on.
    statement = None
    claims = []
    if len(plan.members) > 1:
        key = Barrier(keys.barrier(scope.next_key(), "entry"), plan.members).first
        statement = Statement(job, entry.LEAVING)
        scope.written_keys.add(key)
        claims.append(ops.claim(key, statement.value))
    firsts: list[bytes] = []
    if result := sign(job, barrier, within, votes=votes, before=claims, replies=firsts):
        return result
    if statement and (sides := statement.sides(firsts[0])):
        entry.disagree(job, scope, scope, sides)
        job.check()
    limits = plan.limits(plan.members) if plan.times_exit else []
    return wait(job, scope, barrier, FINISHED, need, limits, activity=Activity.FINISHED)


def acknowledge(
    job: Job, scope: Scope, *, retry: bool, within: float, again: bool = False
) -> NextAction:
    """Say that this rank has torn a failed scope down, and wait ``within`` seconds for the others.

    ``retry`` is this rank's vote. ``again`` is given if an earlier call may have signed already.
    """
    barrier = acknowledgements(scope)
    patience = max(within, BRIEFLY)
    result = None
    with contextlib.suppress(StageError):  # This error means that the store is gone.
        # After an outer failure some ranks may never enter. The outer scope waits for them.
        if not job.outer_failure(scope):
            result = sign(job, barrier, patience, objects=not retry, again=again)
        if not result:
            with job.waiting("waiting for the others after a failure"), job.reaching_store(within):
                stop = functools.partial(job.outer_failure, scope)
                result = job.store.wait(barrier.result, within, stop, patience)
        # By now every group that the failure has cost is known, so this also reads the cuts.
        claim = ops.claim(barrier.result, NextAction.AWAY.value)
        has_waited = not (result or job.outer_failure(scope))
        (result,) = job.hear(claim, within=BRIEFLY if has_waited else patience)
    action, _ = voting.split(result or NextAction.AWAY.value)
    return NextAction(action)


def acknowledgements(scope: Scope) -> Barrier:
    """Return the barrier that ranks sign once they have torn a failed scope down."""
    key = keys.barrier(scope.key, "ack")
    return Barrier(key, scope.plan.ranks, NextAction.RETRY.value, has_stand_ins=True)


def departures(scope: Scope) -> Barrier:
    """Return the barrier that ranks sign once they no longer read the scope's keys."""
    return Barrier(keys.barrier(scope.key, "left"), scope.plan.ranks, has_stand_ins=True)


def _last_keys(scope: Scope) -> list[str]:
    """Return the scope's keys that ranks read to the very end."""
    at_entry = entry.barrier_of(scope.plan)
    at_exit = Barrier(keys.barrier(scope.key, "exit"), scope.plan.ranks)
    found = [at_entry.first, *at_entry.keys(), *at_exit.keys()]
    if scope.failure:
        found += acknowledgements(scope).keys() + departures(scope).keys()
        found.append(keys.abandoned(scope.key))
    return found


def _own_keys(scope: Scope) -> list[str]:
    """Return the scope's keys that this rank may have written, and has to delete."""
    scope.written_keys.update(*scope.take_leftover_keys(), *(loop.keys() for loop in scope.loops))
    found = list(scope.written_keys)
    if scope.cuts:
        found.append(keys.cuts(scope.plan.space))
    return found


def depart(job: Job, parent: Scope, scope: Scope, *, settled: bool) -> None:
    """Close the scope, and delete its keys now or leave them to its parent.

    ``settled`` says that every rank has finished, or has acknowledged the failure.
    """
    job.pop(scope)
    own = _own_keys(scope)
    last = _last_keys(scope)
    if settled and not scope.failure:
        parent.leftover_keys = own, last
        return
    parent.written_keys.update(own, last)  # By the parent's end, nobody is left in this scope.
    if settled:
        # A report can be large, so the last rank to leave deletes it now. The stage's outcome
        # stands even if the store has gone, which the next call then says.
        with contextlib.suppress(StageError):
            within = max(scope.plan.timeout, job.grace)
            sign(job, departures(scope), within, before=list(map(ops.delete, own)), discard=last)
            parent.written_keys.difference_update(own, last)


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
    """Leave the world. Rank 0 waits to be last, because the job's store may be its own.

    This returns True on rank 0 if it has seen every rank leave.
    """
    stop_watcher()
    if job.rank != 0:  # Rank 0 goes on signing for any rank that dies.
        stop_liveness()
    barrier = departures(root)
    within = BRIEFLY
    own = []
    if settled:
        own = [*_own_keys(root), *(name(job.key, job.rank) for name in _KEYS_OF_A_RANK)]
        within = job.grace if root.failure else max(root.plan.timeout, job.grace)
    try:
        with contextlib.suppress(StageError), job.reaching_store(within):
            all_gone = sign(job, barrier, within, before=list(map(ops.delete, own)))
            return job.rank == 0 and bool(all_gone or job.store.wait(barrier.result, within))
        return False
    finally:
        stop_liveness()


def sweep(job: Job, root: Scope, more: list[str]) -> None:
    """Delete the world's last keys, and ``more``, from a store that outlives the world."""
    found = [*more, *_last_keys(root), *acknowledgements(root).keys(), *departures(root).keys()]
    found += [keys.stop(job.key), keys.overdue(job.key)]
    found += [keys.question(job.key, detail) for detail in Detail]
    # A rank may have been notified after it had deleted its inbox.
    found += [keys.inbox(job.key, rank) for rank in range(job.size)]
    if folds := [keys.fold(job.key, page.start) for page in pages.of(job.size)]:
        everyone = keys.everyone(job.key)
        found += [*folds, keys.to_fold(job.key), everyone, keys.rings(everyone)]
    with contextlib.suppress(StageError):
        job.call(*map(ops.delete, found), within=BRIEFLY)
