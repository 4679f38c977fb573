"""The groups of one stage, and how they end after a failure."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from pglife._torch.adapters.gloo import close_pairs
from pglife._torch.alarm import Alarm
from pglife._torch.lanes import Lane, Tracked
from pglife._torch.recorder import Reading
from pglife._torch.threads import in_background

logger = logging.getLogger("pglife")

_FINISHING = 0.1  # seconds given to work that may be about to finish
REPORTING = 1.5  # seconds within which a device's backend reports work that has finished


class Groups:
    """The user's thread adds and releases; any thread may abort."""

    def __init__(self) -> None:
        self.all: list[Tracked] = []
        self.is_spoilt = False  # work was cut short on a device, and may have left garbage
        self._aborting: tuple[float, str] | None = None
        self._aborts: list[threading.Thread] = []
        self._alarms: list[Alarm] = []
        self._lock = threading.RLock()

    @property
    def lanes(self) -> list[Lane]:
        return [lane for each in self.all for lane in each.lanes.values()]

    @property
    def is_aborting(self) -> bool:
        return any(thread.is_alive() for thread in self._aborts)

    def add(self, group: Tracked) -> None:
        with self._lock:
            self.all = [*self.all, group]
            if self._aborting:
                self._abort(group, *self._aborting)

    def take(self, chosen: Callable[[Tracked], bool] = lambda each: True) -> list[Tracked]:
        with self._lock:
            taken = [each for each in self.all if chosen(each)]
            self.all = [each for each in self.all if each not in taken]
        return taken

    def abort(self, grace: float, cause: str) -> None:
        """End every operation, now and on groups added later. Returns at once."""
        with self._lock:
            if self._aborting is None:
                self._aborting = grace, cause
                for each in reversed(self.all):
                    self._abort(each, grace, cause)

    def _abort(self, group: Tracked, grace: float, cause: str) -> None:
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
                seconds = lane.timeout + grace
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

    def await_abort(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        for thread in self._aborts:
            thread.join(max(0, deadline - time.monotonic()))
        return not self.is_aborting

    def settled(self, since: float, before: dict[str, int]) -> bool:
        """Whether they are whole, and soon idle. ``before`` has their counts at ``since``."""
        began, pause = time.monotonic(), 0.005
        while not any(each.broken for each in self.all):
            if any(lane.fault() or lane.batch is not None for lane in self.lanes):
                return False
            reading = Reading()
            unfinished = [
                operation
                for each in self.all
                for lane in each.lanes.values()
                for operation in (
                    lane.backlog(reading).unfinished
                    if each.operations() != before.get(each.key)
                    else lane.unfinished()
                )
                if operation.began >= since or not operation.is_transfer
            ]
            if not unfinished:
                return True
            queued = all(each.ledger.queued for each in unfinished)
            if time.monotonic() - began > (REPORTING if queued else _FINISHING) + pause:
                return False
            time.sleep(pause := min(2 * pause, _FINISHING))
        return False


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
