"""The handlers of ``stop_on``, which only take note. The user's own handlers still run."""

import collections
import os
import signal
from collections.abc import Collection, Iterable
from types import FrameType
from typing import Any

from pglife._core.job import Job
from pglife._monitor.signals import is_main_thread

USUAL = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class _Handler:
    def __init__(self, job: Job, previous: Any, alone: collections.Counter[int]) -> None:
        self.job: Job | None = job
        self.previous, self._pid = previous, os.getpid()
        self._alone = alone

    @property
    def has_users(self) -> bool:
        return _is_users(self.previous)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.job and self._pid == os.getpid():
            self.job.ask_to_stop(number)
            if self.has_users:
                self.previous(number, frame)
            elif id(signal.getsignal(number)) == id(self):
                self._alone[number] += 1
        elif callable(self.previous):  # the user has kept this handler, and put it back
            self.previous(number, frame)
        elif self.previous == signal.SIG_DFL and signal.getsignal(number) is self:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


class StopSignals:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._handlers: dict[int, _Handler] = {}
        self._alone = collections.Counter[int]()  # These came with no other handler in place.
        job.user_handles = self._user_handles

    def _user_handles(self, number: int) -> bool:
        found = signal.getsignal(number)
        return found.has_users if isinstance(found, _Handler) else _is_users(found)

    def add(self, numbers: Iterable[int]) -> None:
        """On the main thread. The signals hold until ``close``."""
        for number in {*numbers, *self._handlers}:
            current = signal.getsignal(number)
            # A handler that the user has installed since then is heard through `hear`.
            if number not in self._handlers or current in _DEADLY:
                self._handlers[number] = handler = _Handler(self._job, current, self._alone)
                signal.signal(number, handler)

    def interruptions(self, heard: collections.Counter[int]) -> int:
        """Count those of these signals that may have made the user's code return early."""
        return sum((heard - self._alone)[each] for each in {signal.SIGINT, *self._handlers})

    def hear(self, numbers: Iterable[int]) -> None:
        """From the liveness thread, while the main thread may be in a collective."""
        for number in numbers:
            if number in self._handlers:
                self._job.ask_to_stop(number)

    def fatal(self, heard: Collection[int]) -> int:
        """One of these that would have ended the process but for ``stop_on``, or 0."""
        ours = (n for n, each in list(self._handlers.items()) if signal.getsignal(n) is each)
        return next((n for n in ours if n in heard and self._handlers[n].previous in _DEADLY), 0)

    def survived(self) -> set[int]:
        """The requests to stop that this rank lives through, so that its workers must too."""
        return {*self._handlers, *(n for n in USUAL if callable(signal.getsignal(n)))}

    def close(self) -> None:
        handlers, self._handlers = self._handlers, {}
        for number, handler in handlers.items():
            handler.job, previous = None, handler.previous
            if signal.getsignal(number) is handler and is_main_thread():
                signal.signal(number, previous or signal.SIG_DFL)


_DEADLY = signal.SIG_DFL, signal.default_int_handler


def _is_users(handler: object) -> bool:
    return callable(handler) and handler is not signal.default_int_handler
