"""The interfaces of what the core is handed.

``_world`` has the real ones, and the simulator models.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import attrs

from pglife._core.ops import Op
from pglife._diagnostics.failure import Failure
from pglife._diagnostics.places import Stack


class StoreLost(Exception):
    """The store refused or closed the connection."""


class StoreSilent(StoreLost):
    """The store did not answer in time. It may be frozen."""


class Watch(Protocol):
    """A standing wait for one key, which costs the store nothing more while it lasts."""

    def arrived(self, within: float, /) -> bool: ...
    def close(self) -> None: ...


class Store(Protocol):
    """The job's key-value store. Any number of threads may use it at once."""

    def call(self, *ops: Op, within: float = math.inf) -> list[Any]:
        """Run the requests in order, and return their replies.

        This raises ``StoreSilent`` after ``within`` seconds.
        """

    def wait(
        self, key: str, within: float, stop: Callable[[], object] = ..., patience: float = ...
    ) -> bytes | None:
        """Return the key's value, or None if the time passes or ``stop`` comes true first.

        ``patience`` bounds the reading of a value that has come.
        """

    def watch(self, key: str, stop: Callable[[], object] = ...) -> Watch:
        """Begin to wait for the key to exist."""

    def watch_for_ring(self, key: str, stop: Callable[[], object]) -> Watch:
        """Begin to wait for the next ``ops.ring`` of the key.

        An earlier one may end the wait too.
        """

    def await_any(self, watches: Sequence[Any], within: float) -> None:
        """Block until one of the watches has arrived or been stopped, or for less long."""

    def wake(self) -> None:
        """End the waits whose ``stop`` has come true."""

    def close(self) -> None:
        """End every call in progress, and refuse new ones."""


class Links(Protocol):
    """Messages straight from rank to rank. Only a sender's latest message on each topic is kept."""

    def send(self, rank: int, topic: str, message: str, stop: Callable[[], object]) -> None:
        """Send a message. It is lost if that rank has gone, or if ``stop`` comes true meanwhile."""

    def latest(self, rank: int, topic: str) -> str:
        """Return that rank's latest message on the topic that ``wait`` has taken in, or an empty
        text.
        """

    def wait(self, within: float, /) -> None:
        """Take in messages. This blocks until one comes or ``wake`` is called, or for less long."""

    def wake(self) -> None: ...


class Clock(Protocol):
    """The part of the ``time`` module that the core uses."""

    def monotonic(self) -> float: ...
    def sleep(self, seconds: float, /) -> None: ...


class Event(Protocol):
    """The part of ``threading.Event`` that the core uses."""

    def set(self) -> None: ...
    def is_set(self) -> bool: ...
    def wait(self, timeout: float, /) -> bool: ...


class Threads(Protocol):
    """The process's threads, and its end."""

    def current(self) -> int: ...
    def event(self) -> Event: ...

    def lock(self) -> contextlib.AbstractContextManager[Any]:
        """Return a lock that its holder may take again, as a signal handler does."""

    def start(self, name: str, task: Callable[[], None], /) -> Callable[[bool], None]:
        """Run the task on a new thread.

        This returns a function that lets go of the thread, and is given whether the task has ended.
        """

    def undisturbed(self, call: Callable[[], Failure], /) -> Failure:
        """Call code that swallows exceptions, and still raise what a signal handler raises."""

    def end_process(self, message: str, code: int = 1, /) -> None: ...


@attrs.frozen(kw_only=True)
class Symptom:
    """An error of a connection, which may well be another rank's fault."""

    doing: str  # the call that failed, for a report
    is_p2p: bool = False
    stack: Stack = attrs.field(factory=list)  # where it failed, if a call has raised the error
    timed_out: bool = False
    seconds: float | None = None  # how long it waited, if that is known


@attrs.frozen
class Fault:
    """An error of queued work, which no call has raised."""

    error: Exception
    symptom: Symptom


class Groups(Protocol):
    """The process groups of one scope on one rank, and whatever else the scope sets up.

    The real one is ``ScopeResources``, in ``_groups/owned.py``.
    """

    is_spoilt: bool  # Work was cut short on a device, and may have left garbage.

    # These run on the thread that opened the scope.

    def reusable_key(self) -> str | None:
        """Return the key of a cached group to reuse, '' if none is needed, or None to refuse."""

    def shortage(self) -> str:
        """Return what the rank has too few of to make its group, or ''."""

    def set_up(self, scope: Any, /, *, reuse: bool) -> None:
        """Make the scope's groups, or with ``reuse`` take the cached one. The ranks have met."""

    def drain(self) -> None:
        """Wait for the rank's work, and raise if it has not ended well."""

    def await_queued(self) -> None:
        """Give queued device work a moment to finish, before this rank fails the scope."""

    def await_background(self) -> None:
        """Give background work up to ``grace`` to finish after a failure."""

    def tear_down(self) -> None:
        """Undo as much of ``set_up`` as was done. This is safe to repeat."""

    def close(self, *, settled: bool) -> None:
        """Take the very last step. ``settled`` means that no other rank is still in the scope."""

    def remedy_for(self, error: BaseException, /) -> str:
        """Return the remedy for an exception that this rank has raised in the scope, or ''."""

    def mark(self) -> object:
        """Return the state of the groups now, for a later call of ``unsettled``."""

    def unsettled(self, mark: Any, /) -> list[str]:
        """Return the keys of groups with work, since ``mark``, that the others will never match."""

    def is_coalescing(self) -> bool:
        """Return whether an open coalescing batch would swallow this thread's later collectives."""

    # These run on any thread.

    def fault(self) -> Fault | None:
        """Return an error of queued work that no call has raised, if there is one."""

    def abort(self, cause: str, /) -> None:
        """End all work, now and on groups that come later. Adopted groups are spared."""

    def cut(self, key: str, error: Callable[[], Exception], since: float, /) -> bool:
        """Abort one group, so its use raises. Return False if work before ``since`` is lost."""

    def await_abort(self, seconds: float, /) -> bool:
        """Wait for up to ``seconds``, and return whether every abort has ended."""


class RecordStore(Protocol):
    """The records that earlier runs have left for one call of a stage.

    ``record_protocol.consult`` calls these methods in turn, and each may raise.
    """

    def history(self) -> str:
        """Return a text that stands for the records which this rank has used so far."""

    def look(self, history: str, /) -> str:
        """Search for records, given what ``merge`` has returned. This runs on the first member."""

    def merge(self, histories: dict[int, str], /) -> str:
        """Return one history for those of all ranks. This runs on any one rank."""

    def compare(self, history: str, finding: str, /) -> str | None:
        """Return this rank's objections to the finished records.

        If there is no such record, this returns None on all ranks.
        """

    def weigh(self, objections: dict[int, str], /) -> str:
        """Return the objections that count, of those of all ranks. This runs on any one rank."""

    def inspect(self, objections: str, /) -> bool:
        """Check this rank's part of the chosen record, and return whether the stage is skipped."""


class Draft(Protocol):
    """One member's side of a record that is being written."""

    def send(self, member: int, data: bytes, /) -> None: ...
    def receive(self, member: int, /) -> bytes: ...

    def plan(self) -> bytes:
        """Describe what this member has to write."""

    def write(self, share: bytes, /) -> bytes:
        """Put this member's share on the disk, and return a receipt for it."""

    # Only the first member calls the rest.

    def divide(self, plans: Sequence[bytes], /) -> Sequence[bytes]:
        """Make the draft's folder, and return each member's share, given each member's plan."""

    def seal(self, receipts: Sequence[bytes], /) -> None:
        """Write all that the record needs besides its manifest."""

    def confirm(self) -> None:
        """Raise if another job has taken the folder over."""

    def publish(self) -> None:
        """Write the manifest, from which on the record counts."""

    def prune(self) -> None:
        """Delete the records of progress that came before this one."""

    def discard(self) -> None:
        """Delete the draft, unless it has its manifest and all its shares."""
