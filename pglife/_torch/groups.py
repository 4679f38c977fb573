"""The groups of one stage, and how they end after a failure."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable
from typing import Any, cast

from pglife._core.ports import Fault
from pglife._core.scope import Scope
from pglife._timing import timing
from pglife._torch.adapters.gloo import close_pairs
from pglife._torch.alarm import Alarm
from pglife._torch.lanes import FollowedGroup, Lane
from pglife._torch.ledger import Operation
from pglife._torch.recorder import Reading
from pglife._torch.threads import in_background

logger = logging.getLogger("pglife")


class Groups:
    """The user's thread adds and releases; any thread may abort."""

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self.all: list[FollowedGroup] = []
        self.is_spoilt = False  # work was cut short on a device, and may have left garbage
        self._cause: str | None = None  # once it has been aborted
        self._aborts: list[threading.Thread] = []
        self._alarms: list[Alarm] = []
        self._lock = threading.RLock()

    @property
    def lanes(self) -> list[Lane]:
        return [lane for each in self.all for lane in each.lanes.values()]

    @property
    def is_aborting(self) -> bool:
        return any(thread.is_alive() for thread in self._aborts)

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
        """End every operation, now and on groups added later. Returns at once."""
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
        # The threads hold the objects themselves, since the group may be released meanwhile.
        tasks = [functools.partial(close_pairs, helper) for helper in group.helpers]
        for lane in group.lanes.values():
            lane.is_broken = True
            if lane.is_over:
                continue
            alarm = None
            if lane.queued:
                self.is_spoilt = self.is_spoilt or lane.may_be_busy()
                seconds = lane.timeout + self._grace
                alarm = Alarm(seconds, f"{lane.stuck('the abort of', seconds)} Before: {cause}")
                self._alarms.append(alarm)
            tasks.append(functools.partial(_abort_lane, lane, group.group, lane.backend, alarm))
        for task in tasks:
            if thread := in_background("abort", _run_abort, (group.before_abort, task)):
                self._aborts.append(thread)

    def reprieve(self) -> None:
        """The rank is seen to be at work of its own, which an abort that hangs must not end."""
        for alarm in self._alarms:
            alarm.restart()

    def await_abort(self, seconds: float, /) -> bool:
        deadline = time.monotonic() + seconds
        for thread in self._aborts:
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
    return [
        each for found in lists for each in found if each.began >= since or not each.is_transfer
    ]


def _run_abort(steps: tuple[Callable[[], None], ...]) -> None:
    for step in steps:
        try:
            step()
        except Exception:
            logger.exception("pglife: aborting a process group failed.")


def _abort_lane(lane: Lane, group: Any, backend: Any, alarm: Alarm | None) -> None:
    with alarm or contextlib.nullcontext():
        if lane.device is not None:
            lane.adapter.bind(lane.device)
        lane.adapter.abort(group, backend, lane.device)
    lane.is_over = True
