"""Ends a rank whose device is stuck while none of pglife's threads can run.

A sync may block while it holds the GIL. So at each turn the liveness thread puts off a timer that
needs no Python, and the timer fires only once that thread has stopped doing so.
"""

import os
import threading

from pglife._core.job import Job
from pglife._os.device_timer import DeviceTimer
from pglife._text import duration
from pglife._timing import timing
from pglife._torch.aborts.draining import devices_of
from pglife._torch.following.graphs import is_capturing
from pglife._torch.following.lanes import Lane
from pglife._torch.group_set import groups_of


class LastResort:
    """Feeds the ``DeviceTimer`` with the timeout of the lanes that are in use."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._timer = DeviceTimer(job.grace / 2)
        # The lanes that have had work since the innermost stage began. Their timeouts count.
        self._used: dict[Lane, None] = {}
        self._counts: dict[Lane, int] = {}  # each lane's operations, when it was last seen

    def cover(self, lane: Lane) -> None:
        """Have the timer watch this lane.

        Call this before a launch, since afterwards the thread may block with the GIL held.
        """
        if lane not in self._used and lane.device is not None:
            with self._lock:
                self._used[lane] = None
                self.feed()

    def begin_stage(self) -> None:
        """Forget which lanes were in use, so that only the new stage's timeouts count."""
        with self._lock:
            self._counts = self._count_operations()
            self._used = {}

    def feed(self) -> None:
        """Put the timer off, or pause it if no device has work to be stuck in."""
        job = self._job
        with self._lock:
            counts = self._count_operations()
            # C++ launches some operations where no hook sees them.
            moved = [lane for lane, count in counts.items() if count != self._counts.get(lane, 0)]
            lanes = [lane for lane in (*self._used, *moved) if lane in counts and not lane.is_over]
            self._used = dict.fromkeys(lanes)
            self._counts = counts
            adapters = {lane.device: lane.adapter for lane in lanes}
            calls = [
                call
                for device in devices_of(lanes)
                for call in adapters[device].native_synchronize(device)
            ]
            if not calls or is_capturing():  # A synchronize would spoil the capture.
                self._timer.pause()
                return
            reason = f"pglife: rank {job.rank} is ended, because its device is stuck"
            if failure := job.failure:
                seconds = job.grace / 2
                error = failure.error()
                reason = f"pglife.{type(error).__name__}: {error}"[:6000] + f"\n{reason}"
            else:
                seconds = max(lane.timeout for lane in lanes)
                reason += f" after the timeout of {duration(seconds)}"
            reason += " and pglife's threads cannot run. A sync may be holding the GIL."
            self._timer.feed(seconds + timing.liveness_tick, calls, reason)

    def _count_operations(self) -> dict[Lane, int]:
        lanes = (lane for scope in self._job.scopes for lane in groups_of(scope).lanes)
        return {lane: lane.operations() for lane in lanes if lane.queued and lane.device}

    def close(self) -> None:
        if os.getpid() == self._pid:  # A forked child has no timers.
            with self._lock:
                self._timer.close()
                self._used = {}
                self._counts = {}
