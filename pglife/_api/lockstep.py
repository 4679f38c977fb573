"""``Stage.lockstep``."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar, cast

import attrs

from pglife._core import news, pacing, steps, stopping
from pglife._core.job import Job
from pglife._core.loop import RAN_OUT, Loop
from pglife._core.scope import Phase, Scope
from pglife._diagnostics.handlers import is_from_a_handler
from pglife._errors import Stopped, UsageError
from pglife._resume.cursor import Cursor
from pglife._resume.holders import is_stateful
from pglife._runtime.progress import Progress, length_of
from pglife._runtime.resuming import resuming_of
from pglife._text import one_line, shown

T = TypeVar("T")
InStage = Callable[[], tuple[Job, Scope]]

logger = logging.getLogger("pglife")


@attrs.define
class _Count:
    steps: int = 0


class Lockstep(Generic[T]):
    """Without ``keep`` it can be iterated again, as a loader can, if every member does so."""

    def __init__(
        self, stage: InStage, iterable: Iterable[T], keep: object, save_every: float | None
    ) -> None:
        if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
            raise UsageError(f"{shown(iterable)} is not iterable. Give lockstep() a loader.")
        if keep is None and save_every:
            raise UsageError(
                "lockstep() was given `save_every`, but nothing to save. Give it `keep` too, such "
                "as keep={'model': model, 'optimizer': optimizer}."
            )
        self._stage, self._iterable, self._keeps = stage, iterable, keep is not None
        if self._keeps:
            Progress(*stage(), keep, save_every)
        self._own = length_of(iterable)
        self._least = steps.shortest(*stage(), self._own)
        self._by_hand: Iterator[T] | None = None
        self._count = _Count()

    @property
    def index(self) -> int:
        """The current step, from 0, with those of earlier runs. It is -1 before the first."""
        return self._count.steps - 1

    def __len__(self) -> int:
        if self._own is None or self._least is None:
            raise TypeError(f"object of type {type(self._iterable).__name__!r} has no len()")
        return self._least

    def __bool__(self) -> bool:
        return self._least != 0

    def __iter__(self) -> Iterator[T]:
        if self._by_hand:
            return self._by_hand
        job, scope = self._stage()
        progress = _progress_of(scope)
        begin = progress and (progress.begin if self._keeps else progress.begin_inner)
        if begin and (begun := begin(self._iterable)):
            source: _Source = _KeptSource(job, scope, *begun, self._keeps)
        else:
            source = _Source(job, iter(self._iterable), not is_stateful(self._iterable))
        self._count = _Count(source.first)
        return _Steps(self._stage, source, self._own, self._count)

    def __next__(self) -> T:
        self._by_hand = iter(self)
        return next(self._by_hand)


def _progress_of(scope: Scope) -> Progress | None:
    return cast("Progress | None", (resuming := resuming_of(scope)) and resuming.loop)


class _Source:
    """The core's ``Source``, for a loop that no record knows of."""

    ends_together = has_ended = False
    first = 0

    def __init__(self, job: Job, items: Iterator[Any], can_put_back: bool) -> None:
        self._job, self._items, self.can_put_back = job, items, can_put_back
        self.fetched: list[Any] = []

    def fetch(self) -> bool:
        for item in self._items:
            self.fetched.append(item)
            break
        return bool(self.fetched)

    def wishes(self) -> Sequence[str]:
        return stopping.wish(self._job)

    def act(self, words: news.News, *, now: bool) -> None:
        pass

    def arrive(self) -> None:
        pass

    def give(self) -> Any:
        return self.fetched.pop()

    def end(self) -> None:
        pass


class _KeptSource(_Source):
    """For the loop with ``keep``, and the first loop in each of its steps."""

    def __init__(
        self, job: Job, scope: Scope, cursor: Cursor, items: Iterator[Any], is_outer: bool
    ) -> None:
        super().__init__(job, items, cursor.can_put_back)
        self._scope, self._cursor, self.first = scope, cursor, cursor.index
        self.ends_together, self.has_ended = is_outer, is_outer and self._progress.has_ended

    @property
    def _progress(self) -> Progress:
        """Not held, or a loop that the user still has would keep every object that it keeps."""
        return cast(Progress, _progress_of(self._scope))

    def fetch(self) -> bool:
        self._progress.fetching(self._cursor)
        return super().fetch()

    def wishes(self) -> Sequence[str]:
        return self._progress.wishes(self._cursor)

    def act(self, words: news.News, *, now: bool) -> None:
        self._progress.act(self._cursor, words, now=now)

    def arrive(self) -> None:
        self._progress.arrive(self._cursor)

    def give(self) -> Any:
        self._progress.yielding(self._cursor)
        return super().give()

    def end(self) -> None:
        scope = self._scope
        if scope.phase is Phase.RUNNING and scope.thread == threading.get_ident():
            self._progress.end(self._cursor)


class _Steps(Iterator[T]):
    _loop: Loop | None = None

    def __init__(self, stage: InStage, source: _Source, length: int | None, count: _Count) -> None:
        self._stage, self._length, self._count = stage, length, count
        self._source = None if source.has_ended else source

    def __next__(self) -> T:
        if (source := self._source) is None:
            raise StopIteration
        job, self._scope = self._stage()
        loop = self._loop = self._loop or Loop(job, self._scope)
        source.arrive()
        try:
            if pacing.step(job, loop, source):
                self._count.steps += 1
                return cast(T, source.give())
        except Stopped:
            self._source = None
            source.end()
            raise
        self._source = None
        if source.fetched:
            self._log_dropped(job.rank, self._scope.plan.name, loop)
        source.end()
        raise StopIteration

    def __del__(self) -> None:
        if not (self._source and self._loop):
            return
        self._loop.leave()
        try:
            self._source.end()
        except BaseException as error:
            if isinstance(error, Exception) and not is_from_a_handler(error):
                message = "pglife: a later run will not know that this loop has ended: %s"
                logger.info(message, shown(error))
            else:  # a signal handler's, which Python would ignore here
                self._scope.held = error

    def _log_dropped(self, rank: int, stage: str, loop: Loop) -> None:
        steps = self._count.steps
        who, why = loop.stopped_by or (None, "")
        reason = "another rank ran out" if loop.has_run_out else "it left the loop"
        logger.log(
            # A break is the user's choice, but uneven input loses data unasked.
            logging.WARNING if why == RAN_OUT or loop.has_run_out else logging.INFO,
            "pglife: rank %d drops %s of its batches in stage %s, because %s after %d steps.",
            *(
                rank,
                "the rest" if self._length is None else self._length - steps,
                shown(stage),
                reason if who is None else one_line(f"rank {who} {why}"),
                steps,
            ),
        )
