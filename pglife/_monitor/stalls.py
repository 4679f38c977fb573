"""Notices that the work on a device stands still.

A rank waits for its device in ordinary calls, such as ``.item()``, which announce nothing. So once
the user's thread stands still, the watcher looks at the device's queue instead.
"""

import time

import attrs

from pglife._diagnostics import places
from pglife._monitor.glance import Glance, Mark
from pglife._os import stacks
from pglife._timing import timing
from pglife._torch.following.lanes import Lane
from pglife._torch.following.ledger import Operation
from pglife._torch.following.recorder import Reading


@attrs.frozen
class Stall:
    """One look at the work on a device, while the user's thread launches no more."""

    mark: Mark | None = None  # of the glance that it belongs to
    seen: float = 0.0
    oldest: Operation | None = None  # the oldest unfinished operation
    is_stuck: bool = False  # True if that was also the oldest at the look before
    holding: Operation | None = None  # the oldest operation that holds the device up
    place: tuple[str, str] = "", ""  # the thread's line and its source


class Stalls:
    """Remembers the latest looks at the device. Only the watcher's thread calls ``look``."""

    def __init__(self) -> None:
        # `_last_held` is the latest look that found an operation holding the device up.
        self._last = self._last_held = Stall()

    def look(self, glance: Glance, still: float) -> bool:
        """Return whether the device is stuck, given that the thread has stood still for so long."""
        lanes = [lane for lane in glance.lanes if lane.queued]
        step = min([timing.device_step, *(lane.timeout / 4 for lane in lanes)])
        last = self.at(glance)
        now = time.monotonic()
        if still < step or not glance.has_queues or (last and last.oldest is None):
            return False
        # The first call starts the count, for later looks to read.
        stacks.seconds_in_one_call(glance.thread)
        if last is None or now - last.seen > step / 2:
            self._read_queue(glance, last, now)
        return self._last.is_stuck

    def _read_queue(self, glance: Glance, last: Stall | None, now: float) -> None:
        queued = _queued(glance)
        oldest = queued[0] if queued else None
        self._last = Stall(
            mark=glance.mark,
            seen=now,
            oldest=oldest,
            is_stuck=bool(oldest and last and last.oldest and oldest.stamp == last.oldest.stamp),
            holding=next((each for each in queued if each.holds_up_device), None),
            place=places.user_place(glance.stack),
        )
        if self._last.holding:
            self._last_held = self._last
        for each in reversed(queued):  # Each ledger ends up with its oldest.
            each.ledger.stalled_in = each.describe()

    def at(self, glance: Glance) -> Stall | None:
        """Return the last look, unless the thread has moved since."""
        return self._last if self._last.mark == glance.mark else None

    def holding(self, glance: Glance) -> Operation | None:
        """Return the operation that the rank's device has been waiting in, if any."""
        if last := self.at(glance):
            return last.holding
        if not (glance.has_queues and any(scope.plan.deadline for scope in glance.scopes)):
            return None
        # A deadline can pass before the first look.
        long_ago = time.monotonic() - timing.queued_after
        found = (each for each in _queued(glance) if each.began < long_ago)
        return next((each for each in found if each.holds_up_device), None)

    def before_fault(self, lane: Lane) -> Stall | None:
        """Return the stall that the lane's timeout or error has just ended, if that was seen."""
        stall = self._last_held
        is_recent = time.monotonic() - stall.seen < timing.device_step + 2 * timing.device_reporting
        return stall if stall.holding and stall.holding.ledger is lane and is_recent else None


def _queued(glance: Glance) -> list[Operation]:
    """Return the unfinished operations on the rank's devices, oldest first."""
    reading = Reading(only_active=True)
    lanes = (lane for lane in glance.lanes if lane.queued)
    found = (each for lane in lanes for each in lane.backlog(reading).unfinished)
    return sorted(found, key=lambda each: each.began)
