"""The groups of one stage, and how they end after a failure."""

import functools
import threading
import time
from collections.abc import Callable
from typing import cast

import torch

from pglife._core.ports import Fault
from pglife._core.scope import Scope
from pglife._os.threads import Thread
from pglife._timing import timing
from pglife._torch.aborts.abort import Abort, start_steps
from pglife._torch.adapters.gloo import close_pairs
from pglife._torch.following.lanes import FollowedGroup, Lane
from pglife._torch.following.ledger import Operation
from pglife._torch.following.recorder import Reading


class Groups:
    """The user's thread adds and releases; any thread may abort."""

    devices: tuple[torch.device, ...] = ()

    def __init__(self, grace: float, *, are_idle: bool = False) -> None:
        """Unless the groups ``are_idle``, the abort of one on a device is only requested."""
        self._grace = grace
        self._are_idle = are_idle
        self.all: list[FollowedGroup] = []
        self.is_spoilt = False  # work was cut short on a device, and may have left garbage
        self._cause: str | None = None  # once it has been aborted
        self._aborts: list[Abort] = []
        self._helpers: list[Thread] = []  # those that close the groups of the debug mode
        self._lock = threading.RLock()

    @property
    def lanes(self) -> list[Lane]:
        return [lane for each in self.all for lane in each.lanes.values()]

    @property
    def is_aborting(self) -> bool:
        is_closing = any(thread.is_alive() for thread in self._helpers)
        return is_closing or any(each.is_held or each.is_running for each in self._aborts)

    @property
    def held_aborts(self) -> list[Abort]:
        return [each for each in self._aborts if each.is_held]

    def is_aborting_lane(self, lane: Lane) -> bool:
        return any(each.lane is lane for each in self._aborts)

    def add(self, group: FollowedGroup) -> None:
        with self._lock:
            self.all = [*self.all, group]
            if self._cause is not None:
                self._abort(group, self._cause)

    def take(
        self, chosen: Callable[[FollowedGroup], bool] = lambda each: True
    ) -> list[FollowedGroup]:
        with self._lock:
            taken = [each for each in self.all if chosen(each)]
            self.all = [each for each in self.all if each not in taken]
        return taken

    def abort(self, cause: str, /) -> None:
        """Abort every group, now and as more are added. Returns at once."""
        with self._lock:
            if self._cause is None:
                self._cause = cause
                for each in reversed(self.all):
                    self._abort(each, cause)

    def cut(self, key: str, error: Callable[[], Exception], since: float, /) -> bool:
        with self._lock:
            group = next((each for each in self.all if each.key == key), None)
            if group is None or self._cause is not None:
                return True
            # An aborted device leaves garbage, which code that has moved on would read unawares.
            backlogs = (e.backlog(Reading()) for e in group.lanes.values() if e.queued)
            is_harmless = all(each.began >= since for e in backlogs for each in e.unfinished)
            for lane in group.lanes.values():
                lane.cut_by = error
            self._abort(group, str(error()).partition("\n")[0])
        return is_harmless

    def _abort(self, group: FollowedGroup, cause: str) -> None:
        """Side by side, because one communicator's abort can wait for another's kernels."""
        for helper in group.helpers:
            if thread := start_steps(group.before_abort, functools.partial(close_pairs, helper)):
                self._helpers.append(thread)
        for lane in group.lanes.values():
            lane.is_broken = True
            if not self.is_aborting_lane(lane):
                abort = Abort(group, lane, cause, self._grace)
                if self._are_idle or not lane.queued:
                    abort.start()
                self._aborts = [*self._aborts, abort]

    def reprieve(self) -> None:
        """The rank is seen to be at work of its own, which an abort that hangs must not end."""
        for each in self._aborts:
            each.reprieve()

    def reset_graphs(self) -> None:
        """An abort waits for the graphs that captured its group, which can never run again."""
        for each in self._aborts:
            while each.lane.graphs:
                graph = each.lane.graphs.pop()
                if reset := getattr(graph, "reset", None):
                    reset()

    def await_abort(self, seconds: float, /) -> bool:
        deadline = time.monotonic() + seconds
        for each in self._aborts:
            each.join(deadline - time.monotonic())
        for thread in self._helpers:
            thread.join(max(0, deadline - time.monotonic()))
        return not self.is_aborting

    def fault(self) -> Fault | None:
        for lane in self.lanes:
            if fault := lane.fault():
                self.is_spoilt = True
                return lane.describe(fault)
        return None

    def hold_the_thread(self) -> bool:
        """An open batch would take in the thread's later calls."""
        return any(lane.batch is not None and lane.adapter.batches_by_thread for lane in self.lanes)

    def mark(self) -> tuple[float, dict[str, int]]:
        return time.monotonic(), {each.key: each.operations() for each in self.all}

    def unsettled(self, mark: tuple[float, dict[str, int]], /) -> list[str]:
        """The groups that are not whole, or not soon idle."""
        began, pause = time.monotonic(), 0.005
        while self._cause is None:
            reading, found, patience = Reading(), [], 0.0
            for each in self.all:
                lanes = [lane for lane in each.lanes.values() if not lane.cut_by]
                if any(e.is_broken or e.fault() or e.batch is not None for e in lanes):
                    found.append(each.key)
                elif unfinished := _unfinished(each, lanes, mark, reading):
                    found.append(each.key)
                    queued = all(operation.ledger.queued for operation in unfinished)
                    needed = timing.device_reporting if queued else timing.work_finishing
                    patience = max(patience, needed + pause)
            if time.monotonic() - began >= patience:
                return found
            time.sleep(pause := min(2 * pause, timing.work_finishing))
        return []


def groups_of(scope: Scope) -> Groups:
    return cast(Groups, scope.groups)


def _unfinished(
    group: FollowedGroup, lanes: list[Lane], mark: tuple[float, dict[str, int]], reading: Reading
) -> list[Operation]:
    since, before = mark
    is_used = group.operations() != before.get(group.key)
    lists = (lane.backlog(reading).unfinished if is_used else lane.unfinished() for lane in lanes)
    return [each for found in lists for each in found if each.began >= since or not each.is_p2p]
