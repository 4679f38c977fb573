"""Calls of C functions that a timer's thread makes in order, with no Python and no GIL."""

import ctypes
import functools
import mmap
from collections.abc import Sequence
from typing import Any

NativeCall = tuple[Any, ...]  # a C function, and its arguments as integers
_STACK = 2**20  # bytes for each call


@functools.cache
def libc() -> Any:
    """Return the C library, with every other symbol that the process has loaded globally."""
    return ctypes.CDLL(None)


class _UContext(ctypes.Structure):
    """This is ``ucontext_t``, whose first fields are the same on x86-64 and on Arm."""

    _fields_ = (
        ("flags", ctypes.c_ulong),
        ("next", ctypes.c_void_p),
        ("stack", ctypes.c_void_p),
        ("stack_flags", ctypes.c_int),
        ("stack_size", ctypes.c_size_t),
        ("rest", ctypes.c_char * 8192),
    )


class NativeCalls:
    """Calls of C functions that one thread makes in order, once, and then exits.

    A timer's thread calls one function with one argument. That is ``setcontext``, and each
    context of ``makecontext`` names the one that follows it.
    """

    def __init__(self, calls: Sequence[NativeCall]) -> None:
        calls = [*calls, (libc().pthread_exit, 0)]
        self._contexts = [_UContext() for _ in calls]
        self._stacks = mmap.mmap(-1, _STACK * len(calls), flags=mmap.MAP_PRIVATE)
        stacks = ctypes.addressof(ctypes.c_char.from_buffer(self._stacks))
        for index, (function, *arguments) in enumerate(calls):
            context = self._contexts[index]
            libc().getcontext(ctypes.byref(context))
            context.stack = stacks + index * _STACK
            context.stack_size = _STACK
            is_last = index == len(calls) - 1
            context.next = None if is_last else ctypes.addressof(self._contexts[index + 1])
            values = map(ctypes.c_void_p, arguments)
            libc().makecontext(ctypes.byref(context), function, len(arguments), *values)

    @property
    def first(self) -> int:
        """The address of the first context, which is the argument for ``setcontext``."""
        return ctypes.addressof(self._contexts[0])
