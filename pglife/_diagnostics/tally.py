"""The tally of a map says how many of its items are done, and how long the rest will take."""

from collections.abc import Sequence

import attrs

from pglife._text import duration

# These are the map's counts in the store. Read in this order, none is ever ahead of "taken".
COUNTS = "done", "skipped", "failed", "taken"


@attrs.frozen(kw_only=True)
class Tally:
    """The numbers of a map's items in each state."""

    items: int
    done: int = 0  # including those that were skipped
    skipped: int = 0  # done in an earlier run
    failed: int = 0
    running: int = 0

    @staticmethod
    def of(items: int, counts: Sequence[bytes | None]) -> "Tally":
        """Build a tally from the store's values of ``COUNTS``."""
        done, skipped, failed, taken = (int(each or 0) for each in counts)
        running = min(taken, items) - done - skipped - failed
        return Tally(
            items=items, done=done + skipped, skipped=skipped, failed=failed, running=running
        )

    def seconds_left(self, spent: float) -> float | None:
        """Estimate the time left from the pace so far, or return None until an item has run.

        The running items count as half done.
        """
        ran = self.done - self.skipped + self.failed
        left = self.items - self.done - self.failed
        if not ran:
            return None
        return spent * (left - self.running / 2) / (ran + self.running / 2)

    def text(self, spent: float) -> str:
        """Describe the tally in one line, given the seconds that the map has taken so far."""
        earlier = f" ({self.skipped:,} in an earlier run)" if self.skipped else ""
        said = f"{self.done:,} of {self.items:,} done{earlier}, {self.failed:,} failed"
        if self.done + self.failed == self.items:
            return f"{said}, in {duration(spent)}"
        left = self.seconds_left(spent)
        said += f", {self.running:,} running"
        return said if left is None else f"{said}, about {duration(max(1, round(left)))} left"
