"""Puts off a SIGTERM that would kill the process, from any thread.

Only the main thread can install a handler in Python, and it may be blocked. So the signal gets a C
function that does nothing, for one delivery. The kernel puts the default action back as it delivers
the signal, to whichever thread, and that is the sign that it came. A second one kills at once.
"""

import ctypes
import os
import signal
import sys

from pglife._os.native_calls import libc

_SA_RESTART = 0x10000000
_SA_RESETHAND = 0x80000000


class _Sigaction(ctypes.Structure):
    """This is ``struct sigaction``, as Linux has it on x86-64 and on Arm."""

    _fields_ = (
        ("handler", ctypes.c_size_t),
        ("mask", ctypes.c_char * 128),
        ("flags", ctypes.c_uint),
        ("restorer", ctypes.c_size_t),
    )

    @property
    def is_used_up(self) -> bool:
        """Whether the kernel has reset the handler.

        Linux then keeps the flags, and gVisor clears them. A script's own reset sets other ones.
        """
        return not self.handler and (not self.flags or bool(self.flags & _SA_RESETHAND))


class SigtermHold:
    """One thread begins a hold, and must soon end it."""

    def __init__(self) -> None:
        self.is_on = False
        self._has_come = False

    def begin(self) -> None:
        """Hold the signal, unless it is held, handled or ignored already."""
        if sys.platform == "linux" and not (self.is_on or _exchange(None).handler):
            self.is_on = True
            _exchange(_Sigaction(_idle_handler(), flags=_SA_RESTART | _SA_RESETHAND))

    @property
    def has_come(self) -> bool:
        """Return whether a SIGTERM is being held."""
        self._has_come = self.is_on and (self._has_come or _exchange(None).is_used_up)
        return self._has_come

    def end(self, *, deliver: bool = True) -> None:
        """Give the signal its action back, and with ``deliver`` let one that has come take that.

        A handler that the script has set meanwhile stays.
        """
        if not self.is_on:
            return
        has_come = self._has_come
        if _exchange(None).handler in (0, _idle_handler()):
            # The exchange also tells of a signal that has come since the last look.
            replaced = _exchange(_Sigaction())
            has_come = has_come or replaced.is_used_up
        self.is_on = self._has_come = False
        if deliver and has_come:
            os.kill(os.getpid(), signal.SIGTERM)


def _idle_handler() -> int | None:
    """Return the address of a C function that is harmless as a handler."""
    return ctypes.cast(libc().getpid, ctypes.c_void_p).value


def _exchange(action: _Sigaction | None) -> _Sigaction:
    """Return SIGTERM's action, and in the same instant set this one if it is given."""
    before = _Sigaction()
    given = None if action is None else ctypes.byref(action)
    libc().sigaction(int(signal.SIGTERM), given, ctypes.byref(before))
    return before
