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
        self.is_stateful = is_stateful(iterable)
        self.index = 0  # of the next item
        _refuse_wrapped(iterable, loaders_among(kept, iterable))
        found = [iterable]
        for name in ("dataset", "batch_sampler", "sampler", "generator"):
            found += [getattr(each, name, None) for each in found if _has_parts(each, iterable)]
        own = [e for e in found[1:] if is_generator(e) or _is_among(e, kept)]
        shared = [] if type(iterable) in _INERT else list(filter(is_generator, kept))
        # What draws its order besides the rank's random state. A replay needs them as they began.
        parts = () if self.is_stateful else {id(each): each for each in [*own, *shared]}.values()
        self._parts: list[Holder] = list(filter(None, map(holder_of, parts)))
        is_loader = type(iterable) is DataLoader and not any(_is_among(e, kept) for e in parts)
        self.can_put_back = type(iterable) in _INERT or is_loader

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


def _refuse_wrapped(iterable: object, loaders: list[object]) -> None:
    """Such a loader would be moved on twice: by its state, and by the replay of its wrapper."""
    ids = {
        id(each)
        for loader in loaders
        for each in (loader, hidden.iterator_of(loader))
        if each is not None
    }
    level = [iterable] if ids and type(iterable) not in _INERT else []
    for _ in range(_DEEPEST):
        near = (each for each in gc.get_referents(*level) if not isinstance(each, _CODE))
        level = [each for each in near if not (type(each) is dict and "__builtins__" in each)]
        if not ids.isdisjoint(map(id, level)):
            raise UsageError(
                f"lockstep() was given a {type(iterable).__name__} around a loader that is in "
                "`keep`, and could not tell where that goes on. Give it the loader itself, and put "
                "enumerate or tqdm around the loop."
            )


def _has_parts(value: object, iterable: object) -> bool:
    """A dataset may compute what it is asked for."""
    is_sampler = isinstance(value, torch.utils.data.Sampler)
    return is_sampler or (value is iterable and isinstance(value, DataLoader))


def _is_among(value: object, others: Sequence[object]) -> bool:
    return any(value is each for each in others)
