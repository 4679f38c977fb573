"""Follows each operation from its launch to its wait, so that another thread can see who waits.

Where torch has pre and post hooks, they report the launches, those from C++ too. Elsewhere
the wrappers of ``patching/world_patches.py`` report those from Python. They also do so on an
adopted group, since torch forbids adding or removing a hook while another thread may be using it.

Either way, a launch is a call of ``Traffic.before`` and one of ``Traffic.after``. These and
``Traffic.wait`` run on the user's thread during every collective, so they must stay cheap.
"""

import functools
import itertools
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist

from pglife._diagnostics.places import PGLIFE
from pglife._errors import UsageError
from pglife._os.alarm import Alarm
from pglife._os.threads import on_a_thread
from pglife._torch import frames
from pglife._torch.adapters.base import EVERYONE
from pglife._torch.checkpoints import saves
from pglife._torch.compiler import untraced
from pglife._torch.following import terms
from pglife._torch.following.lanes import FollowedGroup, Lane
from pglife._torch.following.ledger import MONITORED, REPLAY, Ledger, Operation, family
from pglife._torch.following.terms import Terms
from pglife._torch.names import c10d

_DEEPEST = 32  # frames of a launch's stack
_HOOK = 0x7067_6C66  # The id of pglife's hooks. Hooks run in the order of their ids.
_ABORTED_GRAPH = (
    "this graph captured operations of a process group that was aborted when its stage failed, so "
    "a replay would give garbage. Capture it again in this stage."
)

Device = Callable[[], torch.device | None]  # finds an operation's device, if that is needed
# By thread, the launch between its two hooks, and whether its Work must be held for the caller.
_Launching = dict[int, tuple[Lane, Operation, bool]]


class OpenCall(NamedTuple):
    """A call in which a thread may block: a wait for work, or a launch.

    This holds only what the thread can note at no cost. ``_monitor/waits.py`` interprets it.
    """

    began: float
    operation: Operation | None  # None if pglife did not see it launched
    is_bounded: bool = False  # True if it may end by itself, as by a timeout of the caller's
    is_for_any: bool = False  # True if it waits for work on the host, without saying which
    is_launch: bool = False
    connecting: Alarm | None = None  # ends the process if the backend never connects
    # No hook says that a launch has raised, so it is under way only while its caller is here.
    caller: tuple[CodeType, int] | None = None


def unhook_all() -> None:
    """Remove pglife's hooks from every group, as the process exits.

    torch frees a group that nobody destroyed after Python has ended, when a hook would crash.
    """
    if not has_hooks():
        return
    for group in list(c10d._world.pg_map):
        if isinstance(group, dist.ProcessGroup):
            cast(Any, group).unregister_pre_hook(_HOOK)
            cast(Any, group).unregister_post_hook(_HOOK)


def has_hooks() -> bool:
    """Return whether this release of torch can call hooks around each launch."""
    names = (f"{un}register_{when}_hook" for un in ("", "un") for when in ("pre", "post"))
    return all(hasattr(dist.ProcessGroup, name) for name in names)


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
        self.launches: dict[int, OpenCall] = {}
        self._cover = cover
        # Threads that have launched or awaited work, by the kernel's id: an ident is soon reused.
        self.communicators: set[int] = set()
        # This is given the error of a wait, and may raise a better one.
        self.explain = explain
        self.compare: Callable[[Lane, Operation], None] | None = None  # raises to stop a launch
        self.waited: Callable[[str, float, float], None] | None = None  # for the timeline
        self.given: dict[int, Terms] = {}  # by thread, what Python knows and a hook is not told
        self._check = check
        self._grace = grace
        # By the id of a Work: its lane, its operations, and the weak reference that removes it.
        # A WeakKeyDictionary's callback is Python, and swallows what a signal handler raises in it.
        self._works: dict[int, tuple[Lane, list[Operation], object]] = {}

    def hook(self, group: FollowedGroup) -> None:
        """Have torch report each launch on this group."""
        # The group holds the hooks in C++, where no collector would find a cycle.
        launching: _Launching = {}
        group.group.register_pre_hook(
            _HOOK, functools.partial(self._pre_hook, weakref.ref(group), launching)
        )
        group.group.register_post_hook(_HOOK, functools.partial(self._post_hook, launching))
        group.is_hooked = True
        for lane in group.lanes.values():
            lane.is_hooked = True
            lane.is_complete = lane.adapter.shows_all_work

    @untraced
    def _pre_hook(
        self, held: "weakref.ref[FollowedGroup]", launching: _Launching, args: Any
    ) -> None:
        thread = threading.get_ident()
        launching.pop(thread, None)
        group = held()
        if group is None or group.group is None:
            return
        op = family(args.name.name)
        if not op:
            return
        device = functools.partial(_device_of, args)
        caller = frames.past_relay(sys._getframe().f_back)
        lane = group.lane_for(device)
        peer = args.root if op in ("send", "recv") and args.root >= 0 else None
        given = self.given.pop(thread, None)
        found = given or terms.of_hook(op, args)
        operation = self.before(lane, op, peer, found, args.async_op, device, caller)
        operation.in_backward = caller is None or frames.runs_backward(caller.f_code)
        is_returned = given or operation.is_p2p or (caller and frames.is_c10d(caller.f_code))
        # NCCL2 blocks in the wait that follows such a call, even one without async_op.
        is_awaited = lane.queued and (op == "barrier" or (lane.waits_block and is_returned))
        launching[thread] = lane, operation, bool(is_awaited or (args.async_op and is_returned))

    @untraced
    def _post_hook(self, launching: _Launching, args: Any) -> None:
        thread = threading.get_ident()
        found = launching.pop(thread, None)
        if not found:
            return
        lane, operation, is_returned = found
        work = args.work
        self.after(lane, operation, work, args.async_op)
        if is_returned:  # While this object lives, the caller gets the same one.
            lane.newest[thread] = operation, work
        if lane.queued and operation.op == "broadcast" and _rebuilds_buckets(operation):
            # DDP reads this result in C++ next, and would allocate by a count that is garbage.
            work.wait()
            torch.accelerator.current_stream().synchronize()

    def before(
        self,
        lane: Lane,
        op: str,
        peer: int | None,
        given: Terms,
        is_async: bool,
        device: Device,
        caller: FrameType | None = None,
    ) -> Operation:
        """Note a launch that is about to begin, and return its operation. Raise to refuse it."""
        thread = threading.get_ident()
        self.end_launch(thread)
        if lane.batch is None:  # An exception would leave the batch open.
            self.check(lane)
        native_id = threading.get_native_id()
        self.communicators.add(native_id)
        operation = Operation(ledger=lane, op=op, peer=peer, terms=given, thread=thread)
        lane.threads[thread] = native_id
        lane.posts_p2p |= operation.is_p2p
        # The thread will be somewhere else by the time that it blocks, or nobody looks at it.
        if lane.queued or len(lane.threads) > 1 or thread != threading.main_thread().ident:
            operation.stack = _stack()
        if lane.batch is None:
            if self.compare and not operation.is_p2p:
                self.compare(lane, operation)
            if lane.meet:
                self.await_peers(lane, operation)
            self._begin_launch(lane, operation, is_async, device, caller)
            # An abort that has not seen this launch must be able to count on its not happening.
            if lane.queued and lane.is_broken:
                self.end_launch(thread)
                self.check(lane)
        return operation

    def check(self, lane: Lane | None) -> None:
        """Raise if the stage or the lane has failed. A thread that is saving ignores the stage."""
        if threading.get_ident() not in saves.savers:
            self._check()
        if lane is not None:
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

    def _begin_launch(
        self,
        lane: Lane,
        operation: Operation,
        is_async: bool,
        device: Device,
        caller: FrameType | None,
    ) -> None:
        """Announce a launch that is on a device or may block, and time it if it must connect."""
        blocks = lane.meets_first and not operation.is_p2p
        if not (blocks or lane.queued):
            return
        thread = threading.get_ident()
        alarm = None
        if lane.queued:
            blocks = blocks or (operation.op == "barrier" and not is_async)
            if _must_connect(lane, operation):
                if (found := device()) and found.index is not None:
                    lane.device = found
                seconds = lane.timeout + self._grace
                alarm = Alarm(seconds, lane.stuck("connecting", seconds))
            self._cover(lane)
        place = caller and (caller.f_code, caller.f_lineno)
        launch = OpenCall(
            time.monotonic(), operation, is_launch=True, connecting=alarm, caller=place
        )
        if lane.queued:
            self.launches[thread] = launch
            lane.callers.add(thread)
        if alarm or blocks:
            self.waits[thread] = launch

    def end_launch(self, thread: int, only: OpenCall | None = None) -> None:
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

    def after(self, lane: Lane, operation: Operation, work: Any, is_async: bool) -> None:
        """Number an operation whose launch has returned, and follow its work."""
        thread = threading.get_ident()
        call = self.waits.get(thread)
        if call and call.is_launch:
            del self.waits[thread]  # Otherwise a snapshot would count the operation twice.
        lane.number(operation)
        if lane.batch is not None:
            lane.batch.append(operation)
            return
        try:
            self._follow(lane, [operation], work)
        finally:
            # This comes last, so that an abort sees the launch or its work.
            self.end_launch(thread)
        if lane.queued:
            lane.connections.update(lane.adapter.connections_for(operation, False))
            if not is_async:
                _note_awaited(lane, operation)
            self._raise_if_aborted(lane)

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
                operation = Operation(ledger=lane, op=REPLAY, thread=thread, stack=_stack())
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
                self._begin_launch(lane, first, True, lambda: None, None)
            work = end()
            lane.batch = None
            for operation in batch:
                lane.connections.update(lane.adapter.connections_for(operation, True))
            if batch:
                self._follow(lane, batch, work)
        finally:
            lane.batch = None
            self.end_launch(threading.get_ident())
        if lane.queued:
            self._raise_if_aborted(lane)
        return work

    def _follow(self, lane: Lane, operations: list[Operation], work: Any) -> None:
        """Enter the operations as unfinished, and remember that this Work stands for them."""
        if lane.queued and lane.adapter.is_capturing():
            lane.was_captured = True  # Its work runs at each replay, and is never seen to end.
            return
        for operation in operations:
            lane.open(operation, lane.adapter.follow(operation, work))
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
            return self.during(OpenCall(operation.began, operation, is_bounded), call)
        except RuntimeError:
            _note_failed(lane, operation)
            raise
        finally:
            lane.skew = lane.skew + lane.sequence() - before
            lane.before_monitored = None

    def during(self, wait: OpenCall, call: Callable[[], Any]) -> Any:
        """Run ``call``, and let other threads see meanwhile that this one is in that wait."""
        thread = threading.get_ident()
        self.end_launch(thread)
        self.communicators.add(threading.get_native_id())
        self.waits[thread] = wait
        try:
            return call()
        finally:
            self.waits.pop(thread, None)
            if self.waited and thread == threading.main_thread().ident:
                doing = wait.operation.describe() if wait.operation else "a collective"
                self.waited(doing, wait.began, time.monotonic())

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
                _note_awaited(each.ledger, each)
        if lane.queued:
            self._raise_if_aborted(lane)
        return result

    def wait(self, wait: Callable[..., Any], work: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run ``Work.wait``, whose original is ``wait``."""
        lane, operations, _ = self._works.get(id(work)) or (None, [], None)
        first = operations[0] if operations else None
        if lane and lane.cut_by:
            raise lane.cut_by()
        if lane and first and lane.queued and first.op == "barrier":
            lane.awaited_until = max(lane.awaited_until, first.stamp)  # This wait blocks the host.
        is_bounded = bool(args[0] if args else kwargs.get("timeout"))
        call = functools.partial(wait, work, *args, **kwargs)
        if first and first.op == "recv" and first.peer is None and not first.ledger.queued:
            # It is on no connection, so closing them all does not end it.
            call = functools.partial(on_a_thread, "recv", call, self._check)
        try:
            if lane and lane.queued:
                lane.callers.add(threading.get_ident())
            result = self.during(OpenCall(time.monotonic(), first, is_bounded), call)
        except RuntimeError as error:
            # Only a collective survives a wait that timed out; any other error closes the group.
            if lane and first and (first.is_p2p or lane.queued or work.is_completed()):
                _note_failed(lane, first)
            if lane:
                self.explain(error)
            raise
        finally:
            if lane:
                lane.callers.discard(threading.get_ident())
        if lane and self._works.pop(id(work), None):
            lane.newest.pop(threading.get_ident(), None)
            for operation in operations:
                lane.adapter.awaited(operation)
                if lane.queued:
                    _note_awaited(lane, operation)
                if operation.is_p2p:
                    lane.completed[operation.counter()] += 1
        if lane and lane.queued:
            self._raise_if_aborted(lane)
        return result


def _rebuilds_buckets(operation: Operation) -> bool:
    """Return whether DDP launched this broadcast to agree on the order of its buckets."""
    codes = (code for code, _ in reversed(operation.stack))
    launcher = next((code for code in codes if not code.co_filename.startswith(PGLIFE)), None)
    return launcher is not None and frames.rebuilds_buckets(launcher)


def _must_connect(lane: Lane, operation: Operation) -> bool:
    """Return whether the backend has yet to make a communicator for this operation."""
    needed = lane.adapter.connections_for(operation, lane.batch is not None)
    return not lane.connections.issuperset(needed)


def _stack() -> list[tuple[CodeType, int]]:
    """Return the innermost frames of the caller's stack, outermost first."""
    outwards = itertools.islice(traceback.walk_stack(sys._getframe(1)), _DEEPEST)
    return [(frame.f_code, line) for frame, line in outwards][::-1]


def _note_failed(lane: Lane, operation: Operation) -> None:
    operation.stack = operation.stack or _stack()
    lane.is_broken = True
    lane.failed_in = operation


def _note_awaited(lane: Ledger, operation: Operation) -> None:
    """Note that the device's default stream now waits for the operation, if it is current."""
    if torch.accelerator.current_stream().stream_id == 0:
        operation.awaited = True
        if not operation.is_p2p:
            lane.awaited_until = max(lane.awaited_until, operation.stamp)


def _device_of(args: Any) -> torch.device | None:
    tensors = args.input_tensors or args.output_tensors
    return tensors[0].device if tensors else getattr(args, "device", None)
