"""A process group as pglife follows it, with one lane for each backend in it.

A group such as ``"cpu:gloo,cuda:nccl"`` has two backends, which count, time out and fail apart.
"""

import functools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
import torch.distributed as dist

from pglife._core import ports
from pglife._os.stacks import Stack
from pglife._text import duration
from pglife._torch import backends, ended, names, registry
from pglife._torch.adapters.base import EVERYONE, Adapter, BackendFault
from pglife._torch.following import graphs
from pglife._torch.following.ledger import Backlog, Ledger, Operation, is_p2p
from pglife._torch.following.recorder import Reading


class Lane(Ledger):
    """One backend of one group: its ledger, and the backend's own state.

    Each lane numbers its collectives by itself.
    """

    def __init__(
        self,
        adapter: Adapter,
        backend: Any,
        device: torch.device | None,
        timeout: float,
        **ledger: Any,
    ) -> None:
        super().__init__(**ledger, queued=adapter.device_type is not None)
        self.adapter = adapter
        self._device = device if self.queued else None
        self._timeout = timeout
        # Under TORCH_DISTRIBUTED_DEBUG=DETAIL, each collective first meets the other ranks.
        self.meets_first = hasattr(backend, "wrapped_pg")
        self.backend = backend.wrapped_pg if self.meets_first else backend
        self._has_sequence = adapter.sequence(self.backend) is not None
        # The communicators that the backend has made: with single peers, or with EVERYONE.
        self.connections: set[object] = {EVERYONE} if self.sequence() else set()
        self._first_sequence = self.sequence()  # An adopted group's members may differ in this.
        # Each thread's newest operation, with its Work, held so that the caller gets that object.
        self.newest: dict[int, tuple[Operation, Any]] = {}
        self.is_hooked = False  # True if torch's hooks report its launches
        self.has_routine = False  # True once its collectives may be routine launches
        self.posts_p2p = False  # True once a send or a receive has begun its launch
        self.waits_block = adapter.waits_block()
        self.is_broken = False  # It has failed, or is being aborted.
        self.is_ending = False  # An abort or a shutdown has claimed it.
        self.is_over = False  # It has been aborted or shut down.
        self.callers: set[int] = set()  # the threads that are inside a call of a device's backend
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()  # the graphs that captured it
        # This waits for two of its ranks, or for all, before a call that makes their communicator.
        self.meet: Callable[[Lane, Sequence[int], str], None] | None = None
        self.cut_by: Callable[[], Exception] | None = None  # once cut, makes the error for its use

    @property
    def device(self) -> torch.device | None:
        """Return its device. If none was given, that is unknown until the first operation.

        Without hooks, pglife does not see what C++ launches, which is all that a script with only
        DDP has. The device is then taken to be the one that holds the process's tensors.
        """
        if self._device is None and self.queued and not self.is_hooked and self.sequence():
            self._device = self.adapter.fullest_device()
        return self._device

    @device.setter
    def device(self, device: torch.device) -> None:
        self._device = device

    @property
    def timeout(self) -> float:
        """Return the backend's present timeout in seconds, or else the one it was made with."""
        return self.adapter.timeout(self.backend) or self._timeout

    def is_left_to_timeout(self, stack: Stack) -> bool:
        """Return whether the script counts on the timeout of a wait with this stack."""
        return self.counts_on_timeout(self.timeout, stack)

    def has_own_timeout(self, operation: Operation) -> bool:
        """Return whether the call was given a timeout. No hook is told that, but its work knows."""
        try:
            timeout = getattr(operation.work, "timeout", None)
        except RuntimeError:  # Some kinds of work refuse to say, such as gloo's reduce_scatter.
            timeout = None
        if callable(timeout):
            timeout = timeout()
        differs = timeout is not None and abs(timeout.total_seconds() - self.timeout) > 0.002
        return operation.has_own_timeout or differs

    def sequence(self) -> int:
        """Return the backend's own count of its operations, or 0 if it has none."""
        if not self._has_sequence:
            return 0
        return self.adapter.sequence(self.backend) or 0

    def operations(self) -> int:
        """Return a count that moves with every operation, including those that C++ launches."""
        return self.launches + self.sequence()

    def claim_end(self) -> bool:
        """Claim the right to end the backend, and return True to only one caller.

        An abort beside a shutdown would free the communicator twice.
        """
        with self._lock:
            is_first = not (self.is_ending or self.is_over)
            self.is_ending = True
        return is_first

    def next_number(self) -> int:
        """Return the number that the next collective has on every member, or 0 if unknown."""
        if self.is_hooked or not self._has_sequence:
            return self.count + 1
        counts_p2p = self.adapter.sequence_counts_p2p
        number = self.sequence() - self._first_sequence - self.skew + 1
        if counts_p2p:
            number -= self.p2p_count
        # Another thread may be halfway through the launch of a p2p operation.
        is_unsure = self.posts_p2p and (counts_p2p is None or len(self.threads) > 1)
        return 0 if is_unsure else number

    def backlog(self, reading: Reading) -> Backlog:
        """Return the lane's backlog, without what a graph or an abort has made unknowable."""
        found = self.adapter.backlog(self.backend, self, reading)
        if self.was_captured:
            unfinished = [attrs.evolve(each, number=0) for each in found.unfinished]
            found = attrs.evolve(found, unfinished=unfinished, count=None)
        is_unknown = self.queued and (self.is_over or graphs.is_capturing())
        return attrs.evolve(found, unfinished=[]) if is_unknown else found

    def fault(self) -> BackendFault | None:
        """Return the timeout or error of a device's backend, unless the lane is over or cut."""
        backend = self.backend
        if self.is_over or self.cut_by or not self.queued or backend is None:
            return None
        return self.adapter.fault(backend, self)

    def may_have_work(self, reading: Reading) -> bool:
        """Return False only if all that was launched on the device is known to have finished."""
        backend = self.backend
        if backend is None:  # The user has destroyed the group, and its ledger is gone.
            return self.is_broken
        if self.is_over:
            return False
        # The recorder also retires work that has failed, so the fault is asked for last.
        return self._has_unfinished(reading) or bool(self.adapter.fault(backend, self))

    def _has_unfinished(self, reading: Reading) -> bool:
        if self.callers or self.unfinished():
            return True
        if self.is_complete or (not self.launches and self.sequence() == self._first_sequence):
            return False
        found = self.backlog(reading)
        # The recorder never says that coalesced work has finished, nor anything of a batch's.
        is_known = found.count is not None and found.last and "coalesced" not in found.last.op
        return bool(found.unfinished) or not is_known or self.p2p_count > self.completed.total()

    def describe(self, fault: BackendFault) -> ports.Fault:
        """Return the fault as the core takes it, with an error like torch's own.

        That error is taken for a symptom, and is raised only if no cause is found.
        """
        if fault.timed_out:
            text = f"{fault.op} timed out after {round(self.timeout * 1000)} ms"
        else:
            text = "a connection failed, or a peer aborted it"
        error = dist.DistBackendError(f"{self.adapter.title} group {self.name}: {text}")
        symptom = ports.Symptom(
            doing=fault.op,
            is_p2p=is_p2p(fault.op),
            timed_out=fault.timed_out,
            seconds=self.timeout,
        )
        return ports.Fault(error, symptom)

    def raise_fault(self) -> None:
        """Raise if the lane has been cut, or if its backend has failed."""
        if self.cut_by:
            raise self.cut_by()
        if fault := self.fault():
            raise self.describe(fault).error

    def tidy(self) -> None:
        """Let go of work that has ended, and of its tensors."""
        self.let_go_of_ended()
        for thread, (operation, _) in list(self.newest.items()):
            if time.monotonic() - operation.began > 0.1:
                self.newest.pop(thread, None)

    def stuck(self, doing: str, seconds: float) -> str:
        """Return the message with which the process is ended if ``doing`` never returns."""
        return (
            f"pglife: rank {self.ranks[self.rank]} is ended, because {doing} its "
            f"{self.adapter.title} group has not returned after {duration(seconds)}."
        )


class FollowedGroup:
    """A process group and its lanes. The group lives for as long as this holds it."""

    def __init__(
        self,
        group: Any,
        backend: str,
        ranks: Sequence[int],
        key: str,
        *,
        timeout: float,
        device: torch.device | None = None,
    ) -> None:
        self.group = group
        self.key = key
        self.ranks = tuple(ranks)
        self.name = registry.name_of(group)
        new_lane = functools.partial(Lane, name=self.name, ranks=ranks, rank=group.rank())
        lanes = {
            kind: new_lane(
                adapter, names.backend_of(group, kind), device, timeout, key=f"{key}/{kind}"
            )
            for kind, adapter in backends.adapters_of(backend).items()
        }
        # A group that was split from a mixed one may have only some of its backends.
        present = {kind: lane for kind, lane in lanes.items() if lane.backend}
        self.lanes = present or lanes  # by device type
        # This is its lane if it has only one, as most groups do.
        self.only_lane = next(iter(self.lanes.values())) if len(self.lanes) == 1 else None
        self.helpers: list[Any] = []  # the gloo groups on which lanes meet first
        self.is_hooked = False
        self.is_adopted = False  # True if the user made it before the world opened
        self.is_saving = False  # True once a background save has used it
        self.made_at = ""  # the user's line that made it
        self.origin: ended.Origin | None = None  # set if its use is refused once it has ended
        self.held: object = None  # whatever must live as long as the group, such as its store
        self.before_abort: Callable[[], None] = lambda: None
        followed[id(group)] = self

    @property
    def broken(self) -> bool:
        return any(lane.is_broken for lane in self.lanes.values())

    def operations(self) -> int:
        """Return a count that moves with every operation, including those that C++ launches."""
        return sum(lane.operations() for lane in self.lanes.values())

    def lane_for(self, device: Callable[[], torch.device | None]) -> Lane:
        """Return the lane that an operation runs on.

        ``device`` returns the operation's device, which costs a little and is rarely needed.
        """
        lanes = self.lanes
        if len(lanes) > 1:
            found = device() or self.group.bound_device_id or torch.device("cpu")
            if found.type in lanes:
                return lanes[found.type]
        return next(iter(lanes.values()))

    def end(self) -> None:
        """Note that every backend has been aborted or shut down."""
        for lane in self.lanes.values():
            lane.is_over = True

    def refuse_use(self) -> None:
        """Make later calls on the group raise an error that says where it came from."""
        if self.origin:
            ended.end(self.group, self.origin)

    def release(self) -> list[object]:
        """Let go of the group, and return all that holds threads and sockets.

        The caller must drop those objects from the last to the first.
        """
        self.end()
        held = [self.held, self.group, self.helpers]
        for lane in self.lanes.values():
            held += [lane.backend, lane.clear(), lane.newest]
            lane.backend = None
            lane.newest = {}
        if followed.get(id(self.group)) is self:
            del followed[id(self.group)]
        self.group = None
        self.held = None
        self.helpers = []
        return held


# Every followed group, by the id of torch's object.
followed: weakref.WeakValueDictionary[int, FollowedGroup] = weakref.WeakValueDictionary()
