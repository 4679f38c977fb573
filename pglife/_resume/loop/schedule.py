"""The schedule of a loop's periodic saves."""

import time

from pglife._timing import timing

# By default, saves may take these shares of the time.
_BLOCKED = 0.01  # with training blocked
_BUSY = 0.1  # with the disk busy


class Schedule:
    """Tells when the next save is due. ``every`` is the user's ``save_every``, if any."""

    def __init__(self, every: float | None) -> None:
        self._every = every
        self._last = time.monotonic()
        self._blocked = 0.0
        self.is_due = False  # whether the members have agreed to save at the next chance

    def interval(self, writing: float) -> float:
        """Return the seconds between saves, given those that the last record took to write."""
        return self._every or max(timing.save_every, self._blocked / _BLOCKED, writing / _BUSY)

    def has_come(self, writing: float) -> bool:
        return time.monotonic() >= self._last + self.interval(writing)

    def restart(self, blocked: float = 0.0) -> None:
        """Begin the next interval, after a save that blocked training for so many seconds."""
        self._last = time.monotonic()
        self._blocked = blocked
        self.is_due = False
