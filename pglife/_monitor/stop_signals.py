"""The signal handlers of ``stop_on``.

They only note that a stop was asked for, and the user's own handlers still run.
"""

import collections
import faulthandler
import os
import signal
from collections.abc import Collection, Iterable
from types import FrameType
from typing import Any

from pglife._core.job import Job
from pglife._os import handlers
from pglife._os.signals import Action
from pglife._os.threads import is_main_thread

USUAL = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_DEADLY = signal.SIG_DFL, signal.default_int_handler


class _Handler:
    """The handler of one signal, installed from its construction until ``remove``."""

    def __init__(self, job: Job, number: int, unshared: collections.Counter[int]) -> None:
        self._job: Job | None = job
        self.number = number
        self._unshared = unshared
        self._pid = os.getpid()
        self.previous: Any = signal.getsignal(number)
        self._previous_action = Action.of(number)
        signal.signal(number, self)
        self._own_action = Action.of(number)

    @property
    def wraps_a_users_handler(self) -> bool:
        return _is_users(self.previous)

    @property
    def hides_a_native_one(self) -> bool:
        """Return whether this has replaced a handler in C, which nearly always dumps stacks."""
        return self._previous_action.address not in (0, 1, self._own_action.address)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._job and self._pid == os.getpid():
            self._job.ask_to_stop(number)
            if self.wraps_a_users_handler:
                handlers.call(self.previous, number, frame)
            elif id(signal.getsignal(number)) == id(self):
                self._unshared[number] += 1
        elif callable(self.previous):  # The user has held on to this handler, and put it back.
            handlers.call(self.previous, number, frame)
        elif self.previous == signal.SIG_DFL and signal.getsignal(number) is self:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def remove(self) -> None:
        """Put the previous handler back if possible, and otherwise only pass signals on to it."""
        self._job = None
        current: object = signal.getsignal(self.number)
        if current is self and is_main_thread():
            # A handler in C that was installed since this one stays.
            action = Action.of(self.number)
            if action.address == self._own_action.address:
                action = self._previous_action
            signal.signal(self.number, self.previous or signal.SIG_DFL)
            action.apply_to(self.number)


class StopSignals:
    """The handlers that a world has installed for ``stop_on``."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._handlers: dict[int, _Handler] = {}
        # This counts the signals that came with no other handler in place.
        self._unshared = collections.Counter[int]()
        job.user_handles = self._user_handles

    def _user_handles(self, number: int) -> bool:
        """Return whether a handler of the user's runs for this signal, alone or behind pglife's."""
        found = signal.getsignal(number)
        return found.wraps_a_users_handler if isinstance(found, _Handler) else _is_users(found)

    def add(self, numbers: Iterable[int], *, are_defaults: bool) -> None:
        """Take these signals until ``close``. This runs on the main thread."""
        if are_defaults:  # A script that has a use for SIGUSR1 or SIGUSR2 does not mean a stop.
            numbers = [n for n in numbers if n == signal.SIGTERM or not Action.of(n).address]
        for number in {*numbers, *self._handlers}:
            # A handler that the user has installed since then is heard through `hear`.
            if number not in self._handlers or signal.getsignal(number) in _DEADLY:
                self._handlers[number] = _Handler(self._job, number, self._unshared)

    def renew(self) -> None:
        """Take back a signal that was reset to its default, as asyncio does when a loop closes."""
        if self._handlers and is_main_thread():
            self.add((), are_defaults=False)

    def takes(self, number: int) -> bool:
        """Return whether this signal asks the job to stop."""
        return number in self._handlers

    def interruptions(self, heard: collections.Counter[int]) -> int:
        """Count those of these signals that may have made the user's code return early."""
        return sum((heard - self._unshared)[each] for each in {signal.SIGINT, *self._handlers})

    def hear(self, numbers: Iterable[int]) -> None:
        """Ask for a stop for each of these signals that is handled here.

        This runs on the liveness thread, since the main thread may be in a collective.
        """
        for handler in filter(None, map(self._handlers.get, numbers)):
            self._job.ask_to_stop(handler.number)
            if handler.hides_a_native_one:
                faulthandler.dump_traceback(file=2)

    def fatal(self, heard: Collection[int]) -> int:
        """Return a signal in ``heard`` that would be fatal without ``stop_on``, or 0."""
        for number, handler in list(self._handlers.items()):
            is_installed = signal.getsignal(number) is handler
            if is_installed and number in heard and handler.previous in _DEADLY:
                return number
        return 0

    def survived(self) -> set[int]:
        """Return the requests to stop that this rank lives through, as its workers must."""
        return {*self._handlers, *(n for n in USUAL if callable(signal.getsignal(n)))}

    def close(self) -> None:
        handlers = self._handlers
        self._handlers = {}
        for handler in handlers.values():
            handler.remove()


def _is_users(handler: object) -> bool:
    return callable(handler) and handler is not signal.default_int_handler
