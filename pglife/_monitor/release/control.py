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
from pglife._monitor.release.procedure import Completion, Procedure, devices_at_risk, held_aborts
from pglife._os import threads
from pglife._os.threads import Thread
from pglife._timing import timing
from pglife._torch.aborts import interruption
from pglife._torch.aborts.quarantine import Quarantine
from pglife._torch.following import graphs
from pglife._torch.following.traffic import Traffic
from pglife._torch.group_set import groups_of


class Release:
    """Runs a world's releases, one at a time.

    The liveness thread calls ``tend``, and the user's threads call the other methods.
    """

    def __init__(self, job: Job, traffic: Traffic, at_garbage: Callable[[], None]) -> None:
        """``at_garbage`` runs on a thread that is about to raise, once tensors are spoilt."""
        self._job = job
        self._traffic = traffic
        self._at_garbage = at_garbage
        self.threads = BlockedThreads(traffic)
        self._lock = threading.RLock()
        self._thread: Thread | None = None
        self._completion: Completion | None = None  # of the latest release
        self._quarantines: list[Quarantine] = []  # since the last stage ended

    @property
    def has_garbage(self) -> bool:
        """Return whether a release has spoilt any tensor since the last stage ended."""
        return any(each.has_garbage for each in self._quarantines)

    @property
    def aborted_at(self) -> float:
        """Return when the latest aborts began, or infinity while any are held."""
        if held_aborts(self._job):
            return math.inf
        return self._completion.aborted_at if self._completion else -math.inf

    @property
    def is_busy(self) -> bool:
        """Return whether aborts are held, or have yet to free the device."""
        return bool(held_aborts(self._job)) or self._is_under_way

    @property
    def _is_under_way(self) -> bool:
        return self._completion is not None and not self._completion.is_done

    def tend(self) -> None:
        """Begin a release if aborts are held, without waiting for it."""
        for each in held_aborts(self._job):
            each.reprieve()  # An abort cannot hang before it has begun.
        if not graphs.is_capturing():  # A look at the device would spoil the capture.
            self._begin()

    def finish(self) -> None:
        """Begin the held aborts, and wait until the device is free."""
        completion = self._begin()
        while completion:
            completion.wait()
            completion = self._begin()  # An outer group may have been cut meanwhile.

    def end_stage(self) -> None:
        """Free the device as ``finish`` does, and clean up after the stage's releases.

        This runs on the stage's own thread, which will run none of the stage's work any more.
        """
        if self._completion is None and not held_aborts(self._job):
            return
        self._traffic.end_launch(threading.get_ident())  # A launch that has raised is still listed.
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
        """Call this when a launch or a wait is about to raise the stage's failure."""
        if interruption.is_in_backward():
            self.threads.spare_backward()

    def _error_for_garbage(self, failure: Failure) -> Exception:
        """Return what a thread raises, while the stage is open, where it would have got garbage."""
        self._at_garbage()
        self._job.raised_token = failure.token
        return failure.error()

    def _begin(self) -> Completion | None:
        """Start a release if one is needed, and return the completion of the one under way."""
        job = self._job
        with self._lock:
            if self._is_under_way:
                return self._completion
            if not (held := held_aborts(job)):
                return None
            # A group can be cut after the stage that failed has ended.
            cuts = [cause for scope in job.scopes for cause in list(scope.cuts.values())]
            cause = job.failure or (cuts[-1] if cuts else None)
            if cause is None:
                return None  # The aborts stay held until their cause is known.
            self._completion = completion = Completion(job, cause)
            error = functools.partial(_error_for_use, weakref.ref(self), weakref.ref(job), cause)
            quarantine = Quarantine(devices_at_risk(job, held), completion.wait, error)
            self._quarantines.append(quarantine)
            procedure = Procedure(
                job, self.threads, self._error_for_garbage, held, cause, completion, quarantine
            )
            self._thread = threads.in_background("abort", procedure.run)
        return completion


def _error_for_use(
    held_release: "weakref.ref[Release]", held_job: "weakref.ref[Job]", cause: Failure
) -> Exception:
    """Return what the use of a spoilt tensor raises. The tensor may outlive the world."""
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
