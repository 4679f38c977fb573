"""The last resort: a kernel timer that ends the process, with no Python thread and no GIL.

When it expires, the C library starts a thread that calls ``Py_FatalError``, which prints the
reason and every thread's stack, and aborts as torch's own watchdog does. faulthandler has a
similar timer, but only one for the process, and users and pytest set that themselves.
"""

import ctypes
import functools
import os
import sys
import threading
import time
from typing import Any

_SIGEV_THREAD = 2


class _Event(ctypes.Structure):
    """``struct sigevent``."""

    _fields_ = (
        ("argument", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("rest", ctypes.c_char * 40),
    )


@functools.cache
def _librt() -> Any:
    return ctypes.CDLL("librt.so.1", use_errno=True)


def fatal_error() -> Any:
    """The C function that prints its argument and ends the process."""
    return ctypes.pythonapi.Py_FatalError


def timer_setting(seconds: float) -> Any:
    """The ``struct itimerspec`` that makes a timer expire once. Zero stops it."""
    whole, part = divmod(seconds, 1)
    return (ctypes.c_long * 4)(0, 0, int(whole), int(part * 1e9))


class KernelTimer:
    """Calls a C function with one argument, on a new thread. It starts stopped."""

    def __init__(self, function: Any, argument: int) -> None:
        event = _Event(argument, 0, _SIGEV_THREAD, ctypes.cast(function, ctypes.c_void_p))
        self._id = ctypes.c_void_p()
        if _librt().timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._id)):
            raise OSError(code := ctypes.get_errno(), os.strerror(code))

    def set(self, seconds: float) -> float:
        """Gives the seconds that it had left, which is zero if it was stopped or had expired."""
        before = timer_setting(0)
        _librt().timer_settime(self._id, 0, timer_setting(seconds), before)
        return float(before[2] + before[3] / 1e9)

    def native_set(self, setting: Any) -> tuple[Any, ...]:
        """The C call that applies a ``timer_setting``: the function, and its arguments."""
        return _librt().timer_settime, self._id.value, 0, ctypes.addressof(setting), 0

    def delete(self) -> None:
        _librt().timer_delete(self._id)


class Alarm:
    """Ends the process with ``reason`` unless it is cancelled within ``seconds``. Linux only."""

    def __init__(self, seconds: float, reason: str) -> None:
        self._seconds, self._lock, self._pid = seconds, threading.RLock(), os.getpid()
        self._timer: KernelTimer | None = None
        if sys.platform != "linux":
            return
        self._reason = ctypes.create_string_buffer(reason.encode(errors="backslashreplace"))
        self._timer = KernelTimer(fatal_error(), ctypes.addressof(self._reason))
        _armed.add(self)
        self.restart()

    def restart(self) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.set(self._seconds)

    def cancel(self) -> None:
        if os.getpid() != self._pid:  # a forked child has no timers
            return
        with self._lock:
            timer, self._timer = self._timer, None
            if timer is not None:
                timer.delete()
        _armed.discard(self)

    def __enter__(self) -> "Alarm":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


_armed: set[Alarm] = set()  # a timer points into its reason's bytes
