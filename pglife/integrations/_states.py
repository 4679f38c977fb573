"""The state of one attribute of a user's object, in the types that ``weights_only`` loads.

A state is a number or a string, or else a tuple that begins with its kind. Objects of the user's
classes are described by their attributes, so that to load one runs no code from the checkpoint.
"""

import argparse
import collections
import contextlib
import copy
import datetime
import dis
import enum
import functools
import inspect
import pathlib
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils import data

from pglife._resume.exits import signal_flags
from pglife._resume.reach.ownership import Ownership, package_of
from pglife._resume.reach.variables import UNBOUND, Variable
from pglife._resume.values import anatomy, digest, holders, nodes, worker_data
from pglife._resume.values.anatomy import ATOMS
from pglife._resume.values.contents import Contents
from pglife._resume.values.holders import Misfit
from pglife._torch import hidden, tensors
from pglife.integrations import _plain as plain

TRAINERS = "lightning", "lightning_fabric", "pytorch_lightning", "transformers", "accelerate"
DATA = data.Dataset, data.Sampler, data.DataLoader

_ownerships = {Ownership("")}  # There is one more for each package that has made a callback.
LEFT_ALONE = ("left alone",)
TOO_LARGE = ("too large",)
_NOT_WHOLE = "same", "iterator", *LEFT_ALONE, *TOO_LARGE
_NAMESPACES = argparse.Namespace, types.SimpleNamespace
_DATES = datetime.datetime, datetime.date, datetime.time
_FACTORIES = {each.__name__: each for each in (list, dict, set, int, float)}
_CODE = types.FunctionType, types.MethodType, types.BuiltinFunctionType, type
_LONG_INSIDE = 100  # A mark samples a longer container that lies inside another value.
_ENTRY = 16  # Each value counts as this many bytes, beside its content.


class _TooLarge(Exception):
    """The state would take more than its share of the checkpoint."""


class Shared:
    """Stands for an object whose attributes are variables, such as a module's globals."""

    def __init__(self, user: str, title: str, variables: dict[str, Variable]) -> None:
        self.title = title  # the name of the module, class or function that has them
        self.path = f"{user}<{title}>"  # `user` is the class or function that names them.
        self.variables = variables

    def values(self) -> dict[str, Any]:
        """Return the values that are data, by their names."""
        found = {name: each.read() for name, each in self.variables.items()}
        return {name: each for name, each in found.items() if _is_shared_data(each)}


def _is_shared_data(value: object) -> bool:
    """Return whether the variable has a value, and one that is no code."""
    kind = type(value)
    is_code = issubclass(kind, (*_CODE, types.ModuleType)) or hasattr(kind, "__get__")
    return not (value is UNBOUND or is_code)


def note_caller() -> None:
    """Take the package that has called this function's caller for the user's, even if installed."""
    _ownerships.add(Ownership(package_of(sys._getframe(2).f_globals.get("__name__"))))


def is_own(kind: type) -> bool:
    return any(each.has_class(kind) for each in _ownerships)


def is_own_module(namespace: Mapping[str, Any]) -> bool:
    return any(each.has_namespace(namespace) for each in _ownerships)


def functions_of(kinds: Iterable[type]) -> Iterator[tuple[str, types.FunctionType]]:
    """Yield the name and the function of each method and property that these classes define."""
    for kind in kinds:
        for name, member in vars(kind).items():
            for each in (member.fget, member.fset) if type(member) is property else [member]:
                if type(each) is types.FunctionType:
                    inner = inspect.unwrap(each)
                    yield name, inner if type(inner) is types.FunctionType else each


def methods_of(kinds: Iterable[type]) -> Iterator[tuple[str, types.CodeType]]:
    """Do as ``functions_of`` does, with the code of each function."""
    return ((name, each.__code__) for name, each in functions_of(kinds))


def names_used_by(codes: Iterable[types.CodeType], *opnames: str) -> frozenset[str]:
    """Return the names that the code gives to instructions of these kinds."""
    steps = (each for code in codes for each in dis.get_instructions(code))
    return frozenset(each.argval for each in steps if each.opname in opnames)


def has_attributes(value: object) -> bool:
    """Return whether the value is of the user's class, a namespace, or a metric of torchmetrics."""
    kind = type(value)
    if issubclass(kind, (*_CODE, enum.Enum, types.ModuleType)) or nodes.is_left_alone(value):
        return False
    return kind in _NAMESPACES or holders.is_metric(value) or is_own(kind)


def attributes_of(owner: Any) -> dict[str, Any]:
    """Return an object's attributes. Of a metric, those are what it has been given so far."""
    if type(owner) is Shared:
        return owner.values()
    if holders.is_metric(owner):
        return {name: getattr(owner, name) for name in (*owner._defaults, "_update_count")}
    if isinstance(owner, torch.nn.Module):  # The trainer sets the mode, and saves other buffers.
        found = anatomy.attributes_of(owner) | hidden.unsaved_buffers_of(owner)
        return {name: each for name, each in found.items() if name != "training"}
    return anatomy.attributes_of(owner)


def set_attribute(owner: Any, name: str, value: object) -> None:
    """Set one of ``attributes_of``, without running a ``__setattr__`` of the user's."""
    if type(owner) is Shared:
        owner.variables[name].write(value)
    elif isinstance(owner, torch.nn.Module) and name in hidden.unsaved_buffers_of(owner):
        torch.nn.Module.__setattr__(owner, name, value)  # type: ignore[arg-type]
    else:
        object.__setattr__(owner, name, value)


def fingerprint(value: object) -> str:
    """Return a digest by which another run tells whether it has an equal value."""
    if issubclass(type(value), _CODE):
        return anatomy.name_of(value)
    try:
        return digest.Digester(Ownership(""), Contents()).digest(value)
    except Exception:  # What cannot be read is known by its class.
        return anatomy.name_of(type(value))


class Reader:
    """Takes the states of values. It refers to the ``known`` objects by their paths.

    All states together may take ``room`` bytes. Without that, a state is only a mark
    that shows a change in this process, and large data is only sampled.
    """

    def __init__(self, known: Mapping[str, Any], room: int | None = None) -> None:
        self._paths = {id(each): path for path, each in known.items()}
        self._views = {_place_of(e): path for path, e in known.items() if torch.is_tensor(e)}
        self._around: list[int] = []
        self._room = room

    def state_of(self, value: Any) -> Any:
        self._spend(_ENTRY + (len(value) if type(value) in (str, bytes) else 0))
        if type(value) in ATOMS:
            return ("plain", plain.encode(value)) if type(value) is bytes else value
        if id(value) in self._paths:
            return "known", self._paths[id(value)]
        if id(value) in self._around or _is_left_alone(value):
            return LEFT_ALONE
        self._around.append(id(value))
        try:
            return self._state_of_object(value)
        finally:
            self._around.pop()

    def state_within(self, value: Any, most: int | None) -> Any:
        """Return the state, or ``TOO_LARGE`` if it needs over ``most`` bytes or cannot be taken."""
        room = self._room or 0
        self._room = given = min(room, most or room)
        try:
            state = self.state_of(value)
        except Exception:  # A `state_dict` may raise anything.
            self._room = room
            return TOO_LARGE
        self._room += room - given
        return state

    def _spend(self, size: int) -> None:
        if self._room is not None:
            self._room -= size
            if self._room < 0:
                raise _TooLarge

    def _state_of_object(self, value: Any) -> Any:
        kind = type(value)
        is_array = package_of(kind.__module__) == "numpy" and hasattr(kind, "tobytes")
        if issubclass(kind, torch.Tensor) and tensors.is_dense(value) and not value.is_meta:
            return self._state_of_tensor(value)
        if is_array and not value.dtype.hasobject:
            self._spend(value.nbytes)
            is_marked = self._room is None and anatomy.is_array(value)
            return "plain", _mark_of_array(value) if is_marked else plain.encode(value)
        if issubclass(kind, pathlib.PurePath):
            return "path", str(value)
        if kind is datetime.timedelta:
            return "duration", value.days, value.seconds, value.microseconds
        if kind in _DATES:
            return "date", _name_of(kind), value.isoformat()
        if (package_of(kind.__module__), kind.__name__) == ("pandas", "DataFrame"):
            content = value.to_dict("tight"), {name: str(e) for name, e in value.dtypes.items()}
            return "table", _name_of(kind), self.state_of(content)
        if issubclass(kind, enum.Enum):
            return "member", _name_of(kind), value.name
        if issubclass(kind, anatomy.CONTAINERS):
            return self._state_of_container(value)
        if holders.is_generator(value):
            return "generator", _name_of(kind), plain.encode(holders.state_of_generator(value))
        is_torchs = issubclass(kind, torch.nn.Module | torch.optim.Optimizer)
        if has_attributes(value) and (holders.is_metric(value) or not is_torchs):
            found = {name: self.state_of(each) for name, each in attributes_of(value).items()}
            return "object", _name_of(kind), found
        if issubclass(kind, torch.nn.Module):
            modes = [each.training for each in value.modules()]
            trained = [each.requires_grad for each in value.parameters()]
            return "model", _name_of(kind), self.state_of(dict(value.state_dict())), modes, trained
        if holders.is_stateful(value):
            return "state", _name_of(kind), self.state_of(dict(value.state_dict()))
        if hasattr(kind, "__next__"):
            return "iterator", _name_of(kind)
        return "same", id(value) if self._room is None else fingerprint(value)

    def _state_of_tensor(self, value: torch.Tensor) -> Any:
        if _place_of(value) in self._views:  # A state dict of the model holds such views.
            return "view", self._views[_place_of(value)]
        if self._room is None:
            return "tensor", list(value.shape), _mark_of_array(value)
        if tensors.is_sharded(value):
            return "same", fingerprint(value)
        self._spend(value.nbytes)
        return "tensor", value.detach().to("cpu", copy=True), not value.is_cpu

    def _state_of_container(self, value: Any) -> Any:
        is_dict = isinstance(value, dict)
        content = signal_flags.undone_in(value, value)
        rows = content.items() if is_dict else content
        longest = anatomy.LONG if len(self._around) == 1 else _LONG_INSIDE
        if self._room is None and len(value) > longest:
            rows = [(len(value), _hash_of(rows)), *digest.sample_of(value)]
        if is_dict:
            states = [[self.state_of(key), self.state_of(each)] for key, each in rows]
            factory = value.default_factory if type(value) is collections.defaultdict else None
            return "container", _name_of(type(value)), states, getattr(factory, "__name__", None)
        limit = value.maxlen if isinstance(value, collections.deque) else None
        return "container", _name_of(type(value)), list(map(self.state_of, rows)), limit


def _mark_of_array(value: Any) -> str:
    return Contents(only_samples=value.nbytes > worker_data.LARGEST).mark(value)


def _hash_of(rows: Any) -> int:
    """Return a hash that shows a change of one number among many, or 0 if there is no cheap one."""
    if len(rows) * _ENTRY <= worker_data.LARGEST:
        with contextlib.suppress(TypeError):
            return hash(tuple(rows))
    return 0


def _place_of(tensor: Any) -> object:
    """Return what a tensor shares with a view of all of it."""
    if not tensors.address(tensor):
        return id(tensor)
    return tensors.address(tensor), tensors.local(tensor).storage_offset(), tensor.shape


def _is_left_alone(value: object) -> bool:
    """Return whether the value is a tool, a part of the trainer, or data that a loader has."""
    kind = type(value)
    if issubclass(kind, anatomy.CONTAINERS) or issubclass(kind, torch.nn.Module):
        return issubclass(kind, DATA)
    is_trainers = package_of(kind.__module__) in TRAINERS
    is_tool = nodes.is_left_alone(value) or kind is torch.device or kind.__module__ == "logging"
    is_tool = is_tool or (kind.__module__ in ("csv", "_csv") and hasattr(kind, "writerow"))
    return is_tool or is_trainers or issubclass(kind, DATA) or anatomy.is_default_generator(value)


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}".replace("__mp_main__", "__main__")


def _class_named(name: str, present: object) -> Any:
    """Return the class of this name, which is the present value's or is in a loaded module."""
    if _name_of(type(present)) == name:
        return type(present)
    module, _, inner = name.partition(":")
    found = functools.reduce(
        lambda outer, word: getattr(outer, word, None), inner.split("."), sys.modules.get(module)
    )
    if not isinstance(found, type):
        raise _not_made(name)
    return found


def _not_made(name: str) -> Misfit:
    return Misfit(f"had become a {name.partition(':')[2]}, which this run has not made")


class Writer:
    """Makes values from their states, or raises ``Misfit``."""

    def __init__(self, known: Mapping[str, Any], device: torch.device) -> None:
        self._known = known
        self._device = device

    def value_of(self, state: Any, present: Any, *, is_in_place: bool = False) -> Any:
        """Return the value, given the one that this run has in its place.

        An object is loaded into that one. A container or an array is only with ``is_in_place``.
        """
        if type(state) is not tuple:
            return state
        kind, *parts = state
        if state == LEFT_ALONE:
            return present
        if kind in ("known", "view") and parts[0] in self._known:
            found = self._known[parts[0]]
            return found.detach() if kind == "view" else found
        if kind == "plain":
            found = plain.decode(parts[0], self._device)
            if is_in_place and anatomy.is_array(present) and _is_alike(found, present):
                present[...] = found
                return present
            return found
        if kind == "path":
            return pathlib.Path(parts[0])
        if kind == "duration":
            return datetime.timedelta(*parts)
        if kind == "date":
            return _class_named(parts[0], present).fromisoformat(parts[1])
        if kind == "table":
            content, dtypes = self.value_of(parts[1], None)
            return _class_named(parts[0], present).from_dict(content, "tight").astype(dtypes)
        if kind == "model":
            return self._model(parts, present)
        if kind == "member":
            return _class_named(parts[0], present)[parts[1]]
        if kind == "tensor":
            return self._tensor(parts[0], parts[1], present, is_in_place)
        if kind == "container":
            return self._container(parts, present, is_in_place)
        if kind in ("object", "state", "generator"):
            return self._object(kind, parts[0], parts[1], present)
        if kind == "iterator":
            raise Misfit("is an iterator, whose place cannot be saved")
        if kind != "same" or fingerprint(present) != parts[0]:
            raise Misfit("had changed, and is too large to save or is not plain data")
        return present

    def _tensor(self, saved: torch.Tensor, is_on_device: bool, present: Any, in_place: bool) -> Any:
        is_trained = digest.is_trainable(present)  # An optimizer refers to this very object.
        if (in_place or is_trained) and torch.is_tensor(present) and _is_alike(saved, present):
            with torch.inference_mode(present.is_inference()), torch.no_grad():
                present.copy_(saved)
            return present
        return saved.to(self._device if is_on_device else "cpu", copy=True)

    def _container(self, parts: list[Any], present: Any, is_in_place: bool) -> Any:
        name, states, setting = parts
        kind = _class_named(name, present)
        is_alike = type(present) is kind
        if not issubclass(kind, anatomy.CONTAINERS):
            raise _not_made(name)
        if issubclass(kind, dict):
            earlier = present if is_alike else {}
            keys = [self.value_of(key, None) for key, _ in states]
            content: Any = {
                key: self.value_of(each, earlier.get(key))
                for key, (_, each) in zip(keys, states, strict=True)
            }
        else:
            earlier = list(present) if is_alike else []
            earlier += [None] * (len(states) - len(earlier))
            content = list(map(self.value_of, states, earlier))
        if issubclass(kind, tuple | frozenset):
            return kind._make(content) if hasattr(kind, "_make") else kind(content)
        if is_alike:
            found = present if is_in_place else copy.copy(present)
        elif kind is collections.deque:
            found = kind(maxlen=setting)
        elif kind is collections.defaultdict:
            if setting not in (None, *_FACTORIES):
                raise _not_made(name)
            found = kind(_FACTORIES.get(setting))
        else:
            found = kind.__new__(kind)
        holders.Bulk(found).restore({"kind": holders.Bulk.kind, "state": content})
        return found

    def _model(self, parts: list[Any], present: Any) -> Any:
        """Load a model. One that was first made in mid-training is copied from the trained one."""
        name, state, modes, trained = parts
        known = list(self._known.values())
        if _name_of(type(present)) != name or any(present is each for each in known):
            layout = _layout_of(self.value_of(state, None))
            alike = (each for each in known if _name_of(type(each)) == name)
            original = next((e for e in alike if _layout_of(e.state_dict()) == layout), None)
            if original is None:
                raise _not_made(name)
            present = copy.deepcopy(original)
        present.load_state_dict(self.value_of(state, dict(present.state_dict())))
        for layer, mode in zip(present.modules(), modes, strict=False):
            layer.training = mode
        for parameter, flag in zip(present.parameters(), trained, strict=False):
            parameter.requires_grad_(flag)
        return present

    def _object(self, kind: str, name: str, state: Any, present: Any) -> Any:
        is_known = any(present is each for each in self._known.values())
        if _name_of(type(present)) != name or is_known:
            own = _class_named(name, present)
            is_plain = own in _NAMESPACES or is_own(own)
            if kind != "object" or not is_plain or issubclass(own, torch.nn.Module):
                raise _not_made(name)
            present = own.__new__(own)
        if kind == "generator":
            holders.set_generator(present, plain.decode(state, torch.device("cpu")))
        elif kind == "state":
            present.load_state_dict(self.value_of(state, dict(present.state_dict())))
        else:
            found = attributes_of(present)
            for key, each in state.items():
                object.__setattr__(present, key, self.value_of(each, found.get(key)))
        return present


def is_like_one_of(value: object, known: Iterable[object]) -> bool:
    """Return whether the value is a model that a copy of a known one could be loaded from."""
    if not isinstance(value, torch.nn.Module):
        return False
    alike = (each for each in known if type(each) is type(value))
    layout = _layout_of(value.state_dict())
    return any(_layout_of(each.state_dict()) == layout for each in alike)


def _layout_of(state: Mapping[str, Any]) -> dict[str, object]:
    found = {name: each for name, each in state.items() if torch.is_tensor(each)}
    return {name: (each.shape, each.dtype, each.is_cpu) for name, each in found.items()}


def _is_alike(first: Any, second: Any) -> bool:
    return bool(first.shape == second.shape and first.dtype == second.dtype)


def is_whole(state: Any) -> bool:
    """Return whether a value can be made from this state alone."""
    return not _has_any(state, _NOT_WHOLE)


def is_plain(state: Any) -> bool:
    """Return whether the state is whole, and needs no object of this run's to be loaded into."""
    return not _has_any(state, (*_NOT_WHOLE, "model", "state"))


def _has_any(state: Any, kinds: tuple[str, ...]) -> bool:
    """Return whether the state, or one inside it, is of one of these kinds."""
    if type(state) is tuple and state[0] in (*kinds, "plain"):
        return bool(state[0] != "plain")
    if type(state) is dict:
        return any(_has_any(each, kinds) for each in state.values())
    return type(state) in (list, tuple) and any(_has_any(each, kinds) for each in state)


def digest_of(state: Any) -> str:
    """Return a digest that is equal for equal states."""
    if torch.is_tensor(state):
        return f"{list(state.shape)} {tensors.digest(state)}"
    if type(state) is dict:
        state = list(state.items())
    if type(state) in (list, tuple):
        return digest.hashed([e if type(e) in ATOMS else digest_of(e) for e in state])
    return digest.hashed(state)
