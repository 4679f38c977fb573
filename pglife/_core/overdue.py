"""How the ranks agree to obey a SIGTERM that nothing has taken up within ``grace``.

Only a ``lockstep`` step or a stage's entry can stop the job in order. Code that has neither would
outlive the signal for good. But one rank that can still stop, or that is saving, is reason enough
for all to stay. So each rank counts itself in the store while it has no such reason, and they end
once all are counted. A rank that cannot answer is never counted, which errs towards waiting.
"""

import contextlib
import math

from pglife._core import keys, ops
from pglife._core.job import BRIEFLY, Job
from pglife._core.ports import StoreLost


class Overdue:
    """One rank's side of the agreement to obey a SIGTERM. Only the liveness thread uses it."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._key = keys.overdue(job.key)
        self._is_counted = False
        self._excused_at = -math.inf  # when this rank last had a reason to stay
        self.since = math.inf  # when this rank heard of the signal

    def look(self, *, is_saving: bool) -> bool:
        """Return whether the job is to end now. Call this at each turn after a SIGTERM."""
        job = self._job
        now = job.clock.monotonic()
        self.since = min(self.since, now)
        if is_saving or self._can_stop() or job.failure:
            self._excused_at = now
        # A rank that has just saved, or ended a loop, may be about to enter the next stage.
        is_willing = now > max(self.since + job.grace, self._excused_at + 2 * BRIEFLY)
        if not (is_willing or self._is_counted):
            return False
        change = int(is_willing) - int(self._is_counted)
        self._is_counted = is_willing  # A silent store still takes the request when it wakes.
        with contextlib.suppress(StoreLost):
            (count,) = job.store.call(ops.add(self._key, change), within=BRIEFLY / 2)
            return bool(count >= job.size)
        return False

    def _can_stop(self) -> bool:
        job = self._job
        loops = (loop for scope in job.scopes for loop in list(scope.loops))
        return job.has_stopped or any(not loop.left for loop in loops)
