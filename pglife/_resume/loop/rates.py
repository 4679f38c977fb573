"""The learning rates of a training that is continued for longer than it was planned.

A schedule that depends on the length, such as a cosine, has reached its end, where the rate is 0.
Many of torch's schedulers compute each rate from the one before, so it would stay there. Such a
scheduler is therefore stepped from its start, to the place that the longer schedule has now.
"""

import collections
import copy
import math
import warnings
from collections.abc import Sequence
from typing import Any

from torch.optim import lr_scheduler

from pglife._resume.values.objects import ObjectTable

_Settings = dict[str, Any]
_State = tuple[list[_Settings], list[_Settings]]  # of each scheduler, and of each parameter group
_COMPOSITE = lr_scheduler.SequentialLR, lr_scheduler.ChainedScheduler


class RateSchedule:
    """The schedulers of one optimizer. Make this before a record is loaded into them."""

    def __init__(self, schedulers: Sequence[Any]) -> None:
        self._schedulers = schedulers
        self._optimizer = schedulers[0].optimizer
        self._fresh = self._state()
        self._longer: _State | None = None  # the state to go on from, if the plan has changed

    def compare(self) -> None:
        """Find out whether this run has another plan than the record that has just been loaded."""
        loaded = self._state()
        factors = self._factors()
        self._replay()
        replayed = self._state()
        has_same_factors = all(map(math.isclose, factors, self._factors()))
        if _plan_in(replayed[0]) != _plan_in(loaded[0]) or not has_same_factors:
            self._longer = replayed
        # With the same plan, a rate that the loop itself has set must last.
        self._restore(loaded)

    def bring_up_to_date(self) -> None:
        """If the plan has changed, go to its place after the steps that were done."""
        if self._longer:
            self._restore(self._longer)

    def _replay(self) -> None:
        """Step this run's schedulers from their start, as often as the loaded ones were stepped.

        The true order is not known. One that steps others comes first, and then a warm-up.
        """
        counts = [(each, _steps_in(each.state_dict())) for each in self._schedulers]
        counts.sort(key=lambda pair: (not isinstance(pair[0], _COMPOSITE), pair[1]))
        self._restore(self._fresh)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch expects a step of the optimizer between.
            for scheduler, count in counts:
                for _ in range(count - _steps_in(scheduler.state_dict())):
                    scheduler.step()

    def _factors(self) -> list[float]:
        """Return the factors that each ``LambdaLR`` has last given, since its plan is code."""
        return [
            float(rate / base) if base else 0.0
            for each in self._schedulers
            if isinstance(each, lr_scheduler.LambdaLR)
            for rate, base in zip(each.get_last_lr(), each.base_lrs, strict=True)
        ]

    def _state(self) -> _State:
        groups = [
            {name: each for name, each in group.items() if name != "params"}
            for group in self._optimizer.param_groups
        ]
        return copy.deepcopy(([each.state_dict() for each in self._schedulers], groups))

    def _restore(self, state: _State) -> None:
        own, groups = copy.deepcopy(state)
        for scheduler, each in zip(self._schedulers, own, strict=True):
            scheduler.load_state_dict(each)
        for group, each in zip(self._optimizer.param_groups, groups, strict=False):
            group.update(each)


def schedules_in(objects: ObjectTable) -> list[RateSchedule]:
    """Return a schedule for each optimizer of the loop that has schedulers which count steps."""
    values = {id(node.value): node.value for node in objects.nodes.values()}.values()
    by_optimizer = collections.defaultdict(list)
    for each in filter(_counts_steps, values):
        by_optimizer[id(each.optimizer)].append(each)
    return list(map(RateSchedule, by_optimizer.values()))


def _counts_steps(value: Any) -> bool:
    """Return whether this is one of torch's schedulers that go by the number of steps alone."""
    kind = type(value)
    is_torchs = kind.__module__ == lr_scheduler.__name__
    is_by_metric = issubclass(kind, lr_scheduler.ReduceLROnPlateau)
    return is_torchs and issubclass(kind, lr_scheduler.LRScheduler) and not is_by_metric


def _steps_in(state: _Settings) -> int:
    """Return how often a scheduler has been stepped. A chain leaves the count to its parts."""
    if "last_epoch" in state:
        return int(state["last_epoch"])
    lists = (each for each in state.values() if isinstance(each, list))
    return next((_steps_in(each[0]) for each in lists if each and isinstance(each[0], dict)), 0)


def _plan_in(state: Any) -> object:
    """Return a scheduler's state without its first and its latest rates."""
    if isinstance(state, dict):
        kept = (key for key in state if "last_lr" not in str(key) and key != "base_lrs")
        return {key: _plan_in(state[key]) for key in kept}
    return list(map(_plan_in, state)) if isinstance(state, list) else state
