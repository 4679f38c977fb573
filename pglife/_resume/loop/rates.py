"""The learning rates of a training that is continued for longer than it was planned.

A schedule that depends on the length, such as a cosine, has reached its end, where the rate is 0.
Many of torch's schedulers compute each rate from the one before, so it would stay there. Such a
scheduler is therefore stepped from its start, to the place that the longer schedule has now.
"""

import collections
import copy
import warnings
from typing import Any

from torch.optim import lr_scheduler

from pglife._resume.values.objects import ObjectTable

_State = tuple[dict[str, Any], list[dict[str, Any]]]  # a scheduler's own, and its groups' settings


class Schedules:
    """A loop's schedulers as this run has made them, before a record is loaded into them."""

    def __init__(self, objects: ObjectTable) -> None:
        values = {id(node.value): node.value for node in objects.nodes.values()}.values()
        found = [each for each in values if issubclass(type(each), lr_scheduler.LRScheduler)]
        counts = collections.Counter(id(each.optimizer) for each in found)
        # It is not known in which order several schedulers of one optimizer were stepped.
        alone = [each for each in found if counts[id(each.optimizer)] == 1]
        self._fresh = [(each, _state_of(each)) for each in alone if _counts_steps(each)]

    def bring_up_to_date(self) -> None:
        """Once the record is loaded, follow this run's schedule wherever that is another."""
        for scheduler, fresh in self._fresh:
            loaded = _state_of(scheduler)
            steps = scheduler.last_epoch
            _restore(scheduler, fresh)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch expects a step of the optimizer between.
                for _ in range(steps - scheduler.last_epoch):
                    scheduler.step()
            is_same = _plan_in(scheduler.state_dict()) == _plan_in(loaded[0])
            # The loop itself may have changed the rate, and that has to last. A LambdaLR's plan is
            # code, and it overwrites any such change.
            if is_same and not isinstance(scheduler, lr_scheduler.LambdaLR):
                _restore(scheduler, loaded)


def _counts_steps(scheduler: Any) -> bool:
    """Return whether this is one of torch's schedulers that go by the number of steps alone."""
    is_torchs = type(scheduler).__module__ == lr_scheduler.__name__
    is_by_metric = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
    return is_torchs and hasattr(scheduler, "last_epoch") and not is_by_metric


def _state_of(scheduler: Any) -> _State:
    groups = scheduler.optimizer.param_groups
    settings = [
        {name: each for name, each in group.items() if name != "params"} for group in groups
    ]
    return copy.deepcopy((scheduler.state_dict(), settings))


def _restore(scheduler: Any, state: _State) -> None:
    own, settings = copy.deepcopy(state)
    scheduler.load_state_dict(own)
    for group, each in zip(scheduler.optimizer.param_groups, settings, strict=False):
        group.update(each)


def _plan_in(state: Any) -> object:
    """Return a scheduler's state without the rates that it has last given."""
    if isinstance(state, dict):
        return {key: _plan_in(each) for key, each in state.items() if "last_lr" not in str(key)}
    return list(map(_plan_in, state)) if isinstance(state, list) else state
