"""Optuna's ``TorchDistributedTrial`` caches a group for the first default group that it sees.

A stage has another default group, so it needs a cache of its own.
"""

import contextlib
import sys
from collections.abc import Iterator

_MODULES = (
    "optuna_integration.pytorch_distributed.pytorch_distributed",
    "optuna_integration.pytorch_distributed",  # before 4.0
)


@contextlib.contextmanager
def in_stage() -> Iterator[None]:
    """Empty Optuna's cache for the length of a stage, and restore it afterwards."""
    outer = forget()
    try:
        yield
    finally:
        forget(outer)


def forget(instead: object = None) -> object:
    """Replace the group that Optuna has cached with ``instead``, and return the old one."""
    for name in _MODULES:
        variables = getattr(sys.modules.get(name), "__dict__", {})
        if "_g_pg" in variables:
            cached, variables["_g_pg"] = variables["_g_pg"], instead
            return cached
    return None
