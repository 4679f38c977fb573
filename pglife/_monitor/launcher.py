"""Ends a rank whose launcher has died, but first lets it finish a checkpoint.

A scheduler signals every process of a job, and the launcher may well die first, with its store.
"""

import logging
import math
import os
import signal
import time
from collections.abc import Callable

from pglife._core.job import Job
from pglife._os import stacks
from pglife._text import duration
from pglife._timing import timing
from pglife._torch import frames
from pglife._torch.checkpoints import saves

logger = logging.getLogger("pglife")

_LAUNCHERS = ("torchrun", "Open MPI", "MPICH")
_STOP_SIGNALS = {
    *(signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2),
    *(signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGXCPU),
}


class Launcher:
    """Watches the rank's parent process, if that is a launcher which pglife knows."""

    def __init__(self, job: Job, name: str) -> None:
        self._job = job
        self._name = name
        self._parent = os.getppid() if name in _LAUNCHERS else None
        self._died_at = math.inf
        self._has_warned = False
        self.heard: set[int] = set()  # the signals for which this rank has had a handler

    @property
    def has_died(self) -> bool:
        return self._died_at < math.inf

    def look(self) -> None:
        """End the process if the launcher is gone for good. This runs on the liveness thread."""
        if self._parent is None or os.getppid() == self._parent:
            return
        self._died_at = min(self._died_at, time.monotonic())
        if not self._may_live_on(self._died_at):
            job = self._job
            job.history.launcher_died()
            job.threads.end_process(
                f"pglife: rank {job.rank} exits, because its launcher has died."
            )

    def before_losing_store(self, give_up: Callable[[], object]) -> None:
        """Put off the failure for a lost store, while the rank may still be saving.

        This runs on the watcher's thread. Groups need no store, so a save through them can go on.
        """
        began = time.monotonic()
        while self._job.launchers_store and not give_up() and self._may_live_on(began):
            time.sleep(timing.straggling_signal / 4)

    def _may_live_on(self, since: float) -> bool:
        """Return whether a rank that lost its launcher at ``since`` may live a little longer.

        It always waits a moment for a signal of its own. If that has come, or if it is saving, it
        gets ``grace``.
        """
        job = self._job
        seconds = time.monotonic() - since
        if seconds < timing.straggling_signal:
            return True
        if seconds > job.grace or not (
            job.stop_signal or self.heard & _STOP_SIGNALS or is_saving()
        ):
            return False
        if not self._has_warned:
            self._has_warned = True
            advice = ""
            if self._name == "torchrun" and self.heard & {signal.SIGUSR1, signal.SIGUSR2}:
                advice = " torchrun dies of a signal that --signals-to-handle does not list."
            message = "pglife: rank %d has %s left to save, because its launcher has died.%s"
            logger.warning(message, job.rank, duration(job.grace), advice)
        return True


def is_saving() -> bool:
    """Return whether any thread of this process is writing a checkpoint."""
    if saves.savers:
        return True
    all_stacks = map(stacks.stack, stacks.innermost_codes())
    return any(frames.is_saving(code for code, _ in stack) for stack in all_stacks)
