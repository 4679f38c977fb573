"""Code that was written for a whole job, with its own init and destroy, inside a stage."""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._errors import UsageError
from pglife._groups.owned import innermost_stage
from pglife._groups.stage_groups import StageGroups
from pglife._text import shown
from pglife._torch import backends, creation, init_call


def init(job: Job, torchs: Callable[..., Any], arguments: dict[str, Any]) -> None:
    """Joins the stage. After a destroy, it makes the stage a new default group."""
    scope, stage = innermost_stage(job)
    assert isinstance(stage, StageGroups)
    call = init_call.read(arguments, os.environ)
    if call is None or stage.is_adopted:
        return torchs(**arguments)  # type: ignore[no-any-return]
    _require_member(stage)
    _require_fit(scope, stage, call)
    job.check()
    if not creation.has_default():
        stage.make_default_again(scope, arguments.get("pg_options"))
    if call.timeout:
        stage.set_timeout(call.timeout)


def destroy(job: Job, torchs: Callable[..., Any], arguments: dict[str, Any]) -> None:
    stage, group = innermost_stage(job)[1], arguments.get("group")
    assert isinstance(stage, StageGroups)
    if stage.is_adopted or not (group is None or group is dist.group.WORLD):
        return torchs(**arguments)  # type: ignore[no-any-return]
    _require_member(stage)
    with stage.destroying():
        torchs(**arguments)


def _require_member(stage: StageGroups) -> None:
    if stage.rank < 0:
        dist.get_rank()  # raises the error that a non-member should get


def _require_fit(scope: Scope, stage: StageGroups, call: init_call.InitCall) -> None:
    size, device = len(stage.ranks), stage.devices[0]
    if call.rank not in (None, stage.rank) or call.size not in (None, size):
        asked = {"rank": call.rank, "world_size": call.size}
        what = " and ".join(f"{name}={n}" for name, n in asked.items() if n is not None)
        has = f"this is rank {stage.rank} of {size}"
        remedy = (
            "Leave both out, or pass dist.get_rank() and dist.get_world_size(). In a worker of "
            "mp.spawn, open pglife.world(rank=..., world_size=...) around the stage."
        )
    elif call.backend and not _names(call.real_backend) <= _names(stage.backend):
        what, has = f"backend={shown(call.backend)}", f"the backend is {shown(stage.backend)}"
        remedy = f"Give the stage backend={shown(call.backend)}."
    elif call.device not in (None, device, device.index, torch.device("cpu")):
        what, has = f"device_id={shown(call.device)}", f"this rank's device is {device}"
        remedy = "Pass pglife.current().device, or leave device_id out."
    else:
        return
    raise UsageError(
        f"init_process_group() asks for {what}, but in stage {shown(scope.plan.name)} {has}. "
        f"{remedy}"
    )


def _names(backend: str) -> set[str]:
    return {each.name for each in backends.adapters_of(backend).values()}
