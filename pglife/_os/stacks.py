"""Reading what other threads are running, without letting them move meanwhile.

Python 3.11 may collect garbage at any allocation, even while it makes a frame object for another
thread. A finaliser can then hand that thread the GIL, and the reader goes on with freed memory, or
deadlocks on the lock of the thread list. So each reading is one lazy chain of C calls, which no
thread can interleave with, and so none sees that the collector is off.
"""

import ctypes
import gc
import sys
import threading
import time
from collections.abc import Callable, Iterator
from itertools import accumulate, chain, repeat, starmap, takewhile
from operator import attrgetter, methodcaller
from types import CodeType
from typing import Any, TypeVar

Stack = list[tuple[CodeType, int]]  # the code and line of each frame, outermost first

_T = TypeVar("_T")


def stack(thread: int) -> Stack:
    """Return the thread's stack, which is empty if there is no such thread."""
    return _read(map(attrgetter("f_code", "f_lineno"), _outwards(thread)))[::-1]


def instruction(thread: int) -> tuple[CodeType, int] | None:
    """Return the thread's innermost code, and the offset of the instruction that it is at."""
    innermost = filter(None, map(methodcaller("get", thread), _call(sys._current_frames)))
    return next(iter(_read(map(attrgetter("f_code", "f_lasti"), innermost))), None)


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
    return {thread: frame.f_code for thread, frame in _read(_call(sys._current_frames))[0].items()}


def receiver(thread: int, method: CodeType) -> Any:
    """Return the ``self`` of the thread's innermost call of this method, or None."""
    found = [frame for frame in _read(_outwards(thread)) if frame.f_code is method]
    values = map(methodcaller("get", "self"), map(attrgetter("f_locals"), found[:1]))
    return next(iter(_read(values)), None)


def handled_exception(thread: int) -> BaseException | None:
    """Return the exception that the thread is handling, if any."""
    found: object = _read(_call(sys._current_exceptions))[0].get(thread)  # type: ignore[attr-defined,unused-ignore]
    found = found[1] if isinstance(found, tuple) else found  # a triple before Python 3.12
    return found if isinstance(found, BaseException) else None


def _outwards(thread: int) -> Iterator[Any]:
    """Iterate over the thread's frames, innermost first. Nothing is read until ``_read`` asks."""
    innermost = map(methodcaller("get", thread), _call(sys._current_frames))
    outwards: Iterator[Any] = accumulate(chain(innermost, repeat("f_back")), getattr)
    return takewhile(bool, outwards)


def _call(function: Callable[[], _T]) -> Iterator[_T]:
    """Return an iterator that calls the function from C when its one item is asked for."""
    return starmap(function, [()])


def _read(reading: Iterator[_T]) -> list[_T]:
    """Exhaust the iterator within one C call, during which no garbage is collected.

    Before Python 3.12, the chain asks whether the collector is on, turns it off, reads, and turns
    it on again. An ``if`` or a ``try`` would run bytecode between those steps, and so would let
    another thread in.
    """
    # From Python 3.12, garbage is collected only between bytecodes.
    if sys.version_info >= (3, 12):
        return list(reading)
    paused = chain(filter(None, _call(gc.disable)), reading, filter(None, _call(gc.enable)))
    ways: dict[bool, Iterator[_T]] = {True: paused, False: reading}
    return list(chain.from_iterable(map(ways.__getitem__, _call(gc.isenabled))))
