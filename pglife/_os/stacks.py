"""Reading what other threads are running, without letting them move meanwhile.

Python 3.11 may collect garbage at any allocation, even while it makes a frame object for another
thread. A finaliser can then hand that thread the GIL, and the reader goes on with freed memory, or
deadlocks on the lock of the thread list. So each reading is uninterrupted.
"""

import ctypes
import sys
import threading
import time
from collections.abc import Iterator
from itertools import accumulate, chain, repeat, takewhile
from operator import attrgetter, methodcaller
from types import CodeType, FrameType
from typing import Any

from pglife._os.uninterrupted import call, read

Stack = list[tuple[CodeType, int]]  # the code and line of each frame, outermost first


def stack(thread: int) -> Stack:
    """Return the thread's stack, which is empty if there is no such thread."""
    return read(map(attrgetter("f_code", "f_lineno"), _outwards(thread)))[::-1]


def frames(thread: int) -> list[FrameType]:
    """Return the thread's frames, innermost first. They keep its variables alive."""
    return read(_outwards(thread))


def instruction(thread: int) -> tuple[CodeType, int] | None:
    """Return the thread's innermost code, and the offset of the instruction that it is at."""
    innermost = filter(None, map(methodcaller("get", thread), call(sys._current_frames)))
    return next(iter(read(map(attrgetter("f_code", "f_lasti"), innermost))), None)


class _OneCall:
    """Tells one long call from a loop of short ones, which look alike from another thread.

    Python runs a pending call as soon as its main thread is back between two instructions.
    """

    def __init__(self) -> None:
        # The pending call empties this set, which shows that the main thread has moved.
        self._unmoved: set[None] = set()
        self._since = 0.0
        self._lock = threading.Lock()

    def seconds(self, thread: int) -> float:
        """Return how long the thread has been seen to stay in one call.

        Only the main thread can be watched in this way, so the result is 0 for any other.
        """
        if thread != threading.main_thread().ident:
            return 0.0
        with self._lock:
            if not self._unmoved:
                self._unmoved.add(None)
                api = ctypes.pythonapi
                if api.Py_AddPendingCall(api.PySet_Clear, ctypes.py_object(self._unmoved)):
                    self._unmoved.clear()
                self._since = time.monotonic()
            return time.monotonic() - self._since


seconds_in_one_call = _OneCall().seconds


def innermost_codes() -> dict[int, CodeType]:
    """Return the code that each thread is running, by the thread's ident."""
    # In a variable, the frames would make a cycle with this one, and keep the user's groups open.
    return {thread: frame.f_code for thread, frame in read(call(sys._current_frames))[0].items()}


def receiver(thread: int, method: CodeType) -> Any:
    """Return the ``self`` of the thread's innermost call of this method, or None."""
    found = [frame for frame in frames(thread) if frame.f_code is method]
    values = map(methodcaller("get", "self"), map(attrgetter("f_locals"), found[:1]))
    return next(iter(read(values)), None)


def handled_exception(thread: int) -> BaseException | None:
    """Return the exception that the thread is handling, if any."""
    found: object = read(call(sys._current_exceptions))[0].get(thread)  # type: ignore[attr-defined,unused-ignore]
    found = found[1] if isinstance(found, tuple) else found  # a triple before Python 3.12
    return found if isinstance(found, BaseException) else None


def _outwards(thread: int) -> Iterator[Any]:
    """Iterate over the thread's frames, innermost first. Nothing is read until ``read`` asks."""
    innermost = map(methodcaller("get", thread), call(sys._current_frames))
    outwards: Iterator[Any] = accumulate(chain(innermost, repeat("f_back")), getattr)
    return takewhile(bool, outwards)
