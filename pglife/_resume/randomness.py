"""A rank's random state: Python's, NumPy's, and torch's on the CPU and on the rank's devices."""

import random
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

KINDS = "python", "numpy", "torch", "devices"


def capture(devices: Sequence[torch.device]) -> dict[str, Any]:
    numpy = sys.modules.get("numpy.random")
    accelerators = (each for each in devices if each.type != "cpu")
    return {
        "python": random.getstate(),
        "numpy": numpy and numpy.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "devices": {
            (each.type, place): torch.get_device_module(each).get_rng_state(each)
            for place, each in enumerate(accelerators)
        },
    }


def restore(state: Mapping[str, Any], devices: Sequence[torch.device]) -> None:
    """Those kinds that it has."""
    if "python" in state:
        random.setstate(state["python"])
    if state.get("numpy"):
        __import__("numpy").random.set_state(state["numpy"])
    if "torch" in state:
        torch.set_rng_state(state["torch"])
    for place, each in enumerate(devices):
        if (found := state.get("devices", {}).get((each.type, place))) is not None:
            torch.get_device_module(each).set_rng_state(found, each)


def as_items(state: Mapping[str, Any]) -> dict[str, Any]:
    """One for each kind, since ranks may share one seed and not another."""
    return {f"random.{kind}": state[kind] for kind in KINDS}
