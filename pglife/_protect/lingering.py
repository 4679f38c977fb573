"""What stays of a protected world on a rank that has left it, until the others have left too.

A protected rank leaves with no barrier. If its connections closed at once, a rank that still waits
for it would get a bare connection error, and not a report of who waits for whom.
"""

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
from pglife._store.server import is_listening
from pglife._timing import timing
from pglife._torch import shutdown
from pglife._torch.following.lanes import FollowedGroup
from pglife._torch.reaper import Reaper


class Lingering:
    """Leaves a rank's groups connected for a moment, and rank 0's store up, on a thread.

    ``resources`` are closed once all ranks have left. ``lifelines`` are given on a rank that should
    leave last. The groups are not freed while ``is_in_use`` returns true.
    """

    def __init__(
        self,
        job: Job,
        root: Scope,
        resources: contextlib.ExitStack,
        lifelines: Lifelines | None,
        groups: list[FollowedGroup],
        is_in_use: Callable[[], object],
    ) -> None:
        self.job = job
        self.root = root
        self._resources = resources
        self._lifelines = lifelines
        self._groups = groups
        self._is_in_use = is_in_use
        self._is_given_up = False
        self._freeing = threading.Lock()
        self._began = time.monotonic()
        self._has_closed = threading.Event()  # It is also set once the others are late.
        self._has_let_go = threading.Event()
        self._thread: Thread | None = None
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread in an exit handler.
            self._thread = Thread("lingering", self._run, is_listed=False)

    def _run(self) -> None:
        if not self._await_others(timing.proof_of_leaving):
            # torch would have freed them by now, which ends a wait that no proof has seen.
            self._free_groups()
            self._has_closed.set()
            self._has_let_go.set()
            self._await_others(math.inf)
        self._resources.close()
        self._has_closed.set()
        self._free_groups()
        self._has_let_go.set()

    def await_port(self, port: int) -> None:
        """Wait until this process no longer listens on the port, as far as that is up to pglife.

        The others must have left too, or have had time to prove that they wait in vain.
        """
        for step in (self._has_closed, self._has_let_go):
            if self._thread is not None and is_listening(port):
                step.wait(timing.proof_of_leaving + timing.group_destructor)

    def _await_others(self, seconds: float) -> bool:
        """Wait for up to ``seconds``, and return whether all other ranks have left."""
        deadline = time.monotonic() + seconds
        result = leaving.departures(self.root).result
        if self._lifelines:
            while not self._lifelines.await_unwatched(timing.poll):
                if self._is_given_up or time.monotonic() > deadline:
                    return False
            return True
        with contextlib.suppress(StoreLost):
            return bool(self.job.store.wait(result, seconds, lambda: self._is_given_up))
        return True

    def have_all_left(self, seconds: float) -> bool:
        """Do as ``_await_others`` does, from outside the lingering thread."""
        if self._thread is None:
            return self._await_others(seconds)
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _free_groups(self) -> bool:
        """Free the groups unless they are in use, and return whether they are gone."""
        with self._freeing:
            if not self._is_in_use():
                reaper = Reaper()
                reaper.free(self._groups)
                reaper.finish()
            return not self._groups

    def free(self) -> bool:
        """Free what can be freed by now, and return whether nothing is left."""
        if self._thread and self._thread.is_alive():
            return False
        return self._free_groups()

    def disown(self) -> None:
        """Close the lifelines in a forked child."""
        if self._lifelines:
            self._lifelines.close()

    def before_exit(self, seconds: float) -> None:
        """Wait until this rank has been gone for ``seconds``, in case others are blocked on it."""
        seconds = max(0, self._began + seconds - time.monotonic())
        # A rank that has left after a failure has waited for the acknowledgements.
        is_settled = self.have_all_left(seconds) or self.root.failure
        if not is_settled and parting.has_failed(self.job, self.root):
            self.have_all_left(self.job.grace)  # A launcher would kill a rank that is saving.

    def finish(self, *, is_last: bool) -> None:
        """End all that lingers, after the script's own exit handlers.

        With ``is_last``, a rank that should leave last first waits for the others.
        """
        try:
            with self._freeing:
                groups = [each for each in reversed(self._groups) if not each.broken]
                lanes = [(each.group, lane) for each in groups for lane in each.lanes.values()]
            for group, lane in lanes:
                if lane.queued and lane.device and lane.claim_end():  # torch would warn otherwise.
                    shutdown.shut_down(
                        lane, group.shutdown, timing.shutdown_at_exit, self.job.grace
                    )
            if is_last and self._lifelines and not (self.root.failure or self.have_all_left(0)):
                with self._freeing:
                    for group, lane in lanes:
                        if not lane.queued and lane.backend:  # The exit would close these too.
                            lane.adapter.abort(group, lane.backend, None)
                self.have_all_left(self.job.grace)
        finally:
            self._is_given_up = True
            self.job.store.wake()
            if self._thread is not None:
                self._thread.join(self.job.grace)
            self._resources.close()
