"""Samples whether this rank waits for the others, and if it does not, the line that it is at.

The samples become a ``Pace``, from which a slow rank is found. Timing each wait would cost every
step, and would miss the waits in C++, such as a backward's.
"""

import collections
import time

import attrs

from pglife._core.job import Job
from pglife._core.scope import Phase
from pglife._diagnostics import places
from pglife._diagnostics.pace import Pace
from pglife._monitor.glance import Glance, Stillness
from pglife._os import thread_states
from pglife._timing import timing

_MOST_LINES = 6


@attrs.define
class _Samples:
    """The sums of the samples of one stage. All but ``steps`` are in seconds."""

    seconds: float = 0.0
    waited: float = 0.0
    longest_wait: float = 0.0
    current_wait: float = 0.0  # the length so far of the wait that the thread is in
    steps: float = 0.0  # the samples at which the thread had moved
    lines: dict[tuple[str, str], float] = attrs.field(factory=dict)  # the time outside waits

    def halve(self) -> None:
        """Halve every sum, so that older samples count for less."""
        self.seconds /= 2
        self.waited /= 2
        self.longest_wait /= 2
        self.current_wait /= 2
        self.steps /= 2
        self.lines = {line: seconds / 2 for line, seconds in self.lines.items()}


class Meter:
    """Measures the pace of this rank. The timekeeper's thread samples, and any thread reads."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._by_scope: dict[str, _Samples] = {}  # by the key of an open stage
        self._sampled_at = time.monotonic()
        self._stillness = Stillness(self._sampled_at)
        # The first and the latest moment at which the present wait in C++ was sampled.
        self._inferred_wait: tuple[float, float] | None = None

    def sample(self, glance: Glance, due: float) -> None:
        """Count the time since the last sample towards what the thread is doing now.

        ``due`` is when this was meant to run. It may have had to wait for the GIL.
        """
        now = time.monotonic()
        has_moved = self._stillness.update(glance, now)
        seconds = now - self._sampled_at
        self._sampled_at = now
        self._by_scope = {s.key: self._by_scope.get(s.key) or _Samples() for s in glance.scopes}
        scope = glance.stage
        if not (scope and len(scope.plan.members) > 1 and glance.scopes[-1].phase is Phase.RUNNING):
            return
        samples = self._by_scope[scope.key]
        was_waiting = _was_waiting(glance, due)
        seconds = min(seconds, now - scope.began)
        samples.seconds += seconds
        if has_moved:
            samples.steps += 1
        if has_moved or not was_waiting:
            samples.current_wait = 0
        if was_waiting:
            samples.current_wait += seconds
            samples.longest_wait = max(samples.longest_wait, samples.current_wait)
            samples.waited += seconds
        else:
            line = places.user_place(glance.stack)
            samples.lines[line] = samples.lines.get(line, 0) + seconds
        if samples.seconds > timing.sample_half_life:
            samples.halve()
        self._trace_inferred_wait(now, was_waiting and glance.wait.is_inferred, has_moved)

    def _trace_inferred_wait(self, now: float, is_waiting: bool, has_moved: bool) -> None:
        """Tell the timeline of waits in C++. It gets all others from the thread that waits."""
        if self._inferred_wait and (has_moved or not is_waiting):
            self._job.listener.waited("a collective", *self._inferred_wait)
            self._inferred_wait = None
        if is_waiting:
            began = self._inferred_wait[0] if self._inferred_wait else now
            self._inferred_wait = began, now

    def pace(self, glance: Glance) -> Pace | None:
        """Return this rank's pace in its innermost stage, or None if that has no samples."""
        scope = glance.stage
        samples = self._by_scope.get(scope.key) if scope else None
        if not (scope and samples and samples.seconds):
            return None
        lines = collections.Counter(
            {"  ".join(line): seconds for line, seconds in list(samples.lines.items()) if line[0]}
        )
        return Pace(
            space=scope.plan.space,
            seconds=samples.seconds,
            waited=min(max(0, samples.waited - samples.longest_wait), samples.seconds),
            steps=int(samples.steps),
            lines=dict(lines.most_common(_MOST_LINES)),
        )


def _was_waiting(glance: Glance, due: float) -> bool:
    """Return whether the thread was waiting for the other ranks when the sample was due."""
    wait = glance.wait
    if wait.is_blocked and not wait.is_inferred:
        return wait.began is None or wait.began <= due
    if glance.has_queues:
        return glance.is_at_a_sync
    return wait.is_inferred and thread_states.state_of_thread(glance.thread) == "sleeping"
