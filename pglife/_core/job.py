"""One rank's view of the job: its open scopes, and what has become of each.

A scope has one verdict, a key whose first writer wins. Whoever writes a failure notifies the
scope's ranks, and their watchers read it. Any thread may fail a scope.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from pglife._core import inbox, keys, ops, voting
from pglife._core.catching import Catching
from pglife._core.ops import Op
from pglife._core.ports import Clock, Links, Store, StoreLost, StoreSilent, Symptom, Threads
from pglife._core.scope import Phase, Scope, Success
from pglife._diagnostics import report
from pglife._diagnostics.failure import Failure
from pglife._diagnostics.places import Stack
from pglife._diagnostics.rank_snapshot import Activity, Need, Snapshots
from pglife._diagnostics.tally import Tally
from pglife._policy import STAGES, Policy


class _Hurry(float):
    """A number of seconds that ``Job.call`` does not stretch to ``Job.pause``."""


# This is the time limit for a call of the store that must not hold its thread up.
BRIEFLY: float = _Hurry(1)
SUCCESS = b"ok "  # A verdict of success is this, followed by the last rank to finish.


@attrs.frozen(kw_only=True)
class Waiting:
    """A thread's wait inside pglife, as it is announced by ``Job.waiting``.

    ``_monitor/waits.py`` reads this to show the wait and to prove a deadlock.
    """

    doing: str  # the words that a report shows
    began: float
    activity: Activity = Activity.WAITING
    key: str = ""  # a store key whose value ends the wait
    need: Need | None = None  # what other ranks must do, if they alone can end the wait
    drains: bool = False  # True if it waits for all that is queued on the device
    place: tuple[str, str] | None = None  # the user's line and its source, if not the stack's
    # If the thread waits to learn why a call has failed, this is the stack of that call.
    failed_call: Stack = attrs.field(factory=list)


class Listener:
    """Is told of the events that a timeline or a progress bar shows. This one ignores them."""

    def waited(self, doing: str, began: float, ended: float) -> None: ...
    def ended(self, scope: Scope) -> None: ...
    def counted(self, scope: Scope, tally: Tally) -> None: ...


class Historian:
    """Is told of what belongs in the job's history. This one ignores it all."""

    def began(self, scope: Scope) -> None: ...
    def ended(self, scope: Scope) -> None: ...
    def saved(self, stage: str, state: str, step: Sequence[int], seconds: float) -> None: ...
    def warned(self, kind: str, text: str, ranks: Sequence[int]) -> None: ...
    def launcher_died(self) -> None: ...

    def is_busy(self) -> bool:
        """Return whether something has been noted, and has yet to be stored."""
        return False

    def flush(self) -> None:
        """Wait a moment for what has been noted to be stored. Only this method blocks."""

    def failing(self, scope: Scope, failure: Failure, *, is_alone: bool) -> None:
        """Hear of a scope's failure before its groups are aborted, and perhaps more than once.

        ``is_alone`` means that this rank has given up on the store.
        """

    def pointer(self, failure: Failure) -> str:
        """Return the line that follows a printed report, with its time and its path."""
        return ""

    def last_words_of(self, rank: int, killer: int) -> str:
        """Return what a lost rank has left on this host, given the signal that has killed it."""
        return ""


@attrs.define(kw_only=True, eq=False)
class Job:
    """One rank's view of the job, and the store, links, clock and threads through which it acts."""

    key: str
    rank: int
    members: Sequence[Any]  # Each prints as its host and process.
    launchers_store: str = ""  # the store's address, unless rank 0 hosts it
    grace: float
    policy: Policy = STAGES
    store: Store
    links: Links
    clock: Clock
    threads: Threads
    symptom_of: Callable[[BaseException], Symptom | None]
    listener: Listener = attrs.field(factory=Listener)
    history: Historian = attrs.field(factory=Historian)
    alert: Callable[[], None] = lambda: None  # This makes the liveness thread look again.
    # This counts each Ctrl-C, and each signal to stop that another handler has also taken.
    interruptions: Callable[[], int] = lambda: 0
    user_handles: Callable[[int], bool] = lambda signal: False
    # This gives the signal that has ended a rank, if that is known.
    killer_of: Callable[[int], int] = lambda rank: 0
    # This gives this rank's snapshot, with its latest operations, for the report of a loss.
    posted: Callable[[], Snapshots] = dict

    # After a failure, a rank may need this many seconds beyond `grace` to free its device.
    release_time: float = 0.0

    # The open scopes are listed outermost first. Only the user's thread replaces these lists.
    stack: Sequence[Scope] = ()
    scopes: Sequence[Scope] = ()  # the stack, less the scopes that this rank only passes through
    has_stopped: bool = False  # This rank has raised `Stopped`.
    # This is the token of the last failure that was raised to the user, on whichever thread.
    raised_token: str = ""
    # Any thread or signal handler may set these two, and nothing clears them. Of several signals,
    # it does not matter which is noted.
    stop_signal: int = 0  # the signal that has asked the job to stop
    has_spread: bool = False  # The other ranks have been told of it.
    # Each thread writes its own entry in these.
    waits: dict[int, Waiting] = attrs.field(factory=dict)
    # A thread that connects a group gives up once its list here holds a failure.
    connecting: dict[int, list[Failure]] = attrs.field(factory=dict)
    # Any thread may write these, under the lock.
    failure: Failure | None = None  # the failure of the outermost open scope that has one
    abandoned: Failure | None = None  # why this rank gave up on the store
    lock: contextlib.AbstractContextManager[Any] = attrs.field(
        default=attrs.Factory(lambda self: self.threads.lock(), takes_self=True)
    )

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def who(self) -> str:
        """This rank's host and process, for a report."""
        return str(self.members[self.rank])

    def stage_of(self, rank: int) -> str:
        """Return the name of the innermost open scope that the given rank enters too."""
        found = (each.plan for each in reversed(self.scopes) if rank in each.plan.ranks)
        return next((plan.name for plan in found), "world")

    def ask_to_stop(self, signal: int) -> None:
        self.stop_signal = self.stop_signal or signal

    # The stack

    def push(self, scope: Scope) -> None:
        """Make the scope the innermost open one. This is safe to repeat."""
        with self.lock:
            self._set([*(each for each in self.stack if each is not scope), scope])
            if self.failure:
                scope.failed.set()

    def pop(self, scope: Scope) -> None:
        """Close the scope. From here on no other thread writes its keys, so they can be deleted."""
        with self.lock:
            self._set([each for each in self.stack if each is not scope])

    def _set(self, stack: Sequence[Scope]) -> None:
        scopes = [each for each in stack if each.plan.ranks]
        # No other thread can run between these two assignments.
        self.stack = stack
        self.scopes = scopes
        self.failure = next((each.failure for each in stack if each.failure), None)

    def outer_failure(self, scope: Scope) -> Failure | None:
        """Return the failure of a scope around this one, if there is any."""
        scopes = self.scopes
        outer = scopes[: scopes.index(scope)] if scope in scopes else scopes
        return next((each.failure for each in outer if each.failure), None)

    def check(self) -> None:
        """Raise the error of an open scope's failure, if there is one."""
        if failure := self.failure:
            with self.lock:  # Another thread may have yet to start the aborts, and their alarms.
                self.raised_token = failure.token
            raise failure.error()

    def withhold(self) -> None:
        """Note that pglife has swallowed the error of ``check``, so the user has yet to see it."""
        self.raised_token = ""

    @contextlib.contextmanager
    def waiting(self, doing: str, **details: Any) -> Iterator[None]:
        """Note, for the length of the block, what this thread waits for.

        ``Waiting`` has the details.
        """
        thread = self.threads.current()
        outer = self.waits.get(thread)  # A signal handler can wait inside a wait.
        self.waits[thread] = what = Waiting(doing=doing, began=self.clock.monotonic(), **details)
        try:
            yield
        finally:
            if outer:
                self.waits[thread] = outer
            else:
                del self.waits[thread]
            self.listener.waited(doing, what.began, self.clock.monotonic())

    # The store

    @property
    def pause(self) -> float:
        """Return how many seconds the store may take to answer, even under a shorter timeout."""
        return max(self.grace / 3, 1.0)

    def call(self, *requests: Op, within: float) -> list[Any]:
        """Send requests to the store and return its replies.

        If the store is lost or does not answer in time, this raises a ``StageError``.
        """
        within = within if isinstance(within, _Hurry) else max(within, self.pause)
        try:
            return self.store.call(*requests, within=within)
        except StoreLost as error:
            raise self._lose_store(error, within) from None

    def reaching_store(self, within: float = math.inf) -> contextlib.AbstractContextManager[None]:
        """Raise the store's loss as a ``StageError``, in a block that uses the store directly."""

        def lose(error: StoreLost) -> None:
            raise self._lose_store(error, within) from None

        return Catching(StoreLost, lose)

    def _lose_store(self, error: StoreLost, within: float) -> Exception:
        """Fail the whole job on this rank, which has lost the store, and return the error to raise.

        A protected job goes on unwatched, since torch's groups need no store once they are made.
        """
        failure = self._store_failure(error, within)
        if not self.policy.survives_its_store:
            self.abandon(failure)
        return (self.failure or failure).error()

    def _store_failure(self, error: StoreLost, within: float) -> Failure:
        if self.launchers_store:
            ranks = []
            who = f"the launcher's store at {self.launchers_store}"
        else:
            ranks = [0]
            who = f"rank 0 ({self.members[0]}), which hosts the job's store"
        stage = self.stage_of(ranks[0] if ranks else self.rank)
        if isinstance(error, StoreSilent):
            return report.silent_store(stage, ranks, who, within, self.rank)
        if not ranks:
            return report.lost(stage, ranks, who, str(error), reporter=0)
        killer = self.killer_of(0)
        lost = report.lost(stage, ranks, who, str(error), 1, killer, self.posted())
        return lost.with_evidence(self.history.last_words_of(0, killer))

    def notify(self, ranks: Sequence[int]) -> list[Op]:
        """Return the requests that wake the watchers of these ranks."""
        return inbox.notify(self.key, ranks, self.size)

    # Verdicts

    def fail(self, scope: Scope, failure: Failure, within: float | None = None) -> None:
        """Offer ``failure`` as the scope's verdict, and act on whichever verdict stands."""
        within = self.grace if within is None else within
        if scope.verdict or scope not in self.scopes:
            return
        offer = failure.encode()
        is_told = False
        try:  # The lock is not held meanwhile, since the store may be slow.
            (verdict,) = self.store.call(ops.claim(keys.verdict(scope.key), offer), within=within)
            if verdict == offer:
                self.store.call(*self.notify(scope.plan.ranks), within=within)
            is_told = True
            self.learn(scope, verdict)
        except StoreLost as error:
            is_silent = isinstance(error, StoreSilent)
            self.abandon(failure if is_silent else self._store_failure(error, within))
        finally:
            if not (is_told or self.abandoned):  # A signal handler has raised in between.
                with contextlib.suppress(StoreLost):
                    self.store.call(*self.notify(scope.plan.ranks), within=BRIEFLY)

    def learn(self, scope: Scope, verdict: bytes | None) -> None:
        """Act on the value of a scope's verdict key, which may still be empty."""
        if verdict and not scope.verdict:
            if verdict.startswith(SUCCESS):
                last, votes = voting.split(verdict.removeprefix(SUCCESS))
                self.accept(scope, Success(int(last), voting.signal_in(votes)))
            else:
                self.accept(scope, Failure.decode(verdict))

    def accept(self, scope: Scope, verdict: Success | Failure, *, is_alone: bool = False) -> None:
        """Give the scope its verdict.

        A failure aborts its groups and those inside, and ends every wait.
        """
        if isinstance(verdict, Failure) and not scope.verdict and scope in self.scopes:
            self.history.failing(scope, verdict, is_alone=is_alone)
        with self.lock:
            if scope.verdict or scope not in self.scopes:
                return
            if isinstance(verdict, Success):
                scope.verdict = verdict
                return
            outermost = self.outer_failure(scope) or verdict
            # No other thread can run between these two assignments. One that saw only the verdict
            # would find nothing to raise.
            scope.verdict = verdict
            self.failure = outermost
            for each in self.scopes[self.scopes.index(scope) :]:
                each.groups.abort(verdict.headline)
                each.failed.set()
        self.store.wake()
        self.links.wake()
        self.alert()

    def abandon(self, failure: Failure) -> None:
        """Fail the job without waiting for the store.

        A store that is only frozen hears of it later.
        """
        if not (scopes := self.scopes):
            return
        if not scopes[0].verdict:
            verdict = ops.claim(keys.verdict(scopes[0].key), failure.encode())
            with contextlib.suppress(StoreLost):
                self.store.call(verdict, *self.notify(range(self.size)), within=0.05)
        with self.lock:
            self.accept(scopes[0], failure, is_alone=True)
            self.abandoned = scopes[0].failure
        self.store.close()

    def hear(self, *more: Op, within: float) -> list[Any]:
        """Read the verdicts, cuts and loop stops of the open scopes, and return the replies to
        ``more``.
        """
        scopes = self.scopes
        names = (key for s in scopes for key in (keys.verdict(s.key), keys.cuts(s.plan.space)))
        loops = [loop for scope in scopes for loop in list(scope.loops)]
        stops = (ops.peek(loop.stop_key) for loop in loops)
        replies = self.call(*map(ops.peek, names), *more, *stops, within=within)
        for loop in reversed(loops):
            loop.learn(replies.pop())
        for scope, verdict in zip(scopes, replies[::2], strict=False):
            self.learn(scope, verdict)
        for scope, cuts in zip(scopes, replies[1::2], strict=False):
            for line in (cuts or b"").splitlines():
                group, _, cause = line.partition(b" ")
                self.learn_cut(scope, group.decode(), Failure.decode(cause))
        return replies[2 * len(scopes) :]

    def learn_cut(self, scope: Scope, group: str, cause: Failure) -> None:
        """Abort one of the scope's groups, over a failure in a scope inside it."""
        with self.lock:
            if scope not in self.scopes or scope.phase >= Phase.TORN_DOWN or group in scope.cuts:
                return
            scope.cuts[group] = cause
            inside = self.scopes[self.scopes.index(scope) + 1 :]
            since = inside[0].began if inside else math.inf
            is_harmless = scope.groups.cut(group, report.cut(cause, scope.plan.name).error, since)
        self.alert()
        if not is_harmless:
            self.fail(scope, cause)
