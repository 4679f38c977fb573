"""Parses backends as users write them: ``gloo``, a registered name, or ``cpu:gloo,cuda:nccl``."""

import functools

import torch
import torch.distributed as dist

from pglife._errors import UsageError
from pglife._text import shown
from pglife._torch.adapters import choice
from pglife._torch.adapters.base import Adapter


def adapters_of(backend: str) -> dict[str, Adapter]:
    """Return the backend's adapters by device type.

    A backend that serves several types is listed once: under the CPU, or else under its first.
    """
    return _adapters_of(backend, len(dist.Backend.backend_list))


@functools.cache
def _adapters_of(backend: str, registered: int) -> dict[str, Adapter]:
    """Return the backend's adapters by device type, from a cache.

    ``registered`` is only part of the cache's key, so that a new backend is noticed.
    """
    found: dict[str, tuple[str, Adapter]] = {}
    for item in backend.split(","):
        device, _, name = item.rpartition(":")
        if not device:
            dist.is_backend_available(name)  # This registers one that has an entry point.
            served = dist.Backend.backend_capability.get(name, ["cpu"])
            device = "cpu" if "cpu" in served else served[0]
        adapter = choice.adapter_for(name, None if device == "cpu" else device)
        if name not in found or device == "cpu":
            found[name] = adapter.device_type or device, adapter
    return dict(found.values())


def accelerator_of(backend: str) -> Adapter | None:
    """Return the adapter, if any, of the backend's part that runs on an accelerator."""
    return next((each for each in adapters_of(backend).values() if each.device_type), None)


def can_follow(backend: str) -> bool:
    """Return whether each part of the backend is available, and is gloo or on an accelerator."""
    found = adapters_of(backend).values()
    return all((e.device_type or e.name == choice.FALLBACK) and e.is_available() for e in found)


def default_backend() -> str:
    """Return torch's backend for this host's accelerator if it is available, or else gloo."""
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        name = dist.Backend.default_device_backend_map.get(accelerator.type)
        if name and (adapter := accelerator_of(name)) and adapter.is_available():
            return str(name)
    return choice.FALLBACK


def default_timeout(backend: str) -> float:
    """Return torch's default timeout in seconds, which for a mixed backend is the longest."""
    return max(each.default_timeout for each in adapters_of(backend).values()).total_seconds()


def checked_backend(
    value: object, source: str = "backend", *, even_without_devices: bool = False
) -> str:
    """Return a backend's normalised name, or raise a ``UsageError`` that names ``source``."""
    problem = "is not a string"
    if isinstance(value, str):
        backend = "".join(value.lower().split())
        pairs = [item.rpartition(":") for item in backend.split(",")]
        if not all(_is_known(name) for _, _, name in pairs):
            problem = "is not a backend that torch knows"
        elif not all(
            _is_usable(name) or (even_without_devices and accelerator_of(name))
            for _, _, name in pairs
        ):
            problem = f"is not available on this machine with torch {torch.__version__}"
        elif backend != pairs[0][2] and not _distinct_devices([pair[0] for pair in pairs]):
            problem = "does not give one backend for each device, as in 'cpu:gloo,cuda:nccl'"
        else:
            return backend
    usable = ", ".join(repr(name) for name in choice.known_names() if can_follow(name))
    raise UsageError(f"{source}={shown(value)} {problem}. Use one of {usable}.")


def _is_known(name: str) -> bool:
    return name in choice.known_names() or dist.is_backend_available(name)


def _is_usable(name: str) -> bool:
    return all(each.is_available() for each in adapters_of(name).values())


def _distinct_devices(names: list[str]) -> bool:
    try:
        return len({torch.device(name).type for name in names}) == len(names)
    except RuntimeError:
        return False
