"""A value taken apart as ``torch.save`` would, but with its large buffers left where they are."""

import io
import pickle
from typing import Any

import attrs
import torch

from pglife._torch import tensors

_SMALL = 2**16  # bytes, below which a buffer is cheaper to copy into the pickle


@attrs.frozen
class Parcel:
    pickled: bytearray | memoryview
    storages: list[torch.Tensor]  # of bytes, on any device
    arrays: list[Any]  # Python's buffers, such as NumPy's

    def copy(self) -> "Parcel":
        """One on the CPU, which later changes to the value do not reach."""
        storages = [each.to("cpu", copy=True) for each in self.storages]
        return Parcel(self.pickled, storages, list(map(bytearray, self.arrays)))


def pack(value: object) -> Parcel:
    storages: list[torch.Tensor] = []
    arrays: list[Any] = []
    known: dict[int, tuple[object, int | bytes]] = {}  # held, so that no address comes again

    class Packer(pickle.Pickler):
        def persistent_id(self, found: Any) -> object:
            if isinstance(found, torch.Tensor) and not tensors.is_whole(found):
                raise TypeError("it holds a DTensor, of which this rank has only a part")
            if not isinstance(found, torch.storage.TypedStorage | torch.UntypedStorage):
                return None
            storage = getattr(found, "_untyped_storage", found)
            if storage._cdata not in known:
                flat = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
                content = tensors.to_bytes(flat) if len(flat) < _SMALL else len(storages)
                storages.extend([flat] * isinstance(content, int))
                known[storage._cdata] = storage, content
            return storage._cdata, known[storage._cdata][1], getattr(found, "dtype", torch.uint8)

    def stays_in_the_pickle(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        is_apart = len(view) >= _SMALL and not view.readonly
        arrays.extend([view] * is_apart)
        return not is_apart

    stream = io.BytesIO()
    Packer(stream, pickle.HIGHEST_PROTOCOL, buffer_callback=stays_in_the_pickle).dump(value)
    # Python 3.12 crashes if it collects a cycle that holds a BytesIO and a view of its buffer.
    return Parcel(bytearray(stream.getbuffer()), storages, arrays)


def unpack(parcel: Parcel) -> Any:
    """The value takes the parcel's buffers for its own."""
    known: dict[int, torch.UntypedStorage] = {}

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, found: Any) -> object:
            key, content, dtype = found
            if key not in known:
                is_apart = isinstance(content, int)
                flat = parcel.storages[content] if is_apart else _own_copy(content)
                known[key] = flat.untyped_storage()
            return torch.storage.TypedStorage(wrap_storage=known[key], dtype=dtype, _internal=True)

    value = Unpacker(io.BytesIO(parcel.pickled), buffers=parcel.arrays).load()
    torch._utils._validate_loaded_sparse_tensors()  # or torch would hold them for good
    return value


def _own_copy(data: bytes) -> torch.Tensor:
    return tensors.from_bytes(data or b"\0")[: len(data)].clone()
