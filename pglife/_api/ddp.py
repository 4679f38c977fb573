"""``Stage.ddp``: it places a module, compares it between the members, and wraps it."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from pglife._core import steps
from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._errors import UsageError
from pglife._text import shown
from pglife._torch import wrappers


def plan(
    found: Collection[torch.device], own: Sequence[torch.device]
) -> tuple[torch.device | None, list[torch.device] | None]:
    """Return the device to move a module to, if any, and the ``device_ids`` for its wrapper.

    The module's tensors are on the devices ``found``, and the rank owns the devices ``own``.
    """
    names = ", ".join(sorted(map(str, found)))
    if all(device.type == "cpu" for device in found):
        if own[0].type == "cpu":
            return None, None
        return own[0], [own[0]]
    if len({device.type for device in found}) > 1 or any(each.type == "meta" for each in found):
        raise UsageError(
            f"the module lies on {names}, and DDP needs real devices of one type. Move all of it "
            "to the CPU, or to stage.devices."
        )
    if own[0].type != "cpu" and not set(found) <= set(own):
        raise UsageError(
            f"the module lies on {names}, but this rank owns {', '.join(map(str, own))}. Move it "
            "to stage.device, or ask for more with pglife.world(devices_per_rank=...)."
        )
    device_ids = list(found) if len(found) == 1 else None
    return None, device_ids


def wrap(
    job: Job, scope: Scope, devices: Sequence[torch.device], module: object, options: dict[str, Any]
) -> DistributedDataParallel:
    """Return the module in a ``DistributedDataParallel``, to which ``options`` are passed on."""
    if isinstance(module, wrappers.RetiredDDP):
        module = module.module
    if not isinstance(module, torch.nn.Module) or isinstance(module, DistributedDataParallel):
        raise UsageError(
            f"module={shown(type(module))} is no nn.Module, or is already wrapped in this stage. "
            "Pass the plain module, once."
        )
    tensors = itertools.chain(module.parameters(), module.buffers())
    target, device_ids = plan({tensor.device for tensor in tensors}, devices)
    if not any(options.get(name) is not None for name in ("process_group", "device_mesh")):
        # torch compares only trainable shapes, and hangs or aborts on the rest.
        synced = options.get("init_sync", True) and options.get("broadcast_buffers") is not False
        steps.same_model(job, scope, wrappers.verified_state(module, buffers=synced))
    if target is not None:
        module.to(target)
    ddp = DistributedDataParallel(module, **{"device_ids": device_ids, **options})
    ddp.register_forward_pre_hook(wrappers.require_reduced)
    return ddp
