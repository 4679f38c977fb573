"""Compares the state that an optimizer does not train, once all its steps are known to match.

A forgotten buffer, moving average or loss scale may never change the trained weights. Such state
counts only if it has changed during the untouched run, and still differs at the last step. That
leaves out the models of earlier work, and a scratch copy that the script fills before each use.
"""

from collections.abc import Collection, Sequence

import attrs

from pglife._drill.comparison import Place, Reference
from pglife._drill.traces import Series


@attrs.frozen
class Difference:
    """A piece of state that differs, and the first step at which it does."""

    name: str
    number: int  # as the untouched run counts
    rank: int


def first_difference(reference: Reference, run: Sequence[Series]) -> Difference | None:
    """Return the earliest difference that lasts. Each step must be one of the reference's."""
    found = (_of_series(reference, series) for series in run)
    return min(filter(None, found), key=lambda each: (each.number, each.rank), default=None)


def _of_series(reference: Reference, series: Series) -> Difference | None:
    last = Place(series, len(series.steps) - 1)
    expected, lasting = _compared(reference, last)
    if not (lasting and expected.is_last):
        return None
    for index in range(last.index):
        earlier, names = _compared(reference, Place(series, index), among=set(lasting))
        if names:
            return Difference(names[0], earlier.step.number, series.rank)
    return Difference(lasting[0], expected.step.number, series.rank)


def _compared(
    reference: Reference, found: Place, among: Collection[str] | None = None
) -> tuple[Place, list[str]]:
    """Return where the reference took this step, and the names of what it had there and this lacks.

    Only digests are matched, since a copy of a module has the same names as the original.
    """
    places = reference.places_of(found.step)
    ours = {digest for _, digest in _state_at(found)}

    def lacking(place: Place) -> list[str]:
        # The probe has found all that it ever will by an optimizer's second step.
        early = Place(place.series, min(1, place.index))
        harmless = ours | {digest for _, digest in _state_at(early)}
        names = (name for name, digest in _state_at(place) if digest not in harmless)
        return [name for name in names if among is None or name in among]

    # Another rank stands in only where the work has moved, as the items of a map may.
    candidates = [each for each in places if each.step.rank == found.step.rank] or places
    return min(((each, lacking(each)) for each in candidates), key=lambda pair: len(pair[1]))


def _state_at(place: Place) -> list[tuple[str, str]]:
    names = place.series.detail(place.step.untrained_names_at)
    return list(zip(names, place.series.checksums(place.step.untrained_at), strict=True))
