"""The kinds of wait that a thread can be in, each as one class.

A thread that blocks leaves little behind, so that a collective stays cheap: an ``OpenCall`` in
``Traffic`` if it is in torch, a ``Waiting`` in the job if it is in pglife, or only its stack.
``classify`` turns that into one ``Wait``, which answers all that the other threads ask:

- Is the thread blocked? (``is_blocked``)
- How does a report show it? (``show``)
- Whom does it need, for certain? (``awaited``)

Only the last can prove a deadlock, so it must never name a need that the wait could end without.
A kind that is unsure returns ``Awaited()``, and the wait is then left to its timeout.

To add a kind, subclass ``Wait`` and return it from ``classify``. Set ``is_blocked`` only if it is a
wait for other ranks. A stack holds only Python frames, so a call into C, such as ``time.sleep``, is
not on it. If a stack cannot show the wait, the thread must announce it: with ``Job.waiting`` in
pglife, or ``Traffic.during`` around torch.
"""

import threading
import time
from collections.abc import Callable, Sequence
from typing import cast

import attrs

from pglife._core.job import Waiting
from pglife._diagnostics.rank_snapshot import Activity, Need
from pglife._monitor import needs
from pglife._os import stacks
from pglife._os.alarm import Alarm
from pglife._os.stacks import Stack
from pglife._timing import timing
from pglife._torch import frames
from pglife._torch.checkpoints import saves
from pglife._torch.following.lanes import Lane
from pglife._torch.following.ledger import MONITORED, Ledger, Operation, family
from pglife._torch.following.open_calls import OpenCall
from pglife._torch.following.traffic import Traffic
from pglife._torch.frames import Sync, TrainingPhase
from pglife._torch.loaders import loading

_ACTIVITIES: dict[TrainingPhase | str, Activity] = {
    TrainingPhase.BACKWARD: Activity.BACKWARD,
    TrainingPhase.BUFFER_SYNC: Activity.BUFFER_SYNC,
    TrainingPhase.FORWARD: Activity.FORWARD,
    "barrier": Activity.BARRIER,
    MONITORED: Activity.BARRIER,
    "send": Activity.P2P,
    "recv": Activity.P2P,
}


def activity_of(op: str, context: TrainingPhase) -> Activity:
    """Return the activity of a rank that waits in ``op``, during this part of training."""
    return _ACTIVITIES.get(context) or _ACTIVITIES.get(op) or Activity.WAITING


@attrs.frozen
class Shown:
    """How a report shows a wait. The fields become those of the same names in a ``Snapshot``.

    ``doing`` is the text in the report's row. Blame and advice go by ``activity``, which stays
    ``RUNNING`` unless the thread waits for other ranks. ``op`` names the operation, if any.
    """

    activity: Activity = Activity.RUNNING
    op: str = ""
    doing: str = ""


@attrs.frozen(kw_only=True)
class Outstanding:
    """The rank's unfinished work, from which a wait picks what it is waiting for."""

    # These are oldest first. Each has a number, and none is on a lane of `left_to_timeout`.
    operations: Sequence[Operation]
    launched: Operation | None  # `Wait.launching`, with its number if that is known
    left_to_timeout: Sequence[Lane]  # lanes whose timeout the script counts on
    is_set: Callable[[str], bool]  # asks the store whether a key has a value

    @property
    def on_host(self) -> list[Operation]:
        """Return the collectives that run on the host, as gloo's do."""
        return [each for each in self.operations if not (each.ledger.queued or each.is_p2p)]

    @property
    def queued(self) -> list[Operation]:
        """Return the operations that are queued on a device."""
        return [each for each in self.operations if each.ledger.queued]


@attrs.frozen(kw_only=True)
class Awaited:
    """What a wait cannot end without. With no needs, the wait is no part of a proven cycle."""

    operations: Sequence[Operation] = ()  # a report shows the rank in one of these
    needs: Sequence[Need] = ()
    needs_all: bool = False  # if False, any one of the needs may end the wait


def _any_of(operations: Sequence[Operation]) -> Awaited:
    """Describe a wait that any one of these operations may end."""
    return Awaited(operations=operations, needs=[needs.of(each) for each in operations])


def _all_of(operations: Sequence[Operation]) -> Awaited:
    """Describe a wait that cannot end before all of these operations have."""
    return attrs.evolve(_any_of(operations), needs_all=bool(operations))


class Wait:
    """What one thread was waiting for at one instant. The defaults here claim nothing."""

    # The thread seems to wait for other ranks. This starts probes and warnings, but is no proof.
    is_blocked = False
    # It is inside torch, where no exception can reach it. Only an abort can end the wait early.
    in_torch = False
    # Only its stack suggests the wait, and it may as well be computing.
    is_inferred = False
    # When the wait began. Only a wait that the thread has announced has this.
    began: float | None = None
    # The operation that it waits for, if pglife saw that launched.
    operation: Operation | None = None
    # An operation whose launch has not returned, so that its ledger has yet to count it.
    launching: Operation | None = None
    # The one lane whose abort would free the thread, if that is known.
    sole_ledger: Ledger | None = None
    # The alarm that ends the process if this call never finishes connecting.
    connecting: Alarm | None = None
    # What it needs of other ranks, if that is known without an operation.
    need: Need | None = None
    # The user's line and its source, if not those of the stack.
    place: tuple[str, str] | None = None

    def __init__(self, thread: int, stack: Stack) -> None:
        self._thread = thread
        self._stack = stack

    @property
    def is_announced(self) -> bool:
        """Return whether the thread itself has said that it waits."""
        return self.began is not None

    def show(self, context: TrainingPhase) -> Shown:
        """Return how a report shows the wait, given the part of training that the thread is in."""
        return Shown()

    def awaited(self, work: Outstanding) -> Awaited:
        """Return what the wait is certain to need of the other ranks."""
        return Awaited()

    def sync(self, seconds: float) -> Sync | None:
        """Return the wait for a device, if any, that the thread has now been in for this long."""
        instruction = stacks.instruction(self._thread)
        if instruction and stacks.seconds_in_one_call(self._thread) > seconds:
            return frames.sync_at(*instruction)
        return None

    def _awaited_by_sync(self, work: Outstanding) -> Awaited:
        """Return the queued work that the thread waits for, if it is in a lasting device sync."""
        if not work.queued:
            return Awaited()
        return _all_of(needs.of_sync(self.sync(timing.device_step), work.queued))


# Waits that only the stack shows


class OrdinaryCode(Wait):
    """The thread is in no known wait. It may still be in a device sync, such as ``.item()``."""

    def awaited(self, work: Outstanding) -> Awaited:
        return self._awaited_by_sync(work)


class OtherThreadWait(OrdinaryCode):
    """The thread is in a join, a queue or a future, while another thread is in a collective.

    That it waits for this collective is a guess, so the collective is not among its needs.
    """

    is_blocked = True
    operation: Operation

    def __init__(self, thread: int, stack: Stack, operation: Operation) -> None:
        super().__init__(thread, stack)
        self.operation = operation

    def show(self, context: TrainingPhase) -> Shown:
        op = self.operation.op
        return Shown(Activity.WAITING, op, f"{op} on another thread")


class _TorchWait(Wait):
    """The thread is inside torch. A report names the call of ``torch.distributed`` that it made."""

    is_blocked = True
    in_torch = True

    def show(self, context: TrainingPhase) -> Shown:
        operation = self.operation
        if operation and operation.is_p2p:
            return Shown(activity_of(operation.op, context), operation.op, operation.describe())
        call = frames.public_call(code for code, _ in self._stack)
        called_op = family(call) or call
        op = called_op or (operation.op if operation else "")
        doing = call or context.value or op or "a collective"
        return Shown(activity_of(called_op, context), op, doing)


class InferredWait(_TorchWait):
    """The thread is in a part of torch that waits from C++, such as a backward."""

    is_inferred = True

    def awaited(self, work: Outstanding) -> Awaited:
        return _any_of(work.on_host) if work.on_host else self._awaited_by_sync(work)


# Waits that `Traffic` has been told of


class _CallWait(_TorchWait):
    """The thread is in a call of torch that pglife has wrapped or hooked."""

    def __init__(self, thread: int, stack: Stack, call: OpenCall) -> None:
        super().__init__(thread, stack)
        self.began = call.began
        self.operation = call.operation
        self.connecting = call.connecting
        if call.operation and (call.is_launch or not call.operation.ledger.queued):
            self.sole_ledger = call.operation.ledger
        if call.is_launch:
            self.launching = call.operation


class UnprovableWait(_CallWait):
    """The call may end by itself, or it waits for work that pglife did not see launched."""


class AnyHostWorkWait(_CallWait):
    """The call waits for some collective on the host without saying which, as DTensor's do."""

    def awaited(self, work: Outstanding) -> Awaited:
        if any(lane.launches for lane in work.left_to_timeout):
            return Awaited(operations=work.on_host)  # It may be waiting on one of those lanes.
        return _any_of(work.on_host)


class _OperationWait(_CallWait):
    """The call waits for one known operation, and was itself given no timeout."""

    operation: Operation

    def awaited(self, work: Outstanding) -> Awaited:
        lane = cast(Lane, self.operation.ledger)
        if lane in work.left_to_timeout or lane.has_own_timeout(self.operation):
            return Awaited()  # The script expects the timeout, and may go on after it.
        return self._awaited_without_timeout(work)

    def _awaited_without_timeout(self, work: Outstanding) -> Awaited:
        """Return what the wait needs, given that the script does not count on its timeout."""
        raise NotImplementedError


class LaunchWait(_OperationWait):
    """The launch of an operation blocks until the other ranks launch it too."""

    def _awaited_without_timeout(self, work: Outstanding) -> Awaited:
        launched = work.launched
        if not (launched and launched.number):
            return Awaited()
        # A barrier that blocks in its launch waits for the group's earlier collectives.
        earlier = [e for e in work.queued if e.ledger is launched.ledger and not e.is_p2p]
        return _all_of(earlier if launched.op == "barrier" and earlier else [launched])


class HostCollectiveWait(_OperationWait):
    """The call waits for a collective on the host.

    That one's number may be unknown, so any unfinished collective there is taken as able to end it.
    """

    def _awaited_without_timeout(self, work: Outstanding) -> Awaited:
        return _any_of(work.on_host)


class HostP2pWait(_OperationWait):
    """The call waits for a send or a receive on the host."""

    def _awaited_without_timeout(self, work: Outstanding) -> Awaited:
        return Awaited(needs=needs.of_host_p2p(self.operation))


class MonitoredBarrierWait(_OperationWait):
    """The call is ``monitored_barrier``, which is counted apart from the collectives."""

    def _awaited_without_timeout(self, work: Outstanding) -> Awaited:
        return Awaited(needs=[needs.of(self.operation)])


class DeviceWorkWait(_OperationWait):
    """The call waits for work on a device. That only orders streams, except for a barrier."""

    def _awaited_without_timeout(self, work: Outstanding) -> Awaited:
        if self.operation.op == "barrier":
            return _all_of(needs.of_sync(Sync.STREAM, work.queued))
        return self._awaited_by_sync(work)


# Waits that the job has been told of


class PglifeWait(Wait):
    """The thread is inside pglife, for example at the end of a stage or in a lockstep step."""

    def __init__(self, thread: int, stack: Stack, waiting: Waiting) -> None:
        super().__init__(thread, stack)
        self._waiting = waiting
        self.is_blocked = waiting.need is not None
        self.began = waiting.began
        self.need = waiting.need
        self.place = waiting.place

    def show(self, context: TrainingPhase) -> Shown:
        return Shown(self._waiting.activity, doing=self._waiting.doing)

    def awaited(self, work: Outstanding) -> Awaited:
        key = self._waiting.key
        is_about_to_end = bool(key) and work.is_set(key)
        return Awaited(needs=[self.need]) if self.need and not is_about_to_end else Awaited()


class DrainWait(PglifeWait):
    """The thread is inside pglife, and waits for all the work that is queued on its device."""

    def awaited(self, work: Outstanding) -> Awaited:
        return self._awaited_by_sync(work)

    def sync(self, seconds: float) -> Sync | None:
        return Sync.DEVICE if time.monotonic() - self._waiting.began > seconds else None


class FailedCallWait(PglifeWait):
    """A call of torch has failed, and the thread waits to learn why. It is shown in that call."""

    def show(self, context: TrainingPhase) -> Shown:
        doing = self._waiting.doing
        return Shown(activity_of(doing, context), doing=doing)


def classify(
    thread: int, stack: Stack, call: OpenCall | None, waiting: Waiting | None, traffic: Traffic
) -> Wait:
    """Return the wait that the thread is in. ``call`` and ``waiting`` are what it has announced."""
    if call:
        return _kind_of(call)(thread, stack, call)
    if waiting and waiting.drains:
        return DrainWait(thread, stack, waiting)
    if waiting and waiting.failed_call:
        return FailedCallWait(thread, stack, waiting)
    if waiting:
        return PglifeWait(thread, stack, waiting)
    if stack and frames.may_be_waiting(stack[-1][0]):
        return InferredWait(thread, stack)
    if _waits_for_a_thread(stack) and (operation := _collective_of_any_thread(traffic)):
        return OtherThreadWait(thread, stack, operation)
    return OrdinaryCode(thread, stack)


def _kind_of(call: OpenCall) -> type[_CallWait]:
    operation = call.operation
    if call.is_for_any:
        return AnyHostWorkWait
    if call.is_bounded or operation is None:
        return UnprovableWait
    if call.is_launch:
        return LaunchWait
    if operation.ledger.queued:
        return DeviceWorkWait
    if operation.is_p2p:
        return HostP2pWait
    if operation.op == MONITORED:
        return MonitoredBarrierWait
    return HostCollectiveWait


def _waits_for_a_thread(stack: Stack) -> bool:
    """Return whether the stack ends in ``threading``, other than for a data loader's batch."""
    if not stack or stack[-1][0].co_filename != threading.__file__:
        return False
    return not any(loading.is_fetching(code) for code, _ in stack)


def _collective_of_any_thread(traffic: Traffic) -> Operation | None:
    """Return a collective that some thread waits for, unless that thread saves a checkpoint."""
    for thread, call in list(traffic.waits.items()):
        if thread not in saves.savers and call.operation and not call.operation.is_p2p:
            return call.operation
    return None
