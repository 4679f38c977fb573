"""Making a thread raise as soon as the call that it is blocked in returns."""

import ctypes
from collections.abc import Callable

import torch

_set_exception = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.c_void_p)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)


def interrupt(thread: int, kind: type[Exception], make: Callable[[], Exception]) -> None:
    """``make`` gives the exception, of that kind. It runs on the thread, before any handler."""

    # Python takes only a class, and calls it for the exception.
    def new(cls: type, *args: object) -> Exception:
        if args and isinstance(args[0], kind):
            return args[0]  # Python 3.10 asks again in each frame that the exception leaves
        return make()

    stand_in = type(kind.__name__, (kind,), {"__new__": new, "__module__": kind.__module__})
    _set_exception(thread, id(stand_in))


def withdraw(thread: int) -> None:
    """Does nothing if the thread has already raised."""
    _set_exception(thread, None)


def is_in_backward() -> bool:
    """Whether this thread runs part of a backward, perhaps for another thread."""
    return torch._C._current_graph_task_id() != -1
