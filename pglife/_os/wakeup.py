"""Hearing of a signal at once, while the main thread is in a collective and cannot run handlers."""

import collections
import contextlib
import os
import signal
import socket
import threading

from pglife._os.threads import is_main_thread


class Wakeup:
    """Takes Python's wake-up descriptor, and passes signals on to its owner, such as asyncio."""

    def __init__(self) -> None:
        self.reader, self._writer = socket.socketpair()
        self.reader.setblocking(False)
        self._writer.setblocking(False)
        self._previous: int | None = None
        self._counts = collections.Counter[int]()
        self._lock = threading.RLock()
        self._identity: tuple[int, int] | None = None

    def install(self) -> None:
        """Safe to repeat: an event loop that has come and gone leaves the descriptor unset."""
        if is_main_thread():
            previous = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
            if previous != self._writer.fileno():
                self._previous, self._identity = previous, _identity(previous)

    def poke(self) -> None:
        with contextlib.suppress(OSError):
            self._writer.send(b"\0")

    def read(self) -> bytes:
        """The numbers of the signals that have come."""
        try:
            with self._lock:
                numbers = self.reader.recv(4096).replace(b"\0", b"")
                self._counts.update(numbers)
        except BlockingIOError:
            return b""
        if numbers and (previous := self._still_open()) >= 0:
            with contextlib.suppress(OSError):
                os.write(previous, numbers)
        return numbers

    def counts(self) -> collections.Counter[int]:
        """Return how often each signal has come, with those that have yet to be read."""
        unread = b""
        with self._lock:
            with contextlib.suppress(OSError):
                unread = self.reader.recv(4096, socket.MSG_PEEK)
            return self._counts + collections.Counter(unread)

    def _still_open(self) -> int:
        """The previous descriptor, unless its number has since gone to some other file."""
        if self._previous is None or self._identity is None:
            return -1
        return self._previous if _identity(self._previous) == self._identity else -1

    def close(self) -> None:
        if self._previous is not None:
            try:
                current = signal.set_wakeup_fd(self._still_open())
            except ValueError:
                _kept.append(self)  # only the main thread can unset it, so it must stay open
                return
            if current != self._writer.fileno():
                signal.set_wakeup_fd(current)
        self.reader.close()
        self._writer.close()


_kept: list[Wakeup] = []


def _identity(descriptor: int) -> tuple[int, int] | None:
    try:
        found = os.fstat(descriptor)
    except OSError:
        return None
    return found.st_dev, found.st_ino
