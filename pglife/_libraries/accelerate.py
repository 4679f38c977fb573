"""This module makes Accelerate, and so the Hugging Face ``Trainer``, follow a stage.

Every ``Accelerator`` and ``TrainingArguments`` is a view of three dicts that the process shares.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from pglife._libraries.stage_ranks import StageRanks
from pglife._os.environment import environment

_ENDED = "_pglife_ended"  # This key marks the settings as those of a stage that has ended.


def _states() -> list[dict[str, Any]]:
    """Return Accelerate's three shared dicts, or empty ones if it has not been imported."""
    module = sys.modules.get("accelerate.state")
    names = ("PartialState", "AcceleratorState", "GradientState")
    return [getattr(module, name)._shared_state for name in names] if module else [{}, {}, {}]


@contextlib.contextmanager
def in_stage(outer: StageRanks) -> Iterator[None]:
    """Give Accelerate the stage's rank and size, and afterwards those of the ``outer`` stage."""
    partial, settings, gradients = _states()
    if settings.get(_ENDED):
        # Otherwise this stage would inherit the last one's settings, such as its mixed precision.
        settings.clear()
        gradients.clear()
    outer_settings = dict(settings)
    outer_gradients = dict(gradients)
    if partial:
        # This state is built anew. If it were only cleared, an earlier TrainingArguments would
        # report one process.
        cpu = partial.get("_cpu", False)
        partial.clear()
        # PartialState sets MASTER_PORT, which this puts back.
        with environment({"MASTER_PORT": os.environ.get("MASTER_PORT")}):
            sys.modules["accelerate.state"].PartialState(cpu=cpu)
        _renumber(settings, {name: partial[name] for name in ("num_processes", "process_index")})
    try:
        yield
    finally:
        partial, settings, gradients = _states()
        if outer_settings:
            for state, before in ((settings, outer_settings), (gradients, outer_gradients)):
                state.clear()
                state.update(before)
        elif settings:
            # They stay until the next stage, so that this one's Accelerator can still save a model.
            settings[_ENDED] = True
        if partial.get("backend"):
            for state in (partial, settings):
                _renumber(state, {"num_processes": outer.size, "process_index": outer.rank})


def _renumber(state: dict[str, Any], numbers: dict[str, int]) -> None:
    """Update a state that is in use. An empty one must stay empty, or it would count as set up."""
    if state:
        state.update(numbers)
