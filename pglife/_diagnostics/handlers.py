"""Telling what a signal handler raised from a fault of the code that it interrupted.

A handler may raise anywhere, and anything: an alarm's ``TimeoutError`` is an ``OSError``.
"""

import inspect
import itertools
import traceback


class Ignoring:
    """``contextlib.suppress``, but for what a handler raised."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        return isinstance(error, self._kinds) and not is_from_a_handler(error)


def is_from_a_handler(error: BaseException) -> bool:
    return signal_behind(error) is not None


def raise_if_a_handlers(error: BaseException) -> None:
    """For an ``except`` clause that would swallow it, or take it for a fault of something else."""
    try:
        if is_from_a_handler(error):
            raise error
    finally:
        del error  # which would make a cycle with its traceback


def signal_behind(error: BaseException) -> int | None:
    """That whose handler raised it, or 0 if unknown. A handler gets the frame before its own."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for interrupted, frame in itertools.pairwise(frames):
        names, more, _, values = inspect.getargvalues(frame)
        rest = values.get(more or "")
        given = (0, *map(values.get, names), *(rest if type(rest) is tuple else ()))
        for before, each in itertools.pairwise(given):
            if each is interrupted:
                return before if type(before) is int else 0
    return None
