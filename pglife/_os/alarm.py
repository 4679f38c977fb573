"""The last resort: kernel timers that end the process, with no Python thread and no GIL.

They print a reason, have faulthandler print every thread's stack, and then abort as torch's own
watchdog does. faulthandler has a similar timer, but only one for the process, and users and pytest
set that themselves.
"""

import ctypes
import faulthandler
import functools
import math
import os
import signal
import sys
import threading
import time
from typing import Any

from pglife._os.native_calls import NativeCall, NativeCalls, libc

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


def _print_stacks_and_abort() -> NativeCalls:
    """Return the calls that have every thread's stack printed, and end the process by SIGABRT.

    faulthandler reads the frames of threads that are still running, so it can crash. That must not
    look like a crash of the program, and a handler of SIGABRT must not print the stacks again.
    """
    for_stacks = signal.SIGRTMAX - 1
    faulthandler.register(for_stacks, file=2)
    abort = ctypes.cast(libc().abort, ctypes.c_void_p).value
    return NativeCalls(
        [
            (libc().signal, signal.SIGABRT, signal.SIG_DFL),
            (libc().signal, signal.SIGSEGV, abort),
            (libc().signal, signal.SIGBUS, abort),
            (libc().kill, os.getpid(), for_stacks),
            (libc().usleep, int(_BETWEEN_STEPS * 1e6)),
            (libc().abort,),
        ]
    )


class Ending:
    """The timers that print a reason and the stacks, and then abort. They start stopped."""

    def __init__(self, reason: str = "") -> None:
        self._reason = ctypes.create_string_buffer(_LONGEST_REASON)
        self.give_reason(reason)
        self._last_calls = _print_stacks_and_abort()
        self._timers = (
            KernelTimer.calling(libc().warnx, ctypes.addressof(self._reason)),
            KernelTimer.calling(libc().setcontext, self._last_calls.first),
            KernelTimer.calling(libc().abort),  # Printing blocks if the output's pipe is full.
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
        self._due = math.inf
        self._ending: Ending | None = None
        if sys.platform == "linux":
            self._ending = Ending(reason)
            _armed.add(self)
            self.restart()

    def restart(self) -> None:
        """Start the time again, unless the alarm has been cancelled."""
        with self._lock:
            if self._ending is not None:
                self._note_expiry()
                self._due = time.monotonic() + self._seconds
                self._ending.set(self._seconds)

    def cancel(self) -> None:
        if os.getpid() != self._pid:  # A forked child has no timers.
            return
        with self._lock:
            if self._ending is not None:
                self._ending.delete()
                self._note_expiry()
                self._ending = None
        _armed.discard(self)

    def _note_expiry(self) -> None:
        if time.monotonic() >= self._due:
            _expired.add(self._ending)

    def __enter__(self) -> "Alarm":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


# Running alarms are held here, because a timer points into its reason's bytes.
_armed: set[Alarm] = set()
# A timer's thread may still be using these, so they are never freed.
_expired: set[Ending | None] = set()
