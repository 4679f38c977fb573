"""The life of one scope on one rank: entry, body, verdict, teardown.

The block, the decorator, ``group``, the world and the pytest fixture all go through this. A signal
handler can raise in any step. Once the body has ended, such an exception is held until the last.
"""

import contextlib
import itertools
import logging
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn, Protocol

from pglife._core import blame, cuts, entry, leaving, record_protocol, stopping, survey, voting
from pglife._core.catching import Catching
from pglife._core.job import BRIEFLY, Job
from pglife._core.leaving import NextAction
from pglife._core.ports import Groups
from pglife._core.scope import Phase, Plan, Scope, Success
from pglife._diagnostics.failure import Failure
from pglife._errors import StageError, Stopped, is_from_a_handler
from pglife._text import duration, shown
from pglife._timing import timing

logger = logging.getLogger("pglife")


class Commit(Protocol):
    """Work that can fail on one rank after its body, and so must come before the verdict.

    Writing a record and sharing a result are such work.
    """

    @property
    def needs_all(self) -> bool:
        """Return whether ``commit`` has to run, for which all ranks first meet at a barrier.

        If it does not, ``prepare`` does all the work.
        """

    def prepare(self, job: Job, scope: Scope) -> Sequence[str]:
        """Do this rank's own part once it has finished, and return its votes for the others."""

    def commit(self, job: Job, scope: Scope, votes: voting.Votes) -> None:
        """Do the rest, once every rank has finished or has been stopped."""


def new_scope(job: Job, plan: Plan, groups: Groups) -> Scope:
    return Scope(
        plan,
        groups,
        thread=job.threads.current(),
        began=job.clock.monotonic(),
        ambient=id(sys.exc_info()[1]),
        failed=job.threads.event(),
    )


def open_scope(job: Job, planned: Callable[[], Scope]) -> Scope | None:
    """Plan a scope and enter it. Return None if the entry failed and every rank voted to retry."""
    while True:  # This repeats only after an exception on another rank, so it ends.
        scope = _plan(planned)
        if enter(job, scope):
            return scope
        if not scope.is_passed_over:
            return None


def _plan(planned: Callable[[], Scope]) -> Scope:
    """Return the planned scope.

    What a signal handler raises meanwhile is held for the entry, where the other ranks learn of it.
    """
    try:
        return planned()
    except BaseException as error:
        if not isinstance(error, Exception) or is_from_a_handler(error):
            with contextlib.suppress(Exception):  # A request that is refused has no entry.
                scope = planned()
                scope.held = error
                return scope
        raise


def enter(job: Job, scope: Scope) -> bool:
    """Agree with the other ranks, and set the scope up.

    Return False if it must be entered again.
    """
    parent = job.scopes[-1] if job.scopes else scope
    try:
        parent.admit(scope)
        job.push(scope)
        decision = entry.Decision()
        if scope.plan.ranks:
            scope.marks = [each.groups.mark() for each in job.scopes]
            parent.raise_held()  # It may hold an exception from the end of the last attempt.
            scope.raise_held()
            decision = entry.agree(job, parent, scope)
            if scope.record_store and not decision.stop:
                scope.is_skipped = record_protocol.consult(job, scope, scope.record_store)
        if not (decision.stop or scope.is_skipped):
            scope.groups.set_up(scope, reuse=decision.reuse)
        scope.raise_held()
        scope.phase = Phase.RUNNING
        if decision.stop:
            raise stopping.stopped(job, decision.stop)
        if scope.plan.ranks:
            job.history.began(scope)
    except BaseException as error:
        parent.admit(scope)
        job.push(scope)
        if leave(job, scope, error):
            return False
        raise
    return True


def leave(
    job: Job, scope: Scope, error: BaseException | None, commits: Sequence[Commit] = ()
) -> bool:
    """End the scope after its body, which has raised ``error`` or nothing.

    This returns whether to run the scope again. It raises if this rank should raise anything but
    ``error``.
    """
    outcome = error
    next_action = NextAction.RAISE
    at_entry = scope.phase is Phase.ENTERING and len(job.scopes) > 1
    try:
        if scope.plan.ranks:
            if scope.phase is Phase.RUNNING and blame.is_success(error):
                scope.phase = Phase.DRAINING
                outcome = _finish(job, scope, error, commits)
            _decide(job, scope, outcome)
            scope.phase = Phase.DECIDED
            _tear_down(job, scope)
            scope.phase = Phase.TORN_DOWN
            if failure := scope.failure:
                outcome, next_action = _after_failure(job, scope, error, outcome, failure, at_entry)
            elif isinstance(outcome, StageError):  # It succeeded before an outer scope failed.
                outcome = error
                job.withhold()
            if isinstance(scope.verdict, Success) and scope.verdict.signal:
                outcome = outcome or stopping.stopped(job, scope.verdict.signal)
        _depart(job, scope, settled=next_action is not NextAction.AWAY)
        if next_action is NextAction.RETRY or scope.is_passed_over:
            job.scopes[-1].held = scope.take_held()
            return True
        outcome = _with_held(scope, outcome)
        if outcome is not None and outcome is not error:
            _raise_as_it_is(outcome)
        return False
    finally:
        del outcome, error  # A cycle through this frame would hold the stage's tensors.


def run(
    enter: Callable[[int], Scope | None],
    body: Callable[[Scope], None],
    leave: Callable[[Scope, BaseException | None], bool],
) -> None:
    """Run ``body`` in one attempt after another, until one is not retried."""
    for attempt in itertools.count(1):  # In the last attempt, every rank votes against a retry.
        scope = enter(attempt)
        if scope is None:
            continue
        try:
            try:
                body(scope)
            finally:
                _take_pending_exception()
        except BaseException as error:
            if not leave(scope, error):
                raise
        else:
            if not leave(scope, None):
                return


def _take_pending_exception() -> None:
    """Do nothing, but let Python raise an exception that another thread has set for this one.

    Python does so as soon as a function begins. A blocked call that wakes on garbage may raise by
    itself first. The pending exception would then land in ``leave``, and cost the retry.
    """


def _holding(scope: Scope) -> Catching:
    """Hold what a step of the exit raises, so that the steps after it still run."""

    def hold(error: BaseException) -> None:
        if scope.held is None or not isinstance(error, StageError):
            scope.held = error

    return Catching(BaseException, hold)


def _finish(
    job: Job, scope: Scope, error: BaseException | None, commits: Sequence[Commit]
) -> BaseException | None:
    """Drain, commit and vote for success. Return the exception that this rank has to answer for."""
    with _holding(scope):
        job.check()
        scope.groups.drain()
        if job.clock.monotonic() >= scope.expires:  # The liveness thread may have yet to wake.
            survey.pass_deadline(job, scope)
            job.check()
        stop = voting.stop(error.signal if isinstance(error, Stopped) else 0)
        mine = stop + [vote for each in commits for vote in each.prepare(job, scope)]
        if any(each.needs_all for each in commits):
            if scope.is_cut_short or error is not None:
                mine.append(voting.CUT_SHORT)
            votes = leaving.await_all(job, scope, mine)
            for each in commits:
                each.commit(job, scope, votes)
        if not job.policy.leaves_together:  # The others are told as its world closes.
            job.accept(scope, Success(-1))
            job.check()
        else:
            leaving.vote(job, scope, stop)
    # A failure elsewhere takes the place of a clean exit, unless that is a handler's.
    is_a_handlers = isinstance(scope.held, StageError) and error and is_from_a_handler(error)
    try:
        return error if is_a_handlers or scope.held is None else scope.held
    finally:
        scope.held = None
        del error


def _decide(job: Job, scope: Scope, outcome: BaseException | None) -> None:
    """Make sure that the scope has a verdict, however often a signal handler interrupts that."""
    try:
        if not scope.verdict and outcome is not None:
            with _holding(scope):
                blame.declare(job, scope, outcome)
        if not scope.verdict and scope.held:
            with _holding(scope):
                blame.interrupt(job, scope, scope.held)
                blame.inherit(job, scope)
        if not scope.verdict and scope.held:  # A signal handler has raised at each try.
            job.accept(scope, blame.describe(job, scope, scope.held))
    finally:
        del outcome


def _tear_down(job: Job, scope: Scope) -> None:
    """Undo what the scope has set up. After a failure, first wait for saves and aborts."""
    groups = scope.groups
    if failure := scope.failure:
        with _holding(scope):
            groups.await_background()
        with _holding(scope):
            cuts.cut_unsettled(job, scope, failure)
    with _holding(scope):
        with job.lock:  # Another thread may be halfway through failing the scope.
            if scope.failed.is_set() and job.failure:
                groups.abort(job.failure.headline)
        # The wait is in slices, so that a time for which the process is stopped counts for one.
        slices = [job.grace / 10] * 10 + [BRIEFLY]
        if not any(map(groups.await_abort, slices)) and job.failure:
            stuck_too_long(job, job.failure, "the teardown of an aborted group")
    with _holding(scope):
        groups.tear_down()
    with _holding(scope):
        groups.await_abort(job.grace)  # An outer failure may just have begun another abort.
        _log_end(job, scope)


def _after_failure(
    job: Job,
    scope: Scope,
    error: BaseException | None,
    outcome: BaseException | None,
    failure: Failure,
    at_entry: bool,
) -> tuple[BaseException, NextAction]:
    """Acknowledge the failure. Return what to raise, and what the ranks have agreed to do next."""
    assert outcome is not None
    own = blame.own_exception(job, scope, outcome, failure)
    next_action = None
    is_leaving = scope.held or (error is not None and blame.is_success(error))
    retry = not is_leaving and blame.may_retry(job, scope, own, failure)
    # A launcher kills every rank once one exits, so all wait for one that is at work. After a
    # timeout, that wait is left to the world's end.
    hurried = failure.kind == "timeout" and not retry and scope is not job.scopes[0]
    try:
        within = timing.latecomer if hurried else job.grace + job.release_time
        is_own = scope.held is not None or not (own is None or isinstance(own, StageError))
        if at_entry and is_own and not job.outer_failure(scope):
            with _holding(scope):
                entry.abandon(job, job.scopes[-2], scope)
        with _holding(scope):
            next_action = leaving.acknowledge(job, scope, retry=retry, within=within)
        if next_action is None:  # A signal handler has cut the acknowledgement short.
            with _holding(scope):
                next_action = leaving.acknowledge(job, scope, retry=False, within=0, again=True)
        plan = scope.plan
        if at_entry and not (is_own or next_action is NextAction.RETRY or job.outer_failure(scope)):
            with _holding(scope):
                scope.is_passed_over = entry.is_passed_over(job, scope)
        if next_action is not NextAction.RETRY:
            job.raised_token = failure.token
        elif job.rank == plan.ranks[0]:
            message = "pglife: %s; starting attempt %d of %d."
            logger.warning(message, failure.headline, plan.attempt + 1, plan.attempts)
        return blame.to_raise(scope, own, failure), next_action or NextAction.AWAY
    finally:
        del own, error, outcome


def _depart(job: Job, scope: Scope, *, settled: bool) -> None:
    """Close the scope's loops, have its store keys deleted, and take it off the job's stack."""
    for loop in list(scope.loops):
        with _holding(scope):
            loop.close()
    if scope.plan.ranks and len(job.scopes) > 1:
        with _holding(scope):
            leaving.depart(job, job.scopes[-2], scope, settled=settled)
    with _holding(scope):
        scope.groups.close(settled=settled)
    job.pop(scope)
    scope.record_store = None  # It holds the user's objects.


def _with_held(scope: Scope, outcome: BaseException | None) -> BaseException | None:
    """Return the exception that the scope's exit raises, if any.

    One that was put off in ``scope.held``, such as a signal handler's, takes the place of
    ``outcome``, so that it is never swallowed.
    """
    held = scope.take_held()
    if held is None:
        return outcome
    if held.__context__ is None and held is not outcome:
        held.__context__ = outcome
    return blame.to_raise(scope, held, scope.failure) if scope.failure else held


def _log_end(job: Job, scope: Scope) -> None:
    plan = scope.plan
    verdict = scope.verdict
    if not plan.is_stage:
        return
    if job.rank == plan.ranks[0] and logger.isEnabledFor(logging.INFO):
        seconds = duration(job.clock.monotonic() - scope.began)
        outcome = f"failed after {seconds}"
        if isinstance(verdict, Success) and (scope.is_skipped or verdict.signal):
            outcome = f"was {'skipped in' if scope.is_skipped else 'stopped after'} {seconds}"
        elif isinstance(verdict, Success):
            slowest = scope.slow[0] if scope.slow else verdict.last
            outcome = f"finished in {seconds}"
            if slowest >= 0:
                outcome += f"; rank {slowest} was the slowest"
        logger.info("pglife: stage %s %s", shown(plan.name), outcome)
    job.listener.ended(scope)
    job.history.ended(scope)


def stuck_too_long(job: Job, cause: Failure, where: str) -> None:
    """End a process that is still blocked in an aborted call after ``grace``."""
    exit_with_report(job, cause, f"it is still inside {where} after {duration(job.grace)}")


def exit_with_report(job: Job, cause: Failure, why: str) -> None:
    """Print the failure and why this rank cannot raise it, and end the process."""
    # A peer that was stuck over the same cause may have exited a moment ago, and so be lost.
    first = next((each.failure for each in reversed(job.scopes) if each.failure), cause)
    error = first.error()
    lines = (
        f"pglife.{type(error).__name__}: {error}",
        job.history.pointer(first),
        f"pglife: rank {job.rank} exits, because {why}.",
    )
    job.threads.end_process("\n".join(filter(None, lines)))


def _raise_as_it_is(error: BaseException) -> NoReturn:
    """Raise the error, without chaining it to the error from torch that it replaces."""
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
        del error
