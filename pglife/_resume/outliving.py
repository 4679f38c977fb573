"""Finds what a stage has trained that its record would not bring back, such as a global model.

It follows references from the function and its arguments, before the body and after it.
"""

import gc
import inspect
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from pglife._diagnostics import places
from pglife._text import shown
from pglife._torch import tensors

_ENDS = types.FrameType, types.CodeType, types.TracebackType


class Surroundings:
    """Holds no tensor: that would keep its memory, and a weak reference would break ``.to()``."""

    def __init__(self, function: Any, arguments: Mapping[str, object]) -> None:
        self._function, self._arguments = function, arguments
        self._before = {id(each): mark for _, each in self._walk() if (mark := _mark(each))}

    def changed(self, kept: Collection[int], restored: Collection[int]) -> str | None:
        """How the function reaches an object that it has trained or kept, if there is one.

        ``kept`` are ids. ``restored`` are the ids and addresses that the record does bring back.
        """
        for name, each in self._walk():
            if id(each) in restored:
                continue
            if id(each) in kept:
                return name
            if (mark := _mark(each)) and _is_news(each, self._before.get(id(each)), mark):
                is_tensor = issubclass(type(each), torch.Tensor)
                if not (is_tensor and tensors.address(each) in restored):
                    return name
        return None

    def _walk(self) -> Iterator[tuple[str, Any]]:
        function = inspect.unwrap(self._function)
        package = (getattr(function, "__module__", None) or "").partition(".")[0]
        roots = [(f"the argument {shown(name)}", each) for name, each in self._arguments.items()]
        seen: set[int] = set()
        roots += [*_cells(function), *_globals(getattr(function, "__globals__", {}), seen)]
        roots.append(("the function", self._function))
        for name, root in roots:  # which grows
            level = [root]
            while level:
                further = []
                for each in level:
                    if id(each) not in seen:
                        seen.add(id(each))
                        yield name, each
                        further += _beyond(each, package, roots, seen)
                level = [each for each in further if gc.is_tracked(each) or type(each) is dict]


def _cells(function: Any) -> list[tuple[str, object]]:
    names = getattr(getattr(function, "__code__", None), "co_freevars", ())
    cells = zip(names, getattr(function, "__closure__", None) or (), strict=False)
    return [(f"the outer variable {shown(name)}", cell) for name, cell in cells]


def _globals(names: dict[str, object], seen: set[int]) -> list[tuple[str, object]]:
    if id(names) in seen:
        return []
    seen.add(id(names))
    own = (item for item in list(names.items()) if not str(item[0]).startswith("__"))
    return [(f"the global {shown(name)}", value) for name, value in own]


def _beyond(value: Any, package: str, roots: list[Any], seen: set[int]) -> list[object]:
    """What it refers to, short of the code and the modules of libraries."""
    kind = type(value)  # `isinstance` would run a proxy's code
    if kind is types.FunctionType:
        if _is_own(value.__globals__, package):
            roots += _globals(value.__globals__, seen)
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
    if issubclass(kind, types.ModuleType):
        names = object.__getattribute__(value, "__dict__")
        roots += _globals(names, seen) if _is_own(names, package) else []
        return []
    if issubclass(kind, type):
        is_own = str(vars(value).get("__module__")).partition(".")[0] in (package, "__main__")
        return list(vars(value).values()) if is_own else []
    is_ours = str(kind.__module__).partition(".")[0] == "pglife"
    if issubclass(kind, (torch.Tensor, *_ENDS)) or (
        is_ours and not issubclass(kind, torch.nn.Module)
    ):
        return []
    return gc.get_referents(value)


def _is_own(names: dict[str, Any], package: str) -> bool:
    is_beside = str(names.get("__name__")).partition(".")[0] == package
    return is_beside or places.is_own(str(names.get("__file__") or "<string>"))


def _is_trainable(value: Any) -> bool:
    is_tensor = issubclass(type(value), torch.Tensor)
    return is_tensor and (
        isinstance(value, torch.nn.Parameter) or value.is_leaf & value.requires_grad
    )


def _mark(value: Any) -> tuple[object, ...]:
    kind = type(value)
    if issubclass(kind, torch.optim.Optimizer):
        return (len(getattr(value, "state", ())),)
    if not (issubclass(kind, torch.Tensor) and (address := tensors.address(value))):
        return ()
    return tensors.sample(value) if _is_trainable(value) else address, tensors.version(value)


def _is_news(value: Any, before: tuple[object, ...] | None, after: tuple[object, ...]) -> bool:
    if issubclass(type(value), torch.Tensor) and not _is_trainable(value):
        return before is not None and before[0] == after[0] and before != after
    return before != after
