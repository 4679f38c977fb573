"""The place in an inner loop at which another number of ranks goes on.

The ranks go on by themselves only if the same data is left. That is so for a loader over a
``DistributedSampler``, and for an iterable that gives each rank the items which it gave before.
After an accept, they go on at the same fraction of any iterable that has a length.
"""

from typing import Any

from pglife._resume import randomness
from pglife._resume.loop import dealing
from pglife._resume.loop.cursor import Cursor, length_of, order_of
from pglife._resume.reading import Reader
from pglife._text import shown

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


def rows_done(cursor: Cursor, saved: Saved) -> int | None:
    """Return how many rows of the sampler's permutation are done, if it is the saved one."""
    is_dealt = saved.get("rows_per_step") and dealing.deal_of(cursor.iterable)
    if not is_dealt or cursor.is_stateful or saved.get("order") != order_of(cursor.iterable):
        return None
    step, rows = saved["began"].get("dealt") or (0, 0)
    return int(rows + (saved["index"] - step) * saved["rows_per_step"])


def index_in(cursor: Cursor, saved: Saved) -> int | None:
    """Return the step at which these ranks go on, or None if that is unknown."""
    done: int = saved["index"]
    if not done and not saved["began"].get("dealt"):
        return 0
    length = length_of(cursor.iterable)
    if length is None or cursor.is_stateful:
        return None
    rows = rows_done(cursor, saved)
    deal = dealing.deal_of(cursor.iterable)
    if deal and rows is not None and done < saved["length"]:
        return length - deal.steps_after(rows)
    return min(length, dealing.divided(done * length, saved["length"], rounds_down=False))


def doubt_about(cursor: Cursor, saved: Saved, shares: list[str]) -> str:
    """Return why other data may be left than was then, or an empty string.

    The cursor has gone to its place. ``shares`` are the variables whose size has changed.
    """
    if saved["index"] == saved["length"] or rows_done(cursor, saved) is not None:
        return ""
    now = cursor.state(cursor.index)
    if now["length"] != saved["length"]:
        return f"it had {saved['length']} steps, and now has {now['length']}"
    if any(saved.get(key) not in (None, now[key]) for key in ("first", "order")):
        return "it now has other items"
    return f"the size of {shown(shares[0])} has changed" if shares else ""


def doubt_about_data_sets(digests: dict[int, str]) -> str:
    """Return a reason as ``doubt_about`` does, if the members' data sets are not the same."""
    return "each rank has a data set of its own" if len(set(digests.values())) > 1 else ""


def earliest(offers: dict[int, str]) -> str:
    """Return the lowest of the members' indices, or an empty string if one of them has none."""
    return min(offers.values(), key=int) if all(offers.values()) else ""


def moved_to(saved: Saved, index: int, cursor: Cursor) -> Saved:
    """Return a saved place with this index, and without what held only for the earlier ranks."""
    rows = rows_done(cursor, saved)
    dealt = None if rows is None or saved["index"] == saved["length"] else (index, rows)
    return {
        **saved,
        "began": {**saved["began"], "workers": None, "dealt": dealt},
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
