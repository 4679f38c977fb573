"""A cache of facts about classes, which lets the classes be freed.

A class that is defined in a function holds that function's variables, such as a model.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")


def per_class(function: Callable[..., _T]) -> Callable[..., _T]:
    """Cache a function whose first argument is a class. Its results must not refer to that."""
    results = weakref.WeakKeyDictionary[type, dict[tuple[Any, ...], _T]]()

    @functools.wraps(function)
    def cached(kind: type, *others: Any) -> _T:
        try:
            return results[kind][others]
        except KeyError:
            found = results.setdefault(kind, {})[others] = function(kind, *others)
            return found

    return cached
