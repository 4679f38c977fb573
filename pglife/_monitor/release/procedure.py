"""The steps of one release, on its own thread."""

import functools
import logging
import time
from collections.abc import Callable, Sequence

import torch

from pglife._core import shielding
from pglife._core.job import BRIEFLY, Job
from pglife._core.life import exit_with_report
from pglife._core.scope import Phase
from pglife._core.shielding import Peers, Shield
from pglife._diagnostics.failure import Failure
from pglife._monitor.release.blocked import BlockedThreads
from pglife._monitor.release.verdict import Verdict
from pglife._timing import timing
from pglife._torch.aborts.abort import Abort
from pglife._torch.aborts.blocking import Blocker
from pglife._torch.aborts.draining import Draining, devices_of
from pglife._torch.aborts.quarantine import Quarantine
from pglife._torch.following.lanes import Lane
from pglife._torch.following.recorder import Reading
from pglife._torch.group_set import groups_of

logger = logging.getLogger("pglife")

_MOST_TURNS = 10  # a thread may go on making tensors from nothing


class Steps:
    """One release."""

    def __init__(
        self,
        job: Job,
        threads: BlockedThreads,
        error_for_garbage: Callable[[Failure], Exception],
        held: list[Abort],
        cause: Failure,
        verdict: Verdict,
        quarantine: Quarantine,
    ) -> None:
        self._job = job
        self._threads = threads
        self._error_for_garbage = error_for_garbage
        self._held = held
        self._lanes = [each.lane for each in held]
        self._cause = cause
        self._verdict = verdict
        self._quarantine = quarantine
        self._began = min(each.requested_at for each in held)
        self._unsure: list[int] = []  # threads told to raise that may be at work of their own

    def run(self) -> None:
        try:
            for device in devices_of(self._lanes)[:1]:
                torch.accelerator.set_device_index(device)
            if self._settles(self._began) and self._stays_settled():
                self._declare_shielded(self._lanes)
                self._abort(self._held)
                self._quarantine.lift()
            else:
                self._release_stuck_work()
        except Exception:
            logger.exception("pglife: freeing the device of rank %d failed.", self._job.rank)
            exit_with_report(self._job, self._cause, "its device cannot be freed safely")
        self._verdict.give()
        self._threads.spare(self._unsure)
        # C++ may go on to use what it has read, as DDP does with the number of its buckets.
        if not self._threads.await_raising(self._job.grace):
            exit_with_report(self._job, self._cause, "a call that has read garbage does not return")

    def _settles(self, began: float) -> bool:
        """Whether the work finishes by itself, as it does if every member has launched it."""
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
        """Without hooks, nothing refuses what C++ launches. So the threads must stand still."""
        is_refused = all(lane.is_hooked or not lane.operations() for lane in self._lanes)
        if is_refused or self._job.scopes[-1].phase >= Phase.DECIDED:
            return True
        self._enclose(self._has_young_call)
        return not self._threads.is_any_in_backward() and self._settles(time.monotonic())

    def _release_stuck_work(self) -> None:
        for scope in self._job.scopes:
            groups_of(scope).is_spoilt |= bool(groups_of(scope).held_aborts)
        self._wait_while(self._threads.is_any_saving)
        enclosed_at = self._enclose(
            lambda since: self._has_young_call(since) or self._unknown(since)
        )
        self._quarantine.read(max(timing.device_sample, self._job.grace / 10))
        self._interrupt(enclosed_at)
        self._await_peers(self._declare_shielded(self._lanes))
        self._abort(self._held)
        self._await_devices()
        self._quarantine.decide()

    def _enclose(self, is_under_way: Callable[[float], object]) -> float:
        """Make each use of a tensor wait. Gives the moment from which that has held.

        A call that began before may return a new tensor, which the next call uses unhindered.
        """
        for turn in range(_MOST_TURNS):
            if not self._quarantine.enclose() and turn > 0:
                break
            self._threads.look()
            enclosed_at = time.monotonic()
            self._wait_while(functools.partial(is_under_way, enclosed_at))
        return enclosed_at

    def _wait_while(self, condition: Callable[[], object]) -> None:
        """For at most ``grace`` since the failure, but long enough to see who is blocked."""
        soonest = time.monotonic() + 2 * timing.device_blocked_after
        deadline = max(self._began + self._job.grace, soonest)
        self._threads.look()
        while condition() and time.monotonic() < deadline:
            time.sleep(timing.poll)
            self._threads.look()

    def _has_young_call(self, enclosed_at: float) -> bool:
        """Whether a call of torch began unhindered, and has neither returned nor lasted."""
        began = self._threads.in_a_call(Blocker.DEVICE, enclosed_at)
        return not set(began).issubset(self._threads.in_a_call(Blocker.DEVICE, _a_while_ago()))

    def _unknown(self, enclosed_at: float) -> list[int]:
        """The stage's thread, if it is in a library that may be syncing, or may be saving."""
        found = self._threads.in_a_call(Blocker.UNKNOWN, enclosed_at)
        return [thread for thread in found if thread == self._job.scopes[-1].thread]

    def _interrupt(self, enclosed_at: float) -> None:
        cause = self._cause
        verdict = self._verdict
        error_for_garbage = self._error_for_garbage

        def error() -> Exception:
            verdict.wait()
            return error_for_garbage(cause)

        self._threads.look()
        self._unsure = self._unknown(enclosed_at)
        # Those in a backend's call are stopped by pglife's own code, as that call returns.
        in_a_backend = self._threads.in_a_backend()
        for thread in (*self._threads.in_a_call(Blocker.DEVICE, _a_while_ago()), *self._unsure):
            if self._threads.cannot_raise_in_time(thread):
                why = "it waits for its device in a statement that would go on to write garbage"
                exit_with_report(self._job, cause, why)
            if thread not in in_a_backend:
                self._threads.interrupt(thread, type(cause.error()), error)

    def _declare_shielded(self, lanes: Sequence[Lane]) -> list[Shield]:
        """Gives the shields of the groups on which this rank's abort could release work."""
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
        job = self._job
        deadline = max(self._began + job.grace, time.monotonic()) + 3 * BRIEFLY
        for shield in shields:
            peers = shielding.await_peers(job, shield, deadline)
            if peers is Peers.EXPOSED:
                why = "its abort could give garbage to a rank that does not answer"
                exit_with_report(job, self._cause, why)
            if peers is Peers.UNKNOWN:  # they have lost the store too, and take the same steps
                time.sleep(timing.shield_without_store)
                return

    def _abort(self, held: list[Abort]) -> None:
        self._verdict.aborted_at = min(self._verdict.aborted_at, time.monotonic())
        for each in held:
            each.start()

    def _await_devices(self) -> None:
        """Whoever waits for the verdict bounds this. An outer group may be cut meanwhile."""
        with self._draining(devices_at_risk(self._job, self._held)) as draining:
            while not draining.has_drained_as_far_as_seen(timing.poll):
                if more := held_aborts(self._job):
                    self._await_peers(self._declare_shielded([each.lane for each in more]))
                    self._abort(more)

    def _draining(self, devices: list[torch.device]) -> Draining:
        """Work on a group that goes on may rightly last long, and would hold a synchronize up."""
        lanes = (lane for scope in self._job.scopes for lane in groups_of(scope).lanes)
        others = [lane for lane in lanes if lane.queued and not lane.is_ending]
        return Draining(devices, every_stream=not _may_have_work(others))


def held_aborts(job: Job) -> list[Abort]:
    return [each for scope in job.scopes for each in groups_of(scope).held_aborts]


def devices_at_risk(job: Job, held: list[Abort]) -> list[torch.device]:
    """A copy can carry garbage to the rank's other devices."""
    owned = [device for scope in job.scopes for device in groups_of(scope).devices]
    found = [*devices_of(each.lane for each in held), *owned]
    return [device for device in dict.fromkeys(found) if device.type != "cpu"]


def _a_while_ago() -> float:
    return time.monotonic() - timing.device_blocked_after


def _may_have_work(lanes: Sequence[Lane]) -> bool:
    reading = Reading()
    return any(lane.may_have_work(reading) for lane in lanes)
