"""Chooses the adapter for a backend's name."""

import functools

import torch.distributed as dist

from pglife._torch.adapters import nccl
from pglife._torch.adapters.base import Adapter
from pglife._torch.adapters.gloo import Gloo

FALLBACK = "gloo"  # This backend runs anywhere.


@functools.cache
def adapter_for(name: str, device_type: str | None) -> Adapter:
    """Return the adapter. ``device_type`` is the backend's accelerator, or None for the CPU."""
    if name == "gloo":
        return Gloo(name, None)
    if name in nccl.NAMES:
        return nccl.kind_of(name)(name, "cuda")
    return Adapter(name, device_type)


def known_names() -> list[str]:
    return list(dict.fromkeys([*dist.Backend.backend_list, *nccl.NAMES]))


def is_default_timeout(timeout: object) -> bool:
    """Return whether torch filled the timeout in. A user's own value is never the same object."""
    return timeout is Adapter.default_timeout or timeout is nccl.DEFAULT_TIMEOUT
