"""From the saved changes of a container or an instance to its whole value, or to named parts.

A ``change`` is what a node of ``values/nodes.py`` gives, and ``others`` is what
``values/unchanged.py`` has saved beside it. Records from before 0.3.0 have no ``others``.
"""

from collections.abc import Mapping
from typing import Any

from pglife._resume.inputs.kinds import Inputs
from pglife._text import shown

Others = Mapping[str, Any] | None


def _is_sequence(change: Any) -> bool:
    return isinstance(change[0], bool)


def written_in(change: Any) -> list[Any]:
    """Return the values that were written or appended."""
    return list(change[1] if _is_sequence(change) else change[0].values())


def is_whole(path: str, change: Any, others: Others, inputs: Inputs) -> bool:
    """Return whether the record holds every entry of the object at this path."""
    if others is not None:
        return "entries" in others
    # The inputs show what it had at first. A loop's name for that has a space at its end.
    path = path.removesuffix(".__dict__")
    first = inputs.get(f"{path} ") or inputs.get(path)
    if _is_sequence(change):
        return not change[0] or (first is not None and first.shown == "[]")
    fields = {each.strip() for each in inputs if each.startswith((f"{path}[", f"{path}."))}
    written = {path + form for key in change[0] for form in (f"[{key!r}]", f".{key}")}
    return bool(fields) and fields <= written


def joined(change: Any, others: Others) -> Any:
    """Return a whole list, or a whole dict of entries or attributes."""
    if _is_sequence(change):
        return [*(others["entries"] if others else ()), *change[1]]
    if not others:
        return change[0]
    entries = {**others["entries"], **change[0]}
    if any(key not in entries for key in others["order"]):  # A key is equal only to itself.
        return entries
    return {key: entries[key] for key in others["order"]}


def parts_of(path: str, change: Any, others: Others) -> dict[str, int | slice]:
    """Return the end of each part's name, with the part's place in ``written_in``."""
    if _is_sequence(change):
        start = others["start"] if others else -len(change[1])
        return {f"[{start}:]": slice(None)}
    is_instance = path.endswith(".__dict__")
    return {
        f".{key}" if is_instance else f"[{shown(key)}]": index
        for index, key in enumerate(change[0])
    }
