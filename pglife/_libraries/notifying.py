"""This module tells every library of a stage, and undoes that at its end.

A library is touched only if the user has imported it.
"""

import contextlib
from collections.abc import Iterator

from pglife._libraries import accelerate, lightning, local_main, optuna, rank_zero
from pglife._libraries.stage_ranks import StageRanks


@contextlib.contextmanager
def in_stage(ranks: StageRanks, outer: StageRanks) -> Iterator[None]:
    """Have the libraries follow a stage, and go back to the ``outer`` one afterwards.

    Enter this once the stage's group and environment variables are in place.
    """
    with (
        accelerate.in_stage(outer),
        local_main.in_stage(ranks),
        rank_zero.in_stage(ranks, outer),
        lightning.in_stage(ranks),
        optuna.in_stage(),
    ):
        yield
