"""Makes a thread raise as soon as the call that it is blocked in returns."""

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
# This is the same function, typed as the callback of a weak reference, whose argument it ignores.
_set_exception_as_callback = ctypes.PYFUNCTYPE(
    ctypes.c_int, ctypes.c_ulong, ctypes.py_object, ctypes.py_object
)(_NAME)


class _Trigger:
    """Something that can be dropped, and that a weak reference can follow."""


class _Delivered(BaseException):
    """A thread sets this for itself and catches it, which lowers Python 3.11's flag."""


def _set_for(thread: int, kind: type | None) -> None:
    """Set a thread's asynchronous exception, or with None clear it.

    Python 3.11 raises a flag for this, which only the delivery of such an exception lowers. While
    it is up, any thread under a profiler, a debugger or coverage spins for ever at its next call.
    Python raises the flag again as a thread that has an exception takes the GIL.
    """
    try:
        _set_exception(thread, None if kind is None else id(kind))
        if sys.version_info[:2] == (3, 11):
            _set_exception(threading.get_ident(), id(_Delivered))
    except _Delivered:
        pass


class Interruptions:
    """The asynchronous exceptions that are set for the threads which one abort releases."""

    def __init__(self) -> None:
        # For each thread, this has the id of the error that it raised, and the class that made it.
        self._raised: dict[int, tuple[int, type]] = {}
        self._triggers: list[weakref.ref[_Trigger]] = []
        self._previous_hook: Callable[[Any], object] | None = None

    def interrupt(self, thread: int, kind: type[Exception], make: Callable[[], Exception]) -> None:
        """Have the thread raise the exception of this kind that ``make`` returns.

        ``make`` runs on that thread, before any handler.
        """

        # Python takes only a class, and calls it for the exception.
        def new(cls: type, *args: object) -> Exception:
            if args and isinstance(args[0], kind):
                # Python 3.10 asks again in each frame that the exception leaves.
                return args[0]
            error = make()
            self._raised[thread] = id(error), cls
            return error

        if self._previous_hook is None:
            self._previous_hook = sys.unraisablehook
            sys.unraisablehook = self._raise_again
        stand_in = type(kind.__name__, (kind,), {"__new__": new, "__module__": kind.__module__})
        _set_for(thread, stand_in)

    def withdraw(self, thread: int) -> None:
        """Take a thread's exception back. This does nothing if the thread has already raised."""
        _set_for(thread, None)

    def close(self) -> None:
        """Restore the unraisable hook. Call it once every thread has raised or has been spared."""
        if self._previous_hook is not None and sys.unraisablehook == self._raise_again:
            sys.unraisablehook = self._previous_hook
            self._previous_hook = None
        self._raised = {}
        self._triggers = []

    def _raise_again(self, unraisable: Any) -> Any:
        """Set an exception again that Python has ignored. This is ``sys.unraisablehook``.

        Python ignores an exception that lands in a finaliser, such as a temporary tensor's. To set
        it again from here would raise it here, so it is set as this hook's result is dropped.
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
    """Return whether this thread runs part of a backward, perhaps for another thread."""
    return torch._C._current_graph_task_id() != -1
