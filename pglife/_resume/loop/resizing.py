"""The place in an inner loop at which another number of ranks goes on.

The ranks go on at the same fraction of the loop. A ``DistributedSampler`` deals one permutation out
in turn, so the steps before that place cover the same rows for any number of ranks.
"""

from typing import Any

from pglife._resume import randomness
from pglife._resume.loop.cursor import Cursor, length_of, rows_per_step
from pglife._resume.reading import Reader

Saved = dict[str, Any]  # what `Cursor.state` has returned


def obstacle_in(saved: Saved) -> str:
    """Return why this place means nothing to another number of ranks, or an empty string."""
    if not saved["index"]:
        return ""
    if saved["is_stateful"]:
        return "its iterable has a state of its own on each rank"
    if saved.get("length") is None:
        return "the record does not hold its length"
    if saved.get("draws"):
        return "its iterable draws from the random generator of the loop's body"
    return ""


def index_in(cursor: Cursor, saved: Saved) -> int | None:
    """Return the first step that repeats nothing of what was done, or None if that is unknown."""
    done: int = saved["index"]
    if not done:
        return 0
    length = length_of(cursor.iterable)
    if length is None or cursor.is_stateful:
        return None
    # The lengths are rounded to whole batches, so the numbers of rows are more exact.
    rows_then = saved.get("rows_per_step")
    rows_now = rows_per_step(cursor.iterable)
    if rows_then and rows_now and done < saved["length"]:
        return min(length, _divided_upwards(done * rows_then, rows_now))
    return min(length, _divided_upwards(done * length, saved["length"]))


def _divided_upwards(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def earliest(offers: dict[int, str]) -> str:
    """Return the lowest of the members' indices, or an empty string if one of them has none."""
    return min(offers.values(), key=int) if all(offers.values()) else ""


def moved_to(saved: Saved, index: int, cursor: Cursor) -> Saved:
    """Return a saved place with this index, and without what held only for the earlier ranks."""
    return {
        **saved,
        "began": {**saved["began"], "workers": None},
        "index": index,
        "first": None,
        "length": length_of(cursor.iterable),
    }


def for_a_new_rank(loop: Saved, reader: Reader, random: Saved, *, shares_generators: bool) -> Saved:
    """Return an earlier rank's item ``loop`` with only the random states that all ranks shared.

    ``random`` is the new rank's own state, which takes the place of the others.
    """
    saved = (kind for kind in randomness.KINDS if f"random.{kind}" in reader.record.items)
    shared = [kind for kind in saved if reader.is_alike(f"random.{kind}")]

    def joined(state: Saved | None) -> Saved | None:
        return state and random | {kind: state[kind] for kind in shared if kind in state}

    top = {**loop["top"], "random": joined(loop["top"]["random"])}
    began = {**loop["inner"]["began"], "random": joined(loop["inner"]["began"]["random"])}
    if not shares_generators:
        top["generators"] = []
        began["parts"] = []
    return {**loop, "top": top, "inner": {**loop["inner"], "began": began}}
