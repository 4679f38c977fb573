"""Digests of what an optimizer's step depends on.

Each reads only this rank's shards, and runs no collective. A tensor is summed on its own device.
"""

import hashlib
import pickle
import random
import sys
from collections.abc import Mapping
from typing import Any

import torch

from pglife._torch import seeding, tensors


def of_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def of_tensor(tensor: torch.Tensor) -> str:
    if torch.nn.parameter.is_lazy(tensor):
        return of_text("")
    local = tensors.local(tensor)
    if local.numel() and tensors.address(local):
        # Reshaping gives a tensor of one element the stride that a view of its bytes needs.
        return of_text(tensors.checksum(local.reshape(()) if local.numel() == 1 else local))
    return of_text("".join(map(of_tensor, tensors.pieces_of(local))))


def _of_value(value: object) -> str:
    """Describe the tensors and numbers in a value. A load may change the types of the rest."""
    if isinstance(value, torch.Tensor):
        is_number = value.dim() == 0 and not value.is_complex() and not tensors.is_sharded(value)
        return repr(float(value.detach())) if is_number else of_tensor(value)
    if isinstance(value, Mapping):
        described = ((str(key), _of_value(each)) for key, each in value.items())
        return repr(sorted((key, text) for key, text in described if text))
    if isinstance(value, list | tuple):
        return " ".join(filter(None, map(_of_value, value)))
    if isinstance(value, int | float) and not isinstance(value, bool):
        return repr(float(value))
    return ""


def of_state(state: object) -> str:
    return of_text(_of_value(state))


def of_optimizer(optimizer: Any) -> dict[str, str]:
    """Return the learning rates as text, and digests of the other settings and of the state."""
    groups = optimizer.param_groups
    left_out = "params", "lr", "initial_lr"
    settings = [{key: group[key] for key in group if key not in left_out} for group in groups]
    state = [optimizer.state.get(each, {}) for group in groups for each in group["params"]]
    return {
        "learning rate": ", ".join(_of_value(group.get("lr")) for group in groups),
        "optimizer settings": of_state(settings),
        "optimizer state": of_state(state),
    }


def of_generators() -> dict[str, str]:
    """Return a digest of each default random generator, by its owner's name."""
    found = {
        "torch": tensors.digest(torch.get_rng_state()),
        "Python": of_text(repr(random.getstate())),
    }
    if numpy := sys.modules.get("numpy.random"):
        found["NumPy"] = hashlib.sha256(pickle.dumps(numpy.get_state(legacy=False))).hexdigest()
    if devices := seeding.initialised_devices():
        module = seeding.accelerator_module()
        states = (tensors.digest(module.get_rng_state(each)) for each in devices)
        found["the GPU"] = of_text("".join(states))
    return {owner: digest[:16] for owner, digest in found.items()}
