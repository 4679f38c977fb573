"""Digests for a record's key, and for telling a map's items apart.

Plain data counts by value, tensors and arrays by content, and all else by type and structure. What
that leaves out is compared as an input, by ``values/digest.py``. Stored records, also those of
format 1, are found by these digests, so none of them may ever change.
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
import pathlib
import types
import uuid
from collections.abc import Iterable, Mapping, MutableSequence, Set
from typing import Any

import attrs
import torch
from torch.utils import data

from pglife._errors import UsageError
from pglife._resume.reach.ownership import Ownership
from pglife._resume.values import anatomy, configs
from pglife._resume.values.anatomy import ATOMS, name_of
from pglife._resume.values.contents import Contents
from pglife._resume.values.digest import Digester
from pglife._resume.values.holders import is_stateful
from pglife._text import shown
from pglife._torch import tensors

_DEEPEST = 4  # `_CloseSketch` looks into this many objects, each inside the last.
# Values of these types count by their `repr`.
_PRINTED = (
    *(range, slice, bytearray, decimal.Decimal, numbers.Number, uuid.UUID, torch.dtype),
    *(datetime.date, datetime.time, datetime.timedelta),
)
# Values of these types can be read without running the user's code.
_SAFE = torch.Tensor, pathlib.PurePath, type
# These datasets and loaders are only containers, and count by the attributes that are named here.
_PARTS = {
    data.TensorDataset: ("tensors",),
    data.Subset: ("dataset", "indices"),
    data.ConcatDataset: ("datasets",),
    data.DataLoader: ("dataset",),
}


def of_plain_data(value: object, name: str) -> str:
    """Return the digest of the option ``name``. Raise ``UsageError`` unless it is plain data."""
    walk = Walk()
    digest = walk.digest(value)
    if walk.others:
        raise UsageError(
            f"{name}={shown(value)} is not plain data, since it is or holds a "
            f"{type(walk.others[0]).__name__}. Give a number, a string, or a list or dict of them."
        )
    return digest


@attrs.frozen
class Digests:
    """The digests of a call's arguments, and whether format 1 would have had the same."""

    by_name: dict[str, str]
    are_as_in_format_1: bool


def of_arguments(
    arguments: Mapping[str, object], ownership: Ownership, contents: Contents
) -> Digests:
    """Return the digests of a call's arguments, without running the user's code or raising."""
    walk = _CarefulWalk(ownership, contents)
    found = {name: walk.digest(each) for name, each in arguments.items()}
    return Digests(found, not walk.has_deviated)


def of_items(items: Any, count: int, *, closely: bool = False) -> list[str]:
    """Return a cheap digest of each item of a map.

    The digests are empty if ``items`` may load its elements lazily. With ``closely``, the
    attributes of objects count too, although ranks may rightly differ in them.
    """
    if not (isinstance(items, list | tuple | range) or hasattr(items, "shape")):
        return [""] * count
    sketch = _CloseSketch() if closely else _Sketch()
    return [sketch.digest(items[index]) for index in range(count)]


def structure_of(module: torch.nn.Module) -> dict[str, object]:
    """Return the shape and dtype of each parameter and buffer, or None for a lazy one."""
    named = *module.named_parameters(), *module.named_buffers()
    is_lazy = torch.nn.parameter.is_lazy
    return {name: None if is_lazy(t) else (list(t.shape), str(t.dtype)) for name, t in named}


def hash_of(parts: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()[:32]


class Walk:
    """A walk that digests values as format 1 did. Its subclasses are more careful or cheaper."""

    def __init__(self) -> None:
        self.others: list[object] = []  # the objects that have counted only by type and structure
        self._inside: set[int] = set()  # the ids of the values around the present one

    def digest(self, value: Any) -> str:
        if id(value) in self._inside:
            return "itself"
        self._inside.add(id(value))
        try:
            return hash_of(self._parts(value))
        finally:
            self._inside.remove(id(value))

    def _each(self, values: Iterable[object]) -> list[object]:
        return [each if type(each) in ATOMS else [self.digest(each)] for each in values]

    def _unordered(self, values: Iterable[object]) -> list[str]:
        return sorted(map(ascii, self._each(values)))

    def _parts(self, value: Any) -> list[object]:
        """Return the plain data whose hash is the value's digest."""
        kind = type(value)
        if kind in ATOMS:
            return [value]
        if isinstance(value, enum.Enum):
            return [name_of(kind), self.digest(value.value)]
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
            return [name_of(kind), self.digest({n: getattr(value, n, None) for n in fields})]
        return self._other(value)

    def _tensor(self, value: torch.Tensor) -> list[object]:
        if value.is_sparse:
            whole = value.coalesce()
            return [list(value.shape), *self._each([whole.indices(), whole.values()])]
        if tensors.is_sharded(value) or not tensors.address(value):
            return self._other(value)  # A shard would depend on the number of ranks.
        return [tensors.digest(value)]

    def _array(self, value: Any) -> list[object]:
        array = value.__array__()
        labels = list(map(str, getattr(value, "columns", ())))
        if array.dtype.hasobject:
            return [labels, self.digest(array.tolist())]
        return [labels, str(array.dtype), array.shape, self._bytes_of(array, value)]

    def _bytes_of(self, array: Any, value: Any) -> str:
        return Contents().digest(array)

    def _other(self, value: Any) -> list[object]:
        """Return the type and structure of an object that is not plain data."""
        self.others.append(value)
        parts: list[object] = [name_of(type(value))]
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
            parts.append(name_of(value) if getattr(value, "__module__", None) else value.__name__)
        elif isinstance(value, data.Dataset):
            with contextlib.suppress(TypeError, NotImplementedError):
                parts.append(len(value))  # type: ignore[arg-type]
        names = (
            name for kind, names in _PARTS.items() if isinstance(value, kind) for name in names
        )
        return parts + self._each([getattr(value, name, None) for name in names])


class _CarefulWalk(Walk):
    """A walk that never raises, runs none of the user's code, and reuses an inventory's hashes."""

    def __init__(self, ownership: Ownership, contents: Contents) -> None:
        super().__init__()
        self._ownership = ownership
        self._contents = contents
        self.has_deviated = False  # whether some digest differs from that of a plain `Walk`

    def _parts(self, value: Any) -> list[object]:
        try:
            found = self._without_running(value)
            return super()._parts(value) if found is None else found
        except Exception:
            self.has_deviated = True
            return [name_of(type(value))]

    def _without_running(self, value: Any) -> list[object] | None:
        """Return the parts of a value that ``Walk`` must not read, or None if it may read it."""
        kind = type(value)
        if kind in ATOMS or issubclass(kind, _SAFE) or anatomy.is_array(value):
            return None
        is_container = issubclass(kind, anatomy.CONTAINERS)
        is_lazy = issubclass(kind, Mapping | Set | MutableSequence | os.PathLike | data.Dataset)
        is_lazy |= hasattr(kind, "__array__") and self._ownership.has_class(kind)
        if is_container and len(value) > anatomy.LONG:
            found: list[object] = [self._of_long(value)]
        elif configs.is_omegaconf(value):
            found = ["mapping", *self._unordered(configs.entries_of(value).items())]
        elif is_container and issubclass(kind, dict) and kind.items is not dict.items:
            found = ["mapping", *self._unordered(anatomy.entries_of(value).items())]
        elif is_lazy and not is_container and kind not in _PARTS:
            found = [name_of(kind)]
        else:
            return None
        self.has_deviated = True
        return found

    def _of_long(self, value: Any) -> str:
        return Digester(self._ownership, self._contents).digest(value)

    def _tensor(self, value: torch.Tensor) -> list[object]:
        is_whole = tensors.address(value) and not tensors.is_sharded(value)
        return [self._contents.digest(value)] if is_whole else super()._tensor(value)

    def _bytes_of(self, array: Any, value: Any) -> str:
        if getattr(value, "filename", None):  # Its file is an input, and may be huge.
            self.has_deviated = True
            return self._contents.mark(value)
        return self._contents.digest(array)


class _Sketch(_CarefulWalk):
    """A walk that only samples tensors and arrays, and reads what several items share once."""

    def __init__(self) -> None:
        super().__init__(Ownership(""), Contents(only_samples=True))
        # Each value is held beside its digest, so that its id is not reused.
        self._known: dict[int, tuple[object, str]] = {}

    def digest(self, value: Any) -> str:
        if id(value) not in self._known:
            self._known[id(value)] = value, super().digest(value)
        return self._known[id(value)][1]

    def _without_running(self, value: Any) -> list[object] | None:
        """Deviate from ``Walk`` only where it is unsafe, since an item's digest seeds the item."""
        kind = type(value)
        is_plain = issubclass(kind, anatomy.CONTAINERS) and not self._ownership.has_class(kind)
        is_libraries = not (configs.is_omegaconf(value) or self._ownership.has_class(kind))
        if is_plain or is_libraries or issubclass(kind, data.Dataset):
            return None
        if configs.is_omegaconf(value) and issubclass(kind, MutableSequence):
            return ["list", *self._each(configs.entries_of(value).values())]
        found = super()._without_running(value)
        return self._other(value) if found == [name_of(kind)] else found

    def _tensor(self, value: torch.Tensor) -> list[object]:
        is_whole = tensors.address(value) and not tensors.is_sharded(value)
        return [list(value.shape), tensors.sample(value)] if is_whole else self._other(value)

    def _array(self, value: Any) -> list[object]:
        array = value.__array__()
        return [array.shape, *super()._array(array.flat[:: array.size // 1024 | 1])]


class _CloseSketch(_Sketch):
    """A sketch that tells ``Ridge(1)`` from ``Ridge(10)``, and one closure from another."""

    _depth = 0

    def _other(self, value: Any) -> list[object]:
        parts = super()._other(value)
        if self._depth == _DEEPEST or isinstance(value, type | types.ModuleType | torch.Tensor):
            return parts
        if isinstance(value, torch.nn.Module):  # Its weights may be drawn anew in each run.
            return parts + list(map(settings_of, value.modules()))
        if isinstance(value, types.FunctionType):
            cells = [gc.get_referents(each) for each in value.__closure__ or ()]
            state: list[object] = [cells, value.__defaults__, value.__kwdefaults__]
        else:
            kind = type(value)
            slots = (n for n in dir(kind) if inspect.ismemberdescriptor(getattr(kind, n, None)))
            state = [getattr(value, "__dict__", None), [getattr(value, n, None) for n in slots]]
        self._depth += 1
        try:
            return parts + self._each(state)
        except Exception:  # It holds something that cannot be read, such as a closed file.
            return parts
        finally:
            self._depth -= 1


def _fields_of(value: Any) -> Iterable[str] | None:
    """Return the field names of an object that only groups values, and None for any other."""
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        return [each.name for each in dataclasses.fields(kind)]
    if attrs.has(kind):
        return list(attrs.fields_dict(kind))
    if isinstance(value, (argparse.Namespace, types.SimpleNamespace)):
        return list(vars(value))
    if kind is type and (names := [name for name in dir(value) if not name.startswith("_")]):
        # This is a class that holds settings, as in `class CFG: lr = 0.1`.
        found = (inspect.getattr_static(value, name) for name in names)
        return None if any(hasattr(type(each), "__get__") for each in found) else names
    return getattr(kind, "model_fields", None)  # A model of pydantic has these.


def settings_of(value: object) -> object:
    """Return the public attributes of an object and its class that are numbers, strings or such."""
    found = {**vars(type(value)), **getattr(value, "__dict__", {})}.items()
    return sorted((n, each) for n, each in found if type(each) in ATOMS and str(n)[:1] != "_")
