"""A thread for tasks that may hang, such as a write to a dead file server or a user's handler."""

import contextlib
import logging
import math
import queue
import threading
import time
from collections.abc import Callable

from pglife._os import threads
from pglife._timing import timing

logger = logging.getLogger("pglife")

Task = Callable[[], object]
_MOST_WAITING = 1000  # While a task hangs, any beyond so many are dropped.


class Worker:
    """Runs tasks in order. Its thread lasts from ``start`` or the first task until ``finish``."""

    def __init__(self, name: str, tick: Task = lambda: None) -> None:
        """``tick`` runs regularly between the tasks."""
        self._name = name
        self._tick = tick
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._thread: threads.Thread | None = None
        self._busy_since = math.inf

    def start(self) -> None:
        with self._lock, contextlib.suppress(RuntimeError):  # No thread can be started.
            if not (self._thread and self._thread.is_alive()):
                self._thread = threads.Thread(self._name, self._run, is_listed=False)

    def put(self, task: Task) -> None:
        """Have the task run. This never blocks, and any thread may call it."""
        if self._tasks.qsize() < _MOST_WAITING:
            self._tasks.put(task)
            self.start()

    @property
    def is_busy(self) -> bool:
        """Whether a task is waiting or running, unless it seems to hang."""
        if self._busy_since == math.inf:
            return not self._tasks.empty()
        return time.monotonic() < self._busy_since + timing.history_task

    def finish(self) -> None:
        """Wait for the tasks and for the thread's end, but not for a task that seems to hang."""
        if not self._tasks.empty():
            self.start()
        thread = self._thread
        if not (thread and thread.is_alive()):
            self._run_here()
            return
        self._tasks.put(None)
        deadline = time.monotonic() + 2 * timing.history_task
        while thread.is_alive():
            if time.monotonic() > min(deadline, self._busy_since + timing.history_task):
                return
            thread.join(timing.poll)

    def _run_here(self) -> None:
        """Run what waits on this thread, since Python 3.12 starts none in an exit handler."""
        with contextlib.suppress(queue.Empty):
            for _ in range(_MOST_WAITING):
                if task := self._tasks.get_nowait():
                    self._do(task)

    def _run(self) -> None:
        next_tick = time.monotonic() + timing.history_tick
        while True:
            try:
                task = self._tasks.get(timeout=max(0, next_tick - time.monotonic()))
            except queue.Empty:
                task = self._tick
                next_tick = time.monotonic() + timing.history_tick
            if task:
                self._do(task)
            elif self._tasks.empty():
                return
            else:  # More tasks have come since `finish` was called.
                self._tasks.put(None)
            del task

    def _do(self, task: Task) -> None:
        self._busy_since = time.monotonic()
        try:
            task()
        except Exception:
            logger.exception("pglife: a part of the job's history is lost.")
        self._busy_since = math.inf
        threads.stay_unlisted()
