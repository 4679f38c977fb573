"""One rank's view of the job: its open scopes, and what has become of each.

A scope has one verdict, a key whose first writer wins. Whoever writes a failure rings the bells
of the scope's ranks, and their watchers read it. Any thread may fail a scope.
"""

import collections
import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from pglife._control import report, survey
from pglife._control.failure import Failure
from pglife._control.snapshot import Need
from pglife._launch.party import Session
from pglife._store import wire
from pglife._store.connection import StoreLost, StoreSilent, show_address
from pglife._text import duration, shown
from pglife._torch.groups import Groups

if TYPE_CHECKING:
    from pglife._control.steps import Loop

BRIEFLY = 1.0  # seconds given to the store where someone is already out of patience
SUCCESS = b"ok "  # followed by the last rank to finish


@attrs.define(kw_only=True, eq=False)
class Scope:
    """A world, a stage's attempt, or the block of a ``group``."""

    key: str  # never used before
    name: str
    ranks: Sequence[int]  # all that enter it, by job rank
    members: Sequence[int]  # those that share this rank's default group; empty for a non-member
    timeout: float
    part: int = 0
    part_name: str | None = None
    attempt: int = 1
    deadline: float | None = None  # in seconds from its entry
    is_stage: bool = True
    adopted: bool = False  # its groups are the user's, and are aborted only to end a wait
    thread: int = attrs.field(factory=threading.get_ident)
    began: float = attrs.field(factory=time.monotonic)
    expires: float = math.inf
    ambient: int = 0  # id() of the exception that was being handled at its entry
    advice: Callable[[], str] = lambda: ""  # about a DDP wrapper that is in trouble
    last_advice: str = ""  # the same, about one that has been dropped
    groups: Groups = attrs.field(factory=Groups)
    counts: collections.Counter[str] = attrs.field(factory=collections.Counter)
    loops: list["Loop"] = attrs.field(factory=list)
    litter: set[str] = attrs.field(factory=set)  # keys that nobody reads once all have finished
    # The keys of the last scope inside: this rank's own, and those that others may still read.
    remains: tuple[Sequence[str], Sequence[str]] = (), ()
    failure: Failure | None = None
    failed: threading.Event = attrs.field(factory=threading.Event)  # it, or a scope around it
    in_body: bool = True
    is_open: bool = True

    @property
    def verdict(self) -> str:
        return f"{self.key}/exit/result"

    @property
    def space(self) -> str:
        """The prefix for what happens among the members."""
        return f"{self.key}/{self.part}"

    def take_remains(self) -> tuple[Sequence[str], Sequence[str]]:
        remains, self.remains = self.remains, ((), ())
        return remains

    def count(self, counter: str) -> int:
        self.counts[counter] += 1
        return self.counts[counter]


@attrs.frozen(kw_only=True)
class Waiting:
    """A thread's wait inside pglife."""

    doing: str
    key: str = ""
    need: Need | None = None
    drains: bool = False  # it waits for all that is queued on the device
    place: tuple[str, str] | None = None  # if not that of the thread's stack
    began: float = attrs.field(factory=time.monotonic)


class Job:
    def __init__(self, session: Session, grace: float) -> None:
        self.session, self.grace = session, grace
        self.store, self.key, self.members = session.store, session.door.key, session.members
        self.rank, self.size = session.placement.rank, session.placement.size
        self.scopes: list[Scope] = []  # outermost first; replaced, never changed in place
        self.waits: dict[int, Waiting] = {}  # by thread
        self.kept = Groups()  # those that wait to be reused
        self.failure: Failure | None = None  # of the outermost open scope that has failed
        self.abandoned: Failure | None = None  # why this rank gave up on the store
        self.told = ""  # the token of the last failure that was raised to the user
        self.waited: Callable[[Waiting], None] = lambda what: None
        self.lock = threading.RLock()
        self.alert: Callable[[], None] = lambda: None  # tells the sentinel to look again

    def check(self) -> None:
        if failure := self.failure:
            self.told = failure.token
            raise failure.error()

    def withhold(self) -> None:
        """For code that swallows the error of ``check``: the user has yet to hear of it."""
        self.told = ""

    def check_devices(self) -> None:
        """Raise as ``check`` does, or if queued work has failed, which no call has said."""
        self.check()
        for scope in self.scopes:
            for lane in scope.groups.lanes:
                lane.raise_fault()

    def abort(self, groups: Groups) -> None:
        groups.abort(self.grace, self.failure.headline if self.failure else "")

    def push(self, scope: Scope) -> None:
        with self.lock:
            self.scopes = [*self.scopes, scope]
            if self.failure:
                scope.failed.set()

    def pop(self, scope: Scope) -> None:
        """From here on no other thread writes this scope's keys, so they can be deleted."""
        with self.lock:
            scope.is_open = False
            self.scopes = [each for each in self.scopes if each is not scope]
            self._summarise()

    def outer_failure(self, scope: Scope) -> Failure | None:
        scopes = self.scopes
        outer = scopes[: scopes.index(scope)] if scope in scopes else scopes
        return next((each.failure for each in outer if each.failure), None)

    def call(self, *requests: wire.Request, within: float = math.inf) -> list[Any]:
        with self.reaching_store(within):
            return self.store.call(*requests, within=within)

    @contextlib.contextmanager
    def reaching_store(self, within: float = math.inf) -> Iterator[None]:
        """Losing the store, or giving up on it, fails the whole job on this rank."""
        try:
            yield
        except StoreLost as error:
            silent = isinstance(error, StoreSilent)
            self.abandon(self._store_silent(within) if silent else self.store_lost(str(error)))
            raise (self.failure or self.store_lost(str(error))).error() from None

    def fail(self, scope: Scope, failure: Failure, within: float | None = None) -> bytes:
        """Offer ``failure`` as the scope's verdict, and act on whichever verdict stands."""
        within = self.grace if within is None else within
        encoded = failure.encode()
        # The lock is not held while the store is slow; a key that comes back late is only litter.
        if not scope.is_open or scope.failure:
            return b""
        try:
            verdict: bytes = self.store.ask(wire.claim(scope.verdict, encoded), within)
            if verdict == encoded:
                self.store.call(survey.ring(self.key, scope.ranks), within=within)
        except StoreLost as error:
            self.abandon(failure if isinstance(error, StoreSilent) else self.store_lost(str(error)))
            return b""
        self.learn(scope, verdict)
        return verdict

    def learn(self, scope: Scope, verdict: bytes | None) -> None:
        if verdict and not verdict.startswith(SUCCESS):
            self._stop(scope, Failure.decode(verdict))

    def abandon(self, failure: Failure) -> None:
        """Fail the job without waiting for the store. If it is only frozen, it hears on waking."""
        if not (scopes := self.scopes):
            return
        if not scopes[0].failure:
            verdict = wire.claim(scopes[0].verdict, failure.encode())
            with contextlib.suppress(StoreLost):
                self.store.call(verdict, survey.ring(self.key, range(self.size)), within=0.05)
        self._stop(scopes[0], failure)
        self.abandoned = scopes[0].failure
        self.store.close()

    def _stop(self, scope: Scope, failure: Failure) -> None:
        with self.lock:
            if not scope.is_open or scope.failure:
                return
            scope.failure = failure
            self._summarise()
            for each in self.scopes[self.scopes.index(scope) :]:
                if not each.adopted:
                    self.abort(each.groups)
                each.failed.set()
            if scope is self.scopes[0]:
                self.abort(self.kept)
        self.store.wake()
        self.alert()

    def _summarise(self) -> None:
        self.failure = next((each.failure for each in self.scopes if each.failure), None)

    @property
    def stage_name(self) -> str:
        return scopes[-1].name if (scopes := self.scopes) else "world"

    def _store_host(self) -> tuple[list[int], str]:
        if self.session.placement.server == "launcher":
            return [], f"the launcher's store at {show_address(self.store.address)}"
        return [0], f"rank 0 ({self.members[0]}), which hosts the job's store"

    def store_lost(self, why: str) -> Failure:
        ranks, who = self._store_host()
        return report.lost(self.stage_name, ranks, who, why, reporter=1 if ranks else 0)

    def _store_silent(self, seconds: float) -> Failure:
        ranks, who = self._store_host()
        return Failure(
            kind="timeout",
            stage=self.stage_name,
            ranks=ranks,
            report=(
                f"stage {shown(self.stage_name)} timed out: no answer in {duration(seconds)} from "
                f"{who}\nThat process is stopped, or its host is cut off. The job cannot go on."
            ),
            reporter=self.rank,
        )
