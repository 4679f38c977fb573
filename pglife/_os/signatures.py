"""Reads a function's parameters and annotations, which Python 3.14 evaluates only on demand.

There an annotation may name what is imported only for a type checker, and evaluating it raises.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format

    _AS_TEXT: dict[str, Any] = {"annotation_format": Format.STRING}
else:
    _AS_TEXT: dict[str, Any] = {}


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Return the function's signature, and evaluate none of its annotations."""
    return inspect.signature(function, **_AS_TEXT)


def annotations_of(function: Callable[..., Any]) -> dict[str, object]:
    """Return the values of the function's annotations, or their text if one names nothing."""
    try:
        return dict(function.__annotations__)
    except NameError:
        return {name: each.annotation for name, each in signature_of(function).parameters.items()}
