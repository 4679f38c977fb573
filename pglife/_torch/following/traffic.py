"""Follows each operation from its launch to its wait, so that another thread can see who waits.

Where torch has ``hooks``, they report the launches. Elsewhere the wrappers of
``patching/world_patches.py`` report those from Python. They also do so on an adopted group, since
torch forbids adding or removing a hook while another thread may be using it.

A launch is a call of ``Traffic.before`` and one of ``Traffic.after``, unless it is ``routine``.
These and ``Traffic.wait`` run on the user's thread during every collective, so they must be cheap.
"""

import functools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, cast

import torch

from pglife._errors import UsageError
from pglife._os.alarm import Alarm
from pglife._os.threads import on_a_thread
from pglife._torch import frames
from pglife._torch.adapters.base import EVERYONE
from pglife._torch.checkpoints import saves
from pglife._torch.following import trails
from pglife._torch.following.lanes import Lane
from pglife._torch.following.ledger import MONITORED, P2P, REPLAY, Operation
from pglife._torch.following.open_calls import OpenCall
from pglife._torch.following.routine import RoutineLaunch
from pglife._torch.following.terms import Terms

_ABORTED_GRAPH = (
    "this graph captured operations of a process group that was aborted when its stage failed, so "
    "a replay would give garbage. Capture it again in this stage."
)

DeviceFinder = Callable[[Any], torch.device | None]  # finds a device in a launch's arguments
Launch = OpenCall | RoutineLaunch


class _Sentinel:
    """An object that is only there to be followed by a weak reference."""


class _OwnThread(threading.local):
    """The kernel's id of each thread, which takes a system call to get."""

    def __init__(self) -> None:
        self.native_id = threading.get_native_id()
        # Python frees this as the thread ends, so a weak reference to it tells when that is.
        self.sentinel = _Sentinel()


class Traffic:
    """The launches and waits of all threads of this rank. Each thread writes its own entries."""

    def __init__(
        self,
        check: Callable[[], None],
        cover: Callable[[Lane], None],
        grace: float,
        explain: Callable[[RuntimeError], None] = lambda error: None,
    ) -> None:
        """``check`` raises if the stage has failed. ``cover`` is told of launches on a device."""
        self.waits: dict[int, OpenCall] = {}  # by thread
        # By thread, every launch on a device. Those that need the other ranks are waits too.
        self.launches: dict[int, Launch] = {}
        self._cover = cover
        # These are the living threads that have launched or awaited work, by the kernel's id. Each
        # has the weak reference that removes it as it ends, since a later thread may get its id.
        self.communicators: dict[int, object] = {}
        # This is given the error of a wait, and may raise a better one.
        self.explain = explain
        self.compare: Callable[[Lane, Operation], None] | None = None  # raises to stop a launch
        self.waited: Callable[[str, float, float], None] | None = None  # for the timeline
        self.given: dict[int, Terms] = {}  # by thread, what Python knows and a hook is not told
        self._check = check
        self._own = _OwnThread()
        # This Work is of a call without `async_op`, on a device. Its caller is about to wait for
        # it, which makes a stream wait and never the host, so that wait need not be followed.
        self._about_to_be_awaited: Any = None
        self._main_thread = threading.main_thread().ident
        self._grace = grace
        # By the id of a Work: its lane, its operations, and the weak reference that removes it.
        # A WeakKeyDictionary's callback is Python, and swallows what a signal handler raises in it.
        self._works: dict[int, tuple[Lane, list[Operation], object]] = {}

    def begin_routine(self, launch: RoutineLaunch) -> bool:
        """Announce a routine launch, or return False if it needs more care after all."""
        lane, thread = launch.lane, launch.thread
        if (
            self.given
            or self.compare
            or saves.savers
            or lane.batch is not None
            or lane.cut_by
            or thread in self.launches
            or thread in self.waits
            or lane.threads.get(thread) != self._own.native_id
            or lane.fault()
        ):
            return False
        self._check()
        self._cover(lane)
        self.launches[thread] = launch
        lane.callers.add(thread)
        # An abort that has not seen this launch must be able to count on its not happening.
        return not lane.is_broken

    def end_routine(self, launch: RoutineLaunch, work: Any) -> None:
        """Enter a routine launch that has returned in its ledger."""
        lane = launch.lane
        is_default = lane.adapter.is_on_default_stream()
        # No graph can be captured on the default stream.
        if (not is_default and lane.adapter.is_capturing()) or (work is None and lane.is_complete):
            self.after(lane, launch.operation, work, launch.is_async, is_held=False)
            return
        try:
            launch.returned = time.time()
            if is_default and not launch.is_async:
                launch.awaited = True
                lane.awaited_until = launch.returned
            if work is not None:
                launch.result = work.get_future_result()
                if launch.trail and frames.is_c10d(launch.trail[0]):
                    self._about_to_be_awaited = work
            lane.note(launch)
        finally:
            # This comes last, so that an abort sees the launch or its work.
            self.launches.pop(launch.thread, None)
            lane.callers.discard(launch.thread)
        if lane.is_broken:  # An abort may have ended the call with no error.
            self.check(lane)

    def before(
        self,
        lane: Lane,
        operation: Operation,
        is_async: bool,
        device_in: DeviceFinder,
        arguments: Any,
        caller: FrameType | None = None,
    ) -> None:
        """Note a launch that is about to begin. Raise to refuse it.

        ``device_in(arguments)`` gives the operation's device, which is rarely needed.
        """
        thread = operation.thread
        if thread in self.launches or thread in self.waits:
            self.end_launch(thread)
        is_alone = lane.batch is None
        if is_alone:  # An exception would leave a batch open.
            self.check(lane)
        lane.threads[thread] = self._note_communicator()
        is_p2p = operation.op in P2P
        if is_p2p:
            lane.posts_p2p = True
        # The thread will be somewhere else by the time that it blocks, or nobody looks at it.
        if lane.queued or len(lane.threads) > 1 or thread != self._main_thread:
            operation.trail = trails.take(caller or sys._getframe())
        if not is_alone:
            return
        if self.compare and not is_p2p:
            self.compare(lane, operation)
        may_connect = is_p2p or EVERYONE not in lane.connections
        if may_connect and lane.meet:
            self.await_peers(lane, operation)
        if lane.queued or (lane.meets_first and not is_p2p):
            alarm = None
            if may_connect and lane.queued:
                alarm = self._time_connecting(lane, operation, lambda: device_in(arguments))
            self._begin_launch(lane, operation, is_async, alarm, caller)
        # An abort that has not seen this launch must be able to count on its not happening.
        if lane.is_broken and lane.queued:
            self.end_launch(thread)
            self.check(lane)

    def check(self, lane: Lane | None) -> None:
        """Raise if the stage or the lane has failed. A thread that is saving ignores the stage."""
        if not saves.savers or threading.get_ident() not in saves.savers:
            self._check()
        if lane is not None and (lane.queued or lane.cut_by):
            lane.raise_fault()

    def await_peers(self, lane: Lane, operation: Operation | None) -> None:
        """Wait for the ranks of a communicator that the next call would make.

        A failure can end this wait, but not the backend's own. ``operation`` is None as a batch
        begins.
        """
        ranks = lane.adapter.communicator_for(operation)
        if ranks is None or lane.meet is None:
            return
        if ranks and operation:
            is_made = operation.peer in lane.connections
        else:
            is_made = EVERYONE in lane.connections or lane.sequence() > 0
        if is_made:
            return
        thread = threading.get_ident()
        if operation:
            self.waits[thread] = OpenCall(operation.began, operation, is_launch=True)
        try:
            lane.meet(lane, ranks, operation.describe() if operation else "a batch of transfers")
        finally:
            self.waits.pop(thread, None)

    def _time_connecting(
        self, lane: Lane, operation: Operation, device: Callable[[], torch.device | None]
    ) -> Alarm | None:
        """Start an alarm if a launch on a device has to connect, which nothing else could end."""
        if not _must_connect(lane, operation):
            return None
        if (found := device()) and found.index is not None:
            lane.device = found
        seconds = lane.timeout + self._grace
        return Alarm(seconds, lane.stuck("connecting", seconds))

    def _begin_launch(
        self,
        lane: Lane,
        operation: Operation,
        is_async: bool,
        connecting: Alarm | None,
        caller: FrameType | None,
    ) -> None:
        """Announce a launch that is on a device, or that may block."""
        thread = operation.thread
        blocks = lane.meets_first and not operation.is_p2p
        if lane.queued:
            blocks = blocks or (operation.op == "barrier" and not is_async)
            self._cover(lane)
        instruction = (caller.f_code, caller.f_lasti) if caller else None
        launch = OpenCall(time.monotonic(), operation, True, connecting, instruction)
        if lane.queued:
            self.launches[thread] = launch
            lane.callers.add(thread)
        if connecting or blocks:
            self.waits[thread] = launch

    def end_launch(self, thread: int, only: Launch | None = None) -> None:
        """Forget the thread's launch, if it has one. With ``only``, forget no later launch."""
        launch = only or self.launches.get(thread) or self.waits.get(thread)
        if not (launch and launch.is_launch):
            return
        if self.waits.get(thread) is launch:
            self.waits.pop(thread, None)
        if self.launches.get(thread) is launch and launch.operation:
            self.launches.pop(thread, None)
            cast(Lane, launch.operation.ledger).callers.discard(thread)
        if launch.connecting:
            launch.connecting.cancel()

    def end_launches(self) -> None:
        for thread in [*self.waits, *self.launches]:
            self.end_launch(thread)

    def after(
        self, lane: Lane, operation: Operation, work: Any, is_async: bool, is_held: bool = True
    ) -> None:
        """Number an operation whose launch has returned, and follow its work.

        ``is_held`` says that this very ``work`` object reaches a caller, who may wait for it.
        """
        thread = operation.thread
        launch = self.waits.get(thread)
        if launch and launch.is_launch:
            del self.waits[thread]  # Otherwise a snapshot would count the operation twice.
        lane.number(operation)
        if lane.batch is not None:
            lane.batch.append(operation)
            return
        if not lane.queued:
            lane.open(operation, lane.adapter.follow(operation, work))
            self._remember(work, lane, [operation])
            return
        try:
            is_default = lane.adapter.is_on_default_stream()
            # No graph can be captured on the default stream.
            if not is_default and lane.adapter.is_capturing():
                lane.was_captured = True  # Its work runs at each replay, and is never seen to end.
            else:
                lane.open(operation, lane.adapter.follow(operation, work))
                if is_held or operation.work is not None:
                    self._remember(work, lane, [operation])
        finally:
            # This comes last, so that an abort sees the launch or its work.
            ended = self.launches.pop(thread, None)
            lane.callers.discard(thread)
            if ended and ended.connecting:
                ended.connecting.cancel()
        if operation.op in P2P or EVERYONE not in lane.connections:
            lane.connections.update(lane.adapter.connections_for(operation, False))
        if is_default and not is_async:
            _mark_awaited(lane, operation)
        if lane.is_broken:  # An abort may have ended the call with no error.
            self.check(lane)

    def replay(self, lanes: Sequence[Lane], replay: Callable[[], Any]) -> Any:
        """Run a graph that has captured operations of these lanes."""
        thread = threading.get_ident()
        try:
            for lane in lanes:
                lane.callers.add(thread)
                if lane.is_broken or lane.fault():
                    lane.callers.discard(thread)
                    self.check(lane)
                    raise UsageError(_ABORTED_GRAPH)
                self._cover(lane)
            result = replay()
            for lane in (each for each in lanes if not each.is_over):
                trail = trails.take(sys._getframe())
                operation = Operation(ledger=lane, op=REPLAY, thread=thread, trail=trail)
                lane.has_replays = True
                lane.open(operation, lane.adapter.stream_reaches_here())
                _note_awaited(lane, operation)
        finally:
            for lane in lanes:
                lane.callers.discard(thread)
        return result

    def _raise_if_aborted(self, lane: Lane) -> None:
        """Check the lane after a call on a device, which an abort may have ended with no error."""
        if lane.is_broken:
            self.check(lane)

    def end_batch(self, lane: Lane, end: Callable[[], Any]) -> Any:
        """Launch a coalesced batch by calling ``end``. Its one Work stands for each operation."""
        batch = lane.batch or []
        try:
            if batch:
                first = next((each for each in batch if _must_connect(lane, each)), batch[0])
                alarm = self._time_connecting(lane, first, lambda: None) if lane.queued else None
                self._begin_launch(lane, first, True, alarm, None)
            work = end()
            lane.batch = None
            for operation in batch:
                lane.connections.update(lane.adapter.connections_for(operation, True))
            if batch:
                self._follow_batch(lane, batch, work)
        finally:
            lane.batch = None
            self.end_launch(threading.get_ident())
        if lane.queued:
            self._raise_if_aborted(lane)
        return work

    def _follow_batch(self, lane: Lane, operations: list[Operation], work: Any) -> None:
        """Enter the operations as unfinished, and remember that this Work stands for them."""
        if lane.queued and lane.adapter.is_capturing():
            lane.was_captured = True  # Its work runs at each replay, and is never seen to end.
            return
        for operation in operations:
            lane.open(operation, lane.adapter.follow(operation, work))
        self._remember(work, lane, operations)

    def _remember(self, work: Any, lane: Lane, operations: list[Operation]) -> None:
        """Note which operations a Work stands for, for as long as that object lives."""
        if work is not None:
            forget = weakref.ref(work, functools.partial(self._works.pop, id(work)))
            self._works[id(work)] = lane, operations, forget

    def monitored_barrier(self, lane: Lane, call: Callable[[], Any], is_bounded: bool) -> Any:
        """Run a ``monitored_barrier``, which sends and receives from C++ where no hook sees it."""
        self.check(lane)
        lane.monitored += 1
        lane.before_monitored = before = lane.sequence()
        operation = Operation(ledger=lane, op=MONITORED, number=lane.monitored)
        try:
            return self.during(OpenCall(operation.began, operation, is_bounded=is_bounded), call)
        except RuntimeError:
            _note_failed(lane, operation)
            raise
        finally:
            lane.skew = lane.skew + lane.sequence() - before
            lane.before_monitored = None

    def during(self, wait: OpenCall, call: Callable[..., Any], *args: Any) -> Any:
        """Run ``call``, and let other threads see meanwhile that this one is in that wait."""
        thread = threading.get_ident()
        if thread in self.launches or thread in self.waits:
            self.end_launch(thread)
        self._note_communicator()
        self.waits[thread] = wait
        try:
            return call(*args)
        finally:
            self.waits.pop(thread, None)
            if self.waited and thread == self._main_thread:
                doing = wait.operation.describe() if wait.operation else "a collective"
                self.waited(doing, wait.began, time.monotonic())

    def _note_communicator(self) -> int:
        """Note that this thread communicates, and return the kernel's id of it."""
        native_id = self._own.native_id
        if native_id not in self.communicators:
            forget = functools.partial(self.communicators.pop, native_id)
            self.communicators[native_id] = weakref.ref(self._own.sentinel, forget)
        return native_id

    def operations_of(self, work: Any) -> list[Operation]:
        """Return the operations that a Work stands for, or none if its launch was not seen."""
        return self._works.get(id(work), (None, []))[1]

    def wait_for_any(self, call: Callable[[], Any]) -> Any:
        """Run a call that waits for some work on the host, where it is not known which."""
        try:
            return self.during(OpenCall(time.monotonic(), None, is_for_any=True), call)
        except RuntimeError as error:
            self.explain(error)
            raise

    def wait_for(self, operations: Sequence[Operation], call: Callable[[], Any]) -> Any:
        """Run the wait of a future, which cannot be done before these operations have all ended."""
        first = next((each for each in operations if each.has_ended), operations[0])
        lane = cast(Lane, first.ledger)
        if lane.cut_by:
            raise lane.cut_by()
        try:
            result = self.during(OpenCall(time.monotonic(), first), call)
        except RuntimeError as error:
            if frames.is_transport_error(error):  # A callback's own error does not break the lane.
                _note_failed(lane, first)
                self.explain(error)
            raise
        for each in operations:
            if each.ledger.queued:
                _note_awaited(cast(Lane, each.ledger), each)
        if lane.queued:
            self._raise_if_aborted(lane)
        return result

    def wait(self, wait: Callable[..., Any], work: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run ``Work.wait``, whose original is ``wait``."""
        if work is self._about_to_be_awaited:
            self._about_to_be_awaited = None
            return wait(work, *args, **kwargs)
        is_bounded = False
        if args or kwargs:
            is_bounded = bool(args[0] if args else kwargs.get("timeout"))
            wait = functools.partial(_call_with, wait, args, kwargs)
        known = self._works.get(id(work))
        if known is None:
            return self.during(OpenCall(time.monotonic(), None), wait, work)
        lane, operations, _ = known
        first = operations[0]
        if lane.cut_by:
            raise lane.cut_by()
        thread = threading.get_ident()
        call = OpenCall(time.monotonic(), first)
        call.is_bounded = is_bounded
        try:
            if lane.queued:
                if first.op == "barrier":  # This wait blocks the host.
                    lane.awaited_until = max(lane.awaited_until, first.stamp)
                lane.callers.add(thread)
            if first.op == "recv" and first.peer is None and not lane.queued:
                # It is on no connection, so closing them all does not end it.
                receive = functools.partial(wait, work)
                result = self.during(call, on_a_thread, "recv", receive, self._check)
            else:
                result = self.during(call, wait, work)
        except RuntimeError as error:
            # Only a collective survives a wait that timed out; any other error closes the group.
            if first.is_p2p or lane.queued or work.is_completed():
                _note_failed(lane, first)
            self.explain(error)
            raise
        finally:
            lane.callers.discard(thread)
        if self._works.pop(id(work), None):
            lane.newest.pop(thread, None)
            for operation in operations:
                lane.adapter.awaited(operation)
                if lane.queued:
                    _note_awaited(lane, operation)
                if operation.op in P2P:
                    lane.completed[operation.counter()] += 1
        if lane.queued:
            self._raise_if_aborted(lane)
        return result


def _call_with(wait: Callable[..., Any], args: Any, kwargs: Any, work: Any) -> Any:
    return wait(work, *args, **kwargs)


def _must_connect(lane: Lane, operation: Operation) -> bool:
    """Return whether the backend has yet to make a communicator for this operation."""
    needed = lane.adapter.connections_for(operation, lane.batch is not None)
    return not lane.connections.issuperset(needed)


def _note_failed(lane: Lane, operation: Operation) -> None:
    operation.trail = operation.trail or trails.take(sys._getframe())
    lane.is_broken = True
    lane.failed_in = operation


def _note_awaited(lane: Lane, operation: Operation) -> None:
    """Note that the device's default stream now waits for the operation, if it is current."""
    if lane.adapter.is_on_default_stream():
        _mark_awaited(lane, operation)


def _mark_awaited(lane: Lane, operation: Operation) -> None:
    operation.awaited = True
    if operation.stamp > lane.awaited_until and operation.op not in P2P:
        lane.awaited_until = operation.stamp
