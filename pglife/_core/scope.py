"""A scope is a world, one attempt of a stage, or the block of a ``group``.

This module has one rank's state of one.

Its ``Plan`` is fixed before the entry, and ``life`` takes the ``Scope`` through its phases.
"""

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


_BRANCHES = 8  # children of each member in the tree of a step


class Tree(NamedTuple):
    """One member's neighbours in the tree through which the members meet at each step."""

    parent: int | None
    children: Sequence[int]
    ranks: str  # all the members, packed


class Phase(enum.IntEnum):
    """How far a scope has come on this rank.

    The phases follow in this order, and some are skipped.
    """

    ENTERING = enum.auto()
    RUNNING = enum.auto()
    DRAINING = enum.auto()
    DECIDED = enum.auto()
    TORN_DOWN = enum.auto()


@attrs.frozen
class Success:
    """The verdict of a scope that every rank has finished."""

    last: int  # the rank that finished last, or -1 if that is unknown or was no member
    signal: int = 0  # A signal that has stopped some rank's body stops every rank.


@attrs.frozen(kw_only=True)
class Plan:
    """What is known of a scope before its entry."""

    key: str  # This prefix of its keys in the store has never been used before.
    name: str
    request: str  # the call as it could have been written, on which the ranks must agree
    # These job ranks enter the scope. There are none if this rank is no member of the stage around
    # it, and so only passes through.
    ranks: Sequence[int]
    # These job ranks share this rank's default group. There are none if it is no member.
    members: Sequence[int]
    timeout: float
    part: int = 0  # the index of this rank's part in a split or a map, or -1 if it is in none
    part_name: str | None = None
    firsts: Sequence[int] = ()  # the first member of each part
    items: int | None = None  # the number of items, if the scope is a map
    is_item: bool = False  # It is the stage of one item of a map.
    attempt: int = 1
    attempts: int = 1  # the most that may be made
    retry_on: tuple[type[BaseException], ...] = (Exception,)
    deadline: float | None = None  # in seconds from its entry
    # The timeout of a ``group`` bounds the wait for that group's members, at its entry and exit.
    group_limit: Limit | None = None
    is_stage: bool = True  # This is false for the block of a `group`.
    times_exit: bool = True  # The timeout also bounds the wait for the others at the exit.

    @property
    def space(self) -> str:
        """The prefix of the keys that belong to the ranks which share this rank's default group."""
        return keys.space(self.key, self.part)

    @property
    def patience(self) -> float:
        """How long this rank waits for others. A non-member waits as long as the members live."""
        return self.timeout if self.members else math.inf

    def limits(self, ranks: Sequence[int]) -> list[Limit]:
        """Return the time limits for a wait in which this rank expects ``ranks``."""
        own = [(self.timeout, ranks)] if self.members else []
        return [*own, self.group_limit] if self.group_limit else own


class OpenLoop(Protocol):
    """What a scope needs of a ``lockstep`` loop. ``loop.Loop`` describes the methods."""

    left: bool
    steps: int
    index: int
    is_kept: bool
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
    """One rank's state of an open scope."""

    plan: Plan
    groups: Groups
    thread: int
    began: float
    ambient: int  # id() of the exception that was being handled at its entry

    # Any thread may write these, under the job's lock.
    failed: Event  # This is set once the scope, or one around it, has failed.
    verdict: Success | Failure | None = None
    cuts: dict[str, Failure] = attrs.field(factory=dict)  # each cut group, with the cause

    # The thread that opened the scope writes these, or the finaliser of a loop that it has dropped.
    record_store: RecordStore | None = None  # Only a stage with `resume` has one.
    phase: Phase = Phase.ENTERING
    expires: float = math.inf  # when its deadline passes
    # For each open scope, this says how far its groups had come when this scope was entered.
    marks: Sequence[object] = ()
    # This was raised in a step that must not be left half done, and is raised again after it.
    held: BaseException | None = None
    # The entry failed because others gave up another request there, so this rank enters again.
    is_passed_over: bool = False
    is_skipped: bool = False  # It has finished in an earlier run, and sets nothing up.
    is_cut_short: bool = False  # A stop has ended its body, even if the body then returned.
    _tree: Tree | None = None
    keeps: bool = False  # The body is inside its `keep` loop.
    # This counts each kind of step that the ranks take together, such as entries and barriers.
    counts: collections.Counter[str] = attrs.field(factory=collections.Counter)
    loops: list[OpenLoop] = attrs.field(factory=list)
    # The last scope inside has left these keys: this rank's own, and those that others may read.
    leftover_keys: tuple[Sequence[str], Sequence[str]] = (), ()

    # Any thread may write these.
    slow: Sequence[int] = ()  # the ranks last found to make the others wait
    # Nobody reads these keys once all ranks have finished. Each thread adds those that it writes.
    written_keys: set[str] = attrs.field(factory=set)

    @property
    def key(self) -> str:
        return self.plan.key

    @property
    def failure(self) -> Failure | None:
        return self.verdict if isinstance(self.verdict, Failure) else None

    def count(self, counter: str) -> int:
        """Count one more step of this kind, and return its number."""
        self.counts[counter] += 1
        return self.counts[counter]

    def tree(self, rank: int) -> Tree:
        if self._tree is None:
            members = self.plan.members
            place = members.index(rank)
            parent = members[(place - 1) // _BRANCHES] if place else None
            children = members[place * _BRANCHES + 1 :][:_BRANCHES]
            self._tree = Tree(parent, children, pack_ranks(members))
        return self._tree

    def next_key(self) -> str:
        """Return the key of the next scope to be entered inside this one."""
        return keys.child(self.plan.space, self.counts["enter"] + 1)

    def admit(self, inner: "Scope") -> None:
        """Use up the key that ``inner`` was planned with. This is safe to repeat."""
        if inner.key == self.next_key():
            self.count("enter")

    def take_leftover_keys(self) -> tuple[Sequence[str], Sequence[str]]:
        leftover, self.leftover_keys = self.leftover_keys, ((), ())
        return leftover

    def take_held(self) -> BaseException | None:
        held, self.held = self.held, None
        return held

    def raise_held(self) -> None:
        if self.held is not None:
            raise self.take_held()  # type: ignore[misc]
