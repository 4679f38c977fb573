"""Looking at tensors without NumPy, and without importing DTensor."""

import contextlib
import ctypes
import hashlib
import sys
from typing import Any

import torch

_SAMPLED = 1024  # elements


def is_sharded(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def is_whole(tensor: Any) -> bool:
    """Whether this rank holds all its values."""
    found = enumerate(tensor.placements) if is_sharded(tensor) else ()
    return all(how.is_replicate() or tensor.device_mesh.size(dim) == 1 for dim, how in found)


def local(tensor: Any) -> torch.Tensor:
    """With no operation on a DTensor, which would cache a plan for a mesh that may have ended."""
    return (tensor._local_tensor if is_sharded(tensor) else tensor).detach()  # type: ignore[no-any-return]


def address(tensor: torch.Tensor) -> int:
    """That of its storage. 0 if there is none to read, as with FSDP's freed parameters."""
    with contextlib.suppress(RuntimeError, ValueError):
        plain = local(tensor)
        if type(plain) is torch.Tensor and is_dense(plain) and plain.untyped_storage().size():
            return plain.untyped_storage().data_ptr()
    return 0


def is_dense(tensor: torch.Tensor) -> bool:
    is_odd = tensor.is_quantized or tensor.is_nested or tensor.is_meta
    return tensor.layout == torch.strided and not is_odd


def version(tensor: torch.Tensor) -> int:
    """A count of the changes in place, other than through ``.data``."""
    return 0 if tensor.is_inference() else int(tensor._version)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def digest(tensor: torch.Tensor) -> str:
    """Of a dense tensor's type, shape and content."""
    plain, found = _plain(tensor), hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    if plain.numel():
        found.update((ctypes.c_char * plain.nbytes).from_address(plain.data_ptr()))
    return found.hexdigest()[:32]


def sample(tensor: torch.Tensor) -> str:
    """A cheap digest, which training changes and a move to another device does not."""
    if not address(tensor):
        return ""
    flat = local(tensor).reshape(-1)
    return digest(flat[:: len(flat) // _SAMPLED | 1])


def checksum(tensor: torch.Tensor) -> str:
    """Return a mark of all its bytes, which its own device computes at the speed of its memory."""
    raw = local(tensor).resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)
    raw = raw.clone() if raw.storage_offset() % 8 else raw
    whole = len(raw) // 4096 * 4096
    return digest(raw[:whole].view(torch.int64).view(-1, 512).sum(1)) + digest(raw[whole:])


def pieces_of(tensor: Any) -> list[torch.Tensor]:
    """Return the dense tensors that hold the values of one that has no plain storage."""
    if tensor.is_quantized:
        return [tensor.dequantize()]
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.layout != torch.strided:
        whole = tensor.detach().to_sparse_coo().coalesce()
        return [whole.indices(), whole.values()]
    if hasattr(tensor, "__tensor_flatten__") and not is_sharded(tensor):
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    plain = local(tensor)
    is_subclass = type(plain) is not torch.Tensor and not plain.is_meta
    return [plain.as_subclass(torch.Tensor)] if is_subclass else []


def is_loaded(tensor: torch.Tensor) -> bool:
    """Whether it lies in memory that ``torch.load``, safetensors or NumPy has filled."""
    storage = local(tensor).untyped_storage()
    return not (storage.resizable() or (tensor.is_cpu and storage.is_shared()))


def from_bytes(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def to_bytes(tensor: torch.Tensor) -> bytes:
    plain = _plain(tensor)
    return ctypes.string_at(plain.data_ptr(), plain.nbytes)
