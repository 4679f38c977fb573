"""What training libraries remember about the default group. Stale, it gives wrong results.

A library is touched only if the user has imported it.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import attrs

from pglife._errors import UsageError
from pglife._torch.environment import environment

_ENDED = "_pglife_ended"  # marks Accelerate's settings as those of a stage that has ended
_LIGHTNING_ENVIRONMENTS = ("lightning.fabric", "lightning_fabric")


@attrs.frozen(kw_only=True)
class Seat:
    """A rank's place in a stage."""

    rank: int
    size: int
    local_rank: int = 0  # among the stage's members on its host
    node_rank: int = 0  # among the stage's hosts
    renumbered: bool = False  # the launcher's numbers do not hold


@contextlib.contextmanager
def seated(seat: Seat, outer: Seat) -> Iterator[None]:
    """Enter once the stage's group and variables are in place."""
    with _accelerate(outer), _rank_zero_only(seat, outer), _lightning(seat):
        yield


def _accelerate_states() -> list[dict[str, Any]]:
    module = sys.modules.get("accelerate.state")
    names = ("PartialState", "AcceleratorState", "GradientState")
    return [getattr(module, name)._shared_state for name in names] if module else [{}, {}, {}]


@contextlib.contextmanager
def _accelerate(outer: Seat) -> Iterator[None]:
    """Every Accelerator and TrainingArguments is a view of three shared dicts."""
    partial, settings, gradients = _accelerate_states()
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
        partial, settings, gradients = _accelerate_states()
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


@contextlib.contextmanager
def _rank_zero_only(seat: Seat, outer: Seat) -> Iterator[None]:
    def tell(rank: int) -> None:
        for name in ("lightning_utilities.core.rank_zero", "torchmetrics.utilities.prints"):
            if module := sys.modules.get(name):
                module.rank_zero_only.rank = rank

    tell(seat.rank)
    try:
        yield
    finally:
        tell(outer.rank)


@contextlib.contextmanager
def _lightning(seat: Seat) -> Iterator[None]:
    """Lightning works its ranks out from the launcher's variables, never from the group."""

    def validate(_: object, num_devices: int, num_nodes: int) -> None:
        if num_devices * num_nodes != seat.size:
            raise UsageError(
                f"Lightning was given devices={num_devices} and num_nodes={num_nodes}, but this "
                f"stage has {seat.size} ranks. Make their product {seat.size}."
            )

    answers = {
        "global_rank": lambda _: seat.rank,
        "world_size": lambda _: seat.size,
        "local_rank": lambda _: seat.local_rank,
        "node_rank": lambda _: seat.node_rank,
        "validate_settings": validate,
    }
    with contextlib.ExitStack() as undo:
        for kind in _cluster_environments() if seat.renumbered else ():
            for name, answer in answers.items():
                if name in vars(kind):
                    undo.callback(setattr, kind, name, vars(kind)[name])
                else:
                    undo.callback(delattr, kind, name)
                setattr(kind, name, answer)
        yield


def _cluster_environments() -> list[type]:
    modules = (sys.modules.get(f"{name}.plugins.environments") for name in _LIGHTNING_ENVIRONMENTS)
    return [kind for each in modules if each for kind in each.ClusterEnvironment.__subclasses__()]
