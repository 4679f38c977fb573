"""The last resort: kernel timers that end the process, with no Python thread and no GIL.

They print a reason, have faulthandler print every thread's stack, and then abort as torch's own
watchdog does. faulthandler has a similar timer, but only one for the process, and users and pytest
set that themselves.
"""

import ctypes
import faulthandler
import functools
import os
import signal
import sys
import threading
import time
from typing import Any

NativeCall = tuple[Any, ...]  # a C function, and its arguments as integers
_SIGEV_SIGNAL = 0
_SIGEV_THREAD = 2
_LONGEST_REASON = 8192  # bytes
_BETWEEN_STEPS = 0.15  # seconds for the reason, and then for the stacks, to be printed


class _SigEvent(ctypes.Structure):
    """This is ``struct sigevent``."""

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


@functools.cache
def libc() -> Any:
    """Return the C library, with every other symbol that the process has loaded globally."""
    return ctypes.CDLL(None)


def _itimerspec(seconds: float) -> Any:
    """Return the ``struct itimerspec`` that makes a timer expire once. Zero stops it."""
    whole, part = divmod(seconds, 1)
    return (ctypes.c_long * 4)(0, 0, int(whole), int(part * 1e9))


class KernelTimer:
    """A POSIX timer, which starts stopped."""

    def __init__(self, event: _SigEvent) -> None:
        self._id = ctypes.c_void_p()
        self._settings: dict[float, Any] = {}  # Native calls point into these.
        if _librt().timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._id)):
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))

    @staticmethod
    def calling(function: Any, argument: int = 0) -> "KernelTimer":
        """Make a timer that calls a C function with one argument, on a new thread."""
        address = ctypes.cast(function, ctypes.c_void_p)
        return KernelTimer(_SigEvent(argument, 0, _SIGEV_THREAD, address))

    def set(self, seconds: float) -> float:
        """Make the timer expire after ``seconds``, or stop it if that is zero.

        Return the seconds that it had left, which is zero if it was stopped or had expired.
        """
        before = _itimerspec(0)
        _librt().timer_settime(self._id, 0, _itimerspec(seconds), before)
        return float(before[2] + before[3] / 1e9)

    def native_set(self, seconds: float) -> NativeCall:
        """Return the C call that does what ``set`` does."""
        setting = self._settings.setdefault(seconds, _itimerspec(seconds))
        return _librt().timer_settime, self._id.value, 0, ctypes.addressof(setting), 0

    def delete(self) -> None:
        _librt().timer_delete(self._id)


class Ending:
    """The timers that print a reason and the stacks, and then abort. They start stopped."""

    def __init__(self, reason: str = "") -> None:
        self._reason = ctypes.create_string_buffer(_LONGEST_REASON)
        self.give_reason(reason)
        for_stacks = signal.SIGRTMAX - 1
        faulthandler.register(for_stacks, file=2)
        self._timers = (
            KernelTimer.calling(libc().warnx, ctypes.addressof(self._reason)),
            KernelTimer(_SigEvent(0, for_stacks, _SIGEV_SIGNAL)),
            KernelTimer.calling(libc().abort),
        )

    def give_reason(self, reason: str) -> None:
        """Set the text that is printed before the process ends. A long one is cut short."""
        text = reason.encode(errors="backslashreplace")[: _LONGEST_REASON // 2 - 1]
        self._reason.value = text.replace(b"%", b"%%")  # warnx takes it for a format.

    def set(self, seconds: float) -> None:
        """End the process after this long. Zero stops the timers."""
        for timer, delay in self._delays(seconds):
            timer.set(delay)

    def native_set(self, seconds: float) -> list[NativeCall]:
        """Return the C calls that do what ``set`` does."""
        return [timer.native_set(delay) for timer, delay in self._delays(seconds)]

    def _delays(self, seconds: float) -> list[tuple[KernelTimer, float]]:
        """Pair each timer with its delay, so that they expire one after another."""
        gap = _BETWEEN_STEPS if seconds else 0
        return [(timer, seconds + step * gap) for step, timer in enumerate(self._timers)]

    def delete(self) -> None:
        for timer in self._timers:
            timer.delete()


class Alarm:
    """A timer that ends the process with ``reason`` unless it is cancelled within ``seconds``.

    It starts at once. On systems other than Linux it does nothing.
    """

    def __init__(self, seconds: float, reason: str) -> None:
        self._seconds = seconds
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._ending: Ending | None = None
        if sys.platform == "linux":
            self._ending = Ending(reason)
            _armed.add(self)
            self.restart()

    def restart(self) -> None:
        """Start the time again, unless the alarm has been cancelled."""
        with self._lock:
            if self._ending is not None:
                self._ending.set(self._seconds)

    def cancel(self) -> None:
        if os.getpid() != self._pid:  # A forked child has no timers.
            return
        with self._lock:
            if self._ending is not None:
                self._ending.delete()
                self._ending = None
        _armed.discard(self)

    def __enter__(self) -> "Alarm":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


# Running alarms are held here, because a timer points into its reason's bytes.
_armed: set[Alarm] = set()
