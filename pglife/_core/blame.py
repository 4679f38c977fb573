"""Decides whose fault an exception is, and what this rank then raises.

When one rank fails, its peers often see a broken connection first. Such an error is a symptom. It
becomes the cause only after a bounded wait for a better one, so that a victim is never blamed.
"""

import contextlib
import functools
import logging
from collections.abc import Iterator

import attrs

from pglife._core import keys, ops
from pglife._core.barrier import Barrier
from pglife._core.job import BRIEFLY, Job
from pglife._core.ports import Fault, Symptom
from pglife._core.scope import Phase, Scope
from pglife._core.survey import ask, expire, lateness
from pglife._diagnostics import diagnosis, report
from pglife._diagnostics.failure import Failure, cause_of, chain, raised
from pglife._diagnostics.rank_snapshot import Detail
from pglife._errors import ResumeError, StageError, Stopped, UsageError, is_from_a_handler
from pglife._text import duration, shown
from pglife._timing import timing

logger = logging.getLogger("pglife")

_NEVER_RETRIED = (UsageError, KeyboardInterrupt, SystemExit)


def is_success(error: BaseException | None) -> bool:
    """Return whether the body has left its groups healthy, so that the ranks can leave in order."""
    if isinstance(error, SystemExit):
        return error.code in (None, 0) or isinstance(error, Stopped)
    return error is None or isinstance(error, GeneratorExit)


def is_new_error(job: Job, error: BaseException) -> bool:
    """Return whether an exception is anything but the report of a failure that is already known."""
    return not (isinstance(error, StageError) and job.failure)


def _chain_in(scope: Scope, error: BaseException) -> Iterator[BaseException]:
    """Yield ``error`` and the exceptions behind it that arose in this scope and not in an inner
    one.
    """
    for link in chain(error):
        if id(link) == scope.ambient:
            return
        yield link
        if (cause := cause_of(link)) and cause.through:
            return


def _passing_through(scope: Scope, error: BaseException) -> Failure | None:
    """Return the cause that ``error`` brings from an inner scope. A new exception brings none."""
    cause = cause_of(error)
    if cause and (isinstance(error, StageError) or keys.is_inside(cause.through, scope.key)):
        return cause
    return None


def describe(job: Job, scope: Scope, error: BaseException, advice: str = "") -> Failure:
    """Return the failure that blames this rank for ``error``."""
    if is_success(error):
        how = "A signal handler called sys.exit() there, while the rank was meeting the others."
        return report.left(scope.plan.name, job.rank, job.who, how, scope.plan.ranks)
    where = scope.plan.name, job.rank, job.who
    return job.threads.undisturbed(functools.partial(raised, error, *where, advice))


def interrupt(job: Job, scope: Scope, error: BaseException) -> None:
    """Fail the scope, because ``error`` has cut short a step that the ranks take together."""
    if not is_new_error(job, error):
        return
    failure = _passing_through(scope, error) or describe(job, scope, error)
    job.fail(scope, failure, BRIEFLY)


def declare(job: Job, scope: Scope, error: BaseException) -> None:
    """Make sure that a scope whose body has raised ``error`` has a verdict.

    The verdict is a failure, unless this rank had already voted for success.
    """
    cause = _passing_through(scope, error)
    # Whatever was raised after a backend's error may only have come from the garbage that it left.
    for each in job.scopes:
        if not (job.failure or cause) and (fault := each.groups.fault()):
            declare_fault(job, each, fault)
    if not (job.failure or cause):
        cause = _behind_symptom(job, scope, error)
    if not (job.failure or cause):
        # The peers still match this rank's last collectives, so its results stay whole.
        scope.groups.await_queued()
    if not job.failure:
        cause = cause or describe(job, scope, error, scope.groups.remedy_for(error))
        if scope.phase is Phase.ENTERING:
            cause = attrs.evolve(cause, strands=True)
        job.fail(scope, cause, BRIEFLY if isinstance(error, KeyboardInterrupt) else None)
    inherit(job, scope)


def inherit(job: Job, scope: Scope) -> None:
    """Give the scope an outer scope's failure, unless the store has another verdict for it."""
    if failure := job.failure:
        job.fail(scope, failure)
        job.accept(scope, failure)  # This matters only if the store is gone.


def _symptom_behind(job: Job, scope: Scope, error: BaseException) -> Symptom | None:
    """Return the error of a connection that ``error`` is, or follows from, if there is one."""
    return next(filter(None, map(job.symptom_of, _chain_in(scope, error))), None)


def _behind_symptom(job: Job, scope: Scope, error: BaseException) -> Failure | None:
    """If ``error`` follows from a broken connection, wait for the real cause to be reported.

    Return the failure that has cut a group of an open scope, or None if none has been cut.
    """
    symptom = _symptom_behind(job, scope, error)
    if symptom is None:
        return None
    if silence := _find_cause(job, scope, symptom):
        job.abandon(silence)
    cuts = (cause for each in reversed(job.scopes) for cause in list(each.cuts.values()))
    return next(cuts, None)


def _find_cause(job: Job, scope: Scope, symptom: Symptom) -> Failure | None:
    """Wait for the real cause of a connection's error to be reported.

    If the store times out meanwhile and the job has no failure yet, return that timeout.
    """
    try:
        with job.waiting(symptom.doing, failed_call=symptom.stack):
            _await_real_cause(job, scope, symptom)
    except StageError as error:
        cause = cause_of(error)
        return cause if cause and cause.kind == "timeout" and not job.failure else None
    return None


def _await_real_cause(job: Job, scope: Scope, symptom: Symptom) -> None:
    """Report a timeout, or give the culprit of a broken connection a moment to be found."""
    if not symptom.timed_out:
        if desertion := _desertion(job, scope, symptom):
            job.fail(scope, desertion, BRIEFLY)
        _await_verdict(job, scope)
    elif not job.failure:
        expire(job, scope, _waited(job, scope, symptom))


def _await_verdict(job: Job, scope: Scope) -> None:
    """Wait briefly for the scope to fail, and then ask the store."""
    if not scope.failed.wait(2 * BRIEFLY):
        job.hear(within=job.grace)  # The store may be the reason why nothing has been heard.


def explain_broken_connection(job: Job, root: Scope, symptom: Symptom) -> Failure | None:
    """Look for the cause of an error that a protected script may catch, and go on from.

    If a rank has left without making the call, this returns the report of that, and fails nothing.
    A peer's death or exception has failed the world by the time that this returns.
    """
    with contextlib.suppress(StageError), job.waiting(symptom.doing, failed_call=symptom.stack):
        if desertion := _desertion(job, root, symptom):
            return desertion
        _await_verdict(job, root)
    return None


def _desertion(job: Job, root: Scope, symptom: Symptom) -> Failure | None:
    """Return the report of ranks that have left the world without making the call that broke."""
    if job.policy.leaves_together or root.failed.wait(timing.real_cause):
        return None
    departures = Barrier(keys.barrier(root.key, "left"), ())
    if job.call(ops.peek(departures.count), within=BRIEFLY) == [None]:
        return None
    with job.reaching_store(BRIEFLY):
        found = ask(job, root.plan.ranks, Detail.STATUS, timing.report_answers)
    gone = {rank: each for rank, each in found.items() if each.is_farewell}
    own = found.get(job.rank)
    proof = diagnosis.deserted(own, gone, is_p2p=symptom.is_p2p) if own else None
    if proof is None:
        return None
    culprits = [rank for rank in proof.ranks if rank != job.rank]
    return attrs.evolve(report.deadlock(proof, found, job.policy), ranks=culprits)


def _waited(job: Job, scope: Scope, symptom: Symptom) -> str:
    limit = duration(symptom.seconds or scope.plan.timeout)
    return f"rank {job.rank} waited {limit} in {symptom.doing}"


def report_if_uncaught(job: Job, scope: Scope, error: BaseException) -> Failure | None:
    """Return what to report if ``error``, which a protected script is handling, ends the rank."""
    symptom = _symptom_behind(job, scope, error)
    if symptom and symptom.timed_out:
        with contextlib.suppress(StageError), job.waiting(symptom.doing, failed_call=symptom.stack):
            return attrs.evolve(
                lateness(job, scope, _waited(job, scope, symptom)), origin=id(error)
            )
    elif symptom and (desertion := explain_broken_connection(job, scope, symptom)):
        return attrs.evolve(desertion, origin=id(error))
    return describe(job, scope, error, scope.groups.remedy_for(error))


def declare_fault(job: Job, scope: Scope, fault: Fault) -> None:
    """Fail the scope over an error of queued work. This blocks for a moment, on any thread."""
    cuts = len(scope.cuts)
    with contextlib.suppress(StageError):
        _await_real_cause(job, scope, fault.symptom)
    if not scope.failed.is_set() and len(scope.cuts) == cuts:
        # The peer may have aborted this group over a failure in a stage inside.
        cause = job.failure or describe(job, scope, fault.error)
        job.fail(scope, attrs.evolve(cause, origin=0), BRIEFLY)


def own_exception(
    job: Job, scope: Scope, error: BaseException, failure: Failure
) -> BaseException | None:
    """Return what this rank raised of its own accord, or None if ``error`` follows from
    ``failure``.
    """
    if not isinstance(error, Exception):
        return None if _is_reported_by_a_checkpoint(error, failure) else error
    if failure.ranks == (job.rank,):
        for link in chain(error):
            if id(link) == failure.origin:  # A signal handler may have raised since.
                return error if is_from_a_handler(error) else link
    cause = _passing_through(scope, error)
    if cause is not None:
        return None if isinstance(error, StageError) and cause.token != failure.token else error
    for link in _chain_in(scope, error):
        cause = cause_of(link)
        if job.symptom_of(link) or (cause and cause.token == failure.token):
            # A signal can come while such an error is being handled.
            return error if link is not error and is_from_a_handler(error) else None
    # An aborted operation leaves garbage, and the code that read it is not at fault.
    is_spoilt = any(each.groups.is_spoilt for each in job.scopes)
    if is_spoilt and not (failure.is_a(type(error)) or is_from_a_handler(error)):
        message = (
            "pglife: rank %d raised %s, perhaps on the result of an operation that was aborted."
        )
        logger.warning(message, job.rank, shown(error))
        return None
    return error


def _is_reported_by_a_checkpoint(error: BaseException, failure: Failure) -> bool:
    """Return whether ``error`` only wraps the report of ``failure``.

    torch's ``CheckpointException`` wraps whatever was raised in a save, and is no ``Exception``.
    """
    by_rank = getattr(error, "failures", None)
    if type(error).__name__ != "CheckpointException" or not by_rank:
        return False
    causes = (cause_of(wrapped) for wrapped, _ in by_rank.values())
    return all(cause and cause.token == failure.token for cause in causes)


def to_raise(scope: Scope, own: BaseException | None, failure: Failure) -> BaseException:
    """Return this rank's own exception or else the failure's error, tagged with the cause."""
    is_a_record = isinstance(own, StageError) and failure.is_a(ResumeError)
    error = failure.error_at_exit() if own is None or is_a_record else own
    attrs.evolve(failure, through=scope.key).tag(error)
    return error


def may_retry(job: Job, scope: Scope, own: BaseException | None, failure: Failure) -> bool:
    """Return whether this rank votes for another attempt."""
    plan = scope.plan
    if plan.attempt == plan.attempts or failure.kind in ("lost", "mismatch"):
        return False
    # There is no retry if this failure has cut an outer group, which the next attempt would need.
    # The scope's own groups do not count, since they are made anew.
    outer = (each for each in job.scopes if each is not scope)
    cuts = (cause for each in outer for cause in list(each.cuts.values()))
    if failure.is_a(*_NEVER_RETRIED) or any(cause.token == failure.token for cause in cuts):
        return False
    is_own = own is not None and not isinstance(own, StageError)
    if is_own and (isinstance(own, _NEVER_RETRIED) or not isinstance(own, plan.retry_on)):
        return False
    return failure.is_a(*plan.retry_on)
