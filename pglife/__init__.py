"""Stages for torch.distributed: process groups that start, end and fail together.

PYTEST_DONT_REWRITE: without this word, pytest warns wherever pglife is imported before it starts.
"""

import importlib as _importlib
import typing as _typing

from pglife._errors import (
    DeadlockError,
    PeerFailedError,
    PeerLostError,
    PglifeError,
    RendezvousError,
    ResumeError,
    StageError,
    StageMismatchError,
    StageTimeoutError,
    Stopped,
    UsageError,
)

__all__ = [
    "DeadlockError",
    "PeerFailedError",
    "PeerLostError",
    "PglifeError",
    "RendezvousError",
    "ResumeError",
    "Stage",
    "StageError",
    "StageMismatchError",
    "StageTimeoutError",
    "Stopped",
    "UsageError",
    "caused_by",
    "current",
    "group",
    "load",
    "map",
    "protect",
    "shutdown",
    "spawn",
    "split",
    "stage",
    "world",
]

if _typing.TYPE_CHECKING:
    from pglife._api.group import group
    from pglife._api.handle import Stage
    from pglife._api.load import load
    from pglife._api.map import map
    from pglife._api.protect import protect
    from pglife._api.stage import split, stage
    from pglife._api.world import current, shutdown, world
    from pglife._diagnostics.failure import caused_by
    from pglife._spawn.parent import spawn
else:
    # These names are loaded on first use, since pytest imports this package in every project, and
    # torch takes seconds to import.
    _MODULE_OF = {
        "Stage": "_api.handle",
        "caused_by": "_diagnostics.failure",
        "current": "_api.world",
        "group": "_api.group",
        "load": "_api.load",
        "map": "_api.map",
        "protect": "_api.protect",
        "shutdown": "_api.world",
        "spawn": "_spawn.parent",
        "split": "_api.stage",
        "stage": "_api.stage",
        "world": "_api.world",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'pglife' has no attribute {name!r}")
        value = getattr(_importlib.import_module(f"pglife.{_MODULE_OF[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
