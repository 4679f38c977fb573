"""Ranks do not outlive their launcher, except to finish a checkpoint.

A scheduler signals every process of a job, and the launcher may well die first, with its store.
"""

import ctypes
import logging
import math
import os
import signal
import sys
import time
from collections.abc import Callable

from pglife._core.job import Job
from pglife._monitor import threads
from pglife._rendezvous.process import signal_at_parents_death
from pglife._text import duration
from pglife._timing import timing
from pglife._torch import frames, saves

logger = logging.getLogger("pglife")

_LAUNCHERS = ("torchrun", "Open MPI", "MPICH")
_REQUESTS = {
    *(signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2),
    *(signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGXCPU),
}
_UNUSED_SIGNAL = 16  # SIGSTKFLT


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

    def arm_last_resort(self) -> None:
        """For a rank that never lets go of the GIL. It holds while the calling thread lives.

        The handler is C's ``alarm``, which takes the signal's number for seconds.
        """
        # mpirun may fork from a thread that ends early, which the kernel would take for its death.
        if self._name == "torchrun" and sys.platform == "linux":
            libc = ctypes.CDLL(None)
            libc.signal(_UNUSED_SIGNAL, libc.alarm)
            signal_at_parents_death(_UNUSED_SIGNAL)

    def look(self) -> None:
        """On the liveness thread."""
        if self._parent is None or os.getppid() == self._parent:
            return
        self._died = min(self._died, time.monotonic())
        if self._is_excused(self._died):
            signal.alarm(0)
        else:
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
    stacks = map(threads.stack, threads.innermost_codes())
    return bool(saves.savers) or any(frames.is_saving(code for code, _ in s) for s in stacks)
