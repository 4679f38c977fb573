"""From what a record holds to ordinary state dicts and plain data."""

import collections
import contextlib
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import torch

from pglife._resume.loading.items import StandIn

# Compiling and activation checkpointing put a module under these attributes.
_COMPILED = "_orig_mod"
_WRAPPERS = _COMPILED, "_checkpoint_wrapped_module"
_PARALLEL = torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel


class Lacking(Exception):
    """A value needs something that the record does not hold. The argument names that."""


def without_wrappers(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in _WRAPPERS)


def state_of_model(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's state dict with the names that it would have without any wrapper."""
    # A record holds what is inside DDP, unless that was itself compiled.
    around_ddp = f"{_COMPILED}.module."
    prefix = around_ddp if state and all(name.startswith(around_ddp) for name in state) else ""
    return below(state, prefix)


def below(state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the part of a model's state dict whose names have this prefix, without wrappers."""

    def renamed(table: Mapping[str, Any]) -> Any:
        inside = (name for name in table if f"{name}.".startswith(prefix))
        return collections.OrderedDict(
            (without_wrappers(name[len(prefix) :]), table[name]) for name in inside
        )

    found = renamed(state)
    # torch notes each layer's version in an attribute, by which it loads that layer.
    for name, table in getattr(state, "__dict__", {}).items():
        setattr(found, name, renamed(table) if isinstance(table, Mapping) else table)
    return found  # type: ignore[no-any-return]


class Simplifier:
    """Replaces models, optimizers and schedulers by state dicts, and stand-ins by plain data.

    ``resolve`` gives the value of one of the run's objects by its path, or raises ``Lacking``.
    """

    def __init__(self, resolve: Callable[[str], Any]) -> None:
        self._resolve = resolve
        self._done: dict[int, tuple[object, object]] = {}  # each original is held with its result

    def __call__(self, value: Any) -> Any:
        if value is None or type(value) in (int, float, bool, str, bytes):
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, value  # A cycle finds the original.
            self._done[id(value)] = value, self._simplified(value)
        return self._done[id(value)][1]

    def _simplified(self, value: Any) -> Any:
        if _is_reference(value):
            found = self._resolve(value.path)
            return _view_of(found, value) if value.view else found
        if isinstance(value, StandIn) and not vars(value)["given"].is_model:
            return self._of_instance(vars(value)["given"])
        if isinstance(value, torch.nn.Module):
            return self._of_model(value)
        if isinstance(value, torch.optim.Optimizer):
            return self(_state_of_optimizer(value))
        if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
            return self(value.state_dict())
        if isinstance(value, torch.Tensor):
            return value
        if isinstance(value, dict):
            for key, each in list(value.items()):
                if _is_reference(key):
                    raise Lacking(key.path)
                value[key] = self(each)
        elif isinstance(value, list):
            value[:] = map(self, value)
        elif type(value) is tuple:
            return tuple(map(self, value))
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            return type(value)(*map(self, value))
        elif _has_stand_in(value):
            if not hasattr(value, "__dict__"):
                raise Lacking(f"a part of its {type(value).__name__}")
            vars(value).update({name: self(each) for name, each in vars(value).items()})
        return value

    def _of_instance(self, given: Any) -> Any:
        """Return the content of an object whose class is not at hand."""
        if given.entries or given.elements:
            return self(given.entries or given.elements)
        state = given.state
        if type(state) is tuple and len(state) == 2 and isinstance(state[1], dict):
            state = {**(state[0] or {}), **state[1]}  # The second has the slots.
        if state is not None:
            return self(state)
        return self(given.arguments[0] if len(given.arguments) == 1 else given.arguments)

    def _of_model(self, model: Any) -> dict[str, Any]:
        """Return a model's state dict. Its layers and weights may be objects from outside."""
        found: dict[str, Any] = collections.OrderedDict()
        if isinstance(model, _PARALLEL):
            return self(model.module)  # type: ignore[no-any-return]
        if not _has_references(model):
            with contextlib.suppress(Exception):  # A hook of the model may be a stand-in.
                return below(_unwrapped(model).state_dict(), "")
        for name, each in (
            *model.named_parameters(recurse=False),
            *model.named_buffers(recurse=False),
        ):
            found[name] = self(each).detach()
        for name, child in model.named_children():
            found |= {f"{name}.{key}": each for key, each in self(child).items()}
        return below(found, "")


def _is_reference(value: object) -> bool:
    """Return whether the value stands for one of the run's own objects."""
    return isinstance(value, type) and issubclass(value, StandIn)


def _state_of_optimizer(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return an optimizer's state dict. torch numbers only those weights that are tensors."""
    found = optimizer.state_dict()
    numbers = {
        weight.path: number
        for group, packed in zip(optimizer.param_groups, found["param_groups"], strict=True)
        for weight, number in zip(group["params"], packed["params"], strict=True)
        if _is_reference(weight)
    }
    found["state"] = {
        numbers[key.path] if _is_reference(key) else key: each
        for key, each in found["state"].items()
    }
    return found


def _has_references(model: Any) -> bool:
    """Return whether some layer or weight in a model is one of the run's own objects."""
    own = *model.parameters(recurse=False), *model.buffers(recurse=False)
    children = list(model.children())
    return any(isinstance(each, type) for each in (*own, *children)) or any(
        map(_has_references, children)
    )


def _unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """Take the DDP wrappers out from among a model's layers."""
    for name, child in list(model.named_children()):
        model.add_module(name, _unwrapped(child.module if isinstance(child, _PARALLEL) else child))
    return model


def _view_of(base: Any, stand_in: type[StandIn]) -> torch.Tensor:
    if not isinstance(base, torch.Tensor):
        raise Lacking(stand_in.path)
    shape, stride, start = stand_in.view
    return base.detach().as_strided(shape, stride, base.storage_offset() + start)


class _Searcher(pickle.Pickler):
    """Walks through any object as pickle does, and notes whether it meets a stand-in."""

    has_found = False

    def persistent_id(self, value: Any) -> object:
        kind = value if isinstance(value, type) else type(value)
        self.has_found = self.has_found or issubclass(kind, StandIn)
        return "passed" if issubclass(kind, StandIn | torch.Tensor) else None


def _has_stand_in(value: object) -> bool:
    searcher = _Searcher(io.BytesIO(), pickle.HIGHEST_PROTOCOL, buffer_callback=lambda _: None)
    searcher.dump(value)
    return searcher.has_found
