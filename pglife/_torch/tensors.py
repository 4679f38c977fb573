"""Inspects tensors without NumPy, and without importing DTensor."""

import contextlib
import ctypes
import hashlib
import sys
from typing import Any

import torch

_SAMPLED = 1024  # elements


def is_sharded(value: object) -> bool:
    """Return whether the value is a DTensor."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def is_whole(tensor: Any) -> bool:
    """Return whether this rank holds all the tensor's values."""
    if not is_sharded(tensor):
        return True
    return all(
        placement.is_replicate() or tensor.device_mesh.size(dim) == 1
        for dim, placement in enumerate(tensor.placements)
    )


def local(tensor: Any) -> torch.Tensor:
    """Return this rank's part of a tensor, detached.

    It runs no operation on a DTensor, which would cache a plan for a mesh that may have ended.
    """
    return (tensor._local_tensor if is_sharded(tensor) else tensor).detach()  # type: ignore[no-any-return]


def address(tensor: torch.Tensor) -> int:
    """Return the address of the tensor's storage, or 0 if it has none or FSDP has freed it."""
    with contextlib.suppress(RuntimeError, ValueError):
        plain = local(tensor)
        if type(plain) is torch.Tensor and is_dense(plain) and plain.untyped_storage().size():
            return plain.untyped_storage().data_ptr()
    return 0


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is strided, and is not quantized, nested or on the meta device."""
    is_odd = tensor.is_quantized or tensor.is_nested or tensor.is_meta
    return tensor.layout == torch.strided and not is_odd


def version(tensor: torch.Tensor) -> int:
    """Return a count of the tensor's changes in place, other than through ``.data``."""
    return 0 if tensor.is_inference() else int(tensor._version)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def digest(tensor: torch.Tensor) -> str:
    """Return a digest of a dense tensor's type, shape and content."""
    plain = _plain(tensor)
    found = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    if plain.numel():
        found.update((ctypes.c_char * plain.nbytes).from_address(plain.data_ptr()))
    return found.hexdigest()[:32]


def sample(tensor: torch.Tensor) -> str:
    """Return a cheap digest, which training changes and a move to another device does not."""
    if not address(tensor):
        return ""
    flat = local(tensor).reshape(-1)
    step = (len(flat) // _SAMPLED) | 1  # The step is odd, and so never 0.
    return digest(flat[::step])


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
    """Return whether the tensor's memory was filled by ``torch.load``, safetensors or NumPy."""
    storage = local(tensor).untyped_storage()
    return not (storage.resizable() or (tensor.is_cpu and storage.is_shared()))


def from_bytes(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def to_bytes(tensor: torch.Tensor) -> bytes:
    plain = _plain(tensor)
    return ctypes.string_at(plain.data_ptr(), plain.nbytes)
