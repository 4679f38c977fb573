"""Notices a signal at once, even while the main thread is in a collective and runs no handlers."""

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
        left_open = _left_open.pop(os.getpid(), None)
        self.reader, self._writer = left_open or socket.socketpair()
        self.reader.setblocking(False)
        self._writer.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            self.reader.recv(1 << 20)  # This drops the signals that came between two worlds.
        self._previous: int | None = None
        self._counts = collections.Counter[int]()
        self._lock = threading.RLock()
        self._previous_identity: tuple[int, int] | None = None

    def install(self) -> None:
        """Take the wake-up descriptor, if this is the main thread.

        This is safe to repeat, which is needed because an event loop that has come and gone leaves
        the descriptor unset.
        """
        if is_main_thread():
            previous = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
            if previous != self._writer.fileno():
                self._previous = previous
                self._previous_identity = _file_identity(previous)
            elif self._previous is None:  # Someone has put back what an earlier world left open.
                self._previous = -1

    def poke(self) -> None:
        """Make ``reader`` readable without a signal, to wake the thread that waits for it."""
        with contextlib.suppress(OSError):
            self._writer.send(b"\0")

    def read(self) -> bytes:
        """Return the numbers of the signals that have come, and pass them on to the owner."""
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
        """Return the previous descriptor, or -1 if its number has since gone to another file."""
        if self._previous is None or self._previous_identity is None:
            return -1
        return self._previous if _file_identity(self._previous) == self._previous_identity else -1

    def close(self) -> None:
        """Give the wake-up descriptor back, and close the sockets unless they may yet be used."""
        if self._previous is None or self._give_back():
            self.reader.close()
            self._writer.close()
        else:
            _left_open[os.getpid()] = self.reader, self._writer

    def _give_back(self) -> bool:
        """Put the previous descriptor back, and return whether this one is safe to close."""
        try:
            current = signal.set_wakeup_fd(self._still_open())
        except ValueError:  # Only the main thread can unset the descriptor.
            return False
        if current == self._writer.fileno():
            return True
        # Whoever has taken the descriptor since may have saved this one, to put it back later.
        signal.set_wakeup_fd(current)
        return current == -1  # An event loop that has closed leaves none set, and holds none.


# By process, these are the sockets that had to stay open. The next world takes them over.
_left_open: dict[int, tuple[socket.socket, socket.socket]] = {}


def _file_identity(descriptor: int) -> tuple[int, int] | None:
    """Return the device and inode of an open file, or None if the descriptor is closed."""
    try:
        found = os.fstat(descriptor)
    except OSError:
        return None
    return found.st_dev, found.st_ino
