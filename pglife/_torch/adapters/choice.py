"""From a backend's name to its adapter."""

import functools

import torch.distributed as dist

from pglife._torch.adapters import nccl
from pglife._torch.adapters.base import Adapter
from pglife._torch.adapters.gloo import Gloo

FALLBACK = "gloo"  # which runs anywhere


@functools.cache
def adapter_for(name: str, device_type: str | None) -> Adapter:
    """``device_type`` is the accelerator that the backend serves, or None for the CPU."""
    if name == "gloo":
        return Gloo(name, None)
    if name in nccl.NAMES:
        return nccl.kind_of(name)(name, "cuda")
    return Adapter(name, device_type)


def known_names() -> list[str]:
    return list(dict.fromkeys([*dist.Backend.backend_list, *nccl.NAMES]))


def is_default_timeout(timeout: object) -> bool:
    """Whether torch filled it in: a user's own value is never the same object."""
    return timeout is Adapter.default_timeout or timeout is nccl.DEFAULT_TIMEOUT
