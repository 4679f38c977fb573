"""``Stage.lockstep``: a loop that ends after the same step on every member.

The user holds a ``Lockstep``, and each ``for`` over it is a ``_Pass``. At every step the pass lets
the core (``_core/pacing.py``) agree with the other members on whether to go on. The items come from
a ``_Source``, which in a loop with ``keep`` also tells the stage's ``Keeper`` of each step.
"""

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
# This returns the loop's job and scope, or raises if the stage has ended.
GetScope = Callable[[], tuple[Job, Scope]]

logger = logging.getLogger("pglife")
_NO_MORE = object()


@attrs.define
class _StepCount:
    """The number of steps that have begun, which a pass shares with its ``Lockstep``.

    The ``Lockstep`` cannot ask the pass, since holding it would keep a ``break`` from finalising
    it.
    """

    steps: int = 0


class Lockstep(Generic[T]):
    """The iterable that ``Stage.lockstep`` returns.

    Without ``keep`` it can be iterated again, as a loader can, if every member does so.
    """

    def __init__(
        self,
        get_scope: GetScope,
        iterable: Iterable[T],
        keep: object,
        save_every: float | None,
        keep_last: int,
    ) -> None:
        if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
            raise UsageError(f"{shown(iterable)} is not iterable. Give lockstep() a loader.")
        self._get_scope = get_scope
        self._iterable = iterable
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
            keep_loop(*get_scope(), chosen)
        self._own_length = length_of(iterable)
        self._least_length = steps.shortest(*get_scope(), self._own_length)
        self._manual_pass: _Pass[T] | None = None  # the pass that `next(loop)` has begun
        self._count = _StepCount()

    @property
    def index(self) -> int:
        """The current step, from 0, with those of earlier runs. It is -1 before the first."""
        return self._count.steps - 1

    def __len__(self) -> int:
        if self._own_length is None or self._least_length is None:
            raise TypeError(f"object of type {type(self._iterable).__name__!r} has no len()")
        return self._least_length

    def __bool__(self) -> bool:
        return self._least_length != 0

    @handlers.deferring
    def __iter__(self) -> "_Pass[T]":
        """Begin a new pass, or go on with one that ``next`` has begun, as an iterator would."""
        begun, self._manual_pass = self._manual_pass, None
        if begun and not begun.is_over:
            return begun
        job, scope = self._get_scope()
        begin = functools.partial(_begin, job, scope, self._iterable, self._keeps)
        self._count = _StepCount()
        new_pass = _Pass[T](self._get_scope, begin, self._own_length, self._count)
        if not _keeper_of(scope):  # A keeper has to see the frame that takes the first item.
            new_pass.begin()
        return new_pass

    def __next__(self) -> T:
        self._manual_pass = self._manual_pass or iter(self)
        return next(self._manual_pass)


def _keeper_of(scope: Scope) -> Keeper | None:
    resuming = resuming_of(scope)
    return resuming.keeper if resuming else None


def _begin(job: Job, scope: Scope, iterable: Any, keeps: bool) -> "_Source":
    """Begin to iterate, and return the source of the items."""
    keeper = _keeper_of(scope)
    if keeper:
        begun = keeper.begin(iterable) if keeps else keeper.begin_inner(iterable)
        if begun:
            return _KeptSource(job, scope, *begun, keeps)
    return _Source(job, handlers.interruptibly(iter, iterable), not is_stateful(iterable))


class _Source:
    """The items of a loop that no record knows of. This is the ``Source`` of the core."""

    ends_together = False
    has_ended = False  # This is true if an earlier run has finished the loop.
    first = 0  # the index of the first step in this run

    def __init__(self, job: Job, items: Iterator[Any], can_put_back: bool) -> None:
        self._job = job
        self._items = items
        self.can_put_back = can_put_back
        self.fetched: list[Any] = []  # the item that is fetched and not yet given, if any

    def fetch(self) -> bool:
        item = handlers.interruptibly(next, self._items, _NO_MORE)
        if item is not _NO_MORE:
            self.fetched.append(item)
        return bool(self.fetched)

    def own_votes(self) -> Sequence[str]:
        return stopping.votes(self._job)

    def act(self, votes: voting.Votes, *, now: bool) -> None:
        pass

    def arrive(self) -> None:
        """Note that the user's code has come back for the next item."""

    def give(self) -> Any:
        """Return the fetched item, now that all members have one."""
        return self.fetched.pop()

    def end(self, *, is_dropped: bool = False) -> None:
        """Note that the loop is over. ``is_dropped`` means that the user has left it early."""


class _KeptSource(_Source):
    """The items of the loop with ``keep``, or of the first loop inside each of its steps."""

    def __init__(
        self, job: Job, scope: Scope, cursor: Cursor, items: Iterator[Any], is_outer: bool
    ) -> None:
        super().__init__(job, items, cursor.can_put_back)
        self._scope = scope
        self._cursor = cursor
        self.first = cursor.index
        self.ends_together = is_outer
        self.has_ended = is_outer and self._keeper.has_ended

    @property
    def _keeper(self) -> Keeper:
        """Return the stage's ``Keeper``, which is looked up each time and not held.

        Otherwise a loop that the user still has would hold every object that it saves.
        """
        return cast(Keeper, _keeper_of(self._scope))

    def fetch(self) -> bool:
        self._keeper.fetching(self._cursor)
        return super().fetch()

    def own_votes(self) -> Sequence[str]:
        return self._keeper.own_votes(self._cursor)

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


class _Pass(Iterator[T]):
    """One pass over the items. A ``break`` drops it, and its finaliser tells the other members."""

    _loop: Loop | None = None  # This is set at the first step.
    _source: _Source | None = None  # This is set while the pass has begun and is not over.

    def __init__(
        self,
        get_scope: GetScope,
        begin: Callable[[], _Source],
        length: int | None,
        count: _StepCount,
    ) -> None:
        self._get_scope = get_scope
        self._length = length
        self._count = count
        self._begin: Callable[[], _Source] | None = begin

    @property
    def is_over(self) -> bool:
        return not (self._begin or self._source)

    def begin(self) -> None:
        """Begin to iterate, unless that has been done."""
        begin, self._begin = self._begin, None
        if begin:
            source = begin()
            self._count.steps = source.first
            self._source = None if source.has_ended else source

    @handlers.deferring
    def __next__(self) -> T:
        if self._begin:
            self._get_scope()  # This raises if the stage has ended.
            self.begin()
        if (source := self._source) is None:
            raise StopIteration
        job, self._scope = self._get_scope()
        loop = self._loop = self._loop or Loop(job, self._scope)
        source.arrive()
        try:
            if pacing.step(job, loop, source):
                loop.index = self._count.steps
                loop.is_kept = isinstance(source, _KeptSource)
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
            else:
                # A signal handler has raised. Python would ignore that here, so it is raised later.
                self._scope.held = error

    def _log_dropped(self, rank: int, stage: str, loop: Loop) -> None:
        """Log that this rank still had items when the loop ended."""
        steps = self._count.steps
        who, why = loop.stopped_by or (None, "")
        if who is not None:
            reason = one_line(f"rank {who} {why}")
        elif loop.has_run_out:
            reason = "another rank ran out"
        else:
            reason = "it left the loop"
        logger.log(
            # A break is the user's choice, but uneven input loses data unasked.
            logging.WARNING if why == RAN_OUT or loop.has_run_out else logging.INFO,
            "pglife: rank %d drops %s of its batches in stage %s, because %s after %d steps.",
            rank,
            "the rest" if self._length is None else self._length - steps,
            shown(stage),
            reason,
            steps,
        )
