"""The abort of one backend, which runs on a thread of its own because it can hang."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from pglife._os.alarm import Alarm
from pglife._os.threads import Thread, in_background
from pglife._timing import timing
from pglife._torch.following.lanes import FollowedGroup, Lane

logger = logging.getLogger("pglife")


class Abort:
    """A requested abort of one lane. It is held until ``start``, which any thread may call."""

    def __init__(self, group: FollowedGroup, lane: Lane, cause: str, grace: float) -> None:
        self.lane = lane
        self.requested_at = time.monotonic()
        # If a shutdown has claimed the lane, all that is left is to tell the other members so.
        self._is_needed = lane.claim_end()
        self._grace = grace
        self._before = group.before_abort
        self._is_adopted = group.is_adopted
        # The abort holds the objects itself, since the group may be released meanwhile.
        self._group: Any = group.group
        self._backend: Any = lane.backend
        self._lock = threading.RLock()
        self._alarm: Alarm | None = None
        self._thread: Thread | None = None
        self.is_held = True
        # A graph that captured the group holds its abort up until the stage ends.
        if self._is_needed and lane.queued and not lane.was_captured:
            seconds = lane.timeout + grace
            self._alarm = Alarm(seconds, f"{lane.stuck('the abort of', seconds)} Before: {cause}")

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self) -> None:
        """Start the abort on its thread, unless it has started or is not needed."""
        with self._lock:
            if self.is_held and self._is_needed:
                self.reprieve()
                self._thread = start_steps(self._before, self._abort)
            elif self.is_held:
                self._group = self._backend = None
            self.is_held = False

    def join(self, seconds: float) -> None:
        if self._thread is not None:
            self._thread.join(max(0, seconds))

    def reprieve(self) -> None:
        """Restart the alarm that ends the process if the abort hangs."""
        if self._alarm is not None:
            self._alarm.restart()

    def _abort(self) -> None:
        lane = self.lane
        group, self._group = self._group, None
        backend, self._backend = self._backend, None
        with self._alarm or contextlib.nullcontext():
            if lane.device is not None:
                lane.adapter.bind(lane.device)
            # After an interruption, the abort would no longer wait for the group's graphs to go.
            if lane.queued and (lane.callers or not lane.was_captured):
                self._interrupt(backend)
            lane.adapter.abort(group, backend, lane.device)
        lane.is_over = True

    def _interrupt(self, backend: Any) -> None:
        lane = self.lane
        # A call frees the communicator at an error, and so may the watchdog of an adopted group.
        may_free_itself = bool(lane.callers) or lane.waits_block or self._is_adopted
        if lane.adapter.interrupt(backend, may_free_itself=may_free_itself):
            self._await_callers()

    def _await_callers(self) -> None:
        """Wait for the threads inside the backend to leave it.

        A call that fails may free the communicator itself, so it must leave before the abort.
        """
        deadline = time.monotonic() + self._grace / 2
        while self.lane.callers and time.monotonic() < deadline:
            time.sleep(timing.poll / 5)


def start_steps(*steps: Callable[[], None]) -> Thread | None:
    """Run the steps of an abort on a new thread. One that raises does not stop the rest."""

    def run() -> None:
        for step in steps:
            try:
                step()
            except Exception:
                logger.exception("pglife: aborting a process group failed.")

    return in_background("abort", run)
