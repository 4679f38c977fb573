"""Sees that a lost rank is reported before the launcher ends the survivors.

torchrun sends them SIGTERM within 0.1 s of a death, which is often sooner than a report is made.
"""

import contextlib
import math
import os
import sys
import time

from pglife._core.job import Job
from pglife._os.sigterm_hold import SigtermHold
from pglife._timing import timing


class LossReport:
    """Holds a SIGTERM from a loss until its report is out. Only the liveness thread uses this."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._hold = SigtermHold()
        self._until = -math.inf

    def begin(self) -> None:
        """Hold the signal. Call this first when a lifeline has closed."""
        self._hold.begin()
        self._until = time.monotonic() + timing.culprit_exit

    def look(self) -> None:
        """End the hold if it has served. A protected world only has to store its report."""
        job = self._job
        is_unreported = job.failure and (job.policy.leaves_together or job.history.is_busy())
        if self._hold.has_come or not is_unreported or time.monotonic() > self._until:
            self.end()

    def end(self) -> None:
        """End the hold. If the signal has come, first print what the stage would have raised."""
        job = self._job
        failure = job.failure
        is_ours = failure and failure.reporter == job.rank and job.policy.leaves_together
        # Python sets `last_value` as it prints the exception that ends the process.
        if failure and is_ours and self._hold.has_come and not hasattr(sys, "last_value"):
            error = failure.error()
            with contextlib.suppress(OSError):
                text = f"pglife.{type(error).__name__}: {error}\n{job.history.pointer(failure)}\n"
                os.write(2, text.encode(errors="backslashreplace"))
        if self._hold.is_on and failure:
            job.history.flush()
        self._hold.end()

    def disown(self) -> None:
        """Drop the hold in a forked child, whose signals are its own."""
        self._hold.end(deliver=False)
