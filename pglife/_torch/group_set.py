"""The process groups of one scope, and how they end after a failure.

A scope's resources hold one ``GroupSet``. The threads of ``_monitor`` reach it with ``groups_of``.
"""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, cast

import torch

from pglife._core.ports import Fault
from pglife._core.scope import Scope
from pglife._os.threads import Thread
from pglife._timing import timing
from pglife._torch.aborts.abort import Abort, start_steps
from pglife._torch.adapters.gloo import close_pairs
from pglife._torch.following import graphs
from pglife._torch.following.lanes import FollowedGroup, Lane
from pglife._torch.following.ledger import Operation
from pglife._torch.following.recorder import Reading


class Mark(NamedTuple):
    """The state of a set's groups at one moment, from which later work can be told apart."""

    time: float
    operations: dict[str, int]  # how many each group had launched, by its key


class GroupSet:
    """Some process groups that are aborted together. The user's thread adds and takes them.

    Any thread may abort. The abort of a group on a device is only requested, and is held back until
    the release begins it, unless the groups ``are_idle``. Groups that ``are_adopted`` belong to the
    user, so ``abort`` spares them. A world's set passes aborts and reprieves on to ``cached``, the
    groups that wait to be reused.
    """

    def __init__(
        self,
        grace: float,
        devices: Sequence[torch.device] = (),
        *,
        are_idle: bool = False,
        are_adopted: bool = False,
        cached: "GroupSet | None" = None,
    ) -> None:
        self._grace = grace
        self.devices = tuple(devices)  # this rank's, in the scope
        self._are_idle = are_idle
        self._are_adopted = are_adopted
        self._cached = cached
        self.all: list[FollowedGroup] = []
        self.is_spoilt = False  # Work was cut short on a device, and may have left garbage.
        self._cause: str | None = None  # the reason for the abort, once there has been one
        self._aborts: list[Abort] = []
        self._helpers: list[Thread] = []  # These close the extra groups of torch's debug mode.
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
        """These are the aborts that have been requested and have not begun."""
        return [each for each in self._aborts if each.is_held]

    def is_aborting_lane(self, lane: Lane) -> bool:
        return any(each.lane is lane for each in self._aborts)

    def add(self, group: FollowedGroup) -> None:
        """Add a group, and abort it if the set has been aborted already."""
        with self._lock:
            self.all = [*self.all, group]
            if self._cause is not None:
                self._abort(group, self._cause)

    def take(
        self, chosen: Callable[[FollowedGroup], bool] = lambda each: True
    ) -> list[FollowedGroup]:
        """Remove and return the chosen groups, which by default are all of them."""
        with self._lock:
            taken = [each for each in self.all if chosen(each)]
            self.all = [each for each in self.all if each not in taken]
        return taken

    def abort(self, cause: str, /) -> None:
        """Abort every group, now and as more are added. This returns at once."""
        if self._cached:
            self._cached.abort(cause)
        if self._are_adopted:  # The user's groups are aborted only to end a wait.
            return
        with self._lock:
            if self._cause is None:
                self._cause = cause
                for each in reversed(self.all):
                    self._abort(each, cause)

    def cut(self, key: str, error: Callable[[], Exception], since: float, /) -> bool:
        """Abort one group, whose later use raises ``error()``.

        Return False if that loses device work which began before ``since``.
        """
        with self._lock:
            group = next((each for each in self.all if each.key == key), None)
            if group is None or self._cause is not None:
                return True
            # An aborted device leaves garbage, which code that has moved on would read unawares.
            backlogs = (lane.backlog(Reading()) for lane in group.lanes.values() if lane.queued)
            unfinished = (operation for backlog in backlogs for operation in backlog.unfinished)
            is_harmless = all(operation.began >= since for operation in unfinished)
            for lane in group.lanes.values():
                lane.cut_by = error
            self._abort(group, str(error()).partition("\n")[0])
        return is_harmless

    def _abort(self, group: FollowedGroup, cause: str) -> None:
        """Abort the lanes side by side, since one abort can wait for another lane's kernels."""
        for helper in group.helpers:
            thread = start_steps(group.before_abort, functools.partial(close_pairs, helper))
            if thread:
                self._helpers.append(thread)
        for lane in group.lanes.values():
            lane.is_broken = True
            if not self.is_aborting_lane(lane):
                abort = Abort(group, lane, cause, self._grace)
                if self._are_idle or not lane.queued:
                    abort.start()
                self._aborts = [*self._aborts, abort]

    def reprieve(self) -> None:
        """Restart the alarms that end the process if an abort hangs.

        Call this while the rank is still at work of its own.
        """
        if self._cached:
            self._cached.reprieve()
        for each in self._aborts:
            each.reprieve()

    def reset_graphs(self) -> None:
        """Reset the graphs that captured an aborted group."""
        for each in self._aborts:
            graphs.reset_all(each.lane.graphs)

    def await_abort(self, seconds: float, /) -> bool:
        """Wait for up to ``seconds``, and return whether every abort has ended."""
        deadline = time.monotonic() + seconds
        for each in self._aborts:
            each.join(deadline - time.monotonic())
        for thread in self._helpers:
            thread.join(max(0, deadline - time.monotonic()))
        return not self.is_aborting

    def fault(self) -> Fault | None:
        """Return an error of queued work that no call has raised, and mark the set as spoilt."""
        for lane in self.lanes:
            if fault := lane.fault():
                self.is_spoilt = True
                return lane.describe(fault)
        return None

    def has_open_batch(self) -> bool:
        """Return whether a batch is open that would take in all of the thread's later calls."""
        return any(lane.batch is not None and lane.adapter.batches_by_thread for lane in self.lanes)

    def mark(self) -> Mark:
        return Mark(time.monotonic(), {each.key: each.operations() for each in self.all})

    def unsettled(self, mark: Mark, /) -> list[str]:
        """Return the keys of the groups that are broken, or whose work does not finish soon."""
        began = time.monotonic()
        pause = 0.005
        while self._cause is None:
            reading = Reading()
            found = []
            patience = 0.0
            for group in self.all:
                lanes = [lane for lane in group.lanes.values() if not lane.cut_by]
                if any(lane.is_broken or lane.fault() or lane.batch is not None for lane in lanes):
                    found.append(group.key)
                elif unfinished := _unfinished(group, lanes, mark, reading):
                    found.append(group.key)
                    queued = all(operation.ledger.queued for operation in unfinished)
                    needed = timing.device_reporting if queued else timing.work_finishing
                    patience = max(patience, needed + pause)
            if time.monotonic() - began >= patience:
                return found
            pause = min(2 * pause, timing.work_finishing)
            time.sleep(pause)
        return []


class _Resources(Protocol):
    """The part of a scope's resources that this layer may know."""

    group_set: GroupSet


def groups_of(scope: Scope) -> GroupSet:
    """Return the process groups of a scope."""
    return cast(_Resources, scope.groups).group_set


def _unfinished(
    group: FollowedGroup, lanes: list[Lane], mark: Mark, reading: Reading
) -> list[Operation]:
    """Return the unfinished operations, except p2p ones that began before the mark."""
    is_used = group.operations() != mark.operations.get(group.key)
    found: list[Operation] = []
    for lane in lanes:
        operations = lane.backlog(reading).unfinished if is_used else lane.unfinished()
        found += [each for each in operations if each.began >= mark.time or not each.is_p2p]
    return found
