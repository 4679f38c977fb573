"""Finds the tensors that a device can write to, and reads them without a kernel.

A kernel might have to be loaded first, which waits for the whole device. So these are plain copies,
on the current stream.
"""

import contextlib
import gc
import zlib
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

import torch

from pglife._os import instances
from pglife._torch import tensors

_PIECE = 1024  # bytes, of which a sample has three
_CHUNK = 4 << 20  # bytes that a checksum copies at a time
_POOLED_STREAMS = 32

_Object = TypeVar("_Object")


def live(kind: type[_Object]) -> list[_Object]:
    """Return every object of this class that the garbage collector knows."""
    gc.unfreeze()  # Otherwise the collector would not list what the user has frozen.
    return _owned(instances.of(kind))


def young(kind: type[_Object]) -> list[_Object]:
    """Return the objects of this class that were made lately, which takes far less time."""
    return _owned(instances.of(kind, generation=0))


def _owned(found: list[_Object]) -> list[_Object]:
    """Make each tensor's Python object keep its tensor alive, and return the list.

    In torch 2.8, a tensor that only C++ refers to owns its Python object, not the other way
    round. It could be freed although the object is in this list.
    """
    if fix_weakref := getattr(torch.Tensor, "_fix_weakref", None):
        for each in found:
            if issubclass(type(each), torch.Tensor):
                fix_weakref(each)
    return found


def reachable_from(
    devices: Collection[torch.device], everything: Iterable[torch.Tensor]
) -> list[torch.Tensor]:
    """Return the tensors on the devices, and those in pinned memory, which a copy may yet fill."""
    with torch._C.DisableTorchFunctionSubclass():
        found = [each for each in everything if _is_reachable_from(each, devices)]
        # Python has no object for a gradient until somebody asks for it.
        gradients = [each.grad for each in found if each.is_leaf and each.grad is not None]
        found += [each for each in gradients if _is_reachable_from(each, devices)]
    return list({id(each): each for each in found}.values())


def _is_reachable_from(tensor: torch.Tensor, devices: Collection[torch.device]) -> bool:
    """Return whether work on one of the devices could write to the tensor."""
    with contextlib.suppress(RuntimeError, NotImplementedError, AttributeError):
        plain = _unwrapped(tensor)
        wraps_others = type(plain).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if wraps_others or not tensors.is_dense(plain) or plain.numel() == 0:
            return False
        if plain.device not in devices and not (plain.is_cpu and plain.is_pinned()):
            return False
        return plain.untyped_storage().nbytes() > 0  # FSDP frees the storage of its parameters.
    return False


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if tensors.is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def memory_of(tensor: torch.Tensor) -> int:
    """Return a key that is the same for tensors that are views of each other."""
    with torch._C.DisableTorchFunctionSubclass():
        return int(_unwrapped(tensor).untyped_storage()._cdata)


def region_of(tensor: torch.Tensor) -> tuple[object, ...]:
    """Return a key that is the same for tensors that cover the same elements of the same memory."""
    with torch._C.DisableTorchFunctionSubclass():
        plain = _unwrapped(tensor)
        return memory_of(plain), plain.dtype, plain.storage_offset(), plain.shape, plain.stride()


def size_of(tensor: torch.Tensor) -> int:
    """Return the number of bytes that this rank holds of the tensor."""
    with torch._C.DisableTorchFunctionSubclass():
        return _unwrapped(tensor).nbytes


def sample(tensor: torch.Tensor) -> bytes | None:
    """Return the first, middle and last bytes of a tensor's memory, or None if it is unreadable."""
    with (
        contextlib.suppress(RuntimeError, NotImplementedError),
        torch._C.DisableTorchFunctionSubclass(),
    ):
        memory = _span_of(tensor)
        pieces = [memory]
        if len(memory) > 3 * _PIECE:
            pieces = [memory[:_PIECE], memory[len(memory) // 2 :][:_PIECE], memory[-_PIECE:]]
        return b"".join(map(tensors.to_bytes, pieces))
    return None


def checksum(tensor: torch.Tensor, may_go_on: Callable[[], bool]) -> int | None:
    """Return a checksum of a tensor's memory, or None if it cannot be read.

    The result is also None once ``may_go_on`` returns false.
    """
    with (
        contextlib.suppress(RuntimeError, NotImplementedError),
        torch._C.DisableTorchFunctionSubclass(),
    ):
        memory = _span_of(tensor)
        buffer = bytearray(min(len(memory), _CHUNK))
        host = torch.frombuffer(buffer, dtype=torch.uint8)
        result = 0
        for start in range(0, len(memory), _CHUNK):
            if not may_go_on():
                return None
            chunk = memory[start : start + _CHUNK]
            host[: len(chunk)].copy_(chunk)
            result = zlib.crc32(memoryview(buffer)[: len(chunk)], result)
        return result
    return None


def _span_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of the bytes from the tensor's first element to its last."""
    plain = _unwrapped(tensor)
    steps = zip(plain.shape, plain.stride(), strict=True)
    elements = 1 + sum((size - 1) * stride for size, stride in steps)
    first = int(plain.storage_offset()) * plain.element_size()
    memory = torch.empty(0, dtype=torch.uint8, device=plain.device)
    return memory.set_(plain.untyped_storage())[first : first + elements * plain.element_size()]


def use_idle_stream(device: torch.device) -> None:
    """Give this thread a stream that is not stuck. torch hands out the same few again and again."""
    for _ in range(_POOLED_STREAMS):
        stream = torch.Stream(device)
        if stream.query():
            break
    torch.accelerator.set_stream(stream)
