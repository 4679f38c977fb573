"""Recognising numbers that the user's code has taken from a clock: readings, and durations.

Such numbers are no inputs, and a record does not overwrite a reading. Only the wall clock shows
numbers that nothing else would. Any other number is a time only if the bytecode has assigned it
from a clock. If that cannot be seen, it counts like any setting.
"""

import contextlib
import enum
import fractions
import functools
import sys
import time
import types
from collections.abc import Iterator, Mapping
from importlib.machinery import SourceFileLoader
from typing import Any

from pglife._diagnostics import places
from pglife._os.class_cache import per_class
from pglife._os.signatures import parameters_of
from pglife._resume.reach import assignments, attributes
from pglife._resume.reach.assignments import ANY_ITEM, CALL, NAME, OPERATION, RESULT, Expression
from pglife._resume.reach.attributes import Namespace
from pglife._resume.reach.instructions import CONSTANT
from pglife._resume.reach.ownership import Ownership
from pglife._resume.reach.uses import Part
from pglife._resume.values import anatomy, deadlines, stamps

_CLOCKS = time.time, time.monotonic, time.perf_counter, time.process_time
_CLOCK_NAMES = frozenset([*(each.__name__ for each in _CLOCKS), "default_timer"])
_LONGEST = 1e7  # No duration has more seconds.


class _Holds(enum.Enum):
    """What the code assigns to a variable, an attribute or an item, apart from constants."""

    ONLY_TIMES = enum.auto()
    SOME_TIMES = enum.auto()
    A_DEADLINE = enum.auto()


_TimedPlaces = dict[Expression, _Holds]


class Timers:
    """The set of times in the running code, and in the code and objects that are added."""

    def __init__(self) -> None:
        self._found: set[float] = set()
        self._deadlines: set[float] = set()  # These are of the monotonic clock.
        self._modules: set[str] = set()
        frame: types.FrameType | None = sys._getframe(1)
        while frame:
            if places.is_own(frame.f_code.co_filename):
                self.add_code(attributes.namespace_in(frame))
            frame = frame.f_back

    def __contains__(self, value: object) -> bool:
        return type(value) is float and value in self._found

    def is_deadline(self, value: object) -> bool:
        """Return whether the code has computed the value as in ``time.monotonic() + limit``."""
        return type(value) is float and value in self._deadlines

    def add_code(self, namespace: Namespace) -> None:
        """Add the times that this code and its module have assigned to variables."""
        code = namespace.code
        self._add(namespace, _places_in((code,), _clocks_in(code, namespace.globals)))
        self._add_module(namespace.globals)

    def add_object(self, value: object) -> None:
        """Add the times that the methods of the value's class have assigned to its attributes."""
        if type(value) is types.ModuleType:
            self._add_module(vars(value))
            return
        for place, holds in _places_of_class(type(value)).items():
            first = anatomy.attributes_of(value).get(str(place.parts[0].key))
            self._add_values(first, place._replace(parts=place.parts[1:]), holds)

    def _add_module(self, variables: dict[str, Any]) -> None:
        """Add the times in a module's globals.

        It no longer runs, so its code is read from its file.
        """
        loader = variables.get("__loader__")
        if type(loader) is not SourceFileLoader or loader.path in self._modules:
            return
        self._modules.add(loader.path)
        is_imported = loader.name != "__main__" and places.is_own(loader.path)
        if is_imported and (code := _code_of(loader.name, loader.path)):
            self.add_code(Namespace(code, variables, lambda name: None))

    def _add(self, namespace: Namespace, found: _TimedPlaces) -> None:
        for place, holds in found.items():
            self._add_values(namespace.read(place.value), place, holds)

    def _add_values(self, root: object, place: Expression, holds: _Holds) -> None:
        for each in _values_at(root, place):
            is_duration = holds is _Holds.ONLY_TIMES and _may_be_duration(each)
            if holds is _Holds.A_DEADLINE:
                if deadlines.may_be_monotonic(each):
                    self._deadlines.add(each)
            elif stamps.may_be_monotonic(each) or is_duration:
                self._found.add(each)


def is_time_of_this_run(value: object, owner: object = None) -> bool:
    """Return whether a clock has shown this value in this process, or it is a deadline.

    ``owner`` has it as an attribute.
    """
    if not deadlines.may_be_monotonic(value):
        return stamps.is_clock_reading(value) or deadlines.is_deadline(value)
    timers = Timers()
    timers.add_object(owner)
    return value in timers or timers.is_deadline(value)


def _may_be_duration(value: object) -> bool:
    """Return whether the value may be a measured duration.

    A round number, which somebody may have chosen, is none.
    """
    if type(value) is not float or not 0 < value < _LONGEST:
        return False
    return float(fractions.Fraction(value).limit_denominator(100_000)) != value


def _values_at(root: object, place: Expression) -> list[Any]:
    """Return the values that the place's attributes and items lead to from ``root``."""
    ownership = Ownership("")
    if place.parts and (last := place.parts[-1]).is_item:
        # Any kind of dict is read as a plain one here, so that a `defaultdict` makes no new item.
        holder = attributes.follow(root, place.parts[:-1], ownership)
        if not holder.rest and issubclass(type(holder.value), dict):
            if last == ANY_ITEM:
                return list(dict.values(holder.value))
            return [dict.get(holder.value, last.key)]
    reached = attributes.follow(root, place.parts, ownership)
    return [] if reached.rest else [reached.value]


@functools.lru_cache(256)
def _code_of(name: str, path: str) -> types.CodeType | None:
    with contextlib.suppress(OSError, SyntaxError, ImportError):
        return SourceFileLoader(name, path).get_code(name)
    return None


def _clocks_in(
    code: types.CodeType, variables: Mapping[str, Any], *, has_helpers: bool = True
) -> frozenset[str]:
    """Return the globals that the code names which are clocks, or functions that return a time."""
    found = set()
    for name in _names_in(code):
        value = variables.get(name)
        if any(value is each for each in _CLOCKS):
            found.add(name)
        elif has_helpers and type(value) is types.FunctionType:
            inner = _clocks_in(value.__code__, value.__globals__, has_helpers=False)
            if _places_in((value.__code__,), inner).get(RESULT) is _Holds.ONLY_TIMES:
                found.add(name)
    return frozenset(found)


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    return frozenset(name for each in assignments.nested_in(code) for name in each.co_names)


@per_class
def _places_of_class(kind: type) -> _TimedPlaces:
    """Return the attributes of ``self`` to which a class's methods or fields assign a time."""
    methods = [
        each
        for base in kind.__mro__
        for each in vars(base).values()
        if type(each) is types.FunctionType and each.__code__.co_varnames[:1] == ("self",)
    ]
    clocks = frozenset[str]().union(*(_clocks_in(e.__code__, e.__globals__) for e in methods))
    found = _places_in(tuple(each.__code__ for each in methods), clocks)
    found = {place: each for place, each in found.items() if place.value == "self" and place.parts}
    for name, field in vars(kind).get("__dataclass_fields__", {}).items():
        if any(field.default_factory is each for each in _CLOCKS):
            found[Expression(NAME, "self", (Part(name),))] = _Holds.SOME_TIMES
    return found


@functools.lru_cache(4096)
def _places_in(codes: tuple[types.CodeType, ...], clocks: frozenset[str]) -> _TimedPlaces:
    """Return the variables, attributes and items to which this code assigns a time."""
    if not (clocks or any(_CLOCK_NAMES & _names_in(each) for each in codes)):
        return {}
    pairs = [pair for code in codes for pair in _assignments_in(code)]
    timed: set[Expression] = set()
    while True:  # A time that is assigned on makes another place a timed one.
        more = {place for place, value in pairs if _is_time(value, timed, clocks)} - timed
        if not more:
            break
        timed |= more
    mixed = {
        p for p, value in pairs if not (value.kind == CONSTANT or _is_time(value, timed, clocks))
    }
    mixed |= {Expression(NAME, name) for code in codes for name in parameters_of(code)}
    found = {p: _Holds.A_DEADLINE for p, value in pairs if _is_deadline(value, timed, clocks)}
    return found | {p: _Holds.SOME_TIMES if p in mixed else _Holds.ONLY_TIMES for p in timed}


def _assignments_in(code: types.CodeType) -> Iterator[tuple[Expression, Expression]]:
    """Yield the target and the value of each assignment in the code.

    A function inside it counts too, but not for the variables that are that function's own.
    """
    for each in assignments.nested_in(code):
        own = () if each is code else (*each.co_varnames, *each.co_cellvars, RESULT.value)
        for effect in assignments.effects_in(each):
            if effect.target and effect.target.kind == NAME and effect.target.value not in own:
                yield effect.target, effect.value
                for part, value in effect.value.entries():
                    yield effect.target.taking(part), value


def _is_deadline(expression: Expression, timed: set[Expression], clocks: frozenset[str]) -> bool:
    """Return whether the expression adds settings to a time, as in ``start + limit - margin``."""
    if expression.kind != OPERATION or expression.value not in ("+", "-"):
        return False
    if expression.value == "+" and any(_is_time(e, timed, clocks) for e in expression.operands):
        return True
    return _is_deadline(expression.operands[0], timed, clocks)


def _is_time(expression: Expression, timed: set[Expression], clocks: frozenset[str]) -> bool:
    """Return whether the expression gives a time.

    One with a setting added, like a deadline, does not.
    """
    if expression.kind == CALL:
        function = expression.operands[0]
        if function.kind != NAME or len(expression.operands) > 1:
            return False
        if not function.parts:
            return function.value in clocks
        return "time" in function.value and function.last_name in _CLOCK_NAMES
    if expression.kind != OPERATION:
        return expression in timed
    left, right = (_is_time(each, timed, clocks) for each in expression.operands)
    is_scaled = left and expression.operands[1].kind == CONSTANT
    return {
        "+": left and right,
        "+=": right,
        "-": left and expression.operands[1].kind != CONSTANT,
        "*": is_scaled,
        "/": is_scaled,
    }.get(expression.value, False)
