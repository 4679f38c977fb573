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
    """This stands in for the handler's exception, as a type that no user's code tests for."""


class _WatchedExit:
    """A descriptor for ``__exit__``, which leaves a weak reference to each method that it binds."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __get__(self, manager: Any, kind: type | None = None) -> Callable[..., None]:
        if manager is None:
            return self._function
        bound = functools.partial(self._function, manager)
        manager._bound_exit = weakref.ref(bound)
        return bound


def watched(function: F) -> F:
    """Decorate ``__exit__``, so that ``unless_it_runs`` can see when it has been missed."""
    return cast(F, _WatchedExit(function))


def unless_it_runs(manager: Any, leave: Callable[[BaseException], object]) -> None:
    """Have ``leave`` called if the ``with`` statement ends before ``has_run`` is called.

    Call this in ``__enter__``.
    """

    def run(_: object) -> None:
        with contextlib.suppress(Exception):  # The handler's exception is already propagating.
            leave(UnseenError("a signal handler raised just as the block began or ended"))

    # A `with` statement looks up `__exit__` before it calls `__enter__`.
    reference = vars(manager).pop("_bound_exit", None)
    bound = reference() if reference else None
    if bound:
        manager._watch = weakref.ref(bound, run)


def has_run(manager: Any) -> None:
    """Cancel the watch. Call this at the end of ``__exit__``.

    Python ignores what a signal handler raises in a weak reference's callback, so the callback must
    not run without need.
    """
    manager._watch = None
