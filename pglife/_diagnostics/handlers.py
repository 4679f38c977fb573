"""Telling what a signal handler raised from a fault of the code that it interrupted.

A handler may raise anywhere, and anything: an alarm's ``TimeoutError`` is an ``OSError``.
"""

from pglife._errors import is_from_a_handler as is_from_a_handler
from pglife._errors import signal_behind as signal_behind


class Ignoring:
    """``contextlib.suppress``, but for what a handler raised."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        return isinstance(error, self._kinds) and not is_from_a_handler(error)


def raise_if_a_handlers(error: BaseException) -> None:
    """For an ``except`` clause that would swallow it, or take it for a fault of something else."""
    try:
        if is_from_a_handler(error):
            raise error
    finally:
        del error  # which would make a cycle with its traceback
