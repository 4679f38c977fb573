"""Finds the attributes of a user's object that describe one run, and that no resume may put back.

An earlier run's deadline would end the training, and its flag that a file is open would be untrue.
"""

import re
import types
from collections.abc import Collection, Sequence

from pglife._os.class_cache import per_class
from pglife._resume.reach import assignments
from pglife._resume.reach.assignments import CALL, NAME, Expression
from pglife.integrations import _states as states

_TEMPORARY = "mkdtemp", "mkstemp", "mktemp"  # Their paths last no longer than a run's times do.
_SETS_UP = re.compile(r"register_\w*hook|addHandler|Thread")
_CLOCKS = frozenset(
    ("time", "monotonic", "perf_counter", "process_time", "default_timer", "now", "utcnow", "today")
)


@per_class
def timed_in(kind: type) -> frozenset[str]:
    """Return the attributes that the class computes from a clock and from no earlier value.

    A sum of durations is not among them, and nor is a container that holds some.
    """
    timed = _timed_places([code for _, code in _own_methods(kind)])
    return frozenset(each for each in timed if isinstance(each, str))


def holding_times(codes: Sequence[types.CodeType]) -> set[str]:
    """Return the names of the variables and attributes that get a time or a temporary path."""
    timed = _timed_places(codes)
    holders = []
    for code in codes:
        for _, target, value in assignments.effects_in(code):
            if target:
                if _place(code, target) in timed:
                    holders.append(target)
                continue
            function, *arguments = value.operands
            if function.last_name == "append" and any(_is_time(code, e, timed) for e in arguments):
                holders.append(function)
    variables = {str(each.value) for each in holders}
    return variables | {str(each.parts[0].key) for each in holders if each.parts}


def _timed_places(codes: Sequence[types.CodeType]) -> set[object]:
    pairs = [
        (_place(code, effect.target), effect.value, code)
        for code in codes
        for effect in assignments.effects_in(code)
        if effect.target and effect.target.kind == NAME
    ]
    timed: set[object] = set()
    while more := {
        place
        for place, value, code in pairs
        if place not in timed and _is_time(code, value, timed) and not _reads(code, value, {place})
    }:
        timed |= more
    return timed


def flags_of(kind: type, left_alone: Collection[str]) -> set[str]:
    """Return the attributes that are only ever set together with one of those left alone.

    A method that registers a hook, or starts a thread, also sets up what no checkpoint holds.
    """
    together: set[str] = set()
    apart: set[str] = set()
    for name, code in _own_methods(kind):
        targets = (effect.target for effect in assignments.effects_in(code))
        stored = {place for each in targets if each and type(place := _place(code, each)) is str}
        sets_up = not stored.isdisjoint(left_alone) or any(map(_SETS_UP.fullmatch, code.co_names))
        if name != "__init__":
            (together if sets_up else apart).update(stored)
    return together - apart


def _own_methods(kind: type) -> list[tuple[str, types.CodeType]]:
    return list(states.methods_of(filter(states.is_own, kind.__mro__)))


def _place(code: types.CodeType, name: Expression) -> object:
    """Return the attribute's name for one of ``self``, and a tuple for any other place."""
    if name.value == "self" and len(name.parts) == 1 and not name.parts[0].is_item:
        return name.parts[0].key
    return code, name.value, name.parts


def _is_time(code: types.CodeType, value: Expression, timed: Collection[object]) -> bool:
    """Return whether this is a clock's reading or a temporary path, or is computed from one."""
    if value.kind == NAME:
        return _place(code, value) in timed
    if value.kind == CALL:
        function, *arguments = value.operands
        if function.last_name in ("int", "float", "round", "Path"):
            return any(_is_time(code, each, timed) for each in arguments)
        return function.last_name in (*_CLOCKS, *_TEMPORARY)
    is_arithmetic = value.kind == assignments.OPERATION
    return is_arithmetic and any(_is_time(code, each, timed) for each in value.operands)


def _reads(code: types.CodeType, value: Expression, places: Collection[object]) -> bool:
    if value.kind == NAME:
        return _place(code, value) in places
    return any(_reads(code, each, places) for each in value.operands)
