"""Notices that a device makes no progress. A rank waits for one in ordinary calls, out of sight."""

import time

import attrs

from pglife._diagnostics import places
from pglife._monitor.glance import Glance
from pglife._os import stacks
from pglife._timing import timing
from pglife._torch.following.lanes import Lane
from pglife._torch.following.ledger import Operation
from pglife._torch.following.recorder import Reading


@attrs.frozen
class Stall:
    """One look at the work on a device, while the user's thread launches no more."""

    mark: object = None
    seen: float = 0.0
    oldest: Operation | None = None  # of the unfinished
    is_stuck: bool = False  # it was the oldest at the look before, too
    holding: Operation | None = None  # the oldest that holds the device up
    place: tuple[str, str] = "", ""


class Stalls:
    """For the watcher's thread."""

    def __init__(self) -> None:
        self._last = self._last_held = Stall()

    def look(self, glance: Glance, still: float) -> bool:
        """Whether the device is stuck, given that the thread has stood still for so long."""
        lanes = [lane for lane in glance.lanes if lane.queued]
        step = min([timing.device_step, *(lane.timeout / 4 for lane in lanes)])
        last, now = self.at(glance), time.monotonic()
        if still < step or not glance.has_queues or (last and last.oldest is None):
            return False
        stacks.seconds_in_one_call(glance.thread)  # which counts from when it is first asked
        if last is None or now - last.seen > step / 2:
            found = _queued(glance)
            is_stuck = bool(found and last and last.oldest and found[0].stamp == last.oldest.stamp)
            holding = next((each for each in found if each.holds_up_device), None)
            place = places.user_place(glance.stack)
            self._last = Stall(glance.mark, now, next(iter(found), None), is_stuck, holding, place)
            self._last_held = self._last if holding else self._last_held
            for each in reversed(found):
                each.ledger.stalled_in = each.describe()
        return self._last.is_stuck

    def at(self, glance: Glance) -> Stall | None:
        """The last look, unless the thread has moved since."""
        return self._last if self._last.mark == glance.mark else None

    def holding(self, glance: Glance) -> Operation | None:
        """The operation that the rank's device has been waiting in, if any."""
        if last := self.at(glance):
            return last.holding
        if not (glance.has_queues and any(scope.plan.deadline for scope in glance.scopes)):
            return None
        # A deadline can pass before the first look.
        long_ago = time.monotonic() - timing.queued_after
        found = (each for each in _queued(glance) if each.began < long_ago)
        return next((each for each in found if each.holds_up_device), None)

    def before_fault(self, lane: Lane) -> Stall | None:
        """The stall that the lane's timeout or error has just ended, if that was seen."""
        stall = self._last_held
        is_recent = time.monotonic() - stall.seen < timing.device_step + 2 * timing.device_reporting
        return stall if stall.holding and stall.holding.ledger is lane and is_recent else None


def _queued(glance: Glance) -> list[Operation]:
    reading, lanes = Reading(only_active=True), (lane for lane in glance.lanes if lane.queued)
    found = (each for lane in lanes for each in lane.backlog(reading).unfinished)
    return sorted(found, key=lambda each: each.began)
