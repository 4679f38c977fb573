"""``Stage.lockstep``."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from pglife._core import steps
from pglife._core.job import Job
from pglife._core.loop import RAN_OUT, Loop
from pglife._core.scope import Scope
from pglife._errors import UsageError
from pglife._text import one_line, shown

T = TypeVar("T")

logger = logging.getLogger("pglife")


class Lockstep(Generic[T]):
    """Can be iterated again, as a loader can, if every member does so."""

    def __init__(self, stage: Callable[[], tuple[Job, Scope]], iterable: Iterable[T]) -> None:
        if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
            raise UsageError(f"{shown(iterable)} is not iterable. Give lockstep() a loader.")
        self._stage, self._iterable = stage, iterable
        self._own = _length(iterable)
        self._least = steps.shortest(*stage(), self._own)
        self._by_hand: Iterator[T] | None = None

    def __len__(self) -> int:
        if self._own is None or self._least is None:
            raise TypeError(f"object of type {type(self._iterable).__name__!r} has no len()")
        return self._least

    def __bool__(self) -> bool:
        return self._least != 0

    def __iter__(self) -> Iterator[T]:
        return self._by_hand or _Steps(self._stage, self._iterable, self._own)

    def __next__(self) -> T:
        self._by_hand = iter(self)
        return next(self._by_hand)


def _length(iterable: Any) -> int | None:
    try:
        return len(iterable)
    except (TypeError, NotImplementedError):  # as a loader over an IterableDataset raises
        return None


class _Steps(Iterator[T]):
    _loop: Loop | None = None

    def __init__(
        self, stage: Callable[[], tuple[Job, Scope]], iterable: Iterable[T], length: int | None
    ) -> None:
        self._stage, self._length = stage, length
        self._items: Iterator[T] | None = iter(iterable)

    def __next__(self) -> T:
        if self._items is None:
            raise StopIteration
        job, scope = self._stage()
        loop = self._loop = self._loop or Loop(job, scope)
        for item in self._items:
            if loop.advance():
                return item
            self._log_dropped(job.rank, scope.plan.name, loop)
            break
        else:
            loop.stop(RAN_OUT)
        self._items = None
        raise StopIteration

    def __del__(self) -> None:
        if self._loop and self._items is not None:
            self._loop.leave()

    def _log_dropped(self, rank: int, stage: str, loop: Loop) -> None:
        dropped = "the rest" if self._length is None else self._length - loop.steps
        who, why = loop.stopped_by or (None, "")
        logger.log(
            # A break is the user's choice, but uneven input loses data unasked.
            logging.WARNING if why == RAN_OUT else logging.INFO,
            "pglife: rank %d drops %s of its batches in stage %s, because %s after %d steps.",
            *(
                rank,
                dropped,
                shown(stage),
                "it left the loop" if who is None else one_line(f"rank {who} {why}"),
                loop.steps,
            ),
        )
