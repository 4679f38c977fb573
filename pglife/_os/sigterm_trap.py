"""Lets a stuck process say one thing before a SIGTERM ends it, where nothing handles that signal.

A handler in Python would not do. It runs only once the main thread has come back, and only that
thread can install it. So faulthandler, which is C, gets the signal, and is told to pass it on to
the default action. It first writes a stack to a socket that has room for only one write. That
wakes a thread here, and holds the main thread, which thus runs no more of the script. If no Python
thread can run, a native one shuts the socket after a moment, and the process dies all the same.
"""

import collections
import contextlib
import ctypes
import os
import select
import signal
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable

from pglife._os.alarm import KernelTimer
from pglife._os.native_calls import NativeCall, NativeCalls, libc
from pglife._os.signals import Action, StackOnSignal
from pglife._os.threads import Thread
from pglife._timing import timing

_lock = threading.RLock()
_installed: list["_Trap"] = []  # at most one
# A native thread still uses the memory of its calls for an instant after the last of them.
_retired: collections.deque[object] = collections.deque(maxlen=4)


def install(speak: Callable[[], None]) -> None:
    """Have ``speak`` called on another thread, before a SIGTERM kills the process.

    This does nothing if the signal is handled or ignored, or if the trap is already there.
    """
    with _lock, contextlib.suppress(OSError, RuntimeError):
        if sys.platform == "linux" and not _installed and not Action.of(signal.SIGTERM).address:
            _installed.append(_Trap(speak))


def remove() -> None:
    """Give SIGTERM its default action back, unless the script has since set another."""
    if _installed:
        with _lock:
            while _installed:
                _installed.pop().close()


os.register_at_fork(before=remove)  # A child's SIGTERM is its own.


class _Trap:
    """The sockets, the two threads and the registration with faulthandler."""

    def __init__(self, speak: Callable[[], None]) -> None:
        self._speak = speak
        self._is_closing = False
        self._reader, self._writer = _nearly_full_pair()
        self._for_python = _watch(self._reader)
        self._for_native = _watch(self._reader)
        self._has_native_ended = ctypes.c_char(b"\0")
        self._timer = self._start_native_thread()
        self._handler = StackOnSignal(signal.SIGTERM, self._writer.fileno())
        try:
            self._thread = Thread("trap", self._run, is_listed=False)
        except RuntimeError:
            self._handler.remove()
            self._reader.shutdown(socket.SHUT_RDWR)
            self._reader.detach()
            raise

    def _start_native_thread(self) -> KernelTimer:
        """Start the thread that waits for the signal, then for a moment, and shuts the socket."""
        reader = self._reader.fileno()
        watch = self._for_native.fileno()
        # Each of these is a `struct pollfd`. With no events, `poll` returns only at a shutdown.
        written = ctypes.create_string_buffer(struct.pack("ihh", watch, select.POLLIN, 0))
        shut = ctypes.create_string_buffer(struct.pack("ihh", reader, 0, 0))
        calls = _without_signals(
            [
                (libc().poll, ctypes.addressof(written), 1, -1),
                (libc().poll, ctypes.addressof(shut), 1, int(1000 * timing.last_word)),
                (libc().shutdown, reader, socket.SHUT_RDWR),
                (libc().memset, ctypes.addressof(self._has_native_ended), 1, 1),
            ]
        )
        _retired.append((written, shut, calls, self._has_native_ended))
        timer = KernelTimer.calling(libc().setcontext, calls.first)
        timer.set(0.001)
        return timer

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # The handler would hold it.
        if not self._await_signal():
            return
        try:
            self._speak()
        finally:
            self._handler.remove()
            os.kill(os.getpid(), signal.SIGTERM)

    def _await_signal(self) -> bool:
        """Return True once the signal has come, and False once the trap is closed."""
        while not self._is_closing:
            if self._for_python.poll(timing.signal_tick):
                return not self._is_closing
            # The kernel leaves the signal to the main thread, which cannot take it in disk wait.
            if self._handler.is_in_force and signal.sigtimedwait([signal.SIGTERM], 0):
                return True
        return False

    def close(self) -> None:
        self._is_closing = True
        self._handler.remove()
        self._reader.shutdown(socket.SHUT_RDWR)
        self._thread.join(timing.last_word)
        deadline = time.monotonic() + timing.last_word
        while self._has_native_ended.value == b"\0":
            if time.monotonic() > deadline:
                self._reader.detach()  # Its number must not go to another socket meanwhile.
                return
            time.sleep(0.001)
        self._timer.delete()
        for each in self._for_python, self._for_native, self._reader, self._writer:
            each.close()


def _without_signals(calls: list[NativeCall]) -> NativeCalls:
    """Prepare calls that no signal can interrupt. They inherit this thread's present mask."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        return NativeCalls(calls)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _nearly_full_pair() -> tuple[socket.socket, socket.socket]:
    """Return a reader, and a writer whose second write blocks."""
    reader, writer = socket.socketpair(type=socket.SOCK_SEQPACKET)
    writer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    writer.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        for _ in range(10_000):
            writer.send(b" ")
    reader.recv(1)
    writer.setblocking(True)
    return reader, writer


def _watch(reader: socket.socket) -> "select.epoll":
    """Return what wakes one thread at the next write, whatever the socket already holds."""
    watch = select.epoll()
    watch.register(reader, select.EPOLLIN | select.EPOLLET)
    watch.poll(0)
    return watch
