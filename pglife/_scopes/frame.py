"""The life of one scope on one rank: entry, body, verdict, teardown.

The block, the decorator, ``group``, the world and the pytest fixture all go through ``Frame``.
"""

import contextlib
import logging
import os
import sys
import threading
import time
from typing import TYPE_CHECKING, Any, NoReturn

from pglife._control import blame, verdict
from pglife._control.failure import Failure
from pglife._control.job import Scope, Waiting
from pglife._control.meeting import waiting
from pglife._control.sentinel import stuck_too_long
from pglife._errors import UsageError
from pglife._scopes import share
from pglife._scopes.options import Request
from pglife._text import duration, one_line, shown
from pglife._torch.adapters.base import Adapter

if TYPE_CHECKING:
    from pglife._scopes.runtime import Runtime

logger = logging.getLogger("pglife")

_LATECOMER = 0.2  # seconds more for a rank that has already made the stage time out


class Frame:
    """Subclasses say what a scope sets up; this says when."""

    def __init__(self, runtime: "Runtime", request: Request, scope: Scope | None) -> None:
        self.runtime, self.request = runtime, request
        self.scope = scope  # None where this rank is not even in the enclosing stage
        self.thread = threading.get_ident()
        self.value: Any = None  # the decorated function's result
        self.undo = contextlib.ExitStack()
        self._outer_operations = blame.outer_operations(runtime.job)
        self._shared: list[str] = []

    def set_up(self, scope: Scope) -> None:
        """Meet the other ranks and make the groups, pushing onto ``undo`` what reverses that."""
        raise NotImplementedError

    def release_wrappers(self) -> None:
        raise NotImplementedError

    def leave(self, scope: Scope, *, settled: bool) -> None:
        job = self.runtime.job
        verdict.leave(job, job.scopes[-2], scope, settled=settled, shared=self._shared)

    def open(self, retry: bool = False) -> bool:
        """Returns False where the entry failed and every rank voted to ``retry``."""
        self.runtime.frames.append(self)
        if (scope := self.scope) is None:
            return True
        scope.ambient = id(sys.exc_info()[1])
        self.runtime.job.push(scope)
        try:
            self.set_up(scope)
        except BaseException as error:
            if self.close(error, retry):
                return False
            raise
        return True

    def close(self, error: BaseException | None, retry: bool = False) -> bool:
        """End the scope after its body, which raised ``error`` or not.

        Returns whether to run it again. Raises if this rank should raise anything but ``error``.
        """
        if self.runtime.pid != os.getpid():
            return False  # a forked child is leaving its parent's `with` block
        self.runtime.unwind_to(self, error)
        outcome: BaseException | None = None
        try:
            if (scope := self.scope) is None:
                return False
            if not blame.is_success(error):
                outcome = error
            else:
                try:
                    last = self._finish(scope)
                except BaseException as late:
                    outcome = late
                else:
                    self._succeed(scope, last)
                    return False
            assert outcome is not None
            outcome = self._fail(scope, outcome, retry)
            if outcome is not None and outcome is not error:
                _raise_as_it_is(outcome)
            return outcome is None
        finally:
            del outcome, error  # a cycle through this frame would keep the stage's tensors
            self.runtime.frames.remove(self)
            self.closed()

    def closed(self) -> None:
        """The very last step."""

    def _finish(self, scope: Scope) -> int:
        job = self.runtime.job
        job.check()
        self._drain(scope)
        if advice := scope.advice():
            raise UsageError(advice)
        self.release_wrappers()
        if self.request.share and scope.members[:1] == (job.rank,) and len(scope.ranks) > 1:
            self._shared = share.publish(job, scope, self.value)
        return verdict.vote(job, scope, timed=self.is_timed())

    def _drain(self, scope: Scope) -> None:
        job, lanes = self.runtime.job, scope.groups.lanes
        for operation in (each for lane in lanes if not lane.queued for each in lane.unfinished()):
            if (work := operation.work) is not None:
                work.wait()
        # Work on a device has only been queued, and may yet fail.
        owned = self.runtime.innermost_stage().stage.devices if scope.members else ()
        used = (lane.device for lane in lanes if lane.device and lane.connections)
        for device in dict.fromkeys([*owned, *used]):
            if device.type != "cpu":
                with waiting(job, Waiting(doing="waiting for the GPU", drains=True)):
                    Adapter.drain(device)
        job.check_devices()

    def is_timed(self) -> bool:
        return True

    def _succeed(self, scope: Scope, last: int) -> None:
        job, data = self.runtime.job, None
        try:
            self._tear_down(scope)
            if self.request.share and not self._shared and len(scope.ranks) > 1:
                data, self._shared = share.fetch(job, scope)
        finally:
            self._record(scope, f"finished in {{}}; rank {last} was the slowest")
            self.leave(scope, settled=True)
        if data is not None:
            self.value = share.unpack(data)

    def _fail(self, scope: Scope, error: BaseException, retry: bool) -> BaseException | None:
        """Returns what to raise, or None to run the stage again."""
        job, settled = self.runtime.job, False
        try:
            try:
                failure = blame.declare(job, scope, error)
                blame.fail_unsettled(job, scope, failure, self._outer_operations)
            finally:
                self._tear_down(scope)
            own = blame.own_exception(job, scope, error, failure)
            retry = retry and blame.may_retry(own, failure, self.request.retry_on)
            # A launcher kills every rank once one exits, so all wait for one that is at work.
            # After a timeout, that wait is left to the world's end.
            hurried = failure.kind == "timeout" and not retry and scope is not job.scopes[0]
            self._record(scope, "failed after {}", failure)
            settled, retry = verdict.acknowledge(
                job, scope, retry=retry, within=_LATECOMER if hurried else job.grace
            )
            if retry:
                self._log_retry(scope, failure)
                return None
            if (outermost := job.failure or failure).token != failure.token:
                own = blame.own_exception(job, scope, error, outermost)
            job.told = outermost.token
            return blame.to_raise(scope, own, outermost)
        finally:
            self.leave(scope, settled=settled)

    def _tear_down(self, scope: Scope) -> None:
        job = self.runtime.job
        scope.in_body, scope.expires = False, float("inf")
        with job.lock:  # another thread may be halfway through stopping the scope
            if scope.failed.is_set() and not scope.adopted:
                job.abort(scope.groups)
        if not scope.groups.await_abort(job.grace) and job.failure:
            stuck_too_long(job, job.failure, "the teardown of an aborted group")
        with self.undo:
            self.release_wrappers()
        scope.groups.await_abort(job.grace)  # one that an outer failure has just begun

    def _record(self, scope: Scope, outcome: str, failure: Failure | None = None) -> None:
        if not scope.is_stage:
            return
        if self.runtime.job.rank == scope.ranks[0] and logger.isEnabledFor(logging.INFO):
            seconds = duration(time.monotonic() - scope.began)
            logger.info("pglife: stage %s %s", shown(scope.name), outcome.format(seconds))
        if timeline := self.runtime.timeline:
            if failure:
                name = type(failure.error()).__name__
                timeline.mark("failure", name, cause=failure.headline, ranks=failure.ranks)
            timeline.span(
                "stage",
                scope.name,
                scope.began,
                attempt=scope.attempt,
                member=bool(scope.members),
                part=scope.part_name and one_line(scope.part_name),
                failed=failure is not None,
            )
            timeline.flush()

    def _log_retry(self, scope: Scope, failure: Failure) -> None:
        if self.runtime.job.rank == scope.ranks[0]:
            attempts = self.request.retries + 1
            message = "pglife: %s; starting attempt %d of %d."
            logger.warning(message, failure.headline, scope.attempt + 1, attempts)


def _raise_as_it_is(error: BaseException) -> NoReturn:
    """Raise without chaining on the torch error that it replaces."""
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
        del error
