"""Accelerate, and so the Hugging Face ``Trainer``."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from pglife._libraries.stage_ranks import StageRanks
from pglife._os.environment import environment

_ENDED = "_pglife_ended"  # marks Accelerate's settings as those of a stage that has ended


def _states() -> list[dict[str, Any]]:
    module = sys.modules.get("accelerate.state")
    names = ("PartialState", "AcceleratorState", "GradientState")
    return [getattr(module, name)._shared_state for name in names] if module else [{}, {}, {}]


@contextlib.contextmanager
def in_stage(outer: StageRanks) -> Iterator[None]:
    """Every Accelerator and TrainingArguments is a view of three shared dicts."""
    partial, settings, gradients = _states()
    if settings.get(_ENDED):  # or this stage would inherit, say, the last one's mixed precision
        settings.clear()
        gradients.clear()
    saved = dict(settings), dict(gradients)
    if partial:
        # Merely cleared, it would make an earlier TrainingArguments report one process.
        cpu = partial.get("_cpu", False)
        partial.clear()
        with environment({"MASTER_PORT": os.environ.get("MASTER_PORT")}):  # which it sets
            sys.modules["accelerate.state"].PartialState(cpu=cpu)
        _renumber(settings, {name: partial[name] for name in ("num_processes", "process_index")})
    try:
        yield
    finally:
        partial, settings, gradients = _states()
        if saved[0]:
            for state, before in zip((settings, gradients), saved, strict=True):
                state.clear()
                state.update(before)
        elif settings:
            settings[_ENDED] = True  # until the next stage, its Accelerator can still save a model
        if partial.get("backend"):
            for state in (partial, settings):
                _renumber(state, {"num_processes": outer.size, "process_index": outer.rank})


def _renumber(state: dict[str, Any], numbers: dict[str, int]) -> None:
    if state:
        state.update(numbers)
