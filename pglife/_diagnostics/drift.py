"""Compares two ranks' samples of a DDP model, and writes the warning that they have drifted."""

from collections.abc import Mapping, Sequence

from pglife._diagnostics import advice
from pglife._text import name_ranks, shown

# Unlike hardware rounds differently, so only a difference above this share of the values counts.
_TOLERANCE = 1e-4

# A key is a parameter's name, a step and more, with NULs between. The first of its numbers is the
# precision of the rest.
Samples = Mapping[str, Sequence[float]]


def first_difference(ours: Samples, theirs: Samples) -> str:
    """Return the key of the earliest sample that both have taken and that differs, or ''."""
    for key, (precision, *values) in ours.items():
        others = theirs.get(key, ())[1:]
        if values and len(others) == len(values):
            limit = max(_TOLERANCE, 2 * precision) * max(map(abs, values))
            if any(abs(a - b) > limit for a, b in zip(values, others, strict=True)):
                return key
    return ""


def warning(stage: str, ranks: Sequence[int], key: str, place: str) -> str:
    """Say that these two ranks differ in the sample ``key`` of the model wrapped at ``place``."""
    name, step, _ = key.split("\0", 2)
    return (
        f"in stage {shown(stage)}, the replicas of a DDP model have drifted apart: after step "
        f"{step}, {name_ranks(ranks)} had different values of parameter {shown(name)}.\n"
        f"  wrapped at {place}\n{advice.FOR_DRIFT}"
    )
