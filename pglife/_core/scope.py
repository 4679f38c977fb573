"""One rank's state of a world, of a stage's attempt, or of the block of a ``group``."""

import collections
import enum
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import attrs

from pglife._core import keys
from pglife._core.ports import Event, Groups, RecordStore
from pglife._diagnostics.failure import Failure
from pglife._text import pack_ranks

Limit = tuple[float, Sequence[int]]  # seconds, and the ranks that must have come by then


_BRANCHES = 8


class Tree(NamedTuple):
    """One member's place among the others."""

    parent: int | None
    children: Sequence[int]
    ranks: str  # all of them, packed


class Phase(enum.IntEnum):
    ENTERING = enum.auto()
    RUNNING = enum.auto()
    DRAINING = enum.auto()
    DECIDED = enum.auto()
    TORN_DOWN = enum.auto()


@attrs.frozen
class Success:
    last: int  # the rank that finished last
    signal: int = 0  # if it has stopped a body, and so stops every rank


@attrs.frozen(kw_only=True)
class Plan:
    """What is known before the entry."""

    key: str  # never used before
    name: str
    request: str  # the call as it could have been written, on which the ranks must agree
    ranks: Sequence[int]  # all that enter it, by job rank; empty if this rank only passes through
    members: Sequence[int]  # those that share this rank's default group; empty for a non-member
    timeout: float
    part: int = 0
    part_name: str | None = None
    firsts: Sequence[int] = ()  # the first member of each part
    items: int | None = None  # how many a map has
    is_item: bool = False
    attempt: int = 1
    attempts: int = 1
    retry_on: tuple[type[BaseException], ...] = (Exception,)
    deadline: float | None = None  # in seconds from its entry
    group_limit: Limit | None = None  # for the members of a ``group``, at its entry and exit
    is_stage: bool = True
    times_exit: bool = True

    @property
    def space(self) -> str:
        return keys.space(self.key, self.part)

    @property
    def patience(self) -> float:
        """Non-members wait as long as the members live."""
        return self.timeout if self.members else math.inf

    def limits(self, ranks: Sequence[int]) -> list[Limit]:
        own = [(self.timeout, ranks)] if self.members else []
        return [*own, self.group_limit] if self.group_limit else own


class OpenLoop(Protocol):
    left: bool
    steps: int
    stop_key: str

    def stop(self, why: str) -> None: ...
    def tell_others(self) -> None: ...
    def learn(self, stop: bytes | None) -> None: ...
    def others_have_gone_on(self, has_ended: Callable[[], object]) -> bool: ...
    def close(self) -> None: ...
    def sources(self) -> Sequence[str]: ...
    def keys(self) -> list[str]: ...


@attrs.define(eq=False)
class Scope:
    plan: Plan
    groups: Groups
    thread: int
    began: float
    ambient: int  # id() of the exception that was being handled at its entry

    # Any thread, under the job's lock
    failed: Event  # it, or a scope around it
    verdict: Success | Failure | None = None
    cuts: dict[str, Failure] = attrs.field(factory=dict)  # groups lost to failures inside it

    # The thread that opened it, or the finaliser of a loop that it has dropped
    record_store: RecordStore | None = None  # with `resume`
    phase: Phase = Phase.ENTERING
    expires: float = math.inf
    marks: Sequence[object] = ()  # of the groups of each open scope, at its entry
    held: BaseException | None = None  # raised in a step that must not be left half done
    is_passed_over: bool = False  # others gave up another request here, so this one is yet to come
    is_skipped: bool = False  # it has finished in an earlier run, and sets nothing up
    is_cut_short: bool = False  # by a stop, even if the body then returned
    _tree: Tree | None = None
    keeps: bool = False  # the body is inside its `keep` loop
    counts: collections.Counter[str] = attrs.field(factory=collections.Counter)
    loops: list[OpenLoop] = attrs.field(factory=list)
    # The keys of the last scope inside: this rank's own, and those that others may still read.
    remains: tuple[Sequence[str], Sequence[str]] = (), ()

    slow: Sequence[int] = ()  # any thread; the ranks last found to keep the others waiting
    # Keys that nobody reads once all have finished. Any thread adds those that it writes.
    garbage: set[str] = attrs.field(factory=set)

    @property
    def key(self) -> str:
        return self.plan.key

    @property
    def failure(self) -> Failure | None:
        return self.verdict if isinstance(self.verdict, Failure) else None

    def count(self, counter: str) -> int:
        self.counts[counter] += 1
        return self.counts[counter]

    def tree(self, rank: int) -> Tree:
        if self._tree is None:
            place = (members := self.plan.members).index(rank)
            parent = members[(place - 1) // _BRANCHES] if place else None
            children = members[place * _BRANCHES + 1 :][:_BRANCHES]
            self._tree = Tree(parent, children, pack_ranks(members))
        return self._tree

    def next_key(self) -> str:
        return keys.child(self.plan.space, self.counts["enter"] + 1)

    def admit(self, inner: "Scope") -> None:
        """Use up the key that ``inner`` was planned with. Safe to repeat."""
        if inner.key == self.next_key():
            self.count("enter")

    def take_remains(self) -> tuple[Sequence[str], Sequence[str]]:
        remains, self.remains = self.remains, ((), ())
        return remains

    def take_held(self) -> BaseException | None:
        held, self.held = self.held, None
        return held

    def raise_held(self) -> None:
        if self.held is not None:
            raise self.take_held()  # type: ignore[misc]
