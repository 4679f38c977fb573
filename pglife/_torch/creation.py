"""Helpers around the calls by which torch makes a process group."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pglife._errors import UsageError
from pglife._torch import backends, names
from pglife._torch.adapters.choice import is_default_timeout
from pglife._torch.names import c10d
from pglife._torch.patching import diversion


def init_default(**arguments: Any) -> None:
    """Call torch's ``init_process_group``, and undo its wrapping of ``sys.excepthook``."""
    hook = sys.excepthook
    try:
        with diversion.undiverted():
            c10d.init_process_group(**arguments)
    finally:
        sys.excepthook = hook


def set_timeout(group: Any, seconds: float) -> None:
    setter = getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout
    setter(as_timedelta(seconds), group)


def as_timedelta(seconds: float) -> timedelta:
    # torch takes 0 ms to mean for ever.
    return timedelta(seconds=max(seconds, 0.001))


def inherit_timeout(arguments: dict[str, Any], seconds: float) -> float:
    """Put ``seconds`` in place of torch's default timeout, and return the group's timeout.

    torch's default for a new group is a constant, and not the timeout of the default group.
    """
    if is_default_timeout(arguments.get("timeout")):
        arguments["timeout"] = as_timedelta(seconds)
    return float(arguments["timeout"].total_seconds()) if arguments.get("timeout") else seconds


def resolved(backend: str) -> str:
    """Return the real backends behind a group that was made with none named."""
    return str(dist.BackendConfig(dist.Backend(backend))) if backend == "undefined" else backend


def runner_of(group: Any, device: torch.device) -> Any:
    """Return the object that runs the group's work on that device, past every hook and wrapper."""
    found = names.backend_of(group, device.type)
    return getattr(found, "wrapped_pg", found) or group


def group_timeout(group: Any, backend: str) -> float:
    """Return the timeout that a group was made with, in seconds."""
    for device_type, adapter in reversed(backends.adapters_of(backend).items()):
        if timeout := adapter.timeout(runner_of(group, torch.device(device_type))):
            return timeout
    return backends.default_timeout(backend)


def listed_ranks(group: Any, backend: str) -> list[int]:
    """Return the global ranks that the group's backend was given.

    The list is empty if the group has every rank, or if the backend has no such list.
    """
    found = runner_of(group, torch.device(next(iter(backends.adapters_of(backend)))))
    with contextlib.suppress(AttributeError, RuntimeError):
        return list(found.options.global_ranks_in_group)
    return []


class HelperCall:
    """One call of torch's ``_new_process_group_helper``, through which most groups are made."""

    def __init__(self, build: Callable[..., Any], arguments: dict[str, Any]) -> None:
        self._build = build
        self.arguments = arguments
        self.backend = resolved(str(arguments["backend"]))
        self.name = str(arguments["group_name"])
        self.ranks: list[int] = list(arguments["global_ranks_in_group"])  # empty for the default
        self.is_member = arguments["group_rank"] is not None
        self._default_device = dist.group.WORLD.bound_device_id if self.ranks else None  # type: ignore[union-attr]
        # torch passes the default group's device on, whatever the new group's backend.
        given = arguments.get("device_id")
        self.device: torch.device | None = None if given == self._default_device else given

    def build(self, store: dist.Store | None = None, device: torch.device | None = None) -> Any:
        """Make torch's call. With ``device``, the backend connects on it before this returns."""
        given: dict[str, Any] = {"store": store} if store else {}
        least = max(each.least_to_connect for each in backends.adapters_of(self.backend).values())
        timeout = self.arguments.get("timeout") or least
        is_short = timeout < least
        if is_short:
            given["timeout"] = least
        made = self._build(**{**self.arguments, **given, "device_id": self.device or device})
        if is_short and made[0] != dist.GroupMember.NON_GROUP_MEMBER:
            set_timeout(made[0], timeout.total_seconds())
        return made

    @contextlib.contextmanager
    def among_members_only(self) -> Iterator[None]:
        """Hide the default group's device within the block, so that only members take part.

        torch would otherwise split the group from the default one, and hang unless every rank
        comes.
        """
        default: Any = dist.group.WORLD
        if self._default_device:
            default.bound_device_id = None
        try:
            yield
        finally:
            if self._default_device:
                default.bound_device_id = self._default_device


def refuse_init() -> UsageError:
    """Return the error for an attempt to make a default group while pglife owns that."""
    return UsageError(
        "a new default group was made while pglife owns that. Open a "
        "pglife.stage() instead, which has a new group, or call pglife.shutdown() first."
    )


def has_default() -> bool:
    return c10d._world.default_pg is not None
