"""Leaving a scope whose ``__exit__`` never ran.

Python runs a signal's handler only once a call into C has ended. If the call ends by raising, as an
aborted backward does, the handler can run at the first instruction of ``__exit__``, which no
``try`` covers. But the ``with`` statement then drops the bound method, and that can be seen.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., None])


class UnseenError(Exception):
    """Stands for the handler's exception, and is of no type that a user's code would test for."""


class _Exit:
    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __get__(self, manager: Any, kind: type | None = None) -> Callable[..., None]:
        if manager is None:
            return self._function
        bound = functools.partial(self._function, manager)
        manager._bound_exit = weakref.ref(bound)
        return bound


def watched(function: F) -> F:
    """Decorates ``__exit__``."""
    return cast(F, _Exit(function))


def unless_it_runs(manager: Any, leave: Callable[[BaseException], object]) -> None:
    """In ``__enter__``: call ``leave`` if a ``with`` statement ends before ``has_run``."""

    def run(_: object) -> None:
        with contextlib.suppress(Exception):  # the handler's exception is on its way
            leave(UnseenError("a signal handler raised just as the block began or ended"))

    if bound := vars(manager).pop("_bound_exit", lambda: None)():
        manager._watch = weakref.ref(bound, run)


def has_run(manager: Any) -> None:
    """Python ignores what a handler raises in a weak reference's callback, so spare it that."""
    manager._watch = None
