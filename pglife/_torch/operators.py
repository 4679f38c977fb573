"""The Python functions behind the operators that ``torch.library.custom_op`` has made."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from pglife._torch import names


def _definitions() -> Mapping[str, Any]:
    found: Mapping[str, Any] = names.find("torch._library.custom_ops:OPDEFS", {})
    return found


def defined() -> list[tuple[str, object, object]]:
    """Return each custom operator's name, such as ``mylib::scale``, definition and function."""
    return [(name, each, each._init_fn) for name, each in list(_definitions().items())]


def name_of(value: Any) -> str | None:
    """Return the name of an operator, of its overloads or of its definition, or else None."""
    if issubclass(type(value), torch.library.CustomOpDef):
        return str(value._qualname)
    if issubclass(type(value), torch._ops.OpOverload):
        return str(value.name())
    if issubclass(type(value), torch._ops.OpOverloadPacket):
        return str(value._qualified_op_name)
    return None


def functions_of(name: str) -> list[Any]:
    """Return the functions that compute an operator and its gradient. A native one has none."""
    if (definition := _definitions().get(name)) is None:
        return []
    # Each device's kernel is in the closure of a wrapper.
    wrappers = map(inspect.unwrap, definition._backend_fns.values())
    kernels = [inspect.getclosurevars(each).nonlocals["fn"] for each in wrappers]
    return [definition._init_fn, definition._setup_context_fn, definition._backward_fn, *kernels]
