"""The rows of a loader over a ``DistributedSampler``, which deals one permutation out in turn.

The steps before any place cover a beginning of that permutation, for any number of ranks. So other
ranks can deal out the rest, even if it begins in the middle of one of their steps.
"""

from collections.abc import Iterator
from typing import Any

import attrs
from torch.utils.data import BatchSampler, DistributedSampler

from pglife._resume.loop import skipping


@attrs.frozen
class Deal:
    """How a loader makes batches of a ``DistributedSampler``'s rows."""

    sampler: Any
    batch_size: int | None  # This is None if the loader takes single rows.
    drops_last: bool

    @property
    def order(self) -> tuple[object, ...]:
        """Return all that decides the permutation."""
        sampler = self.sampler
        return len(sampler.dataset), sampler.seed + sampler.epoch if sampler.shuffle else None

    @property
    def rows_per_step(self) -> int:
        """Return how many rows all ranks together take in a step."""
        return int((self.batch_size or 1) * self.sampler.num_replicas)

    def _share_after(self, done: int) -> int:
        """Return how many rows each rank gets after ``done``, rounded as the sampler does."""
        left = max(0, len(self.sampler.dataset) - done)
        return divided(left, self.sampler.num_replicas, rounds_down=self.sampler.drop_last)

    def steps_after(self, done: int) -> int:
        """Return how many steps are left once the ranks have taken ``done`` rows."""
        return divided(self._share_after(done), self.batch_size or 1, rounds_down=self.drops_last)

    def batches_after(self, done: int) -> Iterator[Any]:
        """Yield the indices of this rank's batches in those steps."""
        sampler = self.sampler
        whole = DistributedSampler[int](sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
        whole.set_epoch(sampler.epoch)
        rows = list(whole)
        # The sampler fills the last round up with the first rows.
        places = (
            done + sampler.rank + n * sampler.num_replicas for n in range(self._share_after(done))
        )
        own = [rows[each % len(rows)] for each in places]
        yield from BatchSampler(own, self.batch_size, self.drops_last) if self.batch_size else own


def deal_of(loader: Any) -> Deal | None:
    """Return the loader's ``Deal``, or None if it takes its rows in any other way."""
    if not skipping.is_indexed(loader):
        return None
    batches = loader.batch_sampler
    if batches is None:
        deal = Deal(loader.sampler, None, drops_last=False)
    elif type(batches) is BatchSampler:
        deal = Deal(batches.sampler, batches.batch_size, batches.drop_last)
    else:
        return None
    is_stock = getattr(type(deal.sampler), "__iter__", None) is DistributedSampler.__iter__
    return deal if is_stock else None


def divided(dividend: int, divisor: int, *, rounds_down: bool) -> int:
    return (dividend if rounds_down else dividend + divisor - 1) // divisor
