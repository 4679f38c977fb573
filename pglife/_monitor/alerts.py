"""The one way out for the warnings of a job that is stuck, slow or drifting."""

import logging
import signal
from collections.abc import Iterable, Sequence
from typing import Literal

from pglife._core.job import Job
from pglife._errors import signal_name
from pglife._monitor.console import Console
from pglife._os import logs, sigterm_trap

Kind = Literal["stall", "slow", "signal", "drift"]

_ENDING = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}


class Alerts:
    """Gives one rank's warnings, from any thread. It outlives its world, for a hang in the exit."""

    def __init__(self, job: Job, console: Console) -> None:
        self._job = job
        self.rank = job.rank
        self.console = console
        # This has the text and the ranks of the stall that this rank has warned of, while it lasts.
        self._standing: list[tuple[str, Sequence[int]]] = []

    def give(self, kind: Kind, text: str, ranks: Sequence[int]) -> None:
        """Give a warning. ``ranks`` are the job ranks at fault.

        One rank calls this for the whole job. After a "signal", the process may die at once.
        """
        self._job.history.warned(kind, text, ranks)
        if logs.logger.isEnabledFor(logging.WARNING):
            message = f"pglife: {text}"
            logs.warn_in_time(message)
            self.console.show(message, is_dying=kind == "signal")
        if kind == "signal":
            self._job.history.flush()

    def stalled(self, text: str, ranks: Sequence[int]) -> None:
        """Warn of a stall, and have a signal repeat that until ``moved`` is called."""
        self._standing = [(text, ranks)]
        sigterm_trap.install(lambda: self.hear([signal.SIGTERM]))
        self.give("stall", text, ranks)

    def moved(self) -> None:
        """Note that the stall is over, if there was one."""
        self._standing = []
        sigterm_trap.remove()

    def hear(self, signals: Iterable[int]) -> None:
        """Say where the job is stuck, if it is, and one of these signals asks it to end."""
        if number := next((each for each in signals if each in _ENDING), 0):
            standing, self._standing = self._standing, []
            for text, ranks in standing:
                said = f"rank {self.rank} got {signal_name(number)} while it was stuck."
                self.give("signal", f"{said} At the last look, {text}", ranks)
