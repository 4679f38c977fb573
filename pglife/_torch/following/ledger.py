"""What has been launched on one backend of one group, and what of that is unfinished."""

import collections
import functools
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import attrs

from pglife._os.stacks import Stack
from pglife._text import pack_ranks
from pglife._torch.following.terms import Terms

MONITORED = "monitored_barrier"
REPLAY = "graph replay"
LATEST = 4
_TAGS = 61  # transfers are counted by their tag's remainder, so that the counters stay few

# Calls that pair with each other get one name, however torch spells them. Longest first.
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
    """An operation's name, from that of a method, a hook or a recorder's entry. '' if none."""
    bare = name.lower().replace("_", "")
    found = next((op for prefix, op in _FAMILIES.items() if bare.startswith(prefix)), "")
    return f"{found}_coalesced" if found and "coalesced" in bare else found


def is_p2p(name: str) -> bool:
    return family(name) in ("send", "recv")


@attrs.define(kw_only=True, eq=False)
class Operation:
    ledger: "Ledger"
    op: str
    peer: int | None = None  # a rank of the group; None for a collective, or for any sender
    # The same on every rank: among the collectives, or among the like transfers with that peer.
    number: int = 0  # 0 where that is not known
    index: int = 0  # among the collectives that were seen
    terms: Terms = Terms()  # noqa: RUF009
    thread: int = 0  # that launched it
    began: float = attrs.field(factory=time.monotonic)
    stamp: float = attrs.field(factory=time.time)  # on the flight recorder's clock
    stack: Sequence[tuple[CodeType, int]] = ()  # of its launch, where a wait would not show it
    in_backward: bool = False
    awaited: bool = False
    has_own_timeout: bool = False  # Its call was given one.
    work: Any = None  # held only where nothing else tells when it ends
    has_ended: Callable[[], bool] | None = None  # None once it has

    @property
    def is_p2p(self) -> bool:
        return self.op in ("send", "recv")

    def counter(self, op: str | None = None, peer: int | None = None) -> str:
        """Counts the transfers like this one, or those of ``op`` with ``peer`` and its tag."""
        tag = 0 if self.ledger.queued else self.terms.tag % _TAGS  # only gloo heeds tags
        return f"{op or self.op} {self.peer if op is None else peer}" + f" {tag}" * bool(tag)

    @property
    def holds_up_device(self) -> bool:
        """Whether the device's default stream waits for it, and so any later ``.item()``."""
        earlier = not self.is_p2p and self.stamp <= self.ledger.awaited_until
        return self.awaited or self.in_backward or earlier

    def describe(self) -> str:
        if not self.is_p2p:
            return self.op
        peer = "any rank" if self.peer is None else f"rank {self.ledger.ranks[self.peer]}"
        tag = f" with tag {self.terms.tag}" * bool(self.terms.tag)
        return f"send to {peer}{tag}" if self.op == "send" else f"recv from {peer}{tag}"

    def is_finished(self) -> bool:
        has_ended = self.has_ended
        if has_ended is not None and not has_ended():
            return False
        self.finish()
        return True

    def finish(self) -> None:
        self.work = self.has_ended = None
        self.ledger.discard(self)


@attrs.frozen
class Backlog:
    unfinished: list[Operation]  # oldest first
    count: int | None  # of the collectives launched; None if that is not known
    latest: Sequence[Operation] = ()  # a few collectives, finished or not, oldest first
    threads: frozenset[int] = frozenset()  # those known to have launched any

    @property
    def last(self) -> Operation | None:
        return self.latest[-1] if self.latest else None


class Ledger:
    """Written by the threads that launch, and read by any."""

    def __init__(self, key: str, name: str, ranks: Sequence[int], rank: int, queued: bool) -> None:
        self.key, self.name = key, name  # pglife's for this backend, and torch's for the group
        self.ranks, self.rank = tuple(ranks), rank  # job ranks, and this one's place among them
        self.packed_ranks = pack_ranks(ranks)
        self.queued = queued  # its calls only enqueue work on a device
        self.is_complete = False  # it sees what C++ launches too, so its numbers are everyone's
        self.was_captured = False  # a graph may replay collectives that nobody sees
        self.waits_block = False  # the user has asked for that, and so there is no watchdog
        # pglife times what no watchdog does. Plain torch does not, so only on a stage's own groups.
        self.is_timed = False
        # Given its timeout and a thread's stack, this says whether a wait there is left to that.
        self.counts_on_timeout: Callable[[float, Stack], bool] = lambda seconds, stack: False
        self.since = 0.0  # the recorder's older entries are those of another group of this name
        self.count = self.transfers = 0
        self.uncounted = 0  # collectives that pglife launched to connect, which the recorder counts
        self.monitored = 0  # calls of monitored_barrier, which has a count of its own
        self.before_monitored: int | None = None  # the backend's sequence, during such a call
        self.skew = 0  # what the backend's sequence holds that was never seen launched
        # The native id of each thread that was seen to launch, by its ident, which is soon reused.
        self.threads: dict[int, int] = {}
        self.failed_in: Operation | None = None
        # The latest collectives, each with the moment at which its launch began.
        self.recent: collections.deque[tuple[float, Operation]] = collections.deque(maxlen=256)
        self.posted: collections.Counter[str] = collections.Counter()
        self.completed: collections.Counter[str] = collections.Counter()
        self.batch: list[Operation] | None = None  # while its operations are being coalesced
        self.stalled_in = "a collective"  # the operation at which its device was last seen to stop
        self.awaited_until = 0.0  # a backend runs its collectives in order
        self._open: tuple[dict[Operation, None], ...] = {}, {}  # collectives, and transfers
        self._lock = threading.RLock()

    @property
    def launches(self) -> int:
        return self.count + self.transfers

    def number(self, operation: Operation) -> None:
        with self._lock:
            if operation.is_p2p:
                self.posted[counter := operation.counter()] += 1
                self.transfers += 1
                operation.number = 0 if operation.peer is None else self.posted[counter]
            else:
                self.count += 1
                operation.index = self.count
                operation.number = self.count if self.is_complete else 0
                self.recent.append((operation.stamp, operation))
                operation.stamp = time.time()

    def latest(self, count: int = LATEST) -> list[Operation]:
        with self._lock:
            return [each for _, each in itertools.islice(reversed(self.recent), count)][::-1]

    def launch_at(self, stamp: float) -> Operation | None:
        """The one that was under way at this moment, if it was seen."""
        with self._lock:
            return next((each for began, each in self.recent if began <= stamp <= each.stamp), None)

    def open(self, operation: Operation, has_ended: Callable[[], bool] | None) -> None:
        """Follow the operation until it ends, and let go of the older ones that have."""
        if has_ended is None:
            return
        alike = self._open[operation.is_p2p]
        while True:
            with self._lock:
                oldest = next(iter(alike), None)
            if oldest is None or not oldest.is_finished():
                break
        with self._lock:
            operation.has_ended, alike[operation] = has_ended, None

    def discard(self, operation: Operation) -> None:
        with self._lock:
            self._open[operation.is_p2p].pop(operation, None)

    def oldest(self) -> Operation | None:
        """Of those not yet seen to end."""
        with self._lock:
            firsts = [next(iter(alike)) for alike in self._open if alike]
        return min(firsts, key=lambda each: each.began, default=None)

    def unfinished(self) -> list[Operation]:
        found = (each for each in self._all() if not each.is_finished())
        return sorted(found, key=lambda each: each.began)

    def clear(self) -> list[Any]:
        """Returns the work that it held."""
        works = [each.work for each in self._all()]
        for each in self._all():
            each.finish()
        return works

    def _all(self) -> list[Operation]:
        with self._lock:
            return [each for alike in self._open for each in alike]
