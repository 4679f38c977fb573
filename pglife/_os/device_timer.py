"""The last resort for a stuck device, when no thread of pglife can run.

Some of torch's syncs hold the GIL while they wait. A timer alone would also end a rank that holds
the GIL for healthy work, so this one asks the device first, and does so without Python: it starts
the alarm, synchronizes the device, and stops the alarm if that returns.
"""

import sys
import threading
from collections.abc import Sequence

from pglife._os.alarm import Ending, KernelTimer
from pglife._os.native_calls import NativeCall, NativeCalls, libc


class DeviceTimer:
    """A watchdog that ends the process if it is not fed in time and a device then stays busy.

    On systems other than Linux it does nothing.
    """

    def __init__(self, patience: float) -> None:
        """``patience`` is how long the devices get, once the time has run out."""
        self._lock = threading.RLock()
        self._patience = patience
        self._alarm: Ending | None = None
        self._timer: KernelTimer | None = None
        self._calls: NativeCalls | None = None
        self._synchronize: Sequence[NativeCall] = ()
        self._is_running = False
        self._has_ever_expired = False
        self._is_closed = sys.platform != "linux"

    def feed(self, seconds: float, synchronize: Sequence[NativeCall], reason: str) -> None:
        """Start the time again. ``synchronize`` are the calls that wait for the devices."""
        with self._lock:
            if self._is_closed:
                return
            self.pause()
            self._alarm = self._alarm or Ending()
            self._alarm.give_reason(reason)
            if self._timer is None or synchronize != self._synchronize:
                self._delete_timer()
                self._timer = self._make_timer(self._alarm, synchronize)
            self._timer.set(seconds)
            self._is_running = True

    def pause(self) -> None:
        """Stop the timer and the alarm until the next ``feed``."""
        with self._lock:
            if self._alarm is not None:
                self._alarm.set(0)
            if self._timer is None:
                return
            has_expired = self._is_running and self._timer.set(0) == 0
            self._is_running = False
            if has_expired:
                # The timer's thread may still be making these calls, so they must never be freed.
                _in_use.append((self._alarm, self._calls))
                self._has_ever_expired = True
                self._delete_timer()

    def _make_timer(self, alarm: Ending, synchronize: Sequence[NativeCall]) -> KernelTimer:
        self._synchronize = synchronize
        calls = [*alarm.native_set(self._patience), *synchronize, *alarm.native_set(0)]
        self._calls = NativeCalls(calls)
        return KernelTimer.calling(libc().setcontext, self._calls.first)

    def _delete_timer(self) -> None:
        if self._timer is not None:
            self._timer.delete()
            self._timer = None

    def close(self) -> None:
        with self._lock:
            self.pause()
            self._is_closed = True
            self._delete_timer()
            if self._alarm is not None and not self._has_ever_expired:
                self._alarm.delete()
            self._alarm = None


# These alarms and calls may be in use by the thread of a timer that has expired.
_in_use: list[object] = []
