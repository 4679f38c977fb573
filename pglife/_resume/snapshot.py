"""Snapshots of a rank's values on the host: for each item a pickle, and its tensors beside it.

A snapshot is taken on the user's thread, and ``draft.py`` then writes it in the background.
``torch.distributed.checkpoint`` (DCP) takes tensors of one name for replicas, and stores only one.
So a tensor's name holds the digest of its content: ranks share an entry exactly where they have the
same bytes.
"""

import hashlib
import inspect
import io
import pickle
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import attrs
import torch
from torch.distributed.device_mesh import DeviceMesh

from pglife._resume import placing
from pglife._resume.reach.ownership import Ownership
from pglife._resume.records import digest_of
from pglife._resume.values.holders import TensorRoles, tensors_in
from pglife._text import one_line
from pglife._torch import tensors
from pglife._torch.aborts import garbage
from pglife._torch.wrappers import RetiredDDP

PROTOCOL = 5
# Once an item has `_MANY` tensors, further ones of up to `_SMALL` bytes go into its pickle.
_MANY = 500
_SMALL = 2**16
_PLAIN = torch.Tensor, torch.nn.Parameter


class Unpicklable(Exception):
    """The value of ``item`` cannot be pickled, for the reason ``why``."""

    def __init__(self, item: str, why: str) -> None:
        super().__init__(item, why)
        self.item = item
        self.why = why


@attrs.frozen(kw_only=True)
class SnapshotContext:
    """What a snapshot needs to know of the stage, and of the objects that it need not copy."""

    devices: Sequence[torch.device]
    size: int
    roles: TensorRoles = attrs.field(factory=TensorRoles)
    # This has the path for the id of each object that a later run has too.
    known: Mapping[int, str] = attrs.field(factory=dict)
    # This has the known tensors by the address of their memory.
    aliases: Mapping[object, torch.Tensor] = attrs.field(factory=dict)
    has_meshes: bool = True  # whether a later run will have a mesh for a DTensor
    blocks: bool = True  # whether the snapshot may wait for a device


def knowing(context: SnapshotContext, known: Mapping[str, object]) -> SnapshotContext:
    """Return the context with these known objects. The first of an object's names prevails."""
    names = {id(each): name for name, each in reversed(list(known.items()))}
    dense: Any = (e for e in known.values() if type(e) in _PLAIN and tensors.address(cast(Any, e)))
    whole = (each for each in dense if each.is_contiguous())
    bases = sorted(whole, key=lambda each: each.numel())  # The largest in a storage prevails.
    return attrs.evolve(context, known=names, aliases={tensors.address(e): e for e in bases})


@attrs.frozen
class Item:
    """The snapshot of one value."""

    pickled: bytes
    table: list[dict[str, Any]]  # a row for each tensor, which says how to make it
    copies: list[torch.Tensor]
    lenient: set[int]  # the rows that may differ between ranks, such as a model's buffers
    # These are the devices that the pickle names. They stand apart, so that the pickles of ranks
    # can be equal.
    places: list[placing.Place]
    arrivals: list[torch.Event]  # the events after which the copies are whole
    weights: set[int]  # the rows that are parameters
    _digests: list[str] = attrs.field(factory=list, init=False)

    def digests(self) -> list[str]:
        """Return a digest of this rank's part of each tensor. The first call reads every byte."""
        if not self._digests:
            self._digests.extend(tensors.digest(tensors.local(each)) for each in self.copies)
        return self._digests

    def is_finite(self) -> bool:
        """Return whether all weights in the item are finite."""
        found = (tensors.local(self.copies[row]) for row in self.weights)
        # A sum is twenty times quicker, and is finite only if all its terms are. It may overflow.
        return all(
            each.sum().isfinite() or each.isfinite().all()
            for each in found
            if each.element_size() > 1
        )


def take(name: str, value: object, context: SnapshotContext, *, copy: bool = True) -> Item:
    """Snapshot a value, or raise ``Unpicklable``. Without ``copy``, only try to pickle it."""
    buffer = io.BytesIO()
    pickler = _SnapshotPickler(buffer, name, value, context, is_trial=not copy)
    try:
        pickler.dump(value)
    except Exception as error:
        raise Unpicklable(name, one_line(str(error))) from error
    found = pickler.found if copy else []
    copies = [_copy_to_host(each, context) for each in found]
    for row, each in zip(pickler.table, copies, strict=False):
        row["stride"] = list(each.stride())
    devices = {each.device for each in found if each.device.type != "cpu"}
    pending = () if context.blocks else devices
    arrivals = [torch.accelerator.current_stream(each).record_event() for each in pending]
    return Item(
        pickled=buffer.getvalue(),
        table=pickler.table,
        copies=copies,
        lenient=pickler.lenient,
        places=pickler.places,
        arrivals=arrivals,
        weights=pickler.weights,
    )


def _copy_to_host(tensor: torch.Tensor, context: SnapshotContext) -> torch.Tensor:
    if tensor.device.type != "cpu" and context.blocks:
        return tensor.detach().cpu()  # The monitor recognises `cpu` as a wait, and not `to`.
    return tensor.detach().to("cpu", non_blocking=not context.blocks, copy=True)


@attrs.frozen
class _Index:
    """A placeholder for a device's index in DDP's ``device_ids``, which follows a moved rank."""

    device: torch.device


def _has_a_librarys_name(function: types.FunctionType) -> bool:
    """Return whether this is the user's wrapper, whose pickle would load as what it wraps."""
    ownership = Ownership("")
    if not ownership.has_namespace(function.__globals__):
        return False
    # A function that is written in C has no globals, but its wrapper has copied its module's name.
    wrapped_globals = getattr(inspect.unwrap(function), "__globals__", None)
    return not ownership.has_namespace(wrapped_globals or {"__name__": function.__module__})


class _SnapshotPickler(pickle.Pickler):
    """A pickler that writes references in place of tensors, devices, meshes and known objects.

    It collects the tensors in ``found``, and a row for each in ``table``.
    """

    def __init__(
        self,
        file: io.BytesIO,
        name: str,
        value: object,
        context: SnapshotContext,
        *,
        is_trial: bool,
    ) -> None:
        super().__init__(file, PROTOCOL)
        self._is_trial = is_trial
        self._name = name
        self._context = context
        self._paths = {id(each): path for path, each in tensors_in(value, name)}
        self._rows: dict[int, int] = {}
        self._shards = 0
        self.found: list[torch.Tensor] = []
        self.table: list[dict[str, Any]] = []
        self.lenient: set[int] = set()
        self.weights: set[int] = set()
        self.places: list[placing.Place] = []

    def persistent_id(self, value: Any) -> object:
        if id(value) in self._context.known:
            return "known", self._context.known[id(value)]
        kind = type(value)
        if kind is torch.device:
            return None if value.type == "cpu" else ("device", self._number_of(value))
        if kind is _Index:
            return "index", self._number_of(value.device)
        if kind is DeviceMesh:
            return "mesh", _describe(value)
        if kind is types.FunctionType and _has_a_librarys_name(value):
            raise pickle.PicklingError(f"a wrapper has the name of {value.__module__}'s function")
        if not issubclass(kind, torch.Tensor):
            return None
        if self._is_trial and garbage.is_tainted(value):
            return "garbage"  # A retry is about to load its record into this tensor.
        is_plain = kind is torch.Tensor and tensors.is_dense(value) and not vars(value)
        if is_plain and id(value) not in self._rows:
            short = self._as_view(value) or self._as_bytes(value)
            if short:
                return short
        if is_plain or self._is_whole(value):
            if id(value) not in self._rows:
                self._add(value)
            return "tensor", self._rows[id(value)]
        return None

    def _as_view(self, tensor: torch.Tensor) -> object:
        """Return a reference if the tensor is a view of a known one, and otherwise None.

        Such a view, as in a state dict, has to go on changing with the known tensor.
        """
        base = self._context.aliases.get(tensors.address(tensor))
        if base is None or base.dtype != tensor.dtype or not tensor.numel():
            return None
        start = int(tensor.storage_offset() - base.storage_offset())
        span = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        if start < 0 or start + span >= base.numel():
            return None
        return "view", (self._context.known[id(base)], list(tensor.shape), tensor.stride(), start)

    def _as_bytes(self, tensor: torch.Tensor) -> object:
        """Return the content of a small tensor if the table is long already, and otherwise None."""
        is_small = tensor.is_cpu and 0 < tensor.nbytes <= _SMALL and not tensor.requires_grad
        if not is_small or len(self.table) < _MANY:
            return None
        address = tensors.address(tensor)
        if address in self._context.roles.weights or address in self._context.roles.buffers:
            return None
        dtype = str(tensor.dtype).removeprefix("torch.")
        return "bytes", (tensors.to_bytes(tensor), dtype, list(tensor.shape))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.nn.Module):
            self._context.roles.note_buffers(value)
        if isinstance(value, RetiredDDP) and value.device_ids:
            make, arguments, state = value.__reduce_ex__(PROTOCOL)
            own = [_Index(torch.device(value.device_type, each)) for each in value.device_ids]
            return make, arguments, {**state, "device_ids": own, "output_device": None}
        if type(value) is torch.nn.Parameter and value.grad is not None:  # torch's pickle drops it.
            make, arguments = value.__reduce_ex__(PROTOCOL)[:2]
            return make, arguments, (value.grad,), None, None, set_gradient
        if tensors.is_sharded(value):
            layout = value.device_mesh, value.placements, value.shape, value.stride()
            return from_local, (tensors.local(value), *layout)
        return NotImplemented

    def _is_whole(self, value: Any) -> bool:
        """Return whether the value is a DTensor to which the members' shards add up.

        If they do not, each member saves its own shard.
        """
        if not tensors.is_sharded(value):
            return False
        if not self._context.has_meshes:
            raise TypeError("a DTensor belongs to its stage, so gather it with full_tensor()")
        is_partial = any(each.is_partial() for each in value.placements)
        return not is_partial and value.device_mesh.size() <= self._context.size

    def _place(self, device: torch.device) -> placing.Place:
        return placing.place_of(device, self._context.devices)

    def _number_of(self, device: torch.device) -> int:
        """Add the device to ``places``, and return its position there."""
        self.places.append(self._place(device))
        return len(self.places) - 1

    def _add(self, tensor: Any) -> None:
        """Add a tensor to ``found``, and its row to ``table``."""
        roles = self._context.roles
        address = tensors.address(tensor)
        is_on_host = tensor.device.type == "cpu" or address in roles.on_host
        row = {
            "path": self._paths.get(id(tensor), self._name),
            "shape": list(tensor.shape),
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "device": None if is_on_host else self._place(tensor.device),
            "requires_grad": tensor.requires_grad and tensor.is_leaf,
        }
        if tensors.is_sharded(tensor):
            number = 0
            if (
                id(tensor) not in self._paths
            ):  # It has no path of its own, so a number tells it apart.
                self._shards += 1
                number = self._shards
            mesh = digest_of(tensor.device_mesh.mesh.tolist(), number)[:8]
            row |= {
                "entry": f"{row['path']}@mesh-{mesh}",
                "mesh": _describe(tensor.device_mesh),
                "placements": list(map(_placement, tensor.placements)),
            }
        elif address in roles.buffers:
            self.lenient.add(len(self.table))
        if address and address in roles.weights:
            self.weights.add(len(self.table))
        self._rows[id(tensor)] = len(self.table)
        self.found.append(tensor)
        self.table.append(row)


def _describe(mesh: DeviceMesh) -> tuple[object, ...]:
    return mesh.ndim, mesh.mesh_dim_names


def _placement(placement: Any) -> int | str:
    return placement.dim if type(placement).__name__ == "Shard" else type(placement).__name__


def set_gradient(parameter: torch.Tensor, state: tuple[torch.Tensor]) -> None:
    """Give an unpickled parameter its gradient.

    Stored records name this function, so its name and its module must not change.
    """
    (parameter.grad,) = state


def from_local(local: torch.Tensor, mesh: Any, placements: Any, shape: Any, stride: Any) -> Any:
    """Make a DTensor from an unpickled shard.

    Stored records name this function, so its name and its module must not change.
    """
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)


def flatten(
    items: Mapping[str, Item], divided: Collection[str]
) -> tuple[dict[str, torch.Tensor], dict[str, tuple[str, str]]]:
    """Return the state dict for DCP, and an index of the items. This reads every byte.

    The index has each item's entry, and a digest that is equal on ranks whose versions of the item
    can stand in for each other. That digest is empty for the ``divided`` items.
    """
    state: dict[str, torch.Tensor] = {}
    entries: dict[str, str] = {}  # the entry for each digest of a tensor
    index = {}
    for name, item in items.items():
        comparable = [hashlib.sha256(item.pickled).hexdigest()]
        for number, (row, tensor) in enumerate(zip(item.table, item.copies, strict=True)):
            digest = "" if "mesh" in row else item.digests()[number]
            if digest:
                row["entry"] = entries.setdefault(digest, f"{row['path']}@{digest}")
            state.setdefault(row["entry"], tensor)
            comparable.append("" if number in item.lenient else digest)
        parts = (item.table, item.pickled, *item.places)
        blob = tensors.from_bytes(pickle.dumps(parts, PROTOCOL))
        entry = f"{name}@pickle-{tensors.digest(blob)}"
        state[entry] = blob
        index[name] = entry, "" if name in divided else digest_of(comparable)
    return state, index
