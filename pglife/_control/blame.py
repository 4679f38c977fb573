"""Whose fault an exception is, and what this rank then raises."""

import contextlib
import logging
from collections.abc import Iterator

import attrs

from pglife._control import faults, places
from pglife._control.failure import Failure, cause_of, chain, raised
from pglife._control.job import BRIEFLY, Job, Scope, Waiting
from pglife._control.meeting import expire, waiting
from pglife._errors import StageError, UsageError
from pglife._text import duration, shown
from pglife._torch import frames

logger = logging.getLogger("pglife")

_NEVER_RETRIED = (UsageError, KeyboardInterrupt, SystemExit)


def is_success(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return error.code in (None, 0)
    return error is None or isinstance(error, GeneratorExit)


def _links(scope: Scope, error: BaseException) -> Iterator[BaseException]:
    """The exceptions behind ``error`` that arose in this scope and not in one inside it."""
    for link in chain(error):
        if id(link) == scope.ambient:
            return
        yield link
        if (cause := cause_of(link)) and cause.through:
            return


def _passing_through(scope: Scope, error: BaseException) -> Failure | None:
    """The cause that ``error`` brings from inside. An exception raised anew brings none."""
    cause = cause_of(error)
    if cause and (isinstance(error, StageError) or cause.through.startswith(f"{scope.key}/")):
        return cause
    return None


def declare(job: Job, scope: Scope, error: BaseException) -> Failure:
    """Make sure that the scope has failed, and return the failure that stands."""
    cause = _passing_through(scope, error)
    symptom = next(filter(frames.is_transport_error, _links(scope, error)), None)
    # Whatever was raised after a backend's error may only have come from the garbage that it left.
    if not job.failure and not cause and (fault := faults.find(job)):
        with contextlib.suppress(StageError):
            faults.declare(job, *fault)
    if not job.failure and not cause and symptom:
        _find_real_cause(job, scope, symptom)
    if not job.failure:
        who = str(job.members[job.rank])
        cause = cause or raised(error, scope.name, job.rank, who, scope.advice())
        job.fail(scope, cause, BRIEFLY if isinstance(error, KeyboardInterrupt) else None)
    # Interrupted after its vote, a rank can find that the scope has succeeded without it.
    return job.failure or cause or raised(error, scope.name, job.rank, "")


def _find_real_cause(job: Job, scope: Scope, symptom: BaseException) -> None:
    """A broken connection is a victim's error: give the culprit a moment to be found."""
    stack = places.stack_of_traceback(symptom.__traceback__)
    codes = [code for code, _ in stack]
    doing = frames.public_call(codes) or frames.context(codes) or "a collective"
    try:
        with waiting(job, Waiting(doing=doing, place=places.user_place(stack))):
            if not frames.is_timeout(symptom):
                scope.failed.wait(2 * BRIEFLY)
            elif not job.failure:
                limit = frames.timeout_in(symptom) or scope.timeout
                expire(job, scope, f"rank {job.rank} waited {duration(limit)} in {doing}")
    except StageError:
        pass  # the store is gone, and that is the cause


def own_exception(
    job: Job, scope: Scope, error: BaseException, failure: Failure
) -> BaseException | None:
    """What this rank raised of its own accord; None if ``error`` follows from ``failure``."""
    if not isinstance(error, Exception):
        return error
    links = list(_links(scope, error))
    if failure.ranks == (job.rank,):
        for link in chain(error):
            if id(link) == failure.origin:
                return link
    if (cause := _passing_through(scope, error)) is not None:
        return None if isinstance(error, StageError) and cause.token != failure.token else error
    for link in links:
        cause = cause_of(link)
        if frames.is_transport_error(link) or (cause and cause.token == failure.token):
            return None
    # An aborted operation leaves garbage, and the code that read it is not at fault.
    if any(each.groups.is_spoilt for each in job.scopes) and not failure.is_a(type(error)):
        message = (
            "pglife: rank %d raised %s, perhaps on the result of an operation that was aborted."
        )
        logger.warning(message, job.rank, shown(error))
        return None
    return error


def to_raise(scope: Scope, own: BaseException | None, failure: Failure) -> BaseException:
    error = failure.error() if own is None else own
    attrs.evolve(failure, through=scope.key).tag(error)
    return error


def may_retry(
    own: BaseException | None, failure: Failure, retry_on: tuple[type[BaseException], ...]
) -> bool:
    """This rank's vote."""
    if failure.kind in ("lost", "mismatch") or failure.is_a(*_NEVER_RETRIED):
        return False
    is_own = own is not None and not isinstance(own, StageError)
    if is_own and (isinstance(own, _NEVER_RETRIED) or not isinstance(own, retry_on)):
        return False
    return failure.is_a(*retry_on)


def outer_operations(job: Job) -> dict[str, int]:
    return {each.key: each.operations() for scope in job.scopes for each in scope.groups.all}


def fail_unsettled(job: Job, scope: Scope, failure: Failure, before: dict[str, int]) -> None:
    """Fail each outer scope whose groups are left with work that the others will never match."""
    scopes = job.scopes
    lanes = [lane for each in scopes for lane in each.groups.lanes]
    if any(lane.batch is not None and lane.adapter.batches_by_thread for lane in lanes):
        # This thread's later calls would join that batch, on any group, and never run.
        job.fail(scopes[0], failure)
    for outer in scopes:
        if outer is scope and not scope.adopted:
            break
        if not outer.groups.settled(scope.began, before):
            job.fail(outer, failure)
            job.abort(outer.groups)
