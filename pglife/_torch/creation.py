"""Making a process group in a way that a failure can end."""

import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pglife._errors import UsageError
from pglife._torch import backends
from pglife._torch.names import c10d
from pglife._torch.recorder import recorder_environment
from pglife._torch.threads import on_a_thread


def init_default(backend: str, rank: int, size: int, timeout: float, store: dist.Store) -> Any:
    """``init_process_group``, without its habit of wrapping ``sys.excepthook`` once more."""
    hook = sys.excepthook
    try:
        dist.init_process_group(
            backend, timeout=as_timedelta(timeout), world_size=size, rank=rank, store=store
        )
    finally:
        sys.excepthook = hook
    return dist.group.WORLD


def as_timedelta(seconds: float) -> timedelta:
    return timedelta(seconds=max(seconds, 0.001))  # torch takes 0 ms to mean for ever


def group_timeout(group: Any, backend: str) -> float:
    """The timeout that a group was made with."""
    for device in ("cuda", "cpu"):
        try:
            return float(group._get_backend(torch.device(device)).options._timeout.total_seconds())
        except (RuntimeError, AttributeError):
            continue
    return backends.default_timeout(backend).total_seconds()


class Order:
    """One call of torch's ``_new_process_group_helper``, through which every group is made."""

    def __init__(self, build: Callable[..., Any], arguments: dict[str, Any]) -> None:
        self._build, self._arguments = build, arguments
        self.backend = str(arguments["backend"])
        self.name = str(arguments["group_name"])
        self.ranks: list[int] = list(arguments["global_ranks_in_group"])  # empty for the default
        self.is_member = arguments["group_rank"] is not None
        # use_local_synchronization names a group by a hash, which repeats from stage to stage.
        self.is_numbered = self.name.isdigit()

    def rename(self, name: str) -> None:
        self.name = self._arguments["group_name"] = name

    def inherit_timeout(self, seconds: float) -> float:
        """Replace torch's default, which is not the default group's; returns the timeout."""
        if self._arguments["timeout"] is backends.default_timeout(self.backend):
            self._arguments["timeout"] = as_timedelta(seconds)
        return float(self._arguments["timeout"].total_seconds())

    def pass_on(self) -> Any:
        return self._build(**self._arguments)

    def build(self, store: dist.Store, interface: str | None, give_up: Callable[[], None]) -> Any:
        """Make the group. ``give_up`` is called while gloo connects, and raises to stop waiting."""
        self._arguments["store"] = store
        variables = {"GLOO_SOCKET_IFNAME": interface} if interface else {}
        if "nccl" in backends.resolved(self.backend):
            variables |= backends.NCCL_ENVIRONMENT | recorder_environment()
        with backends.environment(variables):
            if backends.only_gloo(self.backend) and self._arguments["group_size"] > 1:
                # Nothing ends gloo's wait for a peer that dies while connecting.
                return on_a_thread("connect", self.pass_on, give_up)
            return self.pass_on()


def refuse_init() -> UsageError:
    return UsageError(
        "init_process_group() was called while pglife owns the default group. Open a "
        "pglife.stage() instead, which has a new group, or call pglife.shutdown() first."
    )


def has_default() -> bool:
    return c10d._world.default_pg is not None
