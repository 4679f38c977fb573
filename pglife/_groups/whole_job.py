"""Lets code that was written for a whole job, with its own init and destroy, run in a stage.

While a world is open, torch's ``init_process_group`` and ``destroy_process_group`` are diverted to
the two functions here. Each is given torch's own function as ``original``.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._errors import UsageError
from pglife._groups.owned import ScopeResources, innermost_stage
from pglife._text import shown
from pglife._torch import backends, creation, init_call


def init(job: Job, original: Callable[..., None], arguments: dict[str, Any]) -> None:
    """Answer ``init_process_group`` by joining the stage, whose options the call must fit.

    After a destroy, this makes the stage a new default group.
    """
    scope, stage = innermost_stage(job)
    default = stage.setup.own_default
    call = init_call.read(arguments, os.environ)
    if call is None or default is None:
        return original(**arguments)
    _require_member(stage)
    _require_fit(scope, stage, call)
    job.check()
    if not creation.has_default():
        default.make_again(stage, scope, arguments.get("pg_options"))
        stage.destroys.default = ""
    if call.timeout:
        default.set_timeout(stage, call.timeout)


def destroy(job: Job, original: Callable[..., None], arguments: dict[str, Any]) -> None:
    """Answer ``destroy_process_group``, so that it ends no group of an outer scope."""
    _, stage = innermost_stage(job)
    default = stage.setup.own_default
    group = arguments.get("group")
    means_default = group is None or group is dist.group.WORLD
    if creation.has_default():
        stage.destroys.note(is_default=means_default)
    if default is None or not means_default:
        return original(**arguments)
    _require_member(stage)
    with default.destroying(stage):
        original(**arguments)


def _require_member(stage: ScopeResources) -> None:
    if stage.rank < 0:
        dist.get_rank()  # This raises the error that a non-member should get.


def _require_fit(scope: Scope, stage: ScopeResources, call: init_call.InitCall) -> None:
    """Raise if the call asks for a rank, size, backend or device that the stage does not have."""
    size = len(stage.ranks)
    device = stage.devices[0]
    if call.rank not in (None, stage.rank) or call.size not in (None, size):
        asked = {"rank": call.rank, "world_size": call.size}
        what = " and ".join(f"{name}={n}" for name, n in asked.items() if n is not None)
        has = f"this is rank {stage.rank} of {size}"
        remedy = (
            "Leave both out, or pass dist.get_rank() and dist.get_world_size(). In a worker of "
            "mp.spawn, open pglife.world(rank=..., world_size=...) around the stage."
        )
    elif call.backend and not _adapters(call.real_backend) <= _adapters(stage.backend):
        what = f"backend={shown(call.backend)}"
        has = f"the backend is {shown(stage.backend)}"
        remedy = f"Give the stage backend={shown(call.backend)}."
    elif call.device not in (None, device, device.index, torch.device("cpu")):
        what = f"device_id={shown(call.device)}"
        has = f"this rank's device is {device}"
        remedy = "Pass pglife.current().device, or leave device_id out."
    else:
        return
    raise UsageError(
        f"init_process_group() asks for {what}, but in stage {shown(scope.plan.name)} {has}. "
        f"{remedy}"
    )


def _adapters(backend: str) -> set[str]:
    """Return the names of the backends that a string such as ``cpu:gloo`` stands for."""
    return {each.name for each in backends.adapters_of(backend).values()}
