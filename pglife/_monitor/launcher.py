"""Ranks do not outlive their launcher, except to finish a checkpoint.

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
_REQUESTS = {
    *(signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2),
    *(signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGXCPU),
}


class Launcher:
    def __init__(self, job: Job, name: str) -> None:
        self._job, self._name = job, name
        self._parent = os.getppid() if name in _LAUNCHERS else None
        self._died = math.inf
        self._has_warned = False
        self.heard: set[int] = set()  # the signals for which this rank has had a handler

    @property
    def has_died(self) -> bool:
        return self._died < math.inf

    def look(self) -> None:
        """On the liveness thread."""
        if self._parent is None or os.getppid() == self._parent:
            return
        self._died = min(self._died, time.monotonic())
        if not self._is_excused(self._died):
            job = self._job
            job.threads.end_process(
                f"pglife: rank {job.rank} exits, because its launcher has died."
            )

    def before_losing_store(self, give_up: Callable[[], object]) -> None:
        """On the watcher's thread. Groups need no store, so a save through them can go on."""
        began = time.monotonic()
        while self._job.launchers_store and not give_up() and self._is_excused(began):
            time.sleep(timing.straggling_signal / 4)

    def _is_excused(self, since: float) -> bool:
        job, seconds = self._job, time.monotonic() - since
        if seconds < timing.straggling_signal:
            return True
        if seconds > job.grace or not (job.asked or self.heard & _REQUESTS or is_saving()):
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
    found = map(stacks.stack, stacks.innermost_codes())
    return bool(saves.savers) or any(frames.is_saving(code for code, _ in s) for s in found)
