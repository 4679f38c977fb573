"""What stays of a protected world on a rank that has left it, until the others have too."""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from pglife._core import leaving, parting
from pglife._core.job import Job
from pglife._core.ports import StoreLost
from pglife._core.scope import Scope
from pglife._monitor.lifelines import Lifelines
from pglife._torch import wrappers
from pglife._torch.lanes import FollowedGroup
from pglife._torch.reaper import Reaper

_TICK = 0.05


class Lingering:
    """Its groups stay connected, so that no peer's last call breaks. Rank 0's store stays up."""

    def __init__(
        self,
        job: Job,
        root: Scope,
        resources: contextlib.ExitStack,
        lifelines: Lifelines | None,
        groups: list[FollowedGroup],
        ddp: Callable[[], list[Any]],
    ) -> None:
        """``lifelines`` are given on a rank that must leave last. ``ddp`` gives live wrappers."""
        self.job, self.root = job, root
        self._resources, self._lifelines, self._groups, self._ddp = (
            resources,
            lifelines,
            groups,
            ddp,
        )
        self._is_given_up, self._freeing = False, threading.Lock()
        self._thread = threading.Thread(target=self._run, name="pglife-lingering", daemon=True)
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread in an exit handler
            self._thread.start()

    def _run(self) -> None:
        self._await_others(math.inf)
        self._resources.close()
        self.free()

    def _await_others(self, seconds: float) -> bool:
        deadline, result = time.monotonic() + seconds, leaving.departures(self.root).result
        if self._lifelines:
            while not self._lifelines.await_unwatched(_TICK):
                if self._is_given_up or time.monotonic() > deadline:
                    return False
            return True
        with contextlib.suppress(StoreLost):
            return bool(self.job.store.wait(result, seconds, lambda: self._is_given_up))
        return True

    def _have_all_left(self, seconds: float) -> bool:
        if self._thread.ident is None:
            return self._await_others(seconds)
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def free(self) -> bool:
        """Whether nothing is left. A DDP wrapper that frees its own group can deadlock."""
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            return False
        with self._freeing:
            if self._ddp():
                return False
            (reaper := Reaper()).free(self._groups)
            reaper.finish()
        return True

    def disown(self) -> None:
        """In a forked child."""
        if self._lifelines:
            self._lifelines.close()

    def finish(self, seconds: float, *, is_last: bool) -> None:
        """As the process exits, wait that long for the others. ``is_last``: a host stays."""
        job = self.job
        try:
            # A rank that has left after a failure has waited for the acknowledgements.
            if not (self._have_all_left(seconds) or self.root.failure):
                if parting.has_failed(job, self.root):  # a launcher would kill a rank that saves
                    self._have_all_left(job.grace)
                elif self._lifelines and is_last:
                    self._have_all_left(max(self.root.plan.timeout, job.grace))
        finally:
            self._is_given_up = True
            job.store.wake()
            if self._thread.ident is not None:
                self._thread.join(job.grace)
            self._resources.close()
            for wrapper in self._ddp():
                wrappers.retire(wrapper, self.root.plan.name)
            self._ddp = list
            self.free()
