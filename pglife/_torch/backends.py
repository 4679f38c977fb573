"""Backends by name, and what each needs from the environment."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from datetime import timedelta

import torch
import torch.distributed as dist

from pglife._errors import UsageError
from pglife._text import shown
from pglife._torch.names import c10d

# Read by each NCCL group's constructor. Without them a timeout or a peer's error kills the process.
NCCL_ENVIRONMENT = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
}


def default_backend() -> str:
    return "nccl" if _usable("nccl") else "gloo"


def _usable(name: str) -> bool:
    if name == "nccl":
        return dist.is_nccl_available() and torch.cuda.is_available()
    # torch takes the ranks of an MPI group from the MPI runtime, so it cannot be a stage's.
    return name not in ("mpi", "undefined") and dist.is_backend_available(name)


def checked_backend(value: object, source: str = "backend") -> str:
    """A backend's clean name: ``gloo``, ``nccl``, a registered one, or ``cpu:gloo,cuda:nccl``."""
    usable = ", ".join(repr(name) for name in dist.Backend.backend_list if _usable(name))
    problem = "is not a string"
    if isinstance(value, str):
        backend = "".join(value.lower().split())
        pairs = [item.rpartition(":") for item in backend.split(",")]
        if any(name not in dist.Backend.backend_list for _, _, name in pairs):
            problem = "is not a backend that torch knows"
        elif not all(_usable(name) for _, _, name in pairs):
            problem = f"is not available on this machine with torch {torch.__version__}"
        elif backend != pairs[0][2] and not _distinct_devices([pair[0] for pair in pairs]):
            problem = "does not give one backend for each device, as in 'cpu:gloo,cuda:nccl'"
        else:
            return backend
    raise UsageError(f"{source}={shown(value)} {problem}. Use one of {usable}.")


def _distinct_devices(names: list[str]) -> bool:
    try:
        return len({torch.device(name).type for name in names}) == len(names)
    except RuntimeError:
        return False


def resolved(backend: str) -> str:
    """The real backends behind a group that was made with none named."""
    return str(c10d.BackendConfig(dist.Backend(backend))) if backend == "undefined" else backend


def only_gloo(backend: str) -> bool:
    return all(item.rpartition(":")[2] == "gloo" for item in resolved(backend).split(","))


def default_timeout(backend: str) -> timedelta:
    return c10d._get_default_timeout(dist.Backend(backend))  # type: ignore[no-any-return]


def set_environment(values: Mapping[str, str | None]) -> dict[str, str | None]:
    """Set variables, or unset those given as None; returns what puts them back."""
    before = {name: os.environ.get(name) for name in values}
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        elif value != before[name]:
            os.environ[name] = value
    return before


@contextlib.contextmanager
def environment(values: Mapping[str, str | None]) -> Iterator[None]:
    before = set_environment(values)
    try:
        yield
    finally:
        set_environment(before)
