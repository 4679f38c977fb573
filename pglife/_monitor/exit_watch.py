"""Warns of a rank that hangs in Python's exit, where its world may long have closed.

Python first joins the script's threads, then runs the exit handlers, and then takes the modules
apart. A thread watches the first two steps. In the last no thread can run, so there a kernel timer
prints the warning.
"""

# These join their pools from `threading._register_atexit`, and what registers later runs first.
import concurrent.futures.process
import concurrent.futures.thread  # noqa: F401
import contextlib
import ctypes
import logging
import os
import sys
import threading
import time

from pglife._diagnostics import places
from pglife._monitor.alerts import Alerts
from pglife._os import children, logs, stacks, thread_states
from pglife._os.alarm import KernelTimer
from pglife._os.native_calls import libc
from pglife._os.threads import Thread
from pglife._os.usage import Idleness
from pglife._text import duration, one_line, shown
from pglife._timing import timing


class ExitWatch:
    """Watches the exit of this process, on behalf of the last world that it has opened."""

    def __init__(self) -> None:
        self._pid = 0  # the process that has opened a world, which a forked child is not
        self._alerts: Alerts | None = None  # None once the watch has begun
        self._warn_after = 0.0

    def follow(self, alerts: Alerts, warn_after: float) -> bool:
        """Prepare to watch the exit. Return whether this is the first world of the process."""
        self._alerts = alerts
        self._warn_after = warn_after
        if self._pid == os.getpid():
            return False
        self._pid = os.getpid()
        # An `atexit` handler would come only after the threads have been joined.
        with contextlib.suppress(RuntimeError, AttributeError):
            threading._register_atexit(self.begin)  # type: ignore[attr-defined,unused-ignore]
        return True

    def begin(self) -> None:
        """Start the watch. This runs as the exit begins, and is safe to repeat."""
        alerts = self._alerts
        if alerts is None or self._pid != os.getpid():
            return
        self._alerts = None
        main = threading.get_ident()
        with contextlib.suppress(RuntimeError, OSError):
            timer = self._native_warning(alerts.rank)
            Thread("exit", lambda: self._run(alerts, main, timer), is_listed=False)
            if timer:
                timer.set(self._native_delay)

    @property
    def _native_delay(self) -> float:
        return max(self._warn_after, timing.interpreter_exit)

    def _native_warning(self, rank: int) -> KernelTimer | None:
        """Return a stopped timer that prints a warning without Python."""
        if sys.platform != "linux" or not logs.logger.isEnabledFor(logging.WARNING):
            return None
        text = (
            f"pglife: rank {rank} (pid {self._pid}) is exiting, and has been in native code, such "
            f"as a destructor, for {duration(self._native_delay)}."
        )
        # Python frees its own memory as it exits.
        copy = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("strdup", libc()))
        return KernelTimer.calling(libc().warnx, copy(text.encode()))

    def _run(self, alerts: Alerts, main: int, timer: KernelTimer | None) -> None:
        idleness = Idleness(self._warn_after)
        next_warning = self._warn_after
        while True:  # Python ends this thread, as it does every daemon.
            time.sleep(min(self._warn_after / 10, timing.liveness_tick))
            if timer:
                timer.set(self._native_delay)
            stack = stacks.stack(main)
            if places.has_left_pglife(stack):
                idleness.look(main, time.monotonic())
            else:  # pglife's own waits are bounded, or have their own warning.
                idleness.reset(time.monotonic())
            if idleness.seconds >= next_warning:
                next_warning = 2 * idleness.seconds
                said = f"rank {alerts.rank} (pid {self._pid}) has been stuck in Python's exit"
                text = f"{said} for {duration(idleness.seconds)}, {_describe(main, stack)}"
                alerts.stalled(text, [alerts.rank])
            elif not idleness.seconds and next_warning > self._warn_after:
                next_warning = self._warn_after
                alerts.moved()


def _describe(main: int, stack: places.Stack) -> str:
    """Say what the exiting thread waits for."""
    names = [code.co_name for code, _ in stack]
    if "_finalize_join" in names:
        return (
            "joining the thread that feeds a multiprocessing queue. Nobody reads what was put "
            "there: read it, or call the queue's cancel_join_thread()."
        )
    if thread := _joined_thread(main, stack):
        assert thread.ident
        return f"joining thread {shown(thread.name)}, which is {_where(thread.ident)}"
    return _where(main)


def _joined_thread(main: int, stack: places.Stack) -> threading.Thread | None:
    if any(code is threading.Thread.join.__code__ for code, _ in stack):
        found = stacks.receiver(main, threading.Thread.join.__code__)
        return found if isinstance(found, threading.Thread) and found.ident else None
    if stack and stack[-1][0].co_name == "_shutdown":
        alive = (each for each in threading.enumerate() if each.ident not in (main, None))
        return next((each for each in alive if not each.daemon), None)
    return None


def _where(thread: int) -> str:
    """Say what a thread is doing, and at which line of the user's or else in which function."""
    stack = stacks.stack(thread)
    doing = children.describe_wait(thread, stack) or thread_states.state_of_thread(thread)
    place, source = places.user_place(stack)
    if place:
        return f"{doing or 'waiting'} at {place}  {source}"
    if not stack:
        return f"{doing or 'waiting'} in native code"
    code, line = stack[-1]
    inner = one_line(f"{code.co_name} ({os.path.basename(code.co_filename)}:{line})")
    return f"{doing or 'waiting'} in {inner}"


exit_watch = ExitWatch()
