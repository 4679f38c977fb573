"""Seeds each item of a map from the caller's random state, whichever team runs the item."""

import hashlib
import os
import random
import sys
from collections.abc import Sequence

import torch


def draw() -> list[int]:
    """Draw one number each from Python, NumPy and torch, so a second map gets other seeds."""
    numpy = sys.modules.get("numpy.random")  # Unless it is imported, nobody has seeded it.
    return [
        random.getrandbits(62),
        int.from_bytes(numpy.bytes(8) if numpy else os.urandom(8), "big"),
        int(torch.randint(2**62, (), device="cpu")),
    ]


def seed(drawn: Sequence[int], item: object) -> None:
    """Seed Python, NumPy and torch from what ``draw`` returned, and from what names the item."""
    digests = [hashlib.sha256(f"{number} {item}".encode()).digest() for number in drawn]
    for_python, for_numpy, for_torch = digests
    random.seed(for_python)
    if numpy := sys.modules.get("numpy.random"):
        # After `numpy.seed`, a later stage would take this state for one that the user chose.
        numpy.set_state(numpy.RandomState(int.from_bytes(for_numpy[:4], "big")).get_state())
    # `torch.manual_seed` is slow, as it formats the stack for each kind of device it might have.
    generators = torch if torch.accelerator.current_accelerator() else torch.default_generator
    generators.manual_seed(int.from_bytes(for_torch[:8], "big"))
