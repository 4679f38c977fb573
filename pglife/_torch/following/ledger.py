"""Records what has been launched on one backend of one group, and what of that is unfinished.

A proof of deadlock compares these counts between ranks. The launching thread writes them during
every collective, so the code here must stay cheap.
"""

import collections
import functools
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import attrs

from pglife._diagnostics.calls import Call
from pglife._os.stacks import Stack
from pglife._text import pack_ranks
from pglife._torch.following import trails
from pglife._torch.following.terms import NO_TERMS, Terms
from pglife._torch.following.trails import Trail

MONITORED = "monitored_barrier"
REPLAY = "graph replay"
P2P = ("send", "recv")
LATEST = 4  # how many of its newest collectives a backlog shows
_TAGS = 61  # P2p operations are counted by their tag's remainder, so that the counters stay few.
_RECENT = 256  # how many of its newest collectives a ledger keeps, even if they have ended
_DROPPED_AT_ONCE = 32  # how many older notes are dropped together

# Calls that pair with each other get one name, however torch spells them.
# A prefix comes before any shorter one that would match too.
_FAMILIES = {
    "allreducebarrier": "barrier",
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "broadcast": "broadcast",
    "alltoall": "all_to_all",
    **{name: name for name in ("barrier", "scatter", "gather", "reduce", "send", "recv")},
}


@functools.cache
def family(name: str) -> str:
    """Return an operation's name, given that of a method, a hook or a recorder's entry.

    The result is empty if the name is of no operation.
    """
    bare = name.lower().replace("_", "")
    found = next((op for prefix, op in _FAMILIES.items() if bare.startswith(prefix)), "")
    return f"{found}_coalesced" if found and "coalesced" in bare else found


def is_p2p(name: str) -> bool:
    return family(name) in P2P


@attrs.define(eq=False, weakref_slot=False)
class Operation:
    """One collective, send or receive that this rank has launched.

    A launch gives the first five fields by position, which takes half as long as by keyword.
    """

    ledger: "Ledger"
    op: str
    peer: int | None = None  # a rank of the group; None for a collective, or for any sender
    terms: Terms = NO_TERMS
    thread: int = 0  # the thread that launched it
    # Its position among the collectives, or among the like p2p operations with that peer. This is
    # the same on every rank, or 0 where it is not known.
    number: int = 0
    index: int = 0  # its position among the collectives that pglife has seen
    began: float = attrs.field(factory=time.monotonic)
    stamp: float = attrs.field(factory=time.time)  # on the flight recorder's clock
    trail: Trail = ()  # of its launch, where a wait would not show it
    in_backward: bool = False
    awaited: bool = False  # True once the device's default stream waits for it
    has_own_timeout: bool = False  # True if its call was given one
    work: Any = None  # torch's Work, held only where nothing else tells when it ends
    has_ended: Callable[[], bool] | None = None  # None once it has ended, or if that is unknowable

    @property
    def is_p2p(self) -> bool:
        return self.op in P2P

    @property
    def stack(self) -> Stack:
        """Return the stack of its launch, which is empty if that was not noted."""
        return trails.as_stack(self.trail)

    def counter(self, op: str | None = None, peer: int | None = None) -> str:
        """Return the name of the counter of p2p operations like this one.

        Given ``op`` and ``peer``, it names the counter of those, with this operation's tag.
        """
        tag = 0 if self.ledger.queued else self.terms.tag % _TAGS  # Only gloo heeds tags.
        name = f"{self.op} {self.peer}" if op is None else f"{op} {peer}"
        return f"{name} {tag}" if tag else name

    @property
    def holds_up_device(self) -> bool:
        """Return whether the device's default stream waits for it, and so any later ``.item()``."""
        earlier = not self.is_p2p and self.stamp <= self.ledger.awaited_until
        return self.awaited or self.in_backward or earlier

    def describe(self) -> str:
        """Return the operation as a report shows it, such as ``send to rank 3 with tag 7``."""
        if not self.is_p2p:
            return self.op
        peer = "any rank" if self.peer is None else f"rank {self.ledger.ranks[self.peer]}"
        tag = f" with tag {self.terms.tag}" if self.terms.tag else ""
        return f"send to {peer}{tag}" if self.op == "send" else f"recv from {peer}{tag}"

    def is_finished(self) -> bool:
        """Return whether it has ended, and if so, take it off its ledger."""
        has_ended = self.has_ended
        if has_ended is not None and not has_ended():
            return False
        self.finish()
        return True

    def finish(self) -> None:
        """Take it off its ledger, and let go of its work."""
        self.work = self.has_ended = None
        self.ledger.discard(self)


class Note(Protocol):
    """A collective whose launch has returned, and that nobody has yet had to look at."""

    index: int
    stamp: float

    @property
    def operation(self) -> Operation: ...

    def is_unfinished(self) -> bool: ...


@attrs.frozen
class Backlog:
    """What is known of one lane's operations at one moment, from its ledger or the recorder."""

    unfinished: list[Operation]  # oldest first
    count: int | None  # how many collectives were launched; None if that is not known
    latest: Sequence[Operation] = ()  # a few collectives, finished or not, oldest first
    threads: frozenset[int] = frozenset()  # the threads known to have launched any

    @property
    def last(self) -> Operation | None:
        return self.latest[-1] if self.latest else None


class Ledger:
    """The operations of one backend. The threads that launch write it, and any thread reads."""

    def __init__(self, key: str, name: str, ranks: Sequence[int], rank: int, queued: bool) -> None:
        self.key = key  # pglife's name for this backend of the group
        self.name = name  # torch's name for the group
        self.ranks = tuple(ranks)  # job ranks
        self.rank = rank  # this rank's position among them
        self.packed_ranks = pack_ranks(ranks)
        self.queued = queued  # True if its calls only enqueue work on a device
        # It sees what C++ launches too, so its numbers are the same on every rank.
        self.is_complete = False
        self.has_replays = False  # A graph that captured it has been replayed.
        self.was_captured = False  # A graph may replay collectives that nobody sees.
        self.waits_block = False  # The user has asked for blocking waits, so there is no watchdog.
        # pglife times what no watchdog does. Plain torch does not, so only on a stage's own groups.
        self.is_timed = False
        # Given its timeout and a thread's stack, this says whether a wait there is left to that.
        self.counts_on_timeout: Callable[[float, Stack], bool] = lambda seconds, stack: False
        self.since = 0.0  # The recorder's older entries are those of another group of this name.
        self.count = 0  # the collectives that were seen launched
        self.p2p_count = 0  # the sends and receives that were seen launched
        self.uncounted = 0  # collectives that pglife launched to connect, which the recorder counts
        self.monitored = 0  # calls of monitored_barrier, which has a count of its own
        self.before_monitored: int | None = None  # the backend's sequence, during such a call
        self.skew = 0  # what the backend's sequence holds that was never seen launched
        # The native id of each thread that was seen to launch, by its ident, which is soon reused.
        self.threads: dict[int, int] = {}
        self.failed_in: Operation | None = None  # the operation whose wait raised
        # The latest collectives, each with the moment at which its launch began.
        self.recent: collections.deque[tuple[float, Operation]] = collections.deque(maxlen=_RECENT)
        # The routine launches since then, oldest first. A reader turns them into operations.
        self._notes: collections.deque[Note] = collections.deque()
        # The peer and the terms of the latest sends.
        self._sends: collections.deque[tuple[int, Terms]] = collections.deque(maxlen=64)
        # The p2p operations that were launched, and those that were awaited, by their counter.
        self.posted: collections.Counter[str] = collections.Counter()
        self.completed: collections.Counter[str] = collections.Counter()
        self.batch: list[Operation] | None = None  # set while its operations are being coalesced
        self.stalled_in = "a collective"  # the operation at which its device was last seen to stop
        # The stamp of the newest awaited collective. A backend runs its collectives in order, so
        # the older ones are awaited with it.
        self.awaited_until = 0.0
        # The unfinished collectives and p2p operations, as ordered sets. `is_p2p` is the index.
        self._open: tuple[dict[Operation, None], ...] = {}, {}
        self._lock = threading.RLock()

    @property
    def timeout(self) -> float:
        """Return the seconds that an operation may take, which only a lane knows."""
        raise NotImplementedError

    @property
    def launches(self) -> int:
        """Return how many operations of any kind were seen launched."""
        return self.count + self.p2p_count

    def note(self, note: Note) -> None:
        """Count a collective whose launch has returned, and keep its note for a later reader."""
        notes = self._notes
        with self._lock:
            self.count = note.index = self.count + 1
            notes.append(note)
            is_full = len(notes) >= _RECENT + _DROPPED_AT_ONCE
            # Collectives end in order, so only the last of those that would go is asked.
            if is_full and not notes[_DROPPED_AT_ONCE - 1].is_unfinished():
                for _ in range(_DROPPED_AT_ONCE):
                    notes.popleft()

    def _enter_notes(self) -> None:
        """Turn each note into an operation. The caller holds the lock."""
        while self._notes:
            note = self._notes.popleft()
            operation = note.operation
            self.recent.append((note.stamp, operation))
            if operation.has_ended:
                self._open[False][operation] = None

    def number(self, operation: Operation) -> None:
        """Count an operation whose launch has returned, and give it its number if that is known."""
        with self._lock:
            if self._notes:
                self._enter_notes()
            if operation.op in P2P:
                counter = operation.counter()
                self.posted[counter] += 1
                self.p2p_count += 1
                operation.number = 0 if operation.peer is None else self.posted[counter]
                if operation.op == "send" and operation.peer is not None:
                    self._sends.append((operation.peer, operation.terms))
            else:
                self.count += 1
                operation.index = self.count
                operation.number = self.count if self.is_complete else 0
                self.recent.append((operation.stamp, operation))
                operation.stamp = time.time()

    def latest(self, count: int = LATEST) -> list[Operation]:
        """Return the newest collectives, oldest first."""
        with self._lock:
            self._enter_notes()
            return [each for _, each in itertools.islice(reversed(self.recent), count)][::-1]

    def latest_sends(self) -> list[Call]:
        """Return the last few sends that differ from each other, oldest first."""
        with self._lock:
            sends = list(self._sends)
        newest_first = dict.fromkeys(
            (peer, terms.tag, tuple(terms.tensors)) for peer, terms in reversed(sends)
        )
        return [
            Call(op="send", ranks=pack_ranks(self.ranks[peer : peer + 1]), tensors=tensors, tag=tag)
            for peer, tag, tensors in list(newest_first)[:LATEST][::-1]
        ]

    def launch_at(self, stamp: float) -> Operation | None:
        """Return the collective whose launch was under way at this moment, if it was seen."""
        with self._lock:
            self._enter_notes()
            return next((each for began, each in self.recent if began <= stamp <= each.stamp), None)

    def open(self, operation: Operation, has_ended: Callable[[], bool] | None) -> None:
        """Follow the operation until it ends, and let go of the older ones that have."""
        if has_ended is None:
            return
        alike = self._open[operation.op in P2P]
        while alike:
            with self._lock:
                oldest = next(iter(alike), None)
            if oldest is None or not oldest.is_finished():
                break
        with self._lock:
            operation.has_ended = has_ended
            alike[operation] = None

    def discard(self, operation: Operation) -> None:
        with self._lock:
            self._open[operation.op in P2P].pop(operation, None)

    def oldest(self) -> Operation | None:
        """Return the oldest operation that has not yet been seen to end."""
        with self._lock:
            self._enter_notes()
            firsts = [next(iter(alike)) for alike in self._open if alike]
        return min(firsts, key=lambda each: each.began, default=None)

    def unfinished(self) -> list[Operation]:
        """Return the operations that have not ended, oldest first, and let go of the rest."""
        found = (each for each in self._all() if not each.is_finished())
        return sorted(found, key=lambda each: each.began)

    def let_go_of_ended(self) -> None:
        """Drop the operations that have ended. Notes hold no tensors, and are left as they are."""
        for each in self._entered():
            each.is_finished()

    def clear(self) -> list[Any]:
        """Let go of every operation, and return the work objects that they held."""
        works = [each.work for each in self._all()]
        for each in self._all():
            each.finish()
        return works

    def _all(self) -> list[Operation]:
        with self._lock:
            self._enter_notes()
            return self._entered()

    def _entered(self) -> list[Operation]:
        """Return the open operations, without those that are still only notes."""
        with self._lock:
            return [each for alike in self._open for each in alike]
