"""Refuses a checkpoint that lacks some ranks' shards, which torch would save in silence."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch.distributed as dist

from pglife._errors import UsageError
from pglife._text import name_ranks, shown
from pglife._torch import ended
from pglife._torch.following.lanes import followed


def save(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Replace the function through which ``dcp.save`` and ``async_save`` write."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    savers = followed.get(id(given.get("process_group") or dist.group.WORLD))
    if savers and not given.get("no_dist"):
        for group in _sharding_groups(given.get("state_dict")):
            _require_all(group, savers.ranks)
    return original(*args, **kwargs)


def _sharding_groups(state: object) -> Iterator[object]:
    """Yield each group over which a DTensor in the state is split."""
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    found: dict[tuple[int, int], Any] = {}
    todo = [state]
    while todo:
        value: Any = todo.pop()
        if isinstance(value, Mapping | list | tuple):
            todo += value.values() if isinstance(value, Mapping) else value
        elif isinstance(value, dtensor) and value.device_mesh.get_coordinate() is not None:
            split = (dim for dim, each in enumerate(value.placements) if not each.is_replicate())
            found |= {(id(value.device_mesh), dim): value.device_mesh for dim in split}
    for (_, dim), mesh in found.items():
        try:
            yield mesh.get_group(dim)
        except RuntimeError:
            continue  # It is from another run, and nothing is known of its ranks.


def _require_all(group: object, savers: tuple[int, ...]) -> None:
    """Raise unless every rank of the group is among the job ranks that are saving."""
    live = followed.get(id(group))
    origin = ended.origin_of(group) or (live and live.origin)
    if origin and (missing := set(origin.ranks) - set(savers)):
        raise UsageError(
            f"this checkpoint would lack the shards of job {name_ranks(missing)}. It holds tensors "
            f"that were sharded in stage {shown(origin.stage)}, and those ranks are not saving "
            "here. Save them in that stage, or take their full state dict there. Every rank of it "
            "must make that call."
        )
