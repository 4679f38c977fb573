"""Decides when the held aborts of a device begin, and keeps their garbage from the user.

``pglife/_torch/aborts`` says why they are held. They begin when the stage ends, when a thread is
blocked on the stuck device, or ``grace`` after the failure. Until then, the rank's own work goes
on undisturbed.
"""

import functools
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence

import torch

from pglife._core.job import BRIEFLY, Job
from pglife._core.life import exit_with_report, stuck_too_long
from pglife._diagnostics.failure import Failure
from pglife._errors import UsageError
from pglife._monitor.blocked import BlockedThreads
from pglife._timing import timing
from pglife._torch import graphs, threads
from pglife._torch.aborts import interruption
from pglife._torch.aborts.abort import Abort
from pglife._torch.aborts.blocking import Blocker
from pglife._torch.aborts.draining import Draining, devices_of
from pglife._torch.aborts.quarantine import Quarantine
from pglife._torch.groups import groups_of
from pglife._torch.lanes import Lane
from pglife._torch.recorder import Reading
from pglife._torch.traffic import Traffic

logger = logging.getLogger("pglife")


class _Verdict:
    """Says when it is known which tensors have changed. Marks hold it, so it holds no tensor."""

    def __init__(self, job: Job, cause: Failure) -> None:
        self._job: Job | None = job
        self._cause = cause
        self._done = threading.Event()
        self.aborted_at = math.inf

    @property
    def is_in(self) -> bool:
        return self._done.is_set()

    def give(self) -> None:
        self._done.set()
        self._job = None

    def wait(self) -> None:
        """Ends the process if the device stays stuck in spite of the abort."""
        while not self._done.wait(timing.poll) and (job := self._job):
            if time.monotonic() > self.aborted_at + job.grace + BRIEFLY:
                stuck_too_long(job, self._cause, "the teardown of an aborted group")


class Release:
    """The liveness thread calls ``tend``, and the user's threads the rest."""

    def __init__(self, job: Job, traffic: Traffic, at_garbage: Callable[[], None]) -> None:
        """``at_garbage`` runs on a thread that is about to raise, once tensors are spoilt."""
        self._job = job
        self._traffic = traffic
        self._at_garbage = at_garbage
        self.threads = BlockedThreads(traffic)
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._verdict: _Verdict | None = None  # of the latest release
        self._quarantines: list[Quarantine] = []  # since the last stage ended
        self._next_reading = 0.0

    @property
    def has_garbage(self) -> bool:
        return any(each.has_garbage for each in self._quarantines)

    @property
    def aborted_at(self) -> float:
        """When the latest aborts began. Infinite while any are held."""
        if self._held():
            return math.inf
        return self._verdict.aborted_at if self._verdict else -math.inf

    @property
    def _is_under_way(self) -> bool:
        return self._verdict is not None and not self._verdict.is_in

    @property
    def is_busy(self) -> bool:
        """Whether aborts are held, or have yet to free the device."""
        return bool(self._held()) or self._is_under_way

    def tend(self) -> None:
        held = self._held()
        if not held and not self._is_under_way:
            self.threads.forget()
            return
        self.threads.look()
        if held and not self._is_under_way and self._is_due(held):
            self._begin()

    def finish(self) -> None:
        """Begin the held aborts, and wait until the device is free."""
        while verdict := self._begin():  # an outer group may be cut meanwhile
            verdict.wait()

    def end_stage(self) -> None:
        """The same, on the stage's own thread, which will run none of its work any more."""
        if self._verdict is None and not self._held():
            return
        self._traffic.end_launch(threading.get_ident())  # one that has raised
        self.finish()
        for scope in self._job.scopes:
            groups_of(scope).reset_graphs()
        quarantines, self._quarantines = self._quarantines, []
        for each in quarantines:
            each.drop_gradients()
        if thread := self._thread:
            thread.join(2 * timing.quick_shutdown)

    def before_raising(self) -> None:
        """A launch or a wait is about to raise the failure."""
        if interruption.is_in_backward():
            self.threads.spare_backward()

    def _held(self) -> list[Abort]:
        return [each for scope in self._job.scopes for each in groups_of(scope).held_aborts]

    def _is_due(self, held: list[Abort]) -> bool:
        if graphs.is_capturing():
            return False
        now = time.monotonic()
        waited = now - min(each.requested_at for each in held)
        if waited > self._job.grace:
            return True
        if self.threads.in_a_backend(timing.device_blocked_after):
            return True
        if waited < timing.device_settling or now < self._next_reading:
            return False
        if not self.threads.blocked(Blocker.DEVICE, timing.device_blocked_after):
            return False
        # A thread that waits only for the device's own computing may be about to save its result.
        self._next_reading = now + timing.device_blocked_after
        return _may_have_work([each.lane for each in held])

    def _begin(self) -> _Verdict | None:
        """Gives the verdict that is still to come, if any."""
        with self._lock:
            if self._is_under_way:
                return self._verdict
            if not (held := self._held()):
                return None
            cause = self._cause()
            self._verdict = verdict = _Verdict(self._job, cause)
        release = functools.partial(self._run, held, cause, verdict)
        self._thread = threads.in_background("abort", release, None)
        return verdict

    def _cause(self) -> Failure:
        """A group can be cut after the stage that failed has ended."""
        cuts = [cause for scope in self._job.scopes for cause in list(scope.cuts.values())]
        return self._job.failure or cuts[-1]

    def _run(self, held: list[Abort], cause: Failure, verdict: _Verdict, _: object) -> None:
        unsure: list[int] = []
        try:
            for device in devices_of(each.lane for each in held)[:1]:
                torch.accelerator.set_device_index(device)
            if not self._settles(held):
                unsure = self._release_stuck_work(held, cause, verdict)
            self._start(held, verdict)
        except Exception:
            logger.exception("pglife: freeing the device of rank %d failed.", self._job.rank)
            exit_with_report(self._job, cause, "its device cannot be freed safely")
        verdict.give()
        self._spare(unsure)

    def _settles(self, held: list[Abort]) -> bool:
        """Whether the work finishes by itself, as it does if every member has launched it."""
        lanes = [each.lane for each in held]
        if not _may_have_work(lanes):
            return True
        deadline = min(each.requested_at for each in held) + timing.device_settling
        with self._draining(devices_of(lanes)) as draining:
            while not draining.has_drained(timing.poll) and _may_have_work(lanes):
                if time.monotonic() > deadline:
                    return False
        return True

    def _draining(self, devices: list[torch.device]) -> Draining:
        """Work on a group that goes on may rightly last long, and would hold a synchronize up."""
        lanes = (lane for scope in self._job.scopes for lane in groups_of(scope).lanes)
        others = [lane for lane in lanes if lane.queued and not lane.is_ending]
        return Draining(devices, every_stream=not _may_have_work(others))

    def _release_stuck_work(
        self, held: list[Abort], cause: Failure, verdict: _Verdict
    ) -> list[int]:
        """Gives the threads that were told to raise although they may be at work of their own."""
        job = self._job
        for scope in job.scopes:
            groups_of(scope).is_spoilt |= bool(groups_of(scope).held_aborts)
        lanes = [each.lane for each in held]
        error = functools.partial(_error_for_garbage, weakref.ref(job), cause)
        quarantine = Quarantine(self._devices(lanes), verdict.wait, error)
        self._quarantines.append(quarantine)
        quarantine.enclose()
        # A call that began before that has now either returned a new tensor, or is blocked.
        self.threads.look()
        time.sleep(timing.blocked_after)
        self.threads.look()
        quarantine.enclose()
        quarantine.sample()
        unsure = self._interrupt(cause, verdict)
        self._start(held, verdict)
        self._await_devices(lanes)
        quarantine.decide()
        return unsure

    def _devices(self, lanes: list[Lane]) -> list[torch.device]:
        """A copy can carry garbage to the rank's other devices."""
        owned = (d for scope in self._job.scopes for d in groups_of(scope).devices)
        return list(dict.fromkeys([*devices_of(lanes), *(d for d in owned if d.type != "cpu")]))

    def _interrupt(self, cause: Failure, verdict: _Verdict) -> list[int]:
        job = self._job
        self.threads.look()
        # Those in a backend's call are stopped by pglife's own code, as that call returns.
        in_a_backend = self.threads.in_a_backend(0)
        blocked = self.threads.blocked(Blocker.DEVICE, timing.blocked_after)
        unsure = self.threads.blocked(Blocker.UNKNOWN, timing.blocked_after)
        unsure = [thread for thread in unsure if thread == job.scopes[-1].thread]

        def error() -> Exception:
            verdict.wait()
            self._at_garbage()
            job.told = cause.token
            return cause.error()

        for thread in (*blocked, *unsure):
            if self.threads.cannot_raise_in_time(thread):
                why = "it waits for its device in a statement that would go on to write garbage"
                exit_with_report(job, cause, why)
            if thread not in in_a_backend:
                self.threads.interrupt(thread, type(cause.error()), error)
        return unsure

    def _start(self, held: list[Abort], verdict: _Verdict) -> None:
        verdict.aborted_at = min(verdict.aborted_at, time.monotonic())
        for each in held:
            each.start()

    def _await_devices(self, lanes: list[Lane]) -> None:
        """Whoever waits for the verdict bounds this. An outer group may be cut meanwhile."""
        with self._draining(self._devices(lanes)) as draining:
            while not draining.has_drained_as_far_as_seen(timing.poll):
                for each in self._held():
                    each.start()

    def _spare(self, unsure: list[int]) -> None:
        """A thread that does not wake with the device was not waiting for it."""
        deadline = time.monotonic() + timing.quick_shutdown
        while any(map(self.threads.is_still_blocked, unsure)) and time.monotonic() < deadline:
            time.sleep(timing.poll)
        if unsure:
            self.threads.spare(unsure)


def _may_have_work(lanes: Sequence[Lane]) -> bool:
    reading = Reading()
    return any(lane.may_have_work(reading) for lane in lanes)


def _error_for_garbage(held_job: "weakref.ref[Job]", cause: Failure) -> Exception:
    """What the use of a spoilt tensor raises."""
    if (job := held_job()) and (failure := job.failure):
        job.told = failure.token
        return failure.error()
    return UsageError(
        "this tensor holds garbage, since the device wrote to it after an operation that was "
        f"aborted: {cause.headline}\nLoad a checkpoint into it, or make it again. For a retry, "
        "build the model and the optimizer inside the stage, or give them to `keep=`."
    )
