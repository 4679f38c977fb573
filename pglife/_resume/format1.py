"""The use of records of format 1, which releases up to 0.2.3 wrote.

Such a record notes few inputs, and holds only the objects that the stage was given.
"""

import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from pglife._resume import key_digests, records
from pglife._resume.body import Body, Invocation
from pglife._resume.reading import Reader
from pglife._resume.records import Record
from pglife._resume.values import holders, initial
from pglife._resume.values.anatomy import ATOMS
from pglife._resume.values.holders import Holder, Misfit, State, entries_of
from pglife._text import name_ranks, shown
from pglife._torch import tensors


def digests_of(body: Invocation) -> dict[str, str]:
    """Return the digests of the call's arguments, as a key of format 1 has them."""
    return {name: key_digests.Walk().digest(each) for name, each in body.arguments().items()}


def with_item(arguments: dict[str, str], body: Body) -> dict[str, str]:
    """Add the digest of a map's item to those of the arguments, as format 1 did."""
    return arguments | ({"the item": body.item.digest} if body.item else {})


def differences(record: Record, body: Body) -> list[str]:
    """Return how the first member's function and arguments differ from the record's notes."""
    if not isinstance(body, Invocation):
        return []
    is_edited = record.notes.get("source") != _source_of(body.function.func)
    found = ["its source has changed"] if is_edited and not body.has_version else []
    for name, value in body.arguments().items():
        if (noted := record.notes.get(f"argument {name}")) and not body.ignored.covers(name):
            walk = key_digests.Walk()
            walk.digest(value)
            models = [each for each in walk.others if isinstance(each, torch.nn.Module)]
            is_random = any(initial.grades(each)[0] for each in models)
            if not is_random and noted != key_digests.hash_of(map(_details, walk.others)):
                found.append(f"{name} has changed")
    return found


def _details(value: Any) -> object:
    """Return what format 1 noted of an object, beyond the type and structure in its key."""
    if isinstance(value, torch.nn.Module):
        return [
            *map(tensors.sample, value.parameters()),
            *map(key_digests.settings_of, value.modules()),
        ]
    if isinstance(value, types.FunctionType):
        return _source_of(value)
    return "" if isinstance(value, type) else key_digests.settings_of(value)


def _source_of(function: Any) -> str:
    try:
        return key_digests.hash_of([inspect.getsource(function)])
    except (OSError, TypeError):
        return ""


def put_back(reader: Reader, body: Body, *, has_result: bool) -> Any:
    """Load the arguments that have a state, and return the result."""
    found = dict(pair for name, each in body.arguments().items() for pair in _stateful(name, each))
    restore(reader, "argument.", found)
    known = dict(found)
    for name, module in found.items():
        if isinstance(module, torch.nn.Module):
            parts = *module.named_modules(), *module.named_parameters(), *module.named_buffers()
            known |= {f"{name}.{part}": each for part, each in parts if part}
    name = "result" if "result" in reader.record.items else "shared"
    return reader.load(name, known) if has_result else None


def _stateful(name: str, value: Any, around: tuple[int, ...] = ()) -> Iterator[tuple[str, object]]:
    """Yield the objects with a state in this value, each with its path."""
    if holders.is_stateful(value) or holders.is_generator(value):
        yield name, value
    elif isinstance(value, (dict, list, tuple)) and id(value) not in around:
        for key, each in entries_of(value):
            if not isinstance(each, (int, float, str, torch.Tensor)):
                yield from _stateful(f"{name}.{key}", each, (*around, id(value)))


def restore(
    reader: Reader, prefix: str, objects: Mapping[str, object], but: tuple[object, ...] = ()
) -> None:
    """Load the items with this prefix into the objects of their names, except those in ``but``."""
    saved = reader.names_under(prefix)
    found = {name: holder for name in saved if (holder := _holder_of(objects.get(name)))}
    if missing := [name for name in saved if name not in found]:
        how = f"{name_ranks([reader.member])} had {shown(missing)} then, and has no such object now"
        raise records.misfit(reader.path, how)
    for name in saved:
        reader.require_alike(prefix + name)
    skipped = set(map(id, but))
    reader.restore(prefix, {n: e for n, e in found.items() if id(e.value) not in skipped}, {})


def _holder_of(value: object, around: frozenset[int] = frozenset()) -> Holder | None:
    """Return the holder with which format 1 saved such a value, or None if it had none."""
    if type(value) in ATOMS:
        return None
    if kind := holders.kind_of_holder(value):
        return kind(value)
    if isinstance(value, (dict, list)) and id(value) not in around:
        return _Container(value, around)
    # A tuple cannot change, but what it holds can.
    is_open = isinstance(value, tuple) and value and all(_holder_of(e, around) for e in value)
    return _Container(value, around) if is_open else None


class _Container(Holder):
    """The holder of a dict, list or tuple. Entries that it had at first are restored in place."""

    kind = "container"

    def __init__(self, value: Any, around: frozenset[int]) -> None:
        super().__init__(value)
        found = ((key, _holder_of(each, around | {id(value)})) for key, each in entries_of(value))
        self._slots = {key: holder for key, holder in found if holder}

    def templates(self) -> object:
        return {"slots": {key: each.templates() for key, each in self._slots.items()}}

    def _restore(self, state: State) -> None:
        entries = state["entries"]
        for key, each in state["slots"].items():
            if key in self._slots:
                self._slots[key].restore(each)
                entries[key] = self._slots[key].value
            else:
                entries[key] = _bare(key, each)
        if isinstance(self.value, dict):
            self.value.clear()
            for key, each in entries.items():
                self.value[key] = each
        elif isinstance(self.value, list):
            self.value[:] = entries.values()


def _bare(key: object, state: State) -> object:
    """Return the saved value of an entry that the container no longer begins with."""
    if state["kind"] == "tensor":
        return state["state"]
    if state["kind"] != _Container.kind:
        raise Misfit(f"it has no {state['kind']} under {shown(key)}")
    entries = {**state["entries"], **{k: _bare(k, each) for k, each in state["slots"].items()}}
    return entries if state["is_mapping"] else list(entries.values())
