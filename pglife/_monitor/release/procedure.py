"""The steps of one release, which run on a thread of their own. The package lists them."""

import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence

import torch

from pglife._core import shielding
from pglife._core.job import BRIEFLY, Job
from pglife._core.life import exit_with_report, stuck_too_long
from pglife._core.scope import Phase
from pglife._core.shielding import Peers, Shield
from pglife._diagnostics.failure import Failure
from pglife._monitor.release.blocked import BlockedThreads
from pglife._timing import timing
from pglife._torch.aborts.abort import Abort
from pglife._torch.aborts.blocking import Blocker
from pglife._torch.aborts.draining import Draining, devices_of
from pglife._torch.aborts.quarantine import Quarantine
from pglife._torch.following.lanes import Lane
from pglife._torch.following.recorder import Reading
from pglife._torch.group_set import groups_of

logger = logging.getLogger("pglife")

_MOST_TURNS = 10  # A thread may go on making tensors from nothing.


class Completion:
    """What threads wait for until a release knows which tensors its abort has changed.

    The quarantined tensors hold this, so it must hold no tensor itself.
    """

    def __init__(self, job: Job, cause: Failure) -> None:
        self._job: Job | None = job
        self._cause = cause
        self._done = threading.Event()
        self.aborted_at = math.inf

    @property
    def is_done(self) -> bool:
        return self._done.is_set()

    def set_done(self) -> None:
        self._done.set()
        self._job = None

    def wait(self) -> None:
        """Wait for the release. End the process if the device stays stuck in spite of the abort."""
        while not self._done.wait(timing.poll) and (job := self._job):
            if time.monotonic() > self.aborted_at + job.grace + BRIEFLY:
                stuck_too_long(job, self._cause, "the teardown of an aborted group")


class Procedure:
    """One release of the aborts that were held when it began, and of any that join them."""

    def __init__(
        self,
        job: Job,
        threads: BlockedThreads,
        error_for_garbage: Callable[[Failure], Exception],
        held: list[Abort],
        cause: Failure,
        completion: Completion,
        quarantine: Quarantine,
    ) -> None:
        self._job = job
        self._threads = threads
        self._error_for_garbage = error_for_garbage
        self._held = held
        self._lanes = [each.lane for each in held]
        self._cause = cause
        self._completion = completion
        self._quarantine = quarantine
        self._began = min(each.requested_at for each in held)
        self._unsure: set[int] = set()  # threads told to raise that may be at work of their own

    def run(self) -> None:
        """Take the steps. If the device cannot be freed safely, end the process."""
        try:
            if devices := devices_of(self._lanes):
                torch.accelerator.set_device_index(devices[0])
            if self._settles(self._began) and self._stays_settled():
                self._declare_shielded(self._lanes)
                self._abort(self._held)
                self._quarantine.lift()
            else:
                self._release_stuck_work()
        except Exception:
            logger.exception("pglife: freeing the device of rank %d failed.", self._job.rank)
            exit_with_report(self._job, self._cause, "its device cannot be freed safely")
        self._completion.set_done()
        self._threads.spare(self._unsure)
        # C++ may go on to use what it has read, as DDP does with the number of its buckets.
        if not self._threads.await_raising(self._job.grace):
            exit_with_report(self._job, self._cause, "a call that has read garbage does not return")

    def _settles(self, began: float) -> bool:
        """Return whether the work finishes by itself, as it does if all members launched it."""
        deadline = began + timing.device_settling
        while any(lane.callers for lane in self._lanes):
            if time.monotonic() > deadline:
                return False
            time.sleep(timing.poll / 5)
        if not _may_have_work(self._lanes):
            return True
        with self._draining(devices_of(self._lanes)) as draining:
            while not draining.has_drained(timing.poll) and _may_have_work(self._lanes):
                self._threads.look()
                if time.monotonic() > deadline:
                    return False
        return True

    def _stays_settled(self) -> bool:
        """Return whether no more work can be launched on the lanes.

        Without hooks, nothing refuses what C++ launches. So the threads must stand still.
        """
        is_refused = all(lane.is_hooked or not lane.operations() for lane in self._lanes)
        if is_refused or self._job.scopes[-1].phase >= Phase.DECIDED:
            return True
        self._enclose(self._has_young_call)
        return not self._threads.is_any_in_backward() and self._settles(time.monotonic())

    def _release_stuck_work(self) -> None:
        """Take the five steps that the package lists."""
        for scope in self._job.scopes:
            groups_of(scope).is_spoilt |= bool(groups_of(scope).held_aborts)
        self._wait_while(self._threads.is_any_saving)
        self._shield()
        self._await_peers(self._declare_shielded(self._lanes))
        self._abort(self._held)
        self._await_devices()
        self._quarantine.decide()

    def _shield(self) -> None:
        """Take the checksums, and see that no thread can go on with a value from the stuck queue.

        A call that seemed to be blocked may only have been slow, and have returned a new tensor
        meanwhile. So the steps are repeated until they leave no tensor outside the quarantine.
        """

        def is_under_way(since: float) -> object:
            return self._has_young_call(since) or self._in_unknown_call(since)

        enclosed_at = self._enclose(is_under_way)
        deadline = time.monotonic() + max(timing.device_sample, self._job.grace / 10)
        for _ in range(_MOST_TURNS):
            self._quarantine.read(deadline - time.monotonic())
            self._interrupt(enclosed_at)
            if not self._quarantine.enclose():
                return
            enclosed_at = self._await_calls(is_under_way)
        self._interrupt(enclosed_at)

    def _enclose(self, is_under_way: Callable[[float], object]) -> float:
        """Make each use of a tensor wait, and return the moment from which that has held.

        A call that began before may return a new tensor, which the next call uses unhindered.
        """
        for turn in range(_MOST_TURNS):
            if not self._quarantine.enclose() and turn > 0:
                break
            enclosed_at = self._await_calls(is_under_way)
        return enclosed_at

    def _await_calls(self, is_under_way: Callable[[float], object]) -> float:
        """Wait for the calls that began before this moment to end or block, and return it."""
        self._threads.look()
        now = time.monotonic()
        self._wait_while(functools.partial(is_under_way, now))
        return now

    def _wait_while(self, condition: Callable[[], object]) -> None:
        """Wait for at most ``grace`` since the failure, but long enough to see who is blocked."""
        soonest = time.monotonic() + 2 * timing.device_blocked_after
        deadline = max(self._began + self._job.grace, soonest)
        self._threads.look()
        while condition() and time.monotonic() < deadline:
            time.sleep(timing.poll)
            self._threads.look()

    def _has_young_call(self, enclosed_at: float) -> bool:
        """Return whether a thread is in a call of torch that began before ``enclosed_at``.

        A call that has lasted long enough for its thread to count as blocked is left out.
        """
        began = self._threads.in_a_call(Blocker.DEVICE, enclosed_at)
        return not set(began).issubset(self._threads.in_a_call(Blocker.DEVICE, _a_while_ago()))

    def _in_unknown_call(self, enclosed_at: float) -> list[int]:
        """Return the stage's thread, if it is in a library that may be syncing or saving."""
        found = self._threads.in_a_call(Blocker.UNKNOWN, enclosed_at)
        return [thread for thread in found if thread == self._job.scopes[-1].thread]

    def _interrupt(self, enclosed_at: float) -> None:
        """Arrange for the threads that are blocked on the device to raise as they wake."""
        cause = self._cause
        completion = self._completion
        error_for_garbage = self._error_for_garbage

        def error() -> Exception:
            completion.wait()
            return error_for_garbage(cause)

        self._threads.look()
        unsure = self._in_unknown_call(enclosed_at)
        self._unsure.update(unsure)
        # Those in a backend's call are stopped by pglife's own code, as that call returns.
        in_a_backend = self._threads.in_a_backend()
        for thread in (*self._threads.in_a_call(Blocker.DEVICE, _a_while_ago()), *unsure):
            if self._threads.cannot_raise_in_time(thread):
                why = "it waits for its device in a statement that would go on to write garbage"
                exit_with_report(self._job, cause, why)
            if thread not in in_a_backend:
                self._threads.interrupt(thread, type(cause.error()), error)

    def _declare_shielded(self, lanes: Sequence[Lane]) -> list[Shield]:
        """Tell the lanes' other members that an abort can give this rank no garbage any more.

        Return the shields of the groups on which this rank's own abort could release their work.
        """
        shields = []
        for lane in lanes:
            owners = (
                scope for scope in self._job.scopes if groups_of(scope).is_aborting_lane(lane)
            )
            if owner := next(owners, None):
                shield = Shield(owner, lane.key, lane.ranks, self._cause)
                shielding.declare(self._job, shield)
                if shield.is_needed and _may_have_work([lane]):
                    shields.append(shield)
        return shields

    def _await_peers(self, shields: list[Shield]) -> None:
        """Wait until the other members are shielded too. End the process if one stays exposed."""
        job = self._job
        deadline = max(self._began + job.grace, time.monotonic()) + 3 * BRIEFLY
        for shield in shields:
            peers = shielding.await_peers(job, shield, deadline)
            if peers is Peers.EXPOSED:
                why = "its abort could give garbage to a rank that does not answer"
                exit_with_report(job, self._cause, why)
            if peers is Peers.UNKNOWN:  # They have lost the store too, and take the same steps.
                time.sleep(timing.shield_without_store)
                return

    def _abort(self, held: list[Abort]) -> None:
        self._completion.aborted_at = min(self._completion.aborted_at, time.monotonic())
        for each in held:
            each.start()

    def _await_devices(self) -> None:
        """Wait for the devices to drain, and abort any outer group that is cut meanwhile.

        This has no time limit. Whoever waits for the completion sets one.
        """
        with self._draining(devices_at_risk(self._job, self._held)) as draining:
            while not draining.has_drained_as_far_as_seen(timing.poll):
                if more := held_aborts(self._job):
                    self._await_peers(self._declare_shielded([each.lane for each in more]))
                    self._abort(more)

    def _draining(self, devices: list[torch.device]) -> Draining:
        """Return a wait for these devices, which covers every stream only if that is safe.

        Work on a group that goes on may rightly last long, and would hold a synchronize up.
        """
        lanes = (lane for scope in self._job.scopes for lane in groups_of(scope).lanes)
        others = [lane for lane in lanes if lane.queued and not lane.is_ending]
        return Draining(devices, every_stream=not _may_have_work(others))


def held_aborts(job: Job) -> list[Abort]:
    """Return the aborts that were requested and have not begun, in all open scopes."""
    return [each for scope in job.scopes for each in groups_of(scope).held_aborts]


def devices_at_risk(job: Job, held: list[Abort]) -> list[torch.device]:
    """Return the devices of these aborts and the rank's others, since a copy can carry garbage."""
    owned = [device for scope in job.scopes for device in groups_of(scope).devices]
    found = [*devices_of(each.lane for each in held), *owned]
    return [device for device in dict.fromkeys(found) if device.type != "cpu"]


def _a_while_ago() -> float:
    """Return the moment since which a call must have lasted for its thread to count as blocked."""
    return time.monotonic() - timing.device_blocked_after


def _may_have_work(lanes: Sequence[Lane]) -> bool:
    reading = Reading()
    return any(lane.may_have_work(reading) for lane in lanes)
