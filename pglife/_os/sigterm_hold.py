"""Puts off a SIGTERM that would kill the process, from any thread.

Only the main thread can install a handler in Python, and it may be blocked. So the signal gets a C
function that does nothing, for one delivery. The kernel puts the default action back as it delivers
the signal, to whichever thread, and that is the sign that it came. A second one kills at once.
"""

import ctypes
import os
import signal
import struct
import sys

from pglife._os.native_calls import libc
from pglife._os.signals import Action

_SA_RESTART = 0x10000000
_SA_RESETHAND = 0x80000000
# Linux's `struct sigaction` on x86-64 and on Arm has a handler, a mask, flags and a restorer.
_LAYOUT = struct.Struct("N128xIN")


class SigtermHold:
    """One thread begins a hold, and must soon end it."""

    def __init__(self) -> None:
        self.is_on = False
        self._has_come = False

    def begin(self) -> None:
        """Hold the signal, unless it is held, handled or ignored already."""
        if sys.platform == "linux" and not (self.is_on or Action.of(signal.SIGTERM).address):
            self.is_on = True
            _action(_idle_handler(), _SA_RESTART | _SA_RESETHAND).apply_to(signal.SIGTERM)

    @property
    def has_come(self) -> bool:
        """Return whether a SIGTERM is being held."""
        self._has_come = self.is_on and (self._has_come or _is_used_up(Action.of(signal.SIGTERM)))
        return self._has_come

    def end(self, *, deliver: bool = True) -> None:
        """Give the signal its action back, and with ``deliver`` let one that has come take that.

        A handler that the script has set meanwhile stays.
        """
        if not self.is_on:
            return
        has_come = self._has_come
        if Action.of(signal.SIGTERM).address in (0, _idle_handler()):
            # The exchange also tells of a signal that has come since the last look.
            replaced = _action(0, 0).apply_to(signal.SIGTERM)
            has_come = has_come or _is_used_up(replaced)
        self.is_on = self._has_come = False
        if deliver and has_come:
            os.kill(os.getpid(), signal.SIGTERM)


def _idle_handler() -> int:
    """Return the address of a C function that is harmless as a handler."""
    return ctypes.cast(libc().getpid, ctypes.c_void_p).value or 0


def _action(handler: int, flags: int) -> Action:
    return Action(_LAYOUT.pack(handler, flags, 0))


def _is_used_up(action: Action) -> bool:
    """Return whether the kernel has reset the handler.

    Linux then keeps the flags, and gVisor clears them. A script's own reset sets other ones.
    """
    handler, flags, _ = _LAYOUT.unpack_from(action.data)
    return not handler and (not flags or bool(flags & _SA_RESETHAND))
