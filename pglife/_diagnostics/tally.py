"""How far a map has come. Pure."""

from collections.abc import Sequence

import attrs

from pglife._text import duration

COUNTS = "done", "skipped", "failed", "taken"  # read in this order, they are never ahead of `taken`


@attrs.frozen(kw_only=True)
class Tally:
    items: int
    done: int = 0  # with those that were skipped
    skipped: int = 0
    failed: int = 0
    running: int = 0

    @staticmethod
    def of(items: int, counts: Sequence[bytes | None]) -> "Tally":
        done, skipped, failed, taken = (int(each or 0) for each in counts)
        running = min(taken, items) - done - skipped - failed
        return Tally(
            items=items, done=done + skipped, skipped=skipped, failed=failed, running=running
        )

    def seconds_left(self, spent: float) -> float | None:
        """At the pace so far, with the running items half done. None until one has run."""
        ran, left = self.done - self.skipped + self.failed, self.items - self.done - self.failed
        return spent * (left - self.running / 2) / (ran + self.running / 2) if ran else None

    def text(self, spent: float) -> str:
        earlier = f" ({self.skipped:,} in an earlier run)" * bool(self.skipped)
        said = f"{self.done:,} of {self.items:,} done{earlier}, {self.failed:,} failed"
        if self.done + self.failed == self.items:
            return f"{said}, in {duration(spent)}"
        left = self.seconds_left(spent)
        said += f", {self.running:,} running"
        return said if left is None else f"{said}, about {duration(max(1, round(left)))} left"
