"""The random numbers that an iterable draws between the steps, so that a replay draws the same.

A generator that shuffles as it goes shares its random state with the loop's body, which a replay
does not run. So wherever both have drawn, the state before the fetch is noted.
"""

import pickle
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from pglife._resume.values import holders
from pglife._torch import tensors

MOST = 4000  # At most this many states are noted. Each takes up to 5 kB.

Noted = dict[tuple[int, int], Any]  # The keys are a step and the number of a generator.


def _as_bytes(state: Any) -> object:
    """Return a generator's state in a form that can be compared with ``==``."""
    if isinstance(state, torch.Tensor):
        return tensors.to_bytes(state)
    return state if type(state) is tuple and len(state) == 3 else pickle.dumps(state)


class Draws(Iterator[Any]):
    """An iterator that notes the random states from which the one inside it draws.

    ``own`` are the generators to watch besides the default ones. ``noted`` is what an earlier run
    has noted of the same pass.
    """

    def __init__(self, items: Iterator[Any], own: Sequence[object], noted: Noted) -> None:
        self._items = items
        self.noted = dict(noted)
        numpy = sys.modules.get("numpy.random")
        defaults = torch.default_generator, random.random.__self__, numpy and numpy.rand.__self__  # type: ignore[attr-defined]
        self._generators = {number: each for number, each in enumerate([*defaults, *own]) if each}
        self._index = 0
        # This is how a replay would find each generator, if the body drew nothing.
        self._left = {number: _as_bytes(each) for number, each in self._states().items()}
        self.is_replaying = False
        self.has_overflowed = False

    def _states(self) -> dict[int, Any]:
        return {n: holders.state_of_generator(each) for n, each in self._generators.items()}

    def __next__(self) -> Any:
        if self.has_overflowed:
            return next(self._items)
        index = self._index
        self._index += 1
        if self.is_replaying:
            for number, generator in self._generators.items():
                if (index, number) in self.noted:
                    holders.set_generator(generator, self.noted[index, number])
        before = self._states()
        item = next(self._items)
        for number, state in self._states().items():
            then = _as_bytes(before[number])
            now = _as_bytes(state)
            if then != now:  # The iterable has drawn.
                if then != self._left[number]:  # So has the body, since the iterable last did.
                    self.noted[index, number] = before[number]
                self._left[number] = now
        self.has_overflowed = len(self.noted) > MOST
        return item
