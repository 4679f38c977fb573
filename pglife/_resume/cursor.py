"""A place in an iterable, which goes on through its own state or by a replay."""

import copy
import gc
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from pglife._errors import UsageError
from pglife._resume import randomness
from pglife._resume.holders import Holder, Marks, Misfit, holder_of, is_generator, is_stateful
from pglife._torch import hidden

_INERT = range, list, tuple, str, dict, torch.Tensor
_NOTHING = object()
_CODE, _DEEPEST = (type, types.FunctionType, types.ModuleType), 3


class Cursor:
    def __init__(
        self, iterable: Any, kept: Sequence[object], devices: Sequence[torch.device]
    ) -> None:
        self.iterable, self._devices = iterable, devices
        self.is_stateful, self.is_inert = is_stateful(iterable), type(iterable) in _INERT
        self.index = 0  # of the next item
        wrapped = _wrapped_by(iterable)
        for loader in filter(hidden.is_loading, wrapped):
            _refuse_wrapped(iterable, loader)
        self.has_begun = any(map(hidden.has_begun, wrapped))
        found = [iterable]
        for name in ("dataset", "batch_sampler", "sampler", "generator"):
            found += [getattr(each, name, None) for each in found if _has_parts(each, iterable)]
        own = [e for e in found[1:] if is_generator(e) or _is_among(e, kept)]
        shared = [] if self.is_inert else list(filter(is_generator, kept))
        # What draws its order besides the rank's random state. A replay needs them as they began.
        parts = () if self.is_stateful else {id(each): each for each in [*own, *shared]}.values()
        self._parts: list[Holder] = list(filter(None, map(holder_of, parts)))
        is_loader = type(iterable) is DataLoader and not any(_is_among(e, kept) for e in parts)
        self.can_put_back = self.is_inert or is_loader

    @property
    def carries_over(self) -> bool:
        """Whether its next pass depends on this one."""
        return self.is_stateful or bool(self._parts) or hidden.has_live_workers(self.iterable)

    @property
    def parts(self) -> list[object]:
        """The objects that ``begin`` leaves as they have to be."""
        return [self.iterable, *(each.value for each in self._parts if each.kind != "generator")]

    def begin(self, saved: dict[str, Any] | None = None, own: object = None) -> Iterator[Any]:
        """From the start, or from what ``state`` and ``own_state`` gave."""
        if saved is None:
            self._began = {
                "random": randomness.capture(self._devices),
                "parts": copy.deepcopy([each.capture(Marks()) for each in self._parts]),
                "has_workers": hidden.has_live_workers(self.iterable),
            }
            return iter(self.iterable)  # type: ignore[no-any-return]
        began = self._began = saved["began"]
        if (saved["is_stateful"], len(began["parts"])) != (self.is_stateful, len(self._parts)):
            raise Misfit("it is of another kind")
        if self.is_stateful:
            self.iterable.load_state_dict(copy.deepcopy(own))
        elif began["has_workers"] and not hidden.has_live_workers(self.iterable):
            iter(self.iterable)
        for holder, state in zip(self._parts, copy.deepcopy(began["parts"]), strict=True):
            holder.restore(state)
        randomness.restore(began["random"], self._devices)
        items, self.index = iter(self.iterable), saved["index"]
        is_replayed = self.index and not self.is_stateful
        last = itertools.islice(items, self.index - 1, None) if is_replayed else iter([None])
        if next(last, _NOTHING) is _NOTHING:
            raise Misfit(f"it ends before step {self.index}, which the loop had reached")
        return items  # type: ignore[no-any-return]

    def state(self, index: int) -> dict[str, Any]:
        return {"began": self._began, "index": index, "is_stateful": self.is_stateful}

    def own_state(self) -> object:
        return self.iterable.state_dict() if self.is_stateful else None


def loaders_among(kept: Sequence[object], but: object) -> list[object]:
    return [each for each in kept if isinstance(each, DataLoader) and each is not but]


def _wrapped_by(iterable: object) -> list[object]:
    """Itself, and what an ``enumerate``, a ``zip``, a generator or a progress bar holds."""
    is_plain = type(iterable) in _INERT or isinstance(iterable, DataLoader) or is_stateful(iterable)
    found = level = [] if is_plain else [iterable]
    for _ in range(_DEEPEST):
        level = [each for each in level if not (hidden.is_loading(each) or _is_large(each))]
        near = (each for each in gc.get_referents(*level) if not isinstance(each, _CODE))
        level = [each for each in near if not (type(each) is dict and "__builtins__" in each)]
        found = found + level
    return found


def _is_large(value: object) -> bool:
    return isinstance(value, (list, tuple, dict)) and len(value) > 100


def _refuse_wrapped(iterable: object, loader: Any) -> None:
    """A replay of its wrapper would begin with the order of its first pass."""
    if is_stateful(loader) or hidden.orders_by_itself(loader):
        raise UsageError(
            f"lockstep() was given a {type(iterable).__name__} around a loader with a state, a "
            "generator or persistent workers, whose place a record could not hold. Give it the "
            "loader itself. Put tqdm around the loop, and use its `index` in place of enumerate."
        )


def _has_parts(value: object, iterable: object) -> bool:
    """A dataset may compute what it is asked for."""
    is_sampler = isinstance(value, torch.utils.data.Sampler)
    return is_sampler or (value is iterable and isinstance(value, DataLoader))


def _is_among(value: object, others: Sequence[object]) -> bool:
    return any(value is each for each in others)
