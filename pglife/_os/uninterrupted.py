"""Reads the interpreter's own state in one step, during which no other thread runs.

Another thread can take the GIL between any two bytecodes. Before Python 3.12 it can also take it at
any allocation, which may start a collection, and so run a finaliser. So a reading is one lazy chain
of C calls, and the collector is off while it runs. No thread sees that the collector is off.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from itertools import chain, starmap
from typing import Any, TypeVar

_T = TypeVar("_T")


def call(function: Callable[..., _T], *args: object) -> Iterator[_T]:
    """Return an iterator that calls the function from C when its one item is asked for."""
    return starmap(function, [args])


def do(function: Callable[..., None], *args: object) -> Iterator[Any]:
    """Return an iterator with no items, which calls the function from C when one is asked for."""
    return filter(None, call(function, *args))


def read(reading: Iterator[_T]) -> list[_T]:
    """Exhaust the iterator within one C call, during which no garbage is collected.

    Before Python 3.12, the chain asks whether the collector is on, turns it off, reads, and turns
    it on again. An ``if`` or a ``try`` would run bytecode between those steps, and so would let
    another thread in.
    """
    # From Python 3.12, garbage is collected only between bytecodes.
    if sys.version_info >= (3, 12):
        return list(reading)
    paused = chain(do(gc.disable), reading, do(gc.enable))
    ways: dict[bool, Iterator[_T]] = {True: paused, False: reading}
    return list(chain.from_iterable(map(ways.__getitem__, call(gc.isenabled))))
