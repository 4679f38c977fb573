"""Capturing and restoring a rank's random state: Python's, NumPy's, and torch's on each device."""

import random
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from pglife._resume import placing
from pglife._torch import seeding

# "devices" are the stage's own. "other_devices" are the rest, which in a gloo world is all of them.
# Until the accelerator is first used it has no state, but only "pending_seeds".
KINDS = "python", "numpy", "torch", "devices", "other_devices", "pending_seeds"
_OPTIONAL = "other_devices", "pending_seeds"


def capture(devices: Sequence[torch.device]) -> dict[str, Any]:
    """Return the state of every default generator, under the keys in ``KINDS``."""
    numpy = sys.modules.get("numpy.random")
    accelerators = (each for each in devices if each.type != "cpu")
    return {
        "python": random.getstate(),
        "numpy": numpy and {**numpy.get_state(legacy=False), "is_seeded": is_numpy_seeded()},
        "torch": torch.get_rng_state(),
        "devices": {(each.type, place): _state_of(each) for place, each in enumerate(accelerators)},
        "other_devices": [(each, _state_of(each)) for each in _other_devices(devices)],
        "pending_seeds": seeding.pending_seeds(),
    }


def _other_devices(own: Sequence[torch.device]) -> list[torch.device]:
    """Return the initialised devices that are not the stage's own.

    The local rank's device comes last, so that it prevails in a run with fewer devices.
    """
    others = [each for each in seeding.initialised_devices() if each not in own]
    local_rank = placing.local_rank()
    return sorted(others, key=lambda each: each.index == local_rank)


def _state_of(device: torch.device) -> Any:
    return torch.get_device_module(device).get_rng_state(device)


def restore(state: Mapping[str, Any], devices: Sequence[torch.device]) -> None:
    """Restore the generators of which ``state`` has a state, and leave the others alone."""
    if "python" in state:
        random.setstate(state["python"])
    if state.get("numpy"):
        _restore_numpy(state["numpy"])
    if "torch" in state:
        torch.set_rng_state(state["torch"])
    seeding.repeat_seeds(state.get("pending_seeds", []))
    for device, found in state.get("other_devices", ()):
        if device.type != "cpu":  # The CPU stands for a device that this run does not have.
            _set_state(device, found)
    for place, each in enumerate(devices):
        if (found := state.get("devices", {}).get((each.type, place))) is not None:
            _set_state(each, found)


def is_numpy_seeded() -> bool:
    """Return whether ``numpy.random.seed`` was called, which drops the seed sequence."""
    numpy = sys.modules.get("numpy.random")
    return numpy is not None and numpy.rand.__self__._bit_generator._seed_seq is None


def _restore_numpy(state: Mapping[str, Any]) -> None:
    numpy = __import__("numpy").random
    if state.get("is_seeded", is_numpy_seeded()) != is_numpy_seeded():
        if state["is_seeded"]:
            numpy.seed(0)
        else:
            numpy.set_bit_generator(numpy.MT19937())
    numpy.set_state(state)


def _set_state(device: torch.device, state: torch.Tensor) -> None:
    module = torch.get_device_module(device)
    # To read a state initialises the accelerator. Without that, torch would put the new state
    # off until first use, and then overwrite it with any earlier `manual_seed`.
    module.get_rng_state(device)
    module.set_rng_state(state, device)


def as_items(state: Mapping[str, Any]) -> dict[str, Any]:
    """Split a state into one item for each kind, since ranks may share only some seeds."""
    kinds = (kind for kind in KINDS if kind not in _OPTIONAL or state.get(kind))
    return {f"random.{kind}": state[kind] for kind in kinds}
