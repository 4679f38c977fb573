"""How a record names a device, so that a later run finds it even if the rank has moved.

A place is one of two tuples:

- ``(type, position)`` is that one of ``stage.devices``.
- ``(type, index, local_rank)`` is a device that the user chose, as in a gloo world.
"""

import os
from collections.abc import Sequence
from typing import Any

import torch

Place = tuple[Any, ...]

_HOST = torch.device("cpu")


def place_of(device: torch.device, own: Sequence[torch.device]) -> Place:
    """Return the place of a device, given the stage's ``own`` devices."""
    if device in own:
        return device.type, own.index(device)
    return device.type, device.index, local_rank()


def device_at(place: Place | None, own: Sequence[torch.device]) -> torch.device:
    """Return this run's device for a place. That is the CPU for None, or if there is no such."""
    if place is None:
        return _HOST
    if len(place) == 2:
        kind, position = place
        return own[position % len(own)] if own[0].type == kind else _HOST
    kind, index, earlier_local_rank = place
    if kind == "meta":
        return torch.device(kind)
    module = getattr(torch, kind, None)
    count = module.device_count() if module else 0
    if not count:
        return _HOST
    if index is None:
        return torch.device(kind)
    # Scripts choose the device of their local rank, so that one follows a rank that has moved.
    before = earlier_local_rank % count
    now = local_rank() % count
    swapped = {before: now, now: before}
    return torch.device(kind, swapped.get(index % count, index % count))


def local_rank() -> int:
    """Return ``LOCAL_RANK``, as the stage has set it for the user's code."""
    text = os.environ.get("LOCAL_RANK", "")
    return int(text) if text.isdecimal() else 0
