"""Unpickling an item of a record in a process that has neither the run's objects nor its code.

Every tensor comes whole and on the CPU. What the item only refers to, and a class that cannot be
imported, is replaced by a subclass of ``StandIn``, which ``plain.py`` then resolves.
"""

import contextlib
import hashlib
import io
import pickle
from collections.abc import Callable
from typing import Any

import torch

from pglife._resume import snapshot
from pglife._resume.loading.entries import Entries
from pglife._torch import tensors

Row = dict[str, Any]  # what an item's table says of one tensor


class StandIn(torch.nn.Module):
    """The base of the classes that stand for what this process lacks.

    An instance takes whatever the pickle gives it. If that is a model's state, it has that model's
    ``state_dict``.
    """

    path = ""  # the path of the run's object for which the class stands, or the name of a class
    view: tuple[Any, ...] = ()  # the shape, stride and offset, if it is a view of that object

    def __new__(cls, *arguments: object, **_: object) -> "StandIn":
        self = super().__new__(cls)
        torch.nn.Module.__init__(self)
        vars(self)["given"] = _Given(arguments)
        return self

    def __init__(self, *_: object, **__: object) -> None:
        """Do nothing, since a pickle calls this for only some objects."""

    def __setstate__(self, state: Any) -> None:
        given = vars(self)["given"]
        given.state = state
        given.is_model = isinstance(state, dict) and state.keys() >= _OF_EVERY_MODEL
        if given.is_model:
            super().__setstate__({**state, "given": given})  # type: ignore[no-untyped-call]

    def __setitem__(self, key: object, value: object) -> None:
        vars(self)["given"].entries[key] = value

    def extend(self, values: list[object]) -> None:
        vars(self)["given"].elements.extend(values)


_OF_EVERY_MODEL = {name for name in vars(torch.nn.Module()) if "hook" not in name}


class _Given:
    """What a pickle has given to an instance of a ``StandIn``."""

    def __init__(self, arguments: tuple[object, ...]) -> None:
        self.arguments = arguments
        self.state: Any = None
        self.is_model = False
        self.entries: dict[object, object] = {}
        self.elements: list[object] = []


def _stand_in(path: str, view: tuple[Any, ...] = ()) -> type[StandIn]:
    return type("StandIn", (StandIn,), {"path": path, "view": view})


def unpickle(entries: Entries, entry: str, is_wanted: Callable[[Row], bool]) -> Any:
    """Return the value in an item's entry. A tensor that is not wanted is left unread."""
    table, pickled, *_ = pickle.loads(tensors.to_bytes(entries.read(entry)))
    made = [entries.read(row["entry"]) if is_wanted(row) else _blank(row) for row in table]
    return _Unpickler(pickled, made).load()


def digests_in(entries: Entries, entry: str) -> dict[object, str]:
    """Return a digest of each value in an item that is a dict, without reading its tensors.

    A value that is None has no digest.
    """
    table, pickled, *_ = pickle.loads(tensors.to_bytes(entries.read(entry)))
    made = list(map(_blank, table))
    # The name of a tensor's entry ends with a digest of its content.
    names = {id(e): row["entry"].rpartition("@")[2] for e, row in zip(made, table, strict=True)}
    values = _Unpickler(pickled, made).load()
    return {key: _Digester(names).digest(each) for key, each in values.items() if each is not None}


def is_none(entries: Entries, entry: str) -> bool:
    """Return whether an item's value is None, without running its pickle."""
    pickled = pickle.loads(tensors.to_bytes(entries.read(entry)))[1]
    return bool(pickled == pickle.dumps(None, snapshot.PROTOCOL))


class _Digester(pickle.Pickler):
    """Digests one loaded value. ``names`` stand for the unread tensors, by their ids."""

    def __init__(self, names: dict[int, str]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, snapshot.PROTOCOL)
        self._names = names

    def digest(self, value: object) -> str:
        with contextlib.suppress(Exception):  # What has been written until then is compared.
            self.dump(value)
        return hashlib.sha256(self._file.getvalue()).hexdigest()

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, type) and issubclass(value, StandIn):
            return ascii((value.path, value.view)).encode()
        if type(value) is torch.Tensor and tensors.is_dense(value):
            return (self._names.get(id(value)) or tensors.digest(value)).encode()
        # Equal strings must count alike, whether or not they are one object.
        return ascii(value).encode() if type(value) is str else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, StandIn):
            return tuple, ([type(value), vars(vars(value)["given"])],)
        return NotImplemented


def _blank(row: Row) -> torch.Tensor:
    """Return a tensor of the row's shape that takes no memory."""
    return torch.zeros((), dtype=getattr(torch, row["dtype"]), device="cpu").expand(row["shape"])


class _Unpickler(pickle.Unpickler):
    """The counterpart of the pickler in ``snapshot.py``."""

    def __init__(self, data: bytes, made: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._made = made

    def persistent_load(self, reference: Any) -> object:
        kind, named = reference
        if kind == "tensor":
            return self._made[named]
        if kind == "bytes":
            return tensors.from_bytes(named[0]).view(getattr(torch, named[1])).view(named[2])
        if kind == "known":
            return _stand_in(named)
        if kind == "view":
            return _stand_in(named[0], tuple(named[1:]))
        return torch.device("cpu") if kind == "device" else None  # a mesh, or a device's index

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (snapshot.__name__, snapshot.from_local.__name__):
            return lambda *_: _stand_in("a DTensor whose shards do not add up to it")
        try:
            found = super().find_class(module, name)
        except (ImportError, AttributeError):
            return _stand_in(f"{module}.{name}")
        # A tensor that is not dense has its storage in the pickle, with the name of its device.
        is_storage_loader = module == torch.storage.__name__ and not isinstance(found, type)
        return _storage_on_host if is_storage_loader else found


def _storage_on_host(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
