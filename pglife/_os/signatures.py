"""Reads a function's parameters and annotations, which Python 3.14 evaluates only on demand.

There an annotation may name what is imported only for a type checker, and evaluating it raises.
"""

import inspect
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    _AS_TEXT: dict[str, Any] = {"annotation_format": Format.STRING}
else:
    _AS_TEXT: dict[str, Any] = {}


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Return the function's signature, and evaluate none of its annotations."""
    return inspect.signature(function, **_AS_TEXT)


def parameters_of(code: CodeType) -> tuple[str, ...]:
    """Return the names of the code's parameters, without ``*args`` and ``**kwargs``."""
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def annotations_of(owner: Callable[..., Any]) -> dict[str, object]:
    """Return the annotations of a function or a class, or their text if one names nothing."""
    if sys.version_info >= (3, 14):
        try:
            return dict(get_annotations(owner))
        except NameError:
            return dict(get_annotations(owner, format=Format.STRING))
    return dict(inspect.get_annotations(owner))
