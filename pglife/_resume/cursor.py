"""A place in an iterable, which goes on through its own state or by a replay."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from pglife._resume import randomness
from pglife._resume.holders import Holder, Marks, Misfit, holder_of, is_stateful
from pglife._torch import hidden

_INERT = range, list, tuple, str, dict, torch.Tensor
_NOTHING = object()


class Cursor:
    def __init__(
        self, iterable: Any, kept: Sequence[object], devices: Sequence[torch.device]
    ) -> None:
        self.iterable, self._devices = iterable, devices
        self.is_stateful = is_stateful(iterable)
        self.index = 0  # of the next item
        found = [iterable]
        for name in ("dataset", "batch_sampler", "sampler", "generator"):
            found += [getattr(each, name, None) for each in found if _has_parts(each, iterable)]
        own = [e for e in found[1:] if isinstance(e, torch.Generator) or _is_among(e, kept)]
        shared = [] if type(iterable) in _INERT else [e for e in kept if type(e) is torch.Generator]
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


def _has_parts(value: object, iterable: object) -> bool:
    """A dataset may compute what it is asked for."""
    is_sampler = isinstance(value, torch.utils.data.Sampler)
    return is_sampler or (value is iterable and isinstance(value, DataLoader))


def _is_among(value: object, others: Sequence[object]) -> bool:
    return any(value is each for each in others)
