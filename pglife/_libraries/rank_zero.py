"""Which rank prints, in torchmetrics and Lightning. Both store the rank in ``rank_zero_only``."""

import contextlib
import sys
from collections.abc import Iterator

from pglife._libraries.stage_ranks import StageRanks


@contextlib.contextmanager
def in_stage(ranks: StageRanks, outer: StageRanks) -> Iterator[None]:
    """Have the stage's first member print, and afterwards that of the ``outer`` stage again."""

    def tell(rank: int) -> None:
        for name in ("lightning_utilities.core.rank_zero", "torchmetrics.utilities.prints"):
            if module := sys.modules.get(name):
                module.rank_zero_only.rank = rank

    tell(ranks.rank)
    try:
        yield
    finally:
        tell(outer.rank)
