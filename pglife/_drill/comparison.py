"""Matches the steps of one run with those of the untouched run.

A step is known by the weights before and after it, and never by a count, which the script may have
forgotten to restore. So it does not matter where a restart begins, which stages it skips or runs
again, or which rank does a piece of work. A restart is right if each of its steps is one of the
untouched run's, and if it finishes what the fault has left unfinished.
"""

import collections
from collections.abc import Iterable, Sequence

import attrs

from pglife._drill.traces import Change, Series, Step


@attrs.frozen
class Place:
    """A position in a series."""

    series: Series
    index: int

    @property
    def step(self) -> Step:
        return self.series.steps[self.index]

    @property
    def is_last(self) -> bool:
        return self.index == len(self.series.steps) - 1


@attrs.frozen
class Mismatch:
    """A step that the untouched run has not taken, and the one that it took instead."""

    found: Place
    expected: Place | None  # None if it had no such optimizer
    is_extra: bool = False  # The untouched run ended with the expected step, and this one follows.

    @property
    def number(self) -> int:
        """The step's number, as the untouched run counts."""
        return (
            self.expected.step.number + self.is_extra if self.expected else self.found.step.number
        )

    @property
    def surplus(self) -> int:
        """How many more steps this optimizer took from here on than in the untouched run."""
        taken = len(self.found.series.steps) - self.found.index
        if self.expected is None or self.is_extra:
            return taken
        left = len(self.expected.series.steps) - self.expected.index
        return taken + self.found.series.idle_at_end - left - self.expected.series.idle_at_end


def changes_in(run: Iterable[Series]) -> set[Change]:
    return {step.change for series in run for step in series.steps}


class Reference:
    """The steps of an untouched run."""

    def __init__(self, run: Sequence[Series]) -> None:
        self.run = run
        self._by_weights: dict[str, list[Place]] = collections.defaultdict(list)
        for series in run:
            for index, step in enumerate(series.steps):
                self._by_weights[step.before].append(Place(series, index))

    def _starting_like(self, step: Step) -> list[Place]:
        """Return the steps that begin with the same weights, those of the same rank first."""
        places = self._by_weights.get(step.before, [])
        return sorted(places, key=lambda each: each.series.rank != step.rank)

    def places_of(self, step: Step) -> list[Place]:
        """Return where this run took the same step. Replicas take the same steps."""
        return [each for each in self._starting_like(step) if each.step.after == step.after]

    def without_warm_up(self, series: Series) -> Series:
        """Drop the steps that a restart takes only to create the state that it then loads into."""
        steps = series.steps
        first = next((index for index, step in enumerate(steps) if self.places_of(step)), 0)
        if first and steps[first].before != steps[first - 1].after:
            return attrs.evolve(series, steps=steps[first:])
        return series

    def is_continued_by(self, run: Sequence[Series]) -> bool:
        """Return whether a run that should have begun anew has begun where this one had been."""
        firsts: dict[int, Step] = {}
        for series in self.run:
            firsts.setdefault(series.rank, series.steps[0])
        initial = {step.before for step in firsts.values()}
        weights = {digest for change in changes_in(self.run) for digest in change}
        begun = {series.steps[0].before for series in run}
        return begun.isdisjoint(initial) and not begun.isdisjoint(weights)

    def first_mismatches(self, run: Sequence[Series], done: set[Change]) -> list[Mismatch]:
        """Return the run's first step that differs, on each rank on which it does.

        ``done`` has the steps that came before the run, if it is a restart.
        """
        firsts: dict[int, Place] = {}
        matched = set()
        for series in run:
            for index, step in enumerate(series.steps):
                if not (places := self.places_of(step)):
                    if step.rank not in firsts or step.number < firsts[step.rank].step.number:
                        firsts[step.rank] = Place(series, index)
                    break
                matched.add(places[0].series)
        found = [self._mismatch(place, done, matched) for _, place in sorted(firsts.items())]
        earliest = min((each.number for each in found), default=0)
        return [each for each in found if each.number == earliest]

    def _mismatch(self, found: Place, done: set[Change], matched: set[Series]) -> Mismatch:
        """Find the step that should have been taken in place of one that differs."""
        step = found.step
        if found.index:
            last = self.places_of(found.series.steps[found.index - 1])[0]
            if last.is_last:
                return Mismatch(found, last, is_extra=True)
            return Mismatch(found, Place(last.series, last.index + 1))

        def unlikeliness(series: Series) -> tuple[bool, ...]:
            return series.rank != step.rank, series in matched, series.steps[-1].change in done

        if places := self._starting_like(step):
            place = min(places, key=lambda each: unlikeliness(each.series))
            series = place.series
            # With weights that were never loaded, a restart only seems to be at the first step.
            if place.index or series.steps[0].change not in done:
                return Mismatch(found, place)
        elif alike := [each for each in self.run if each.steps[-1].layout == step.layout]:
            series = min(alike, key=unlikeliness)
            if series.steps[-1].after == step.before:
                return Mismatch(found, Place(series, len(series.steps) - 1), is_extra=True)
        else:
            return Mismatch(found, None)
        # The weights do not show where the run is, but the number of steps that it has left does.
        return Mismatch(found, Place(series, max(0, len(series.steps) - len(found.series.steps))))

    def first_left_out(self, run: Sequence[Series], done: set[Change]) -> Place | None:
        """Return the first step before which an optimizer of the run has stopped, or never began.

        Each of the run's steps must be one of this run's.
        """
        taken = changes_in(run)
        missing = []
        for series in run:
            places = self.places_of(series.steps[-1])
            # Another process may have gone on, if a launcher has restarted the job once more.
            if not any(each.series.steps[-1].change in taken for each in places):
                missing.append(Place(places[0].series, places[0].index + 1))
        if not missing:
            reached = taken | done
            unfinished = [each for each in self.run if each.steps[-1].change not in reached]
            missing = _places_outside(unfinished, reached)
        return _earliest(missing)

    def first_gap(self, taken: set[Change]) -> Place | None:
        """Return this run's first step that is not among those taken."""
        return _earliest(_places_outside(self.run, taken))

    def resumed_at(self, restart: Sequence[Series]) -> Place:
        """Return the step from which a right restart has gone on.

        That is the first that is not an optimizer's first, since it may run an earlier stage again.
        """
        places = [self.places_of(series.steps[0])[0] for series in restart]
        return min(places, key=lambda each: (not each.index, each.step.number))

    def interrupted_places(
        self, restart: Sequence[Series], interrupted: Sequence[Series], rank: int | None
    ) -> list[Place]:
        """Return where a right restart has begun each optimizer that was at work at the fault.

        ``rank`` is the one that the fault has hit, or None for every rank.
        """
        interrupted = [series for series in interrupted if rank in (None, series.rank)]
        done = changes_in(interrupted)
        steps = (step for series in interrupted for step in series.steps)
        early = (step for step in steps if not step.is_after_fault)
        latest = {step.rank: step.change for step in sorted(early, key=lambda each: each.number)}
        places = [self.places_of(series.steps[0])[0] for series in restart]
        finished = done - set(latest.values())
        return [
            each
            for each in places
            if each.series.steps[0].change in done and each.series.steps[-1].change not in finished
        ]

    def longest_beside(self, place: Place) -> Series | None:
        """Return the rank's longest series that lies wholly before or after that of ``place``."""
        first = place.series.steps[0].number
        last = place.series.steps[-1].number
        others = [
            each
            for each in self.run
            if each.rank == place.series.rank
            and len(each.steps) > 1
            and (each.steps[-1].number < first or each.steps[0].number > last)
        ]
        return max(others, key=lambda each: len(each.steps), default=None)


def _places_outside(run: Iterable[Series], changes: set[Change]) -> list[Place]:
    return [
        Place(series, index)
        for series in run
        for index, step in enumerate(series.steps)
        if step.change not in changes
    ]


def _earliest(places: Iterable[Place]) -> Place | None:
    return min(places, key=lambda each: (each.step.number, each.step.rank), default=None)


def repeated_steps(restart: Iterable[Series], done: set[Change]) -> int:
    """Return the most steps that a rank has taken both before and after the restart."""
    steps = (step for series in restart for step in series.steps)
    counts = collections.Counter(step.rank for step in steps if step.change in done)
    return max(counts.values(), default=0)
