"""What stays of a protected world on a rank that has left it, until the others have too."""

import contextlib
import math
import threading
import time
from collections.abc import Callable

from pglife._core import leaving, parting
from pglife._core.job import Job
from pglife._core.ports import StoreLost
from pglife._core.scope import Scope
from pglife._monitor.lifelines import Lifelines
from pglife._os.threads import Thread
from pglife._timing import timing
from pglife._torch import shutdown
from pglife._torch.following.lanes import FollowedGroup
from pglife._torch.reaper import Reaper


class Lingering:
    """Its groups stay connected for a moment, and rank 0's store stays up."""

    def __init__(
        self,
        job: Job,
        root: Scope,
        resources: contextlib.ExitStack,
        lifelines: Lifelines | None,
        groups: list[FollowedGroup],
        is_in_use: Callable[[], object],
    ) -> None:
        """``lifelines`` are given on a rank that should leave last."""
        self.job, self.root = job, root
        self._resources, self._lifelines = resources, lifelines
        self._groups, self._is_in_use = groups, is_in_use
        self._is_given_up, self._freeing = False, threading.Lock()
        self._began = time.monotonic()
        self._has_let_go = threading.Event()
        self._thread: Thread | None = None
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread in an exit handler
            self._thread = Thread("lingering", self._run, is_listed=False)

    def _run(self) -> None:
        if not self._await_others(timing.proof_of_leaving):
            self._free_groups()  # as torch would have, which ends a wait that no proof has seen
            self._has_let_go.set()
            self._await_others(math.inf)
        self._resources.close()
        self._free_groups()
        self._has_let_go.set()

    def await_groups_freed(self) -> None:
        """Wait until the others have left too, or have had their time to prove a wait in vain."""
        if self._thread is not None:
            self._has_let_go.wait(timing.proof_of_leaving + timing.group_destructor)

    def _await_others(self, seconds: float) -> bool:
        deadline, result = time.monotonic() + seconds, leaving.departures(self.root).result
        if self._lifelines:
            while not self._lifelines.await_unwatched(timing.poll):
                if self._is_given_up or time.monotonic() > deadline:
                    return False
            return True
        with contextlib.suppress(StoreLost):
            return bool(self.job.store.wait(result, seconds, lambda: self._is_given_up))
        return True

    def _have_all_left(self, seconds: float) -> bool:
        if self._thread is None:
            return self._await_others(seconds)
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _free_groups(self) -> bool:
        with self._freeing:
            if not self._is_in_use():
                (reaper := Reaper()).free(self._groups)
                reaper.finish()
            return not self._groups

    def free(self) -> bool:
        """Whether nothing is left."""
        return not (self._thread and self._thread.is_alive()) and self._free_groups()

    def disown(self) -> None:
        """In a forked child."""
        if self._lifelines:
            self._lifelines.close()

    def before_exit(self, seconds: float) -> None:
        """Wait until it has been gone that long, in case others are blocked on this rank."""
        seconds = max(0, self._began + seconds - time.monotonic())
        # A rank that has left after a failure has waited for the acknowledgements.
        is_settled = self._have_all_left(seconds) or self.root.failure
        if not is_settled and parting.has_failed(self.job, self.root):
            self._have_all_left(self.job.grace)  # a launcher would kill a rank that is saving

    def finish(self, *, is_last: bool) -> None:
        """After the script's own exit handlers. With ``is_last``, a host waits for the others."""
        try:
            with self._freeing:
                groups = [each for each in reversed(self._groups) if not each.broken]
                lanes = [(each.group, lane) for each in groups for lane in each.lanes.values()]
            for group, lane in lanes:
                if lane.queued and lane.device and lane.claim_end():  # or torch would warn
                    shutdown.shut_down(
                        lane, group.shutdown, timing.shutdown_at_exit, self.job.grace
                    )
            if is_last and self._lifelines and not (self.root.failure or self._have_all_left(0)):
                with self._freeing:
                    for group, lane in lanes:
                        if not lane.queued and lane.backend:  # as its exit would
                            lane.adapter.abort(group, lane.backend, None)
                self._have_all_left(self.job.grace)
        finally:
            self._is_given_up = True
            self.job.store.wake()
            if self._thread is not None:
                self._thread.join(self.job.grace)
            self._resources.close()
