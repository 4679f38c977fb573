"""Samples whether this rank waits for the others, and if not, the line that it is at.

Timing each wait would cost every step, and would miss those in C++, such as a backward's.
"""

import collections
import time

import attrs

from pglife._core.job import Job
from pglife._core.scope import Phase
from pglife._diagnostics import places
from pglife._diagnostics.pace import Pace
from pglife._monitor.glance import Glance
from pglife._os import thread_states
from pglife._timing import timing

_MOST_LINES = 6


@attrs.define
class _Tally:
    seconds: float = 0.0
    waited: float = 0.0
    longest: float = 0.0
    present: float = 0.0  # the wait that it is in
    steps: float = 0.0
    lines: dict[tuple[str, str], float] = attrs.field(factory=dict)

    def halve(self) -> None:
        for name in ("seconds", "waited", "longest", "present", "steps"):
            setattr(self, name, getattr(self, name) / 2)
        self.lines = {line: seconds / 2 for line, seconds in self.lines.items()}


class Meter:
    """One thread samples, and any reads."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._tallies: dict[str, _Tally] = {}  # by the key of an open stage
        self._at, self._mark = time.monotonic(), object()
        self._unseen: tuple[float, float] | None = None  # a wait in C++, as far as it was sampled

    def sample(self, glance: Glance, due: float) -> None:
        """``due`` is when this was meant to run. It may have had to wait for the GIL."""
        now, is_still = time.monotonic(), glance.mark == self._mark
        seconds, self._at, self._mark = now - self._at, now, glance.mark
        self._tallies = {s.key: self._tallies.get(s.key) or _Tally() for s in glance.scopes}
        scope = glance.stage
        if not (scope and scope.plan.members[1:] and glance.scopes[-1].phase is Phase.RUNNING):
            return
        tally, waits = self._tallies[scope.key], _waits(glance, due)
        seconds = min(seconds, now - scope.began)
        tally.seconds += seconds
        tally.steps += not is_still
        tally.present = tally.present * is_still + seconds if waits else 0
        tally.longest = max(tally.longest, tally.present)
        if waits:
            tally.waited += seconds
        else:
            line = places.user_place(glance.stack)
            tally.lines[line] = tally.lines.get(line, 0) + seconds
        if tally.seconds > timing.sample_half_life:
            tally.halve()
        self._show(now, waits and glance.inferred, is_still)

    def _show(self, now: float, waits: bool, is_still: bool) -> None:
        """The timeline gets every other wait exactly, from the thread that waits."""
        if self._unseen and not (waits and is_still):
            self._job.listener.waited("a collective", *self._unseen)
            self._unseen = None
        if waits:
            self._unseen = self._unseen[0] if self._unseen else now, now

    def pace(self, glance: Glance) -> Pace | None:
        scope = glance.stage
        if not (scope and (tally := self._tallies.get(scope.key)) and tally.seconds):
            return None
        lines = collections.Counter(
            {"  ".join(at): s for at, s in list(tally.lines.items()) if at[0]}
        )
        return Pace(
            space=scope.plan.space,
            seconds=tally.seconds,
            waited=min(max(0, tally.waited - tally.longest), tally.seconds),
            steps=int(tally.steps),
            lines=dict(lines.most_common(_MOST_LINES)),
        )


def _waits(glance: Glance, due: float) -> bool:
    if wait := glance.wait or (glance.waiting and glance.waiting.need and glance.waiting):
        return wait.began <= due
    if glance.delegated:
        return True
    if glance.has_queues:
        return glance.is_at_a_sync
    return glance.inferred and thread_states.state_of_thread(glance.thread) == "sleeping"
