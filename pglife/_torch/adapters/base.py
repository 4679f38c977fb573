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
class BackendFault:
    """Why a backend's queued work cannot be trusted."""

    timed_out: bool
    op: str


class Adapter:
    """The adapter of a backend that pglife knows nothing about, and the base of the others.

    It uses only ``torch.accelerator`` and ``ProcessGroup``, and leaves any watchdog as it is.
    """

    interface_variable: ClassVar[str] = ""  # the variable that chooses a network interface
    default_timeout: ClassVar[timedelta] = dist.constants.default_pg_timeout
    connects_when_made: ClassVar[bool] = False  # If false, it connects at its first operation.
    least_to_connect: ClassVar[timedelta] = timedelta()  # A shorter timeout is set only afterwards.
    has_watchdog: ClassVar[bool] = False  # It has a watchdog, whose timeouts `fault` reports.
    refuses_sharing: ClassVar[bool] = False  # It cannot run two ranks on one device.
    serves_one_device: ClassVar[bool] = False  # A group refuses tensors on any other device.
    # If false, its threads need a store that works without the GIL.
    takes_any_store: ClassVar[bool] = False
    shows_all_work: ClassVar[bool] = True  # A hook sees when each of its operations ends.
    sequence_counts_p2p: ClassVar[bool | None] = None  # It is None where that is not known.
    batches_by_thread: ClassVar[bool] = True  # An open batch takes in all the thread's later calls.

    def __init__(self, name: str, device_type: str | None) -> None:
        """``device_type`` is that of the accelerator on which its calls enqueue, if any."""
        self.name = name
        self.device_type = device_type
        self.gives_results = True  # False once a Work has refused `get_future_result`

    @property
    def title(self) -> str:
        """The backend's name as messages spell it."""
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
        """Return an id for each visible device, which is its UUID where torch gives one.

        An index would not do, since a launcher may show each rank its own device as 0.
        """
        module = getattr(torch, self.device_type or "")
        count = self.device_count()
        with contextlib.suppress(AttributeError):
            return [str(module.get_device_properties(index).uuid) for index in range(count)]
        host = socket.gethostname()
        return [f"{host}-{index if count > 1 else os.getpid()}" for index in range(count)]

    def fullest_device(self) -> torch.device | None:
        """Return the device on which this process holds the most memory. This touches none."""
        module = getattr(torch, self.device_type or "")
        # Some accelerators, and some allocators, keep no statistics.
        with contextlib.suppress(AttributeError, RuntimeError):
            held = [module.memory_reserved(index) for index in range(self.device_count())]
            if any(held):
                return torch.device(self.device_type or "", held.index(max(held)))
        return None

    def bind(self, device: torch.device) -> None:
        """Make the device this thread's current one."""
        torch.accelerator.set_device_index(device)

    # Create

    def environment(self, interface: str | None) -> dict[str, str]:
        """Return the variables under which the backend's constructor must run."""
        return {}

    def waits_when_made(self) -> bool:
        """Return whether torch by itself makes the ranks of a new group wait for each other."""
        return self.connects_when_made

    def descriptors(self, size: int) -> int:
        """Return how many file descriptors a group of this size is sure to need."""
        return 0

    def threads(self) -> int:
        """Return how many threads a group is sure to need."""
        return 0

    def connect(self, backend: Any, device: torch.device) -> None:
        """Connect now, as the first collective would.

        This blocks until every rank has done so, and nothing can interrupt it.
        """
        backend.allreduce([torch.zeros(1, device=device)]).wait()

    def connections_for(self, operation: Operation, batched: bool) -> tuple[object, ...]:
        """Name the connections that an operation makes, if it is the first to need them.

        It then blocks the host until its peers have come. ``EVERYONE`` is the whole group's.
        """
        return (operation.peer if operation.is_p2p and not batched else EVERYONE,)

    def communicator_for(self, operation: Operation | None) -> tuple[int, ...] | None:
        """Return the group's ranks that make a communicator for an operation, if it is the first.

        The tuple is empty for all of them, and the result is None if none is made. No abort can end
        that wait. ``operation`` is None for a batch.
        """
        return None

    # List pending work

    def follow(self, operation: Operation, work: Any) -> Callable[[], bool] | None:
        """Return a function that tells, on any thread, whether a new operation has ended.

        Return None if there is no way to tell.
        """
        if self.device_type is None:
            return None
        if work is None:
            return self.stream_reaches_here()
        if self.gives_results and not operation.ledger.waits_block:  # A watchdog sets the result.
            try:
                # Unlike the work, this holds no tensors and asks the device nothing.
                return functools.partial(has_succeeded, work.get_future_result())
            except RuntimeError:
                self.gives_results = False
        operation.work = work
        return functools.partial(graphs.unless_capturing, work.is_completed, False)

    def awaited(self, operation: Operation) -> None:
        """Note that ``Work.wait`` has returned.

        On a device, that means only that a stream waits.
        """
        if operation.work is not None:
            operation.has_ended = self.stream_reaches_here()
            operation.work = None  # It would hold its tensors.

    def stream_reaches_here(self) -> Callable[[], bool]:
        """Return a function that tells whether the work queued so far on this stream has run."""
        event = torch.accelerator.current_stream().record_event()
        return functools.partial(graphs.unless_capturing, event.query, False)

    def is_on_default_stream(self) -> bool:
        """Return whether the current stream is the device's default one."""
        return torch.accelerator.current_stream().stream_id == 0

    def is_capturing(self) -> bool:
        """Return whether the current stream is capturing a graph."""
        ask = getattr(getattr(torch, self.device_type or ""), "is_current_stream_capturing", None)
        return bool(ask and ask())

    def sequence(self, backend: Any) -> int | None:
        """Return a count that moves with each collective, even one that C++ launches."""
        try:
            return int(backend._get_sequence_number_for_group())
        except (AttributeError, RuntimeError):
            return None

    def backlog(self, backend: Any, ledger: Ledger, reading: recorder.Reading) -> Backlog:
        """Return the unfinished work, from the ledger, or from the recorder if that is needed."""
        seen = ledger.unfinished()
        if ledger.is_complete:
            return Backlog(seen, ledger.count, ledger.latest())
        if self._is_unused(backend, ledger):
            return Backlog(seen, 0)
        if backend is None:
            return Backlog(seen, None)
        recorded = reading.backlog(self.name, functools.partial(self.dump, backend.name()), ledger)
        if not recorded:
            return Backlog(seen, None)
        p2p = [each for each in seen if each.is_p2p]
        return attrs.evolve(recorded, unfinished=recorded.unfinished + p2p)

    def _is_unused(self, backend: Any, ledger: Ledger) -> bool:
        """Return whether the group has run no collective, not even from C++."""
        return ledger.count == 0 and self.sequence(backend) == ledger.uncounted

    def dump(self, backend_name: str, only_active: bool) -> bytes | None:
        """Return the flight recorder's dump for this backend, if it has one."""
        return recorder.dump_of(backend_name, only_active)

    def fault(self, backend: Any, ledger: Ledger) -> BackendFault | None:
        """Return why the queued work has failed, if it has.

        This is quick enough for each launch.
        """
        oldest = ledger.oldest()
        is_late = oldest is not None and time.monotonic() - oldest.began > ledger.timeout
        if oldest and is_late and not graphs.is_capturing() and not oldest.is_finished():
            return BackendFault(timed_out=True, op=oldest.describe())
        return None

    @handlers.deferring
    def timeout(self, backend: Any) -> float | None:
        """Return the backend's own timeout, which the user may have changed since it was made."""
        with contextlib.suppress(AttributeError, RuntimeError):
            return float(backend.options._timeout.total_seconds())
        return None

    # Drain, abort and shut down

    @staticmethod
    def drain(device: torch.device) -> None:
        torch.accelerator.synchronize(device)

    def native_synchronize(self, device: torch.device) -> list[tuple[Any, ...]]:
        """Return the C calls that wait for the device, with their arguments, if any are known."""
        return []

    def waits_block(self) -> bool:
        """Return whether the user has asked for ``Work.wait`` to block until the work ends."""
        return False

    def kills_at_an_error(self) -> bool:
        """Return whether plain torch ends the process when the work of such a group fails."""
        return False

    def interrupt(self, backend: Any, *, may_free_itself: bool) -> bool:
        """End the backend's calls and kernels ahead of its abort, if that may not get to them.

        Return whether they have been told to end. ``may_free_itself`` says that, after an error,
        the backend may be freeing its communicator already.
        """
        return False

    def abort(self, group: Any, backend: Any, device: torch.device | None) -> None:
        """End every operation. This runs on a thread of its own, because it can hang."""
        group.abort()
        if backend is not None:
            # The wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL may not have passed the abort on.
            backend.abort()
        if device is not None:  # torch's default abort does nothing, and says nothing.
            with contextlib.suppress(RuntimeError):
                self.drain(device)

    def shut_down(self, shutdown: Callable[[], None], device: torch.device) -> None:
        """Call ``shutdown`` with the device bound.

        This runs on a thread of its own, because a live graph that captured the group holds it up.
        """
        self.bind(device)
        shutdown()


def has_succeeded(result: Any) -> bool:
    """Return whether the work's result is a success.

    Work that has timed out or failed has a result too, but its kernel is still stuck.
    """
    return result.done() and result.value() == _SUCCESS  # type: ignore[no-any-return]
