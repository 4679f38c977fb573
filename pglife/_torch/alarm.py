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
        ("argument", ctypes.c_char_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("rest", ctypes.c_char * 40),
    )


@functools.cache
def _librt() -> Any:
    return ctypes.CDLL("librt.so.1", use_errno=True)


class Alarm:
    """Ends the process with ``reason`` unless it is cancelled within ``seconds``. Linux only."""

    def __init__(self, seconds: float, reason: str) -> None:
        self._seconds, self._lock, self._pid = seconds, threading.RLock(), os.getpid()
        self._timer: ctypes.c_void_p | None = None
        if sys.platform != "linux":
            return
        fatal = ctypes.cast(ctypes.pythonapi.Py_FatalError, ctypes.c_void_p)
        self._event = _Event(reason.encode(errors="backslashreplace"), 0, _SIGEV_THREAD, fatal)
        timer = ctypes.c_void_p()
        if _librt().timer_create(
            time.CLOCK_MONOTONIC, ctypes.byref(self._event), ctypes.byref(timer)
        ):
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        self._timer = timer
        _armed.add(self)
        self.restart()

    def restart(self) -> None:
        whole, part = divmod(self._seconds, 1)
        setting = (ctypes.c_long * 4)(0, 0, int(whole), int(part * 1e9))
        with self._lock:
            if self._timer is not None:
                _librt().timer_settime(self._timer, 0, setting, None)

    def cancel(self) -> None:
        if os.getpid() != self._pid:  # a forked child has no timers
            return
        with self._lock:
            timer, self._timer = self._timer, None
            if timer is not None:
                _librt().timer_delete(timer)
        _armed.discard(self)

    def __enter__(self) -> "Alarm":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


_armed: set[Alarm] = set()  # a timer points into its reason's bytes
