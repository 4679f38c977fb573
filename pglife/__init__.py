"""Stages for torch.distributed: process groups that start, end and fail together.

PYTEST_DONT_REWRITE: or pytest would warn wherever pglife is imported before it starts.
"""

import importlib as _importlib
import typing as _typing

from pglife._errors import (
    DeadlockError,
    PeerFailedError,
    PeerLostError,
    PglifeError,
    RendezvousError,
    StageError,
    StageMismatchError,
    StageTimeoutError,
    UsageError,
)

__all__ = [
    "DeadlockError",
    "PeerFailedError",
    "PeerLostError",
    "PglifeError",
    "RendezvousError",
    "Stage",
    "StageError",
    "StageMismatchError",
    "StageTimeoutError",
    "UsageError",
    "caused_by",
    "current",
    "group",
    "shutdown",
    "spawn",
    "split",
    "stage",
    "world",
]

if _typing.TYPE_CHECKING:
    from pglife._control.failure import caused_by
    from pglife._scopes.group import group
    from pglife._scopes.handle import Stage
    from pglife._scopes.spawn import spawn
    from pglife._scopes.stage import split, stage
    from pglife._scopes.world import current, shutdown, world
else:
    # Loaded on first use: pytest imports this package in every project, and torch takes seconds.
    _HOMES = {
        "Stage": "_scopes.handle",
        "caused_by": "_control.failure",
        "current": "_scopes.world",
        "group": "_scopes.group",
        "shutdown": "_scopes.world",
        "spawn": "_scopes.spawn",
        "split": "_scopes.stage",
        "stage": "_scopes.stage",
        "world": "_scopes.world",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'pglife' has no attribute {name!r}")
        value = getattr(_importlib.import_module(f"pglife.{_HOMES[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
