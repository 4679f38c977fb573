"""Finds the live objects of a class, without harm to other threads.

The collector's list of all objects includes those that another thread is still building. If that
thread goes on while the list exists, ``tuple(generator)`` raises SystemError there, because a tuple
can be resized only while nothing else refers to it. So the list is made, filtered and dropped in
one step.
"""

import functools
import gc
from itertools import chain, compress
from typing import Any, TypeVar

from pglife._os.uninterrupted import call, do, read

_T = TypeVar("_T")


def of(kind: type[_T], generation: int | None = None) -> list[_T]:
    """Return the objects of this class or a subclass that the garbage collector knows.

    Generation 0 has only those that were made lately, and takes far less time to search.
    """
    everything: list[Any] = []
    # `isinstance` and `issubclass` could run the Python code of a proxy or of a metaclass.
    is_kind = functools.partial(type.__subclasscheck__, kind)
    listing = do(everything.extend, chain.from_iterable(call(gc.get_objects, generation)))
    choosing = compress(everything, map(is_kind, map(type, everything)))
    return read(chain(listing, choosing, do(everything.clear)))
