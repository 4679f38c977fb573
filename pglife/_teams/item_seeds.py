"""The random state of a map's items, which depends on the caller's and not on the team."""

import hashlib
import os
import random
import sys
from collections.abc import Sequence

import torch


def draw() -> list[int]:
    """From Python, NumPy and torch. So a second map starts from other states."""
    numpy = sys.modules.get("numpy.random")  # which nobody has seeded, unless it is imported
    return [
        random.getrandbits(62),
        int.from_bytes(numpy.bytes(8) if numpy else os.urandom(8), "big"),
        int(torch.randint(2**62, (), device="cpu")),
    ]


def seed(drawn: Sequence[int], item: object) -> None:
    python, for_numpy, for_torch = (hashlib.sha256(f"{e} {item}".encode()).digest() for e in drawn)
    random.seed(python)
    if numpy := sys.modules.get("numpy.random"):
        # After `numpy.seed`, a later stage would take this state for one that the user chose.
        numpy.set_state(numpy.RandomState(int.from_bytes(for_numpy[:4], "big")).get_state())
    # For each kind of device that it might have, torch formats the stack, which takes a while.
    generators = torch if torch.accelerator.current_accelerator() else torch.default_generator
    generators.manual_seed(int.from_bytes(for_torch[:8], "big"))
