"""Takes a few values of a DDP model's parameters, at moments when all replicas should be equal.

That is right after an optimizer's step. Later, a rank may well change its own copy, as when it
loads its best weights or an average. Nothing here holds a parameter, a module or a wrapper.
"""

import collections
import contextlib
import time
import weakref
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from pglife._timing import timing
from pglife._torch.following.graphs import is_capturing

_VALUES = 8  # of each parameter
_PARAMETERS = 4  # at each sampling
_KEPT = 32  # samples of a model, the newest
_FIRST_STEPS = 32  # Each of these is sampled.
_LATER_GAP = 16  # After them, one step in so many is.
_MOST_OPTIMIZERS = 4  # for one model
# The hooks of these modules give every rank the same gradients.
_AVERAGING = ("ddp_comm_hooks.default_hooks", "ddp_comm_hooks.powerSGD_hook")


class Samples:
    """The newest samples of one wrapper's module."""

    def __init__(self, wrapper: Any, module: torch.nn.Module) -> None:
        self.wrapper = weakref.ref(wrapper)
        self.module = weakref.ref(module)
        self._names = {name for name, _ in module.named_parameters()}
        self._taken: collections.deque[tuple[str, torch.Tensor]] = collections.deque(maxlen=_KEPT)
        self._series: dict[str, _Series] = {}
        self._is_exempt = False

    def series_for(self, optimizer: Any) -> "_Series | None":
        """Return what to sample after this optimizer's steps, or None if it trains none of it."""
        wrapper = self.wrapper()
        module = self.module()
        if wrapper is None or module is None:
            return None
        shared = self._names.difference(getattr(wrapper, "parameters_to_ignore", ()))
        names = {id(each): name for name, each in module.named_parameters() if name in shared}
        places = [
            _Place(names[id(each)], id(each), number, index)
            for number, group in enumerate(optimizer.param_groups)
            for index, each in enumerate(group["params"])
            if id(each) in names
        ]
        if not places:
            return None
        # The steps of each kind of optimizer are counted apart, since ZeRO's steps its own inner
        # one, on other parameters on each rank.
        label = f"{type(optimizer).__name__} {places[0].name}"
        if label not in self._series and len(self._series) < _MOST_OPTIMIZERS:
            self._series[label] = _Series(self, label)
        if series := self._series.get(label):
            series.places = places[:: -(len(places) // _KEPT + 1)]
        return series

    def is_comparable(self) -> bool:
        """Return whether DDP has been left to keep the replicas equal, up to and with this step."""
        wrapper = self.wrapper()
        if self._is_exempt or getattr(wrapper, "reducer", None) is None:
            return False
        # That flag is off after a forward under `no_sync`, so this was a step of local SGD.
        self._is_exempt = not getattr(wrapper, "require_forward_param_sync", False)
        return not self._is_exempt

    def take(self, key: str, parameter: torch.Tensor) -> None:
        """Copy a few values, on the parameter's device, so that nothing waits for it."""
        wrapper = self.wrapper()
        # Under `join`, ranks take different numbers of steps.
        has_joined = getattr(getattr(wrapper, "_join_config", None), "enable", False)
        hooks = (getattr(hook, "__module__", "") for hook, _ in getattr(wrapper, "_comm_hooks", ()))
        if has_joined or not all(str(each).endswith(_AVERAGING) for each in hooks):
            self._is_exempt = True
        elif type(parameter) is torch.nn.Parameter and parameter.is_floating_point():
            count = min(_VALUES, parameter.numel())
            stride = parameter.numel() // max(count, 1)
            with contextlib.suppress(RuntimeError):  # It is sparse, or has no storage.
                self._taken.append((key, parameter.detach().as_strided([count], [stride]).clone()))

    def values(self) -> dict[str, list[float]]:
        """Return each sample by its key, with the precision of its dtype first."""
        # One that an abort has filled with garbage has been given another class.
        taken = [(key, each) for key, each in list(self._taken) if type(each) is torch.Tensor]
        if not all(map(_has_drained, {sample.device for _, sample in taken})):
            return {}
        return {key: [torch.finfo(each.dtype).eps, *each.tolist()] for key, each in taken}


def _has_drained(device: torch.device) -> bool:
    """Wait a moment for the device, and return whether a read from it would not block."""
    if device.type == "cpu":
        return True
    deadline = time.monotonic() + timing.work_finishing
    with contextlib.suppress(RuntimeError, ValueError):
        while not torch.accelerator.current_stream(device).query():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        return True
    return False


@attrs.frozen
class _Place:
    """Where an optimizer has one parameter."""

    name: str
    identity: int
    group: int
    position: int


@attrs.define
class _Series:
    """The steps of one optimizer on one model."""

    samples: Samples
    label: str
    places: list[_Place] = attrs.field(factory=list)
    steps: int = 0
    turn: int = 0  # The parameters take turns.

    def note_step(self, optimizer: Any) -> None:
        self.steps += 1
        is_due = self.steps <= _FIRST_STEPS or not self.steps % _LATER_GAP
        if not (self.samples.is_comparable() and is_due) or is_capturing():
            return
        for _ in range(min(_PARAMETERS, len(self.places))):
            self.turn += 1
            place = self.places[self.turn % len(self.places)]
            with contextlib.suppress(IndexError):  # The script has changed the groups.
                parameter = optimizer.param_groups[place.group]["params"][place.position]
                if id(parameter) == place.identity:
                    self.samples.take(f"{place.name}\0{self.steps}\0{self.label}", parameter)


class StepHook:
    """Samples the models that ``current`` returns, after optimizers' steps, until ``remove``."""

    def __init__(self, current: Callable[[], list[Samples]]) -> None:
        self._current = current
        self._series = weakref.WeakKeyDictionary[Any, list[_Series]]()
        self.remove = register_optimizer_step_post_hook(self._after_step).remove

    def forget(self) -> None:
        """Look anew at which optimizer trains which model."""
        self._series.clear()

    def _after_step(self, optimizer: Any, *_: object) -> None:
        if torch.compiler.is_compiling():  # A compiled step gets neither samples nor a graph break.
            return
        try:
            found = self._series.get(optimizer)
        except TypeError:  # This optimizer cannot be hashed.
            return
        if found is None:
            each_series = (each.series_for(optimizer) for each in self._current())
            found = self._series[optimizer] = [each for each in each_series if each]
        for series in found:
            series.note_step(optimizer)
