"""When a loop saves."""

import time

from pglife._timing import timing

_BLOCKED, _BUSY = 0.01, 0.1  # These are the shares of the time that saves may take by default.


class Schedule:
    def __init__(self, every: float | None) -> None:
        self._every = every
        self._last = time.monotonic()
        self._blocked = 0.0
        self.is_due = False  # Whether the members have agreed to save at the next chance.

    def interval(self, writing: float) -> float:
        """``writing`` is how many seconds the last record took to reach the disk."""
        return self._every or max(timing.save_every, self._blocked / _BLOCKED, writing / _BUSY)

    def has_come(self, writing: float) -> bool:
        return time.monotonic() >= self._last + self.interval(writing)

    def restart(self, blocked: float = 0.0) -> None:
        self._last = time.monotonic()
        self._blocked = blocked
        self.is_due = False
