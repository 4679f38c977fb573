"""The inputs for the seeds that the user has set. A random state that nobody chose is no input."""

import inspect
import itertools
import pickle
import random
import sys
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import attrs
import torch

from pglife._diagnostics import places
from pglife._resume import randomness
from pglife._resume.inputs import kinds
from pglife._resume.inputs.kinds import Input, Inputs
from pglife._resume.reach.flow import flow_of
from pglife._resume.reach.instructions import ATTRIBUTE, LOAD, Instruction
from pglife._resume.values import stamps
from pglife._resume.values.digest import hashed
from pglife._torch import tensors

_NAMES = {"python": "Python's", "numpy": "NumPy's", "torch": "torch's"}
_UNSEEDED = "not set"
_OWN = "set by the stage"
_LARGEST_CHOSEN = 2**40  # torch draws its own seed from 64 bits.


def states_now() -> dict[str, str]:
    """Return a digest of the present state of Python's, NumPy's and torch's default generator."""
    numpy = sys.modules.get("numpy.random")
    return {
        "python": hashed(hash(random.getstate()[1])),
        "numpy": hashed(numpy and pickle.dumps(numpy.get_state(legacy=False)["state"], 4)),
        "torch": tensors.digest(torch.get_rng_state()),
    }


@attrs.frozen
class Seeds:
    """The seeds and random states that the user had chosen as a stage began."""

    torch_seed: int | None  # None unless the user has chosen it
    states: dict[str, str]  # a digest for each generator that the user has seeded
    reseeded: tuple[str, ...] = ()  # the generators that the stage begins by seeding
    has_weights: bool = True  # whether the stage is given weights, which the seed may have made

    @classmethod
    def now(cls) -> "Seeds":
        """Find out which of the default generators the user has seeded."""
        seed = torch.initial_seed()
        is_chosen = seed < _LARGEST_CHOSEN and not stamps.is_clock_reading(seed)
        is_from_clock = stamps.is_clock_reading(seed)  # The others then have that seed too.
        seeded = {
            "python": not is_from_clock and _has_seeded_python(),
            "numpy": not is_from_clock and randomness.is_numpy_seeded(),
            "torch": is_chosen,
        }
        states = {kind: each for kind, each in states_now().items() if seeded[kind]}
        return cls(seed if is_chosen else None, states)

    def inputs(self, drawn: Iterable[str]) -> Inputs:
        """Return the inputs for torch's seed, and for each generator that was ``drawn`` from."""
        seed = _UNSEEDED if self.torch_seed is None else str(self.torch_seed)
        found = {_name(e): Input(kinds.RANDOM, self.states.get(e, _UNSEEDED)) for e in drawn}
        found |= {_name(each): Input(kinds.RANDOM, _OWN) for each in self.reseeded}
        if "torch" in self.reseeded and not self.has_weights:
            return {"torch's seed": Input(kinds.SEED, _OWN), **found}
        return {"torch's seed": Input(kinds.SEED, seed, seed), **found}

    def unseeded(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Return the part of a random state that the user has not chosen."""
        owners = {kind: kind if kind in _NAMES else "torch" for kind in state}
        return {kind: each for kind, each in state.items() if owners[kind] not in self.states}

    def restorable(self, state: Mapping[str, Any], saved: Collection[str]) -> dict[str, Any]:
        """Return a saved random state without the seeded generators that its stage never drew from.

        ``saved`` are the names of the record's inputs.
        """
        undrawn = {kind for kind in self.states if _name(kind) not in saved}
        return {kind: each for kind, each in state.items() if kind not in undrawn}


def drawn_in(saved: Collection[str]) -> list[str]:
    """Return the generators that a record's stage has drawn from."""
    return [kind for kind in _NAMES if _name(kind) in saved]


def _name(kind: str) -> str:
    return f"the seed or state of {_NAMES[kind]} random generator"


def _has_seeded_python() -> bool:
    """Return whether the code that has led here has called ``random.seed``.

    Python's generator does not tell, so this reads the bytecode.
    """
    frames = list(_own_frames())
    running = {frame.f_code for frame in frames}
    for frame in frames:
        flow = flow_of(frame.f_code)
        region = flow.up_to([flow.index_at(frame.f_lasti)], flow.whole)
        past = [flow.instructions[index] for index in sorted(region)]
        if _calls_seed(past, frame.f_globals):
            return True
        for name in {each.value for each in past if each.name == LOAD and "seed" in each.value}:
            helper = frame.f_globals.get(name)
            if type(helper) is not types.FunctionType or helper.__code__ in running:
                continue
            if _calls_seed(flow_of(helper.__code__).instructions, helper.__globals__):
                return True
    return False


def _own_frames() -> Iterable[types.FrameType]:
    """Yield the running frames of the user's code that name anything with "seed" in it."""
    frame = inspect.currentframe()
    while frame:
        if places.is_own(frame.f_code.co_filename) and "seed" in " ".join(frame.f_code.co_names):
            yield frame
        frame = frame.f_back


def _calls_seed(instructions: list[Instruction], names: Mapping[str, object]) -> bool:
    return any(
        (first.name, second.name, second.value) == (LOAD, ATTRIBUTE, "seed")
        and names.get(first.value) is random
        for first, second in itertools.pairwise(instructions)
    )
