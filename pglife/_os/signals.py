"""What the kernel does with a signal, of which Python knows only what it has set itself.

``faulthandler.register`` and C libraries install handlers that ``signal.getsignal`` does not show,
and that ``signal.signal`` would destroy.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import faulthandler
import functools
import os
import signal
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from pglife._os.native_calls import libc

# These are Python's own, whatever has been put in their place since.
set_handler: Callable[[int, object], Any] = _signal.signal
get_handler: Callable[[int], Any] = _signal.getsignal
ALL = sorted(map(int, signal.valid_signals()))


class Action(NamedTuple):
    """A ``struct sigaction``, which begins with the address of the handler."""

    data: bytes

    @staticmethod
    def of(number: int) -> "Action":
        """Return the kernel's present action for a signal."""
        return _exchange(number, None)

    @property
    def address(self) -> int:
        """The handler's address, which is 0 for the default action and 1 for none."""
        return ctypes.c_size_t.from_buffer_copy(self.data).value

    def apply_to(self, number: int) -> "Action":
        """Make this the signal's action, and return the one that it had until that instant."""
        return _exchange(number, self.data)


def _exchange(number: int, data: bytes | None) -> Action:
    before = ctypes.create_string_buffer(256)
    libc().sigaction(int(number), data, before)
    return Action(before.raw)


class StackOnSignal:
    """Has faulthandler write a stack to a descriptor whenever a signal comes.

    Unlike a handler in Python, any thread can set this up, and it runs while the main thread is
    blocked. The signal then takes its earlier action. Nothing is written if the kernel gives the
    signal to a thread that is not Python's.
    """

    def __init__(self, number: int, descriptor: int) -> None:
        faulthandler.register(number, descriptor, all_threads=False, chain=True)
        self._number = number
        self._address = Action.of(number).address

    @property
    def is_in_force(self) -> bool:
        """Return whether no other handler has taken this one's place."""
        return Action.of(self._number).address == self._address

    def remove(self) -> None:
        """Give the signal its earlier action back, unless the script has since set another."""
        current = Action.of(self._number)
        faulthandler.unregister(self._number)
        if current.address != self._address:
            current.apply_to(self._number)


def swap_handler(number: int, handler: object) -> None:
    """Change the function that Python calls for a signal, and leave the kernel's action alone."""
    action = Action.of(number)
    try:
        set_handler(number, handler)
    finally:
        action.apply_to(number)


class _Forks:
    """Holds signals back across a fork, until the child has let go of its parent's job.

    A child that was signalled sooner would run its parent's handlers, and tell its parent's
    liveness thread that the signal had come there.
    """

    def __init__(self) -> None:
        self._in_child: list[Callable[[], None]] = []
        self._blocked: set[int] = set()
        self._lock = threading.Lock()

    def in_child(self, call: Callable[[], None]) -> None:
        """Call this in each forked child, before any signal reaches it."""
        with self._lock:
            if not self._in_child:
                # This one is no Python function, so a handler that raises cannot cut it short.
                unblock = functools.partial(
                    _signal.pthread_sigmask, signal.SIG_UNBLOCK, self._blocked
                )
                os.register_at_fork(
                    before=self._block, after_in_parent=unblock, after_in_child=self._begin_child
                )
            self._in_child.append(call)

    def _block(self) -> None:
        """Block each signal that has a Python handler, and note which were not blocked before."""
        self._blocked.clear()
        handled = {number for number in ALL if callable(get_handler(number))}
        self._blocked.update(handled - _signal.pthread_sigmask(signal.SIG_BLOCK, ()))
        _signal.pthread_sigmask(signal.SIG_BLOCK, self._blocked)

    def _begin_child(self) -> None:
        try:
            for call in self._in_child:
                call()
        finally:
            _signal.pthread_sigmask(signal.SIG_UNBLOCK, self._blocked)


in_forked_child = _Forks().in_child
