"""Values in the types that ``torch.load`` takes with ``weights_only``, and that ``==`` compares.

What the callbacks add to a trainer's checkpoint has this form, so that to load it runs no pickle.
"""

import collections
from typing import Any

import torch

from pglife._resume.values.anatomy import ATOMS
from pglife._torch import tensors

_CONTAINERS: dict[str, Any] = {
    each.__name__: each
    for each in (bytes, list, tuple, set, dict, collections.OrderedDict, collections.Counter)
}


class NotPlain(Exception):
    """The value holds an object of another type."""


def encode(value: Any) -> Any:
    """Return a number or a string as it is, and others as a tuple that begins with their kind."""
    kind = type(value)
    if kind is bytes and not value:  # `weights_only` refuses the pickle of this one value.
        return "bytes", []
    if kind in ATOMS:
        return value
    if kind is torch.Tensor and tensors.is_dense(value) and not value.is_meta:
        dtype = str(value.dtype).removeprefix("torch.")
        data = tensors.to_bytes(value.detach().cpu().contiguous().flatten().view(torch.uint8))
        return "tensor", dtype, list(value.shape), encode(data), value.device.type != "cpu"
    if kind is torch.device:
        return "device", str(value)
    if kind.__module__ == "numpy" and hasattr(value, "tobytes") and not value.dtype.hasobject:
        shape = list(value.shape) if kind.__name__ == "ndarray" else None
        return "array", value.dtype.str, shape, encode(value.tobytes())
    if kind not in _CONTAINERS.values():
        raise NotPlain
    return kind.__name__, list(map(encode, value.items() if isinstance(value, dict) else value))


def decode(value: Any, device: torch.device) -> Any:
    """Undo ``encode``. A tensor that was on an accelerator comes back on this device."""
    if type(value) is not tuple:
        return value
    kind, *parts = value
    if kind == "tensor":
        dtype, shape, data, is_on_device = parts
        found = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        if found.numel():
            found.view(-1).view(torch.uint8).copy_(tensors.from_bytes(data))
        return found.to(device) if is_on_device else found
    if kind == "device":
        return torch.device(parts[0])
    if kind == "array":
        dtype, shape, data = parts
        array = __import__("numpy").frombuffer(decode(data, device), dtype).copy()
        return array[0] if shape is None else array.reshape(shape)
    container = _CONTAINERS[kind]
    elements = [decode(each, device) for each in parts[0]]
    return container(dict(elements) if issubclass(container, dict) else elements)
