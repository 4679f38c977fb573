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
    """Empty if there is no such thread."""
    return _read(map(attrgetter("f_code", "f_lineno"), _outwards(thread)))[::-1]


def instruction(thread: int) -> tuple[CodeType, int] | None:
    """The thread's innermost code, and the offset of the instruction that it is at."""
    innermost = filter(None, map(methodcaller("get", thread), _call(sys._current_frames)))
    return next(iter(_read(map(attrgetter("f_code", "f_lasti"), innermost))), None)


class _OneCall:
    """Tells one long call from a loop of short ones, which look alike from another thread.

    Python runs a pending call as soon as its main thread is back between two instructions.
    """

    def __init__(self) -> None:
        self._unmoved: set[None] = set()  # which that call empties
        self._since = 0.0
        self._lock = threading.Lock()

    def seconds(self, thread: int) -> float:
        """For how long the thread has been inside its present call, as far as it was watched."""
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
    # In a variable, the frames would make a cycle with this one, and keep the user's groups open.
    return {thread: frame.f_code for thread, frame in _read(_call(sys._current_frames))[0].items()}


def receiver(thread: int, method: CodeType) -> Any:
    """The ``self`` of the thread's innermost call of this method, or None."""
    found = [frame for frame in _read(_outwards(thread)) if frame.f_code is method]
    values = map(methodcaller("get", "self"), map(attrgetter("f_locals"), found[:1]))
    return next(iter(_read(values)), None)


def handled_exception(thread: int) -> BaseException | None:
    found: object = _read(_call(sys._current_exceptions))[0].get(thread)  # type: ignore[attr-defined,unused-ignore]
    found = found[1] if isinstance(found, tuple) else found  # a triple before Python 3.12
    return found if isinstance(found, BaseException) else None


def _outwards(thread: int) -> Iterator[Any]:
    """Its frames, innermost first. Nothing is read until ``_read`` asks."""
    innermost = map(methodcaller("get", thread), _call(sys._current_frames))
    outwards: Iterator[Any] = accumulate(chain(innermost, repeat("f_back")), getattr)
    return takewhile(bool, outwards)


def _call(function: Callable[[], _T]) -> Iterator[_T]:
    return starmap(function, [()])


def _read(reading: Iterator[_T]) -> list[_T]:
    if sys.version_info >= (3, 12):  # it collects only between bytecodes
        return list(reading)
    paused = chain(filter(None, _call(gc.disable)), reading, filter(None, _call(gc.enable)))
    ways: dict[bool, Iterator[_T]] = {True: paused, False: reading}
    return list(chain.from_iterable(map(ways.__getitem__, _call(gc.isenabled))))
