"""Starts a release whenever aborts are held, and lets the user's threads wait for it."""

import functools
import math
import threading
import weakref
from collections.abc import Callable

from pglife._core.job import Job
from pglife._diagnostics.failure import Failure
from pglife._errors import UsageError
from pglife._monitor.release.blocked import BlockedThreads
from pglife._monitor.release.procedure import Steps, devices_at_risk, held_aborts
from pglife._monitor.release.verdict import Verdict
from pglife._os import threads
from pglife._os.threads import Thread
from pglife._timing import timing
from pglife._torch.aborts import interruption
from pglife._torch.aborts.quarantine import Quarantine
from pglife._torch.following import graphs
from pglife._torch.following.traffic import Traffic
from pglife._torch.group_set import groups_of


class Release:
    """The liveness thread calls ``tend``, and the user's threads the rest."""

    def __init__(self, job: Job, traffic: Traffic, at_garbage: Callable[[], None]) -> None:
        """``at_garbage`` runs on a thread that is about to raise, once tensors are spoilt."""
        self._job = job
        self._traffic = traffic
        self._at_garbage = at_garbage
        self.threads = BlockedThreads(traffic)
        self._lock = threading.RLock()
        self._thread: Thread | None = None
        self._verdict: Verdict | None = None  # of the latest release
        self._quarantines: list[Quarantine] = []  # since the last stage ended

    @property
    def has_garbage(self) -> bool:
        return any(each.has_garbage for each in self._quarantines)

    @property
    def aborted_at(self) -> float:
        """When the latest aborts began. Infinite while any are held."""
        if held_aborts(self._job):
            return math.inf
        return self._verdict.aborted_at if self._verdict else -math.inf

    @property
    def is_busy(self) -> bool:
        """Whether aborts are held, or have yet to free the device."""
        return bool(held_aborts(self._job)) or self._is_under_way

    @property
    def _is_under_way(self) -> bool:
        return self._verdict is not None and not self._verdict.is_in

    def tend(self) -> None:
        for each in held_aborts(self._job):
            each.reprieve()  # an abort cannot hang before it has begun
        if not graphs.is_capturing():  # a look at the device would spoil the capture
            self._begin()

    def finish(self) -> None:
        """Begin the held aborts, and wait until the device is free."""
        while verdict := self._begin():  # an outer group may be cut meanwhile
            verdict.wait()

    def end_stage(self) -> None:
        """The same, on the stage's own thread, which will run none of its work any more."""
        if self._verdict is None and not held_aborts(self._job):
            return
        self._traffic.end_launch(threading.get_ident())  # one that has raised
        self.finish()
        for scope in self._job.scopes:
            groups_of(scope).reset_graphs()
        quarantines, self._quarantines = self._quarantines, []
        for each in quarantines:
            each.discard_lost_step()
        if thread := self._thread:
            thread.join(2 * timing.quick_shutdown)
        self.threads.interruptions.close()

    def before_raising(self) -> None:
        """A launch or a wait is about to raise the failure."""
        if interruption.is_in_backward():
            self.threads.spare_backward()

    def _error_for_garbage(self, failure: Failure) -> Exception:
        """What a thread raises, while the stage is open, where it would have got garbage."""
        self._at_garbage()
        self._job.told = failure.token
        return failure.error()

    def _begin(self) -> Verdict | None:
        """Gives the verdict that is still to come, if any."""
        job = self._job
        with self._lock:
            if self._is_under_way:
                return self._verdict
            if not (held := held_aborts(job)):
                return None
            # A group can be cut after the stage that failed has ended.
            cuts = [cause for scope in job.scopes for cause in list(scope.cuts.values())]
            cause = job.failure or cuts[-1]
            self._verdict = verdict = Verdict(job, cause)
            error = functools.partial(_error_for_use, weakref.ref(self), weakref.ref(job), cause)
            quarantine = Quarantine(devices_at_risk(job, held), verdict.wait, error)
            self._quarantines.append(quarantine)
            steps = Steps(
                job, self.threads, self._error_for_garbage, held, cause, verdict, quarantine
            )
            self._thread = threads.in_background("abort", steps.run)
        return verdict


def _error_for_use(
    held_release: "weakref.ref[Release]", held_job: "weakref.ref[Job]", cause: Failure
) -> Exception:
    """What the use of a spoilt tensor raises. The tensor may outlive the world."""
    release = held_release()
    job = held_job()
    if release and job and (failure := job.failure):
        return release._error_for_garbage(failure)
    return UsageError(
        "this tensor holds garbage, or was too large to check, after an operation that was "
        f"aborted: {cause.headline}\nLoad a checkpoint into it, or make it again. For a retry, "
        "build the model and the optimizer inside the stage. `keep=` restores them too, but only "
        "once it has saved them."
    )
