"""Digests of a stage's arguments. They are the same in every process, whatever its hash seed.

Plain data counts by value, tensors and arrays by content, and all else by type and structure.
"""

import argparse
import contextlib
import dataclasses
import datetime
import decimal
import enum
import functools
import gc
import hashlib
import inspect
import numbers
import os
import types
import uuid
from collections.abc import Iterable, Mapping, MutableSequence, Set
from typing import Any

import attrs
import torch
from torch.utils import data

from pglife._diagnostics.handlers import raise_if_a_handlers
from pglife._errors import UsageError
from pglife._resume.holders import is_stateful
from pglife._text import shown
from pglife._torch import tensors

_DEEPEST = 4  # objects, each inside the last
_ATOMS = {type(None), bool, int, float, complex, str, bytes}
_PRINTED = (
    *(range, slice, bytearray, decimal.Decimal, numbers.Number, uuid.UUID, torch.dtype),
    *(datetime.date, datetime.time, datetime.timedelta),
)
_PARTS = {  # of the datasets that are only containers
    data.TensorDataset: ("tensors",),
    data.Subset: ("dataset", "indices"),
    data.ConcatDataset: ("datasets",),
    data.DataLoader: ("dataset",),
}


def of_plain_data(value: object, name: str) -> str:
    walk = _Walk()
    digest = walk.digest(value)
    if walk.others:
        raise UsageError(
            f"{name}={shown(value)} is not plain data, since it is or holds a "
            f"{type(walk.others[0]).__name__}. Give a number, a string, or a list or dict of them."
        )
    return digest


def of_argument(value: object) -> tuple[str, str]:
    """The digest that counts, and one of what else can be seen, for the log."""
    walk = _Walk()
    return walk.digest(value), _hash(map(_details, walk.others))


def of_items(items: Any, count: int, *, closely: bool = False) -> list[str]:
    """A cheap digest for each item of a map. None is read from what may load it lazily.

    ``closely``: the attributes of objects count too, although ranks may rightly differ in them.
    """
    if not (isinstance(items, list | tuple | range) or hasattr(items, "shape")):
        return [""] * count
    sketch = _CloseSketch() if closely else _Sketch()
    return [sketch.digest(items[index]) for index in range(count)]


def structure_of(module: torch.nn.Module) -> dict[str, object]:
    named = *module.named_parameters(), *module.named_buffers()
    is_lazy = torch.nn.parameter.is_lazy
    return {name: None if is_lazy(t) else (list(t.shape), str(t.dtype)) for name, t in named}


def _hash(parts: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()[:32]


def _name_of(thing: Any) -> str:
    return f"{thing.__module__}.{thing.__qualname__}".replace("__mp_main__", "__main__")


class _Walk:
    def __init__(self) -> None:
        self.others: list[object] = []  # whose values do not count
        self._inside: set[int] = set()

    def digest(self, value: Any) -> str:
        if id(value) in self._inside:
            return "itself"
        self._inside.add(id(value))
        try:
            return _hash(self._parts(value))
        finally:
            self._inside.remove(id(value))

    def _each(self, values: Iterable[object]) -> list[object]:
        return [each if type(each) in _ATOMS else [self.digest(each)] for each in values]

    def _unordered(self, values: Iterable[object]) -> list[str]:
        return sorted(map(ascii, self._each(values)))

    def _parts(self, value: Any) -> list[object]:
        kind = type(value)
        if kind in _ATOMS:
            return [value]
        if isinstance(value, enum.Enum):
            return [_name_of(kind), self.digest(value.value)]
        if isinstance(value, (str, os.PathLike)):
            return [str.__str__(os.fsdecode(value))]
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if hasattr(kind, "__array__") and hasattr(value, "shape"):
            return self._array(value)
        if isinstance(value, _PRINTED):
            return [repr(value)]
        if is_stateful(value) or kind.__module__ == "pglife":
            return self._other(value)
        if isinstance(value, Mapping):
            return ["mapping", *self._unordered(value.items())]
        if isinstance(value, Set):
            return ["set", *self._unordered(value)]
        if isinstance(value, (tuple, MutableSequence)):
            return ["list", *self._each(value)]
        if (fields := _fields_of(value)) is not None:
            return [_name_of(kind), self.digest({n: getattr(value, n, None) for n in fields})]
        return self._other(value)

    def _tensor(self, value: torch.Tensor) -> list[object]:
        if value.is_sparse:
            whole = value.coalesce()
            return [list(value.shape), *self._each([whole.indices(), whole.values()])]
        if tensors.is_sharded(value) or not tensors.address(value):
            return self._other(value)  # a shard would depend on the number of ranks
        return [tensors.digest(value)]

    def _array(self, value: Any) -> list[object]:
        array, labels = value.__array__(), list(map(str, getattr(value, "columns", ())))
        if array.dtype.hasobject:
            return [labels, self.digest(array.tolist())]
        rows = array.reshape(-1)
        digest = hashlib.sha256()
        for start in range(0, len(rows), 2**20):  # it may be mapped from a large file
            digest.update(rows[start : start + 2**20].tobytes())
        return [labels, str(array.dtype), array.shape, digest.hexdigest()]

    def _other(self, value: Any) -> list[object]:
        self.others.append(value)
        parts: list[object] = [_name_of(type(value))]
        if isinstance(value, torch.nn.Module):
            parts += [structure_of(value), [each.requires_grad for each in value.parameters()]]
        elif isinstance(value, torch.optim.Optimizer):
            groups = ({**each, "params": len(each["params"])} for each in value.param_groups)
            parts += self._each(groups)
        elif isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
            parts += [value.is_nested or list(value.shape), str(value.dtype)]
        elif isinstance(value, functools.partial):
            parts += self._each([value.func, value.args, value.keywords])
        elif inspect.isroutine(value) or isinstance(value, type):
            parts.append(_name_of(value) if getattr(value, "__module__", None) else value.__name__)
        elif isinstance(value, data.Dataset):
            with contextlib.suppress(TypeError, NotImplementedError):
                parts.append(len(value))  # type: ignore[arg-type]
        names = (
            name for kind, names in _PARTS.items() if isinstance(value, kind) for name in names
        )
        return parts + self._each([getattr(value, name, None) for name in names])


class _Sketch(_Walk):
    """Only samples tensors and arrays, and looks once at what several items share."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, tuple[object, str]] = {}  # held, so that no id comes again

    def digest(self, value: Any) -> str:
        if id(value) not in self._known:
            self._known[id(value)] = value, super().digest(value)
        return self._known[id(value)][1]

    def _tensor(self, value: torch.Tensor) -> list[object]:
        is_whole = tensors.address(value) and not tensors.is_sharded(value)
        return [list(value.shape), tensors.sample(value)] if is_whole else self._other(value)

    def _array(self, value: Any) -> list[object]:
        array = value.__array__()
        return [array.shape, *super()._array(array.flat[:: array.size // 1024 | 1])]


class _CloseSketch(_Sketch):
    """Tells ``Ridge(1)`` from ``Ridge(10)``, and one closure from another."""

    _depth = 0

    def _other(self, value: Any) -> list[object]:
        parts = super()._other(value)
        if self._depth == _DEEPEST or isinstance(value, type | types.ModuleType | torch.Tensor):
            return parts
        if isinstance(value, torch.nn.Module):  # whose weights may be drawn anew in each run
            return parts + list(map(_settings, value.modules()))
        if isinstance(value, types.FunctionType):
            cells = [gc.get_referents(each) for each in value.__closure__ or ()]
            state: list[object] = [cells, value.__defaults__, value.__kwdefaults__]
        else:
            slots = (
                n
                for n in dir(type(value))
                if inspect.ismemberdescriptor(getattr(type(value), n, None))
            )
            state = [getattr(value, "__dict__", None), [getattr(value, n, None) for n in slots]]
        self._depth += 1
        try:
            return parts + self._each(state)
        except Exception as error:  # it holds something that cannot be read, such as a closed file
            raise_if_a_handlers(error)
            return parts
        finally:
            self._depth -= 1


def _fields_of(value: Any) -> Iterable[str] | None:
    """Those of an object that is only a record of values."""
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        return [each.name for each in dataclasses.fields(kind)]
    if attrs.has(kind):
        return list(attrs.fields_dict(kind))
    if isinstance(value, (argparse.Namespace, types.SimpleNamespace)):
        return list(vars(value))
    if kind is type and (names := [name for name in dir(value) if not name.startswith("_")]):
        found = (inspect.getattr_static(value, name) for name in names)  # `class CFG: lr = 0.1`
        return None if any(hasattr(type(each), "__get__") for each in found) else names
    return getattr(kind, "model_fields", None)  # pydantic's


def _details(value: Any) -> object:
    if isinstance(value, torch.nn.Module):
        return [*map(tensors.sample, value.parameters()), *map(_settings, value.modules())]
    if isinstance(value, types.FunctionType):
        return source_of(value)
    return "" if isinstance(value, type) else _settings(value)


def _settings(value: object) -> object:
    found = {**vars(type(value)), **getattr(value, "__dict__", {})}.items()
    return sorted((n, each) for n, each in found if type(each) in _ATOMS and str(n)[:1] != "_")


def source_of(function: Any) -> str:
    try:
        return _hash([inspect.getsource(function)])
    except (OSError, TypeError) as error:
        raise_if_a_handlers(error)
        return ""
