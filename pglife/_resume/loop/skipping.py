"""Going on in a ``DataLoader`` by its indices, without loading the earlier batches.

This is the second of the three ways in ``cursor.py``.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from pglife._torch import hidden


def is_indexed(loader: Any) -> bool:
    """Return whether this is a ``DataLoader`` whose batches can be skipped by their indices.

    A subclass with an ``__iter__`` of its own may do anything with its batches.
    """
    is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return is_plain and not isinstance(loader.dataset, IterableDataset)


class Indices:
    """A stand-in for a loader's sampler in one pass. It leaves out ``skipped`` batches at first.

    ``rest`` is a step, and the batches that take the place of the sampler's from that step on.
    """

    def __init__(
        self,
        skipped: int,
        on_advance: Callable[[int], bool],
        rest: tuple[int, Callable[[], Iterator[Any]]] | None = None,
    ) -> None:
        self._rest = rest
        self._skipped = skipped
        self._on_advance = on_advance
        self.first: list[object] = []  # the indices of the pass's first batch, once it is known
        self.latest: object = None  # the indices of the latest batch
        self.passed = 0  # the number of batches that have been left out
        self._pass: Iterator[Any] = iter(())

    def begin(self, loader: Any) -> Iterator[Any]:
        """Return the loader's iterator, with this object in place of its sampler."""
        items = hidden.iter_by(loader, self._wrap)
        self._skip()  # Without workers, nothing has asked for an index yet.
        return items

    def _wrap(self, sampler: Any) -> "Indices":
        self._sampler = sampler
        return self

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> "Indices":
        self._pass = iter(self._sampler)
        if self._rest:
            step, batches = self._rest
            self._pass = itertools.chain(itertools.islice(self._pass, step), batches())
        return self

    def __next__(self) -> object:
        self._skip()
        self.latest = next(self._pass)
        self.first = self.first or [self.latest]
        return self.latest

    def _skip(self) -> None:
        count = self._skipped
        self._skipped = 0
        for each in itertools.islice(self._pass, count):
            self.first = self.first or [each]
            self.passed += 1
            if self.passed % 1024 == 0 and not self._on_advance(self.passed):
                break
