"""A value taken apart as ``torch.save`` would, but with its large buffers left where they are."""

import functools
import io
import pickle
import types
from typing import Any

import attrs
import torch

from pglife._torch import tensors

_SMALL = 2**16  # bytes, below which a buffer is cheaper to copy into the pickle


@attrs.frozen
class Parcel:
    """A pickle, and the large buffers that it refers to."""

    pickled: bytearray
    storages: list[torch.Tensor]  # tensors of bytes, on any device
    arrays: list[Any]  # Python's buffers, such as NumPy's

    def copy(self) -> "Parcel":
        """Return a copy on the CPU, which later changes to the value do not reach."""
        storages = [each.to("cpu", copy=True) for each in self.storages]
        return Parcel(self.pickled, storages, list(map(bytearray, self.arrays)))


def pack(value: object) -> Parcel:
    """Take a value apart. The parcel shares its large buffers with the value."""
    parcel = Parcel(bytearray(), [], [])
    _Packer(parcel).dump(value)
    return parcel


def unpack(parcel: Parcel) -> Any:
    """Rebuild the value, which takes the parcel's buffers for its own."""
    value = _Unpacker(parcel).load()
    torch._utils._validate_loaded_sparse_tensors()  # Otherwise torch would hold them for good.
    return value


class _Packer(pickle.Pickler):
    """A pickler that fills a parcel.

    It is in no reference cycle, which would hold a GPU's tensors for a while.
    """

    def __init__(self, parcel: Parcel) -> None:
        # Python 3.12 crashes if it collects a BytesIO together with a view of its buffer.
        file = types.SimpleNamespace(write=parcel.pickled.extend)
        sort_buffer = functools.partial(_stays_in_the_pickle, parcel.arrays)
        super().__init__(file, pickle.HIGHEST_PROTOCOL, buffer_callback=sort_buffer)
        self._storages = parcel.storages
        # Each storage is held, so that no address comes again.
        self._known: dict[int, tuple[object, int | bytes]] = {}

    def persistent_id(self, found: Any) -> object:
        if isinstance(found, torch.Tensor) and not tensors.is_whole(found):
            raise TypeError("it holds a DTensor, of which this rank has only a part")
        if not isinstance(found, torch.storage.TypedStorage | torch.UntypedStorage):
            return None
        storage = getattr(found, "_untyped_storage", found)
        key = storage._cdata
        if key not in self._known:
            self._known[key] = storage, self._content_of(storage)
        return key, self._known[key][1], getattr(found, "dtype", torch.uint8)

    def _content_of(self, storage: Any) -> int | bytes:
        """Return a small storage's bytes, and a large one's position in the parcel."""
        flat = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        if len(flat) < _SMALL:
            return tensors.to_bytes(flat)
        self._storages.append(flat)
        return len(self._storages) - 1


def _stays_in_the_pickle(arrays: list[Any], buffer: pickle.PickleBuffer) -> bool:
    """Return whether to copy a buffer into the pickle. If not, add it to ``arrays``."""
    view = buffer.raw()
    if len(view) < _SMALL or view.readonly:
        return True
    arrays.append(view)
    return False


class _Unpacker(pickle.Unpickler):
    """An unpickler that takes the large buffers from a parcel."""

    def __init__(self, parcel: Parcel) -> None:
        super().__init__(io.BytesIO(parcel.pickled), buffers=parcel.arrays)
        self._storages = parcel.storages
        self._known: dict[int, torch.UntypedStorage] = {}

    def persistent_load(self, found: Any) -> object:
        key, content, dtype = found
        if key not in self._known:
            flat = self._storages[content] if isinstance(content, int) else _own_copy(content)
            self._known[key] = flat.untyped_storage()
        storage = self._known[key]
        return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _own_copy(data: bytes) -> torch.Tensor:
    """Return a tensor with these bytes. torch refuses to make one from an empty buffer."""
    return tensors.from_bytes(data or b"\0")[: len(data)].clone()
