"""``Stage.lockstep``."""

import functools
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar, cast

import attrs

from pglife._core import pacing, steps, stopping, voting
from pglife._core.job import Job
from pglife._core.loop import RAN_OUT, Loop
from pglife._core.scope import Phase, Scope
from pglife._errors import Stopped, UsageError, is_from_a_handler
from pglife._os import handlers
from pglife._resume.loop import holdings
from pglife._resume.loop.cursor import Cursor, length_of
from pglife._resume.loop.interface import KeepOptions
from pglife._resume.loop.keeper import Keeper
from pglife._resume.resuming import keep_loop, resuming_of
from pglife._resume.values.holders import is_stateful
from pglife._text import one_line, shown

T = TypeVar("T")
InStage = Callable[[], tuple[Job, Scope]]

logger = logging.getLogger("pglife")
_NO_MORE = object()


@attrs.define
class _Count:
    steps: int = 0


class Lockstep(Generic[T]):
    """Without ``keep`` it can be iterated again, as a loader can, if every member does so."""

    def __init__(
        self,
        stage: InStage,
        iterable: Iterable[T],
        keep: object,
        save_every: float | None,
        keep_last: int,
    ) -> None:
        if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
            raise UsageError(f"{shown(iterable)} is not iterable. Give lockstep() a loader.")
        self._stage, self._iterable = stage, iterable
        self._keeps = keep is not None and keep is not False
        if save_every and not self._keeps:
            raise UsageError(
                "lockstep() was given `save_every`, but nothing to save. Give it keep=True too."
            )
        if self._keeps:
            named = holdings.checked(keep)
            chosen = KeepOptions(
                named=named, save_every=save_every, keep_last=keep_last, loop_class=Lockstep
            )
            keep_loop(*stage(), chosen)
        self._own = length_of(iterable)
        self._least = steps.shortest(*stage(), self._own)
        self._by_hand: _Steps[T] | None = None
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

    @handlers.deferring
    def __iter__(self) -> "_Steps[T]":
        """A pass that ``next`` has begun goes on here, as an iterator's would."""
        begun, self._by_hand = self._by_hand, None
        if begun and not begun.is_over:
            return begun
        job, scope = self._stage()
        begin = functools.partial(_begin, job, scope, self._iterable, self._keeps)
        self._count = _Count()
        passing = _Steps[T](self._stage, begin, self._own, self._count)
        if not _keeper_of(scope):  # A keeper has to see the frame that takes the first item.
            passing.begin()
        return passing

    def __next__(self) -> T:
        self._by_hand = self._by_hand or iter(self)
        return next(self._by_hand)


def _keeper_of(scope: Scope) -> Keeper | None:
    return resuming.keeper if (resuming := resuming_of(scope)) else None


def _begin(job: Job, scope: Scope, iterable: Any, keeps: bool) -> "_Source":
    keeper = _keeper_of(scope)
    if keeper and (begun := keeper.begin(iterable) if keeps else keeper.begin_inner(iterable)):
        return _KeptSource(job, scope, *begun, keeps)
    return _Source(job, handlers.interruptibly(iter, iterable), not is_stateful(iterable))


class _Source:
    """The core's ``Source``, for a loop that no record knows of."""

    ends_together = has_ended = False
    first = 0

    def __init__(self, job: Job, items: Iterator[Any], can_put_back: bool) -> None:
        self._job, self._items, self.can_put_back = job, items, can_put_back
        self.fetched: list[Any] = []

    def fetch(self) -> bool:
        item = handlers.interruptibly(next, self._items, _NO_MORE)
        if item is not _NO_MORE:
            self.fetched.append(item)
        return bool(self.fetched)

    def wishes(self) -> Sequence[str]:
        return stopping.wish(self._job)

    def act(self, votes: voting.Votes, *, now: bool) -> None:
        pass

    def arrive(self) -> None:
        pass

    def give(self) -> Any:
        return self.fetched.pop()

    def end(self, *, is_dropped: bool = False) -> None:
        pass


class _KeptSource(_Source):
    """For the loop with ``keep``, and the first loop in each of its steps."""

    def __init__(
        self, job: Job, scope: Scope, cursor: Cursor, items: Iterator[Any], is_outer: bool
    ) -> None:
        super().__init__(job, items, cursor.can_put_back)
        self._scope, self._cursor, self.first = scope, cursor, cursor.index
        self.ends_together, self.has_ended = is_outer, is_outer and self._keeper.has_ended

    @property
    def _keeper(self) -> Keeper:
        """Not held, or a loop that the user still has would keep every object that it keeps."""
        return cast(Keeper, _keeper_of(self._scope))

    def fetch(self) -> bool:
        self._keeper.fetching(self._cursor)
        return super().fetch()

    def wishes(self) -> Sequence[str]:
        return self._keeper.wishes(self._cursor)

    def act(self, votes: voting.Votes, *, now: bool) -> None:
        self._keeper.act(self._cursor, votes, now=now)

    def arrive(self) -> None:
        self._keeper.arrive(self._cursor)

    def give(self) -> Any:
        self._keeper.yielding(self._cursor, self.fetched[-1])
        return super().give()

    @handlers.deferring
    def end(self, *, is_dropped: bool = False) -> None:
        scope = self._scope
        if scope.phase is Phase.RUNNING and scope.thread == threading.get_ident():
            self._keeper.end(self._cursor, is_dropped=is_dropped)


class _Steps(Iterator[T]):
    _loop: Loop | None = None

    _source: _Source | None = None

    def __init__(
        self, stage: InStage, begin: Callable[[], _Source], length: int | None, count: _Count
    ) -> None:
        self._stage, self._length, self._count = stage, length, count
        self._begin: Callable[[], _Source] | None = begin

    @property
    def is_over(self) -> bool:
        return not (self._begin or self._source)

    def begin(self) -> None:
        begin, self._begin = self._begin, None
        if begin:
            source = begin()
            self._count.steps = source.first
            self._source = None if source.has_ended else source

    @handlers.deferring
    def __next__(self) -> T:
        if self._begin:
            self._stage()  # This raises if the stage has ended.
            self.begin()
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
            self._source.end(is_dropped=True)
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
