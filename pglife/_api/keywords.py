"""How the ``**options`` of ``stage``, ``split`` and ``map`` behave like ordinary keywords.

The options are declared in ``_options/options.py``. This module shows them in each function's
signature, refuses any other keyword, and turns them into a ``Request``.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import attrs

from pglife._options.options import Request
from pglife._resume import key_digests

F = TypeVar("F", bound=Callable[..., Any])


def in_signature(keywords: type) -> Callable[[F], F]:
    """Return a decorator that lists each option in place of ``**options``, as ``help`` shows it.

    The names and types come from the TypedDict ``keywords``, and the defaults from ``Request``.
    """
    fields = attrs.fields_dict(Request)
    options = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=fields[name].default, annotation=hint
        )
        for name, hint in keywords.__annotations__.items()
    ]

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        named = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        vars(function)["__signature__"] = signature.replace(parameters=[*named, *options])
        return function

    return decorate


def refuse_unknown(function: Callable[..., Any], given: Iterable[str]) -> None:
    """Raise Python's usual ``TypeError`` for a keyword that the function's signature lacks."""
    known = inspect.signature(function).parameters
    for name in given:
        if name not in known:
            raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}")


def request_for(kind: str, *, version: object = None, **given: Any) -> Request:
    """Check the arguments of the public function ``kind``, and return them as a request."""
    digest = None if version is None else key_digests.of_plain_data(version, "version")
    return Request.of(kind, version=digest, **given)
