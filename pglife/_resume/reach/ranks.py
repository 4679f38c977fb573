"""Finding the names with which the user's code computes, as with ``seed + args.local_rank``.

A copy of one of the launcher's numbers is free to differ between runs for as long as it only picks
a device or is shown. If the code computes with it, it is an input like any other.
"""

import functools
import re
import types
from collections.abc import Collection, Iterator

from pglife._resume.reach import assignments
from pglife._resume.reach.assignments import CALL, NAME, OPERATION, TEXT, Expression
from pglife._resume.reach.instructions import CONSTANT

# What goes to a function, a keyword or a variable of such a name does not reach the result.
_HARMLESS = re.compile(
    r"to|cuda|xpu|npu|hpu|.*(device|gpu|dev)(_?ids?|_map|s|_count|_properties|_name)?|map_location"
    r"|print|debug|info|warn(ing)?|error|exception|log|set_description|tqdm|trange|disable|desc"
    r"|.*memory.*|synchronize|barrier|(get|setup|create|init)_?logg(er|ing)",
    re.IGNORECASE,
)
_DEVICE = re.compile(r"(cuda|xpu|npu|hpu|mps):.*")


def computed_with(codes: Collection[types.CodeType]) -> set[object]:
    """Return the last names of the variables, attributes and items that these compute with."""
    every = [each for code in codes for each in assignments.nested_in(code)]
    own = {each.co_name: each for each in every}
    found: set[object] = set()
    copies: set[tuple[object, object]] = set()  # Each is a name, and one that is assigned to it.
    for code in every:
        for target, source in _flows_in(code):
            if isinstance(target, tuple) and target[0] in own:
                copies.add((_parameter_of(own[target[0]], target[1]), source))
            elif isinstance(target, str):
                copies.add((target, source))
            else:
                found.add(source)
    while more := {source for target, source in copies if target in found} - found:
        found |= more
    return found


def _parameter_of(code: types.CodeType, parameter: int | str) -> str:
    """Return the name of a parameter that is given by its position or its keyword."""
    if isinstance(parameter, str):
        return parameter
    names = [each for each in code.co_varnames[: code.co_argcount] if each != "self"]
    return names[parameter] if parameter < len(names) else ""


@functools.lru_cache(4096)
def _flows_in(code: types.CodeType) -> tuple[tuple[object, object], ...]:
    """Return where each name goes, and that name.

    It goes to another name, to a function's name with a parameter, or to None for a computation.
    """
    found: list[tuple[object, object]] = []
    for _, target, value in assignments.effects_in(code):
        if target and not _is_harmless(target.last_name):
            is_copy = target != assignments.RESULT and assignments.ANY_ITEM not in target.parts
            found += _flows_from(value, str(target.last_name) if is_copy else None)
    for each in assignments.dropped_in(code):
        found += _flows_from(each, None)
    return tuple(found)


def _flows_from(expression: Expression, target: object) -> Iterator[tuple[object, object]]:
    """Yield where the names in an expression go, if the expression itself goes to ``target``."""
    if expression.kind == NAME:
        yield target, expression.last_name
    elif expression.kind == CALL:
        function, *arguments = expression.operands
        if _is_harmless(function.last_name):
            return
        if owner := assignments.owner_of(function):
            if _is_device(owner):
                return
            yield from _flows_from(owner, None)
        parameters = [*range(len(arguments) - len(expression.value)), *expression.value]
        for parameter, argument in zip(parameters, arguments, strict=True):
            if not _is_harmless(parameter):
                yield from _flows_from(argument, (function.last_name, parameter))
    elif not _is_device(expression):
        for each in expression.operands:
            yield from _flows_from(each, None if expression.kind == OPERATION else target)


def _is_harmless(name: object) -> bool:
    return isinstance(name, str) and bool(_HARMLESS.fullmatch(name))


def _is_device(expression: Expression) -> bool:
    """Return whether the expression is, or begins with, a text such as "cuda:"."""
    if expression.kind in (TEXT, OPERATION):
        return _is_device(expression.operands[0])
    return expression.kind == CONSTANT and bool(_DEVICE.fullmatch(str(expression.value)))
