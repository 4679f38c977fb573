"""The pre and post hooks by which torch reports each launch of a group, those from C++ too.

They run on the user's thread for every collective. So a launch that is ``routine`` takes a short
way, which only notes facts. Any other goes through ``Traffic.before`` and ``Traffic.after``.
"""

import functools
import sys
import threading
import time
import weakref
from types import FrameType
from typing import Any, cast

import torch
import torch.distributed as dist

from pglife._diagnostics.places import PGLIFE
from pglife._torch import frames
from pglife._torch.adapters.base import EVERYONE
from pglife._torch.compiler import untraced
from pglife._torch.following import routine, terms, trails
from pglife._torch.following.lanes import FollowedGroup, Lane
from pglife._torch.following.ledger import P2P, Operation, family
from pglife._torch.following.routine import RoutineLaunch
from pglife._torch.following.traffic import Traffic
from pglife._torch.names import c10d

_HOOK = 0x7067_6C66  # The id of pglife's hooks. Hooks run in the order of their ids.
_OPS: dict[int, str] = {}  # by the value of a hook's name, whose text is slow to get


def has_hooks() -> bool:
    """Return whether this release of torch can call hooks around each launch."""
    names = (f"{un}register_{when}_hook" for un in ("", "un") for when in ("pre", "post"))
    return all(hasattr(dist.ProcessGroup, name) for name in names)


def hook(group: FollowedGroup, traffic: Traffic) -> None:
    """Have torch report each launch on this group."""
    hooks = _Hooks(group, traffic)
    group.group.register_pre_hook(_HOOK, hooks.before)
    group.group.register_post_hook(_HOOK, hooks.after)
    group.is_hooked = True
    for lane in group.lanes.values():
        lane.is_hooked = True
        lane.is_complete = lane.adapter.shows_all_work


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


class _Hooks:
    """The two hooks of one group."""

    def __init__(self, group: FollowedGroup, traffic: Traffic) -> None:
        # The group holds the hooks in C++, where no collector would find a cycle.
        self._group = weakref.ref(group)
        self._traffic = traffic
        # By thread, the launch between its two hooks. One that is not routine comes with whether
        # it has `async_op`, and whether its Work must be held for the caller.
        self._launching: dict[int, RoutineLaunch | tuple[Lane, Operation, bool, bool]] = {}

    @untraced
    def before(self, args: Any) -> None:
        thread = threading.get_ident()
        self._launching.pop(thread, None)
        group = self._group()
        if group is None or group.group is None:
            return
        op = _OPS.get(args.name.value)
        if op is None:
            op = _OPS[args.name.value] = family(args.name.name)
        if not op:
            return
        caller = frames.past_relay(sys._getframe().f_back)
        lane = group.only_lane or group.lane_for(functools.partial(_device_of, args))
        is_async = args.async_op
        # Python gives the Work of such a call to its caller, who may wait for it at any time.
        is_returned = is_async and caller is not None and frames.is_c10d(caller.f_code)
        if lane.has_routine and op in routine.OPS and not is_returned:
            trail = trails.take(caller)
            given = terms.of_hook(op, args)
            began = time.monotonic()
            launch = RoutineLaunch(lane, op, given, thread, trail, is_async, began, time.time())
            if self._traffic.begin_routine(launch):
                self._launching[thread] = launch
                return
        self._begin(lane, op, args, caller)

    @untraced
    def after(self, args: Any) -> None:
        found = self._launching.pop(threading.get_ident(), None)
        if isinstance(found, RoutineLaunch):
            self._traffic.end_routine(found, args.work)
        elif found:
            self._end(*found, args.work)

    def _begin(self, lane: Lane, op: str, args: Any, caller: FrameType | None) -> None:
        thread = threading.get_ident()
        is_p2p = op in P2P
        is_async = args.async_op
        peer = args.root if is_p2p and args.root >= 0 else None
        given = self._traffic.given.pop(thread, None)
        operation = Operation(lane, op, peer, given or terms.of_hook(op, args), thread)
        operation.in_backward = caller is None or frames.runs_backward(caller.f_code)
        self._traffic.before(lane, operation, is_async, _device_of, args, caller)
        # NCCL2 blocks in the wait that follows a barrier or a blocking call, even without async_op.
        is_held = lane.queued and op == "barrier"
        if not is_held and (is_async or (lane.queued and lane.waits_block)):
            is_held = bool(given or is_p2p or (caller and frames.is_c10d(caller.f_code)))
        self._launching[thread] = lane, operation, is_async, is_held

    def _end(
        self, lane: Lane, operation: Operation, is_async: bool, is_held: bool, work: Any
    ) -> None:
        self._traffic.after(lane, operation, work, is_async, is_held)
        if is_held:  # While this object lives, the caller gets the same one.
            lane.newest[operation.thread] = operation, work
        if not lane.queued:
            return
        if operation.op == "broadcast" and _rebuilds_buckets(operation):
            # DDP reads this result in C++ next, and would allocate by a count that is garbage.
            work.wait()
            torch.accelerator.current_stream().synchronize()
        if operation.op in routine.OPS and not (lane.waits_block or lane.meets_first):
            is_watched = lane.adapter.has_watchdog and lane.adapter.gives_results
            lane.has_routine = is_watched and EVERYONE in lane.connections


def _rebuilds_buckets(operation: Operation) -> bool:
    """Return whether DDP launched this broadcast to agree on the order of its buckets."""
    codes = operation.trail[::2]
    launcher = next((code for code in codes if not code.co_filename.startswith(PGLIFE)), None)
    return launcher is not None and frames.rebuilds_buckets(launcher)


def _device_of(args: Any) -> torch.device | None:
    tensors = args.input_tensors or args.output_tensors
    return tensors[0].device if tensors else getattr(args, "device", None)
