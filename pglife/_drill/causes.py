"""Says which parameter differs at a mismatch, and what else does."""

from collections.abc import Iterator, Sequence

from pglife._drill.comparison import Mismatch, Place, Reference
from pglife._text import name_ranks, one_line

WEIGHTS = "weights"
LEARNING_RATE = "learning rate"
RANDOM_STATE = "random state"


def parameter_of(mismatch: Mismatch) -> str | None:
    """Return the first parameter that differs before the step, or else the first after it."""
    found, expected = mismatch.found, mismatch.expected
    if expected is None or mismatch.is_extra:
        return None
    if found.step.before != expected.step.before:
        offsets = found.step.before_at, expected.step.before_at
    else:
        offsets = found.step.after_at, expected.step.after_at
    names: list[str] = expected.series.detail(expected.step.names_at)
    ours = found.series.checksums(offsets[0])
    theirs = expected.series.checksums(offsets[1])
    pairs = zip(names, ours, theirs, strict=False)
    return next((name for name, one, other in pairs if one != other), None)


def causes_of(mismatches: Sequence[Mismatch], control: Reference) -> dict[str, str]:
    """Return what else differs at that step on any rank, each with a phrase for the report.

    Whatever differs in ``control`` too, a second untouched run, has no effect and is left out. An
    example is a generator that the script neither seeds nor uses.
    """
    ranks: dict[str, list[int]] = {}
    phrases: dict[str, str] = {}
    for mismatch in mismatches:
        if mismatch.expected and not mismatch.is_extra:
            for cause, phrase in _differences(mismatch.found, mismatch.expected, control):
                phrases.setdefault(cause, phrase)
                ranks.setdefault(cause, []).append(mismatch.found.step.rank)
    for cause in phrases:
        if len(ranks[cause]) < len(mismatches):
            phrases[cause] += f" on {name_ranks(ranks[cause])}"
    return phrases


def _differences(found: Place, expected: Place, control: Reference) -> Iterator[tuple[str, str]]:
    again = control.places_of(expected.step)[0]
    ours, theirs, controls = (
        each.series.detail(each.step.facts_at) for each in (found, expected, again)
    )

    def differing(kind: str) -> list[str]:
        steady = (name for name in theirs[kind] if theirs[kind][name] == controls[kind].get(name))
        return [name for name in steady if ours[kind].get(name) != theirs[kind][name]]

    if found.step.before != expected.step.before:
        yield WEIGHTS, "the weights before the step"
    for name in differing("optimizer"):
        if name == LEARNING_RATE:
            rate, right = (one_line(each["optimizer"][name], 80) for each in (ours, theirs))
            yield name, f"the learning rate ({rate} in place of {right})"
        else:
            yield name, f"the {name}"
    if owners := differing("random"):
        yield RANDOM_STATE, f"the random state ({', '.join(owners)})"
