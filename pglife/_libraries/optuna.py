"""Optuna's ``TorchDistributedTrial``, which keeps the first default group that it sees."""

import contextlib
import sys
from collections.abc import Iterator

_HOMES = (
    "optuna_integration.pytorch_distributed.pytorch_distributed",
    "optuna_integration.pytorch_distributed",  # before 4.0
)


@contextlib.contextmanager
def in_stage() -> Iterator[None]:
    outer = forget()
    try:
        yield
    finally:
        forget(outer)


def forget(instead: object = None) -> object:
    """Gives the group that it had kept."""
    for name in _HOMES:
        if "_g_pg" in (found := getattr(sys.modules.get(name), "__dict__", {})):
            kept, found["_g_pg"] = found["_g_pg"], instead
            return kept
    return None
