"""The interface of an adapter, and the generic one: xccl, hccl and other registered backends."""

import contextlib
import functools
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ClassVar

import attrs
import torch
import torch.distributed as dist

from pglife._os import handlers
from pglife._torch.following import graphs, recorder
from pglife._torch.following.ledger import Backlog, Ledger, Operation

EVERYONE = "all"
_SUCCESS = 0  # of torch's `WorkResult`


@attrs.frozen
class Fault:
    """Why a backend's queued work cannot be trusted."""

    timed_out: bool
    op: str


class Adapter:
    """Uses only ``torch.accelerator`` and ``ProcessGroup``, and leaves any watchdog as it is."""

    interface_variable: ClassVar[str] = ""  # the one with which users choose a network interface
    default_timeout: ClassVar[timedelta] = dist.constants.default_pg_timeout
    connects_when_made: ClassVar[bool] = False  # else at its first operation
    least_to_connect: ClassVar[timedelta] = timedelta()  # a shorter timeout is set only afterwards
    has_watchdog: ClassVar[bool] = False  # whose timeouts `fault` reports
    refuses_sharing: ClassVar[bool] = False  # it cannot run two ranks on one device
    serves_one_device: ClassVar[bool] = False  # a group refuses tensors on any other
    takes_any_store: ClassVar[bool] = False  # else its threads need one that needs no GIL
    shows_all_work: ClassVar[bool] = True  # a hook sees when each of its operations ends
    sequence_counts_p2p: ClassVar[bool | None] = None  # None where that is not known
    batches_by_thread: ClassVar[bool] = True  # an open batch takes in all the thread's later calls

    def __init__(self, name: str, device_type: str | None) -> None:
        """``device_type`` is that of the accelerator on which its calls enqueue, if any."""
        self.name, self.device_type = name, device_type
        self._gives_results = True

    @property
    def title(self) -> str:
        return self.name

    def is_available(self) -> bool:
        # torch takes the ranks of an MPI group from the MPI runtime, so it cannot be a stage's.
        if self.name in ("mpi", "undefined") or not dist.is_backend_available(self.name):
            return False
        return self.device_type is None or self.device_count() > 0

    # Bind the device

    def device_count(self) -> int:
        module = getattr(torch, self.device_type or "", None)
        return int(module.device_count()) if module and module.is_available() else 0

    def identities(self) -> list[str]:
        """One for each visible device: its UUID, since a launcher may show each rank one as 0."""
        module, count = getattr(torch, self.device_type or ""), self.device_count()
        with contextlib.suppress(AttributeError):
            return [str(module.get_device_properties(index).uuid) for index in range(count)]
        host = socket.gethostname()
        return [f"{host}-{index if count > 1 else os.getpid()}" for index in range(count)]

    def bind(self, device: torch.device) -> None:
        """For this thread."""
        torch.accelerator.set_device_index(device)

    # Create

    def environment(self, interface: str | None) -> dict[str, str]:
        """The variables under which its constructor must run."""
        return {}

    def waits_when_made(self) -> bool:
        """Whether torch by itself makes the ranks of a new group wait for each other."""
        return self.connects_when_made

    def descriptors(self, size: int) -> int:
        """How many a group of this size is sure to need."""
        return 0

    def connect(self, backend: Any, device: torch.device) -> None:
        """Do now what the first collective would. Blocks until every rank has, and for good."""
        backend.allreduce([torch.zeros(1, device=device)]).wait()

    def connections_for(self, operation: Operation, batched: bool) -> tuple[object, ...]:
        """Names the connections that an operation makes, if it is the first to need them.

        It then blocks the host until its peers have come. ``EVERYONE`` is the whole group's.
        """
        return (operation.peer if operation.is_p2p and not batched else EVERYONE,)

    def communicator_for(self, operation: Operation | None) -> tuple[int, ...] | None:
        """The group's ranks that make a communicator for an operation, if it is the first.

        Empty for all of them. No abort can end that wait. ``operation`` is None for a batch.
        """
        return None

    # List pending work

    def follow(self, operation: Operation, work: Any) -> Callable[[], bool] | None:
        """What tells, on any thread, that an operation just launched has ended."""
        if self.device_type is None:
            return None
        if work is None:
            return self.stream_reaches_here()
        if self._gives_results and not operation.ledger.waits_block:  # a watchdog sets the result
            try:
                # Unlike the work, this holds no tensors and asks the device nothing.
                return functools.partial(_has_succeeded, work.get_future_result())
            except RuntimeError:
                self._gives_results = False
        operation.work = work
        return functools.partial(graphs.unless_capturing, work.is_completed, False)

    def awaited(self, operation: Operation) -> None:
        """``Work.wait`` has returned, which on a device means only that the stream waits."""
        if operation.work is not None:  # which would keep its tensors
            operation.has_ended, operation.work = self.stream_reaches_here(), None

    def stream_reaches_here(self) -> Callable[[], bool]:
        event = torch.accelerator.current_stream().record_event()
        return functools.partial(graphs.unless_capturing, event.query, False)

    def is_capturing(self) -> bool:
        ask = getattr(getattr(torch, self.device_type or ""), "is_current_stream_capturing", None)
        return bool(ask and ask())

    def sequence(self, backend: Any) -> int | None:
        """A count that moves with each collective, those that C++ launches too."""
        try:
            return int(backend._get_sequence_number_for_group())
        except (AttributeError, RuntimeError):
            return None

    def backlog(self, backend: Any, ledger: Ledger, reading: recorder.Reading) -> Backlog:
        seen = ledger.unfinished()
        if ledger.is_complete:
            return Backlog(seen, ledger.count, ledger.latest())
        if self._is_unused(backend, ledger):
            return Backlog(seen, 0)
        dump = functools.partial(self.dump, backend)
        if backend is None or not (recorded := reading.backlog(self.name, dump, ledger)):
            return Backlog(seen, None)
        transfers = [each for each in seen if each.is_p2p]
        return attrs.evolve(recorded, unfinished=recorded.unfinished + transfers)

    def _is_unused(self, backend: Any, ledger: Ledger) -> bool:
        return ledger.count == 0 and self.sequence(backend) == ledger.uncounted

    def dump(self, backend: Any, only_active: bool) -> bytes | None:
        return recorder.dump_of(backend.name(), only_active)

    def fault(self, backend: Any, ledger: Ledger, timeout: Callable[[], float]) -> Fault | None:
        """Quick enough to ask before each operation."""
        oldest = ledger.oldest()
        if oldest and time.monotonic() - oldest.began > timeout() and not graphs.is_capturing():
            return None if oldest.is_finished() else Fault(timed_out=True, op=oldest.describe())
        return None

    @handlers.deferring
    def timeout(self, backend: Any) -> float | None:
        """The backend's own, which the user may have changed since it was made."""
        with contextlib.suppress(AttributeError, RuntimeError):
            return float(backend.options._timeout.total_seconds())
        return None

    # Drain, abort and shut down

    @staticmethod
    def drain(device: torch.device) -> None:
        torch.accelerator.synchronize(device)

    def native_synchronize(self, device: torch.device) -> list[tuple[Any, ...]]:
        """The C calls that wait for the device, each with its arguments. Empty if unknown."""
        return []

    def waits_block(self) -> bool:
        """Whether the user has asked for ``Work.wait`` to block the host until the work ends."""
        return False

    def kills_at_an_error(self) -> bool:
        """Whether plain torch ends the process when the work of such a group fails."""
        return False

    def interrupt_calls(self, backend: Any) -> bool:
        """Make the threads inside the backend return, if its abort would not. Gives whether so."""
        return False

    def abort(self, group: Any, backend: Any, device: torch.device | None) -> None:
        """End every operation. On a thread of its own, because it can hang."""
        group.abort()
        if backend is not None:
            backend.abort()  # which the wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL may not pass on
        if device is not None:  # torch's default abort does nothing, and says nothing
            with contextlib.suppress(RuntimeError):
                self.drain(device)

    def shut_down(self, shutdown: Callable[[], None], device: torch.device) -> None:
        """On a thread of its own, because a live graph that captured the group holds it."""
        self.bind(device)
        shutdown()


def _has_succeeded(result: Any) -> bool:
    """Work that has timed out or failed has a result too, but its kernel is still stuck."""
    return bool(result.done()) and result.value() == _SUCCESS
