"""Obeys a SIGTERM that ``stop_on`` has caught, and that no step or stage has then taken up.

The ranks agree on the moment through ``_core/overdue.py``. This module ends the process.
"""

import contextlib
import signal
import threading
import time
from collections.abc import Collection

from pglife._core.job import Job
from pglife._core.overdue import Overdue
from pglife._core.scope import Phase
from pglife._diagnostics import places
from pglife._monitor.launcher import is_saving
from pglife._os import stacks, threads
from pglife._text import duration
from pglife._timing import timing

EXIT_CODE = 128 + signal.SIGTERM


class Sigterm:
    """Follows one rank's SIGTERM, from its arrival to an orderly stop or to the exit."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._overdue = Overdue(job)
        self._has_come = False
        self._came_between_stages = False

    @property
    def is_pending(self) -> bool:
        """Return whether the process lives only because pglife has caught the signal."""
        job = self._job
        has_come = job.stop_signal and (self._has_come or job.stop_signal == signal.SIGTERM)
        return bool(has_come) and not (job.has_stopped or job.user_handles(signal.SIGTERM))

    @property
    def decides_the_exit(self) -> bool:
        """Return whether the signal found no stage to finish, so the job has not ended well."""
        return self._came_between_stages

    def look(self, signals: Collection[int]) -> None:
        """The liveness thread calls this at each turn, with the signals that have just come."""
        job = self._job
        if signal.SIGTERM in signals and not self._has_come:
            self._has_come = True
            self._came_between_stages = self.is_pending and len(job.stack) == 1
        if self.is_pending and self._overdue.look(is_saving=self._is_saving()):
            if job.rank == 0:  # The others have yet to read the count from its store.
                time.sleep(4 * timing.overdue_look)
            self._end()

    def _is_saving(self) -> bool:
        """Return whether the rank is saving.

        A rank that has finished a stage with ``resume`` may be taking or writing its record.
        """
        job = self._job
        is_waiting = bool(job.waits)
        is_recording = any(
            each.record_store and each.phase is Phase.DRAINING for each in job.scopes
        )
        return is_saving() or (is_recording and not is_waiting)

    def outlive_the_world(self) -> None:
        """Go on timing a pending signal as the world closes, or the script could run for hours."""
        if not self.is_pending:
            self._came_between_stages = False
        if self.is_pending and not self._job.failure:
            with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread as it exits.
                threads.Thread("sigterm", self._end_in_time, is_listed=False)

    def _end_in_time(self) -> None:
        """End the process once ``grace`` has passed since the signal, and no thread is saving."""
        now = time.monotonic()
        time.sleep(max(0, min(self._overdue.since, now) + self._job.grace - now))
        while is_saving():
            time.sleep(timing.overdue_look)
        self._end()

    def _end(self) -> None:
        job = self._job
        thread = next((each.thread for each in job.scopes[-1:]), threading.main_thread().ident)
        place, source = places.user_place(stacks.stack(thread or 0))
        where = f" It was at {place}  {source}" if place else ""
        job.threads.end_process(
            f"pglife: rank {job.rank} exits, because the job got SIGTERM and has come to no "
            f"lockstep step or stage within {duration(job.grace)}.{where}",
            EXIT_CODE,
        )
