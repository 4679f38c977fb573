"""Making a thread raise as soon as the call that it is blocked in returns."""

import ctypes
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

_NAME = "PyThreadState_SetAsyncExc", ctypes.pythonapi
_set_exception = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.c_void_p)(_NAME)
# The same as the callback of a weak reference, whose argument it ignores.
_set_exception_as_callback = ctypes.PYFUNCTYPE(
    ctypes.c_int, ctypes.c_ulong, ctypes.py_object, ctypes.py_object
)(_NAME)


class _Trigger:
    """Something that can be dropped, and that a weak reference can follow."""


class Interruptions:
    def __init__(self) -> None:
        self._raised: dict[int, tuple[int, type]] = {}  # by thread: its error's id, and the class
        self._triggers: list[weakref.ref[_Trigger]] = []
        self._previous_hook: Callable[[Any], object] | None = None

    def interrupt(self, thread: int, kind: type[Exception], make: Callable[[], Exception]) -> None:
        """``make`` gives the exception, of that kind. It runs on the thread, before any handler."""

        # Python takes only a class, and calls it for the exception.
        def new(cls: type, *args: object) -> Exception:
            if args and isinstance(args[0], kind):
                return args[0]  # Python 3.10 asks again in each frame that the exception leaves
            error = make()
            self._raised[thread] = id(error), cls
            return error

        if self._previous_hook is None:
            self._previous_hook = sys.unraisablehook
            sys.unraisablehook = self._raise_again
        stand_in = type(kind.__name__, (kind,), {"__new__": new, "__module__": kind.__module__})
        _set_exception(thread, id(stand_in))

    def withdraw(self, thread: int) -> None:
        """Does nothing if the thread has already raised."""
        _set_exception(thread, None)

    def close(self) -> None:
        """Once every thread has raised, or has been spared."""
        if self._previous_hook is not None and sys.unraisablehook == self._raise_again:
            sys.unraisablehook = self._previous_hook
            self._previous_hook = None
        self._raised = {}
        self._triggers = []

    def _raise_again(self, unraisable: Any) -> Any:
        """Python ignores an exception that lands in a finaliser, such as a temporary tensor's.

        To set it again from here would raise it here. So it is set as the result is dropped.
        """
        thread = threading.get_ident()
        error, stand_in = self._raised.get(thread, (0, None))
        if id(unraisable.exc_value) != error:
            return (self._previous_hook or sys.__unraisablehook__)(unraisable)
        trigger = _Trigger()
        callback = functools.partial(_set_exception_as_callback, thread, stand_in)
        self._triggers.append(weakref.ref(trigger, callback))
        return trigger


def is_in_backward() -> bool:
    """Whether this thread runs part of a backward, perhaps for another thread."""
    return torch._C._current_graph_task_id() != -1
