"""Loading the items of a verified record, which undoes what ``snapshot.py`` did.

A rank reads what it needs, and waits for no other rank.
"""

import functools
import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from pglife._errors import PglifeError
from pglife._resume import placing, randomness, records
from pglife._resume.inputs.moving import Mover
from pglife._resume.records import Record
from pglife._resume.values.holders import Holder, Misfit, tensors_in
from pglife._storage.location import Location
from pglife._text import one_line, shown, unpack_ranks
from pglife._torch import tensors


class Reader:
    """One member's access to a record, which may have been written by another number of ranks."""

    def __init__(
        self,
        path: Location,
        record: Record,
        member: int,
        size: int,
        devices: Sequence[torch.device],
    ) -> None:
        self.path = path
        self.record = record
        self.member = member
        self._size = size
        self._devices = devices
        self.is_resized = size != record.size
        self.mover: Mover | None = None  # This is set once a run has chosen the record.

    def require_alike(self, name: str) -> None:
        """Raise if the item differed between ranks, and their number has changed.

        With another number of ranks, each gets the first rank's version.
        """
        if self.is_resized and name in self.record.items and not self.is_alike(name):
            raise records.misfit(
                self.path,
                f"{shown(name.removeprefix('state.'))} differs between its {self.record.size} "
                f"ranks, so it cannot be given to {self._size}",
                f"Start the job with {self.record.size} ranks in this stage",
            )

    def names_under(self, prefix: str) -> list[str]:
        """Return the names of this rank's items with this prefix, without the prefix."""
        names = (name for name in self.record.items if name.startswith(prefix))
        return sorted(name.removeprefix(prefix) for name in names if self._entry(name))

    def is_alike(self, name: str) -> bool:
        """Return whether all members had the item, in versions that can stand in for each other."""
        rows = self.record.items[name]
        members = sum(len(unpack_ranks(row[0])) for row in rows)
        return members == self.record.size and len({row[2] for row in rows}) == 1

    def _entry(self, name: str) -> str | None:
        """Return the checkpoint's entry from which this rank loads the item, if there is one."""
        rows = self.record.items.get(name, [])
        if self.is_resized and rows and not name.startswith("random."):
            return rows[0][1]
        if entry := self._entry_of(name, self.member):
            return entry
        if rows and self.is_resized and self.is_alike(name):
            return rows[0][1]
        return None

    def _entry_of(self, name: str, member: int) -> str | None:
        """Return the entry with one earlier member's version of the item, if it had one."""
        rows = self.record.items.get(name, [])
        return next((row[1] for row in rows if member in unpack_ranks(row[0])), None)

    def load(
        self, name: str, known: Mapping[str, object] | None = None, *, member: int | None = None
    ) -> Any:
        """Return an item's value, or None if this rank has no such item.

        ``known`` are this run's objects by their paths, to which the value may refer. With
        ``member``, return the value that this member of the record's run had.
        """
        entry = self._entry(name) if member is None else self._entry_of(name, member)
        return (
            self._explaining_errors(name, self._load, entry, {}, [], known or {}) if entry else None
        )

    def random_state(self) -> dict[str, Any]:
        """Return the saved random state. A new rank gets only the kinds that all ranks shared."""
        found = {kind: self.load(f"random.{kind}") for kind in randomness.KINDS}
        return {kind: each for kind, each in found.items() if each is not None}

    def restore(
        self, prefix: str, holders: Mapping[str, Holder], known: Mapping[str, object]
    ) -> None:
        """Put these items, whose names have this prefix, back into their objects."""
        templates = {
            path: tensor
            for name, holder in holders.items()
            for path, tensor in tensors_in(holder.templates(), prefix + name)
        }
        sharded: Any = filter(tensors.is_sharded, templates.values())
        meshes = list({id(each.device_mesh): each.device_mesh for each in sharded}.values())
        # Models come first, since an optimizer puts its state where their parameters are.
        for name, holder in sorted(holders.items(), key=lambda each: each[1].kind != "module"):
            self._explaining_errors(
                name, self._restore, prefix + name, holder, (templates, meshes, known)
            )

    def _explaining_errors(self, name: str, call: Callable[..., Any], *arguments: Any) -> Any:
        """Make the call, and turn its error into a ``ResumeError`` that names the item."""
        try:
            return call(*arguments)
        except PglifeError:
            raise
        except Exception as error:
            if isinstance(error, OSError):
                raise records.unusable(self.path, error) from error
            why = one_line(" ".join(str(error).split()), 600).rstrip(".")
            raise records.misfit(self.path, f"{shown(name)} cannot be loaded: {why}") from error

    def _restore(self, name: str, holder: Holder, live: tuple[Any, Any, Any]) -> None:
        """Load one item into its holder. ``live`` has the last three arguments of ``_load``."""
        entry = self._entry(name)
        if self.is_resized and holder.kind == "generator" and not self.is_alike(name):
            # With the first rank's state, all ranks would draw the same numbers.
            entry = self._entry_of(name, self.member)
            if entry is None:
                return
        state = self._load(entry, *live)
        if holder.is_divided and self.is_resized:
            for _, entry, _ in self.record.items[name][1:]:
                holder.merge(state, self._load(entry, *live))
        holder.restore(state)

    @functools.cached_property
    def _metadata(self) -> Any:
        from pglife._resume.disk import checkpoint_files  # This import takes a second.

        return self.path.retrying(checkpoint_files.reader_of(self.path).read_metadata)

    def _read(self, state: dict[str, Any]) -> None:
        """Fill these tensors from the checkpoint's entries of the same names."""
        import torch.distributed.checkpoint as dcp

        from pglife._resume.disk import checkpoint_files

        reader = checkpoint_files.reader_of(self.path)
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(state, self._metadata, True)
        reader.set_up_storage_reader(self._metadata, True)
        plan = reader.prepare_local_plan(planner.create_local_plan())
        self.path.retrying(lambda: reader.read_data(plan, planner).wait())

    def _load_tensors(
        self, table: list[dict[str, Any]], templates: Any, meshes: list[Any]
    ) -> list[torch.Tensor]:
        """Return a new tensor for each row of an item's table, with its saved content."""
        made = [self._buffer(row, templates, meshes) for row in table]
        # Tensors with the same content have one entry, and one read fills only one of them.
        reads: list[dict[str, Any]] = []
        counts: dict[str, int] = {}
        for row, buffer in zip(table, made, strict=True):
            earlier = counts.get(row["entry"], 0)
            counts[row["entry"]] = earlier + 1
            if earlier == len(reads):
                reads.append({})
            reads[earlier][row["entry"]] = buffer
        for state in reads:
            self._read(state)
        for row, buffer in zip(table, made, strict=True):
            buffer.requires_grad_(row["requires_grad"])
        return made

    def _load(self, entry: Any, templates: Any, meshes: list[Any], known: Mapping[str, Any]) -> Any:
        """Unpickle an entry. ``templates`` are live tensors whose sharding the loaded ones get."""
        size = self._metadata.state_dict_metadata[entry].size
        blob = torch.empty(size, dtype=torch.uint8, device="cpu")
        self._read({entry: blob})
        table, pickled, *places = pickle.loads(tensors.to_bytes(blob))
        made = self._load_tensors(table, templates, meshes)

        def device(named: int | placing.Place) -> torch.device:
            # Up to release 0.2.3, the pickle held the place itself.
            place = places[named] if isinstance(named, int) else named
            return placing.device_at(place, self._devices)

        finders: dict[str, Callable[[Any], object]] = {
            "tensor": made.__getitem__,
            "known": known.__getitem__,
            "view": lambda named: _view(known[named[0]], *named[1:]),
            "bytes": lambda named: (
                tensors.from_bytes(named[0]).view(getattr(torch, named[1])).view(named[2])
            ),
            "device": device,
            "index": lambda named: device(named).index,
            "mesh": functools.partial(_mesh, meshes),
        }
        value = _Unpickler(pickled, finders).load()
        return self.mover.move(value, known.values()) if self.mover else value

    def _buffer(self, row: dict[str, Any], templates: Any, meshes: list[Any]) -> Any:
        """Return an empty tensor for a row.

        It is sharded like the live tensor at its path, if any.
        """
        shape = row["shape"]
        dtype = getattr(torch, row["dtype"])
        path = row["path"]
        while path and path not in templates:
            path = path.rpartition(".")[0]
        like = templates.get(path)
        is_like = like is not None and not is_lazy(like) and list(like.shape) == shape
        if is_like and tensors.is_sharded(like):
            return torch.empty_like(like, dtype=dtype)
        if "mesh" in row and not is_like and (like is None or tensors.is_sharded(like)):
            from torch.distributed import tensor as sharded

            placements = [_placement(sharded, each) for each in row["placements"]]
            mesh = _mesh(meshes, row["mesh"])
            return sharded.empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)
        device = placing.device_at(row["device"], self._devices)
        return torch.empty_strided(shape, row["stride"], dtype=dtype, device=device)


class _Unpickler(pickle.Unpickler):
    """An unpickler that resolves each persistent id with the finder for its kind."""

    def __init__(self, data: bytes, finders: Mapping[str, Callable[[Any], object]]) -> None:
        super().__init__(io.BytesIO(data))
        self._finders = finders

    def persistent_load(self, name: Any) -> object:
        return self._finders[name[0]](name[1])


def _view(base: torch.Tensor, shape: list[int], stride: list[int], start: int) -> torch.Tensor:
    return base.detach().as_strided(shape, stride, base.storage_offset() + start)


def _mesh(meshes: list[Any], wanted: tuple[object, ...]) -> Any:
    """Return the live mesh that has the wanted number of dimensions and their names."""
    for mesh in meshes:
        if (mesh.ndim, mesh.mesh_dim_names) == wanted:
            return mesh
    raise Misfit("it holds a DTensor, and no object that is kept with it has such a mesh")


def _placement(sharded: Any, name: int | str) -> Any:
    if name != "Replicate" and not isinstance(name, int):
        raise Misfit(f"it holds a DTensor placed by {name}, and no live tensor is like it")
    return sharded.Replicate() if name == "Replicate" else sharded.Shard(name)
