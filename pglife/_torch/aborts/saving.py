"""Has ``torch.save`` wait for the device before it opens its file.

torch empties the file first and then waits for each tensor, on some releases with the GIL held. If
the device is stuck, the old checkpoint would be gone, and no thread of pglife could run.
"""

import contextlib
import itertools
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from pglife._os import handlers

_DEEPEST = 8  # containers or objects, each inside the last
_MOST_ITEMS = 100_000  # of one container; a longer one is searched only this far
_CODE = (type, types.ModuleType, types.FunctionType)


@handlers.deferring
def tensors_in(value: object) -> list[torch.Tensor]:
    """Return the tensors that pickling the value is likely to reach."""
    found: list[torch.Tensor] = []
    seen: set[int] = set()
    level = [value]
    for _ in range(_DEEPEST):
        inside: list[object] = []
        for each in level:
            if id(each) in seen or type(each) in (int, float, str):
                continue
            seen.add(id(each))
            with contextlib.suppress(Exception):  # An object that resists a look may still pickle.
                if isinstance(each, torch.Tensor):
                    found.append(each)
                elif isinstance(each, torch.nn.Module):
                    found += [*each.parameters(), *each.buffers()]
                else:
                    inside += itertools.islice(_parts_of(each), _MOST_ITEMS)
        level = inside
    return found


def _parts_of(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    return () if isinstance(value, _CODE) else getattr(value, "__dict__", {}).values()


def save_when_ready(
    device_type: str,
    require_sound: Callable[[list[torch.Tensor]], None],
    save: Callable[..., None],
    arguments: dict[str, Any],
) -> None:
    """Wait for the tensors' devices and check the tensors, and only then call ``torch.save``."""
    found = tensors_in(arguments["obj"])
    real = (each for each in found if not hasattr(each, "fake_mode"))
    for device in {each.device for each in real if each.device.type == device_type}:
        torch.accelerator.current_stream(device).synchronize()
    require_sound(found)  # An abort may have ended that wait.
    del found, real
    save(**arguments)
