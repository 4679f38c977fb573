"""What threads wait for while it is unknown which tensors an abort has changed."""

import math
import threading
import time

from pglife._core.job import BRIEFLY, Job
from pglife._core.life import stuck_too_long
from pglife._diagnostics.failure import Failure
from pglife._timing import timing


class Verdict:
    """Says when it is known which tensors have changed. Marks hold it, so it holds no tensor."""

    def __init__(self, job: Job, cause: Failure) -> None:
        self._job: Job | None = job
        self._cause = cause
        self._done = threading.Event()
        self.aborted_at = math.inf

    @property
    def is_in(self) -> bool:
        return self._done.is_set()

    def give(self) -> None:
        self._done.set()
        self._job = None

    def wait(self) -> None:
        """Ends the process if the device stays stuck in spite of the abort."""
        while not self._done.wait(timing.poll) and (job := self._job):
            if time.monotonic() > self.aborted_at + job.grace + BRIEFLY:
                stuck_too_long(job, self._cause, "the teardown of an aborted group")
