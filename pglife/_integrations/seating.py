"""Tells each library of a stage. One is touched only if the user has imported it."""

import contextlib
from collections.abc import Iterator

from pglife._integrations import accelerate, lightning, local_main, optuna, rank_zero
from pglife._integrations.seat import Seat


@contextlib.contextmanager
def seated(seat: Seat, outer: Seat) -> Iterator[None]:
    """Enter once the stage's group and variables are in place."""
    with (
        accelerate.seated(outer),
        local_main.seated(seat),
        rank_zero.seated(seat, outer),
        lightning.seated(seat),
        optuna.seated(),
    ):
        yield
