"""Computes a simple test of the user's again, in its running frame, without running their code.

After ``if step >= most or time.time() > deadline: break``, that tells which of the two has held.
"""

import datetime
import operator
import time
import types
from typing import Any

from pglife._resume.exits.statements import Statement
from pglife._resume.reach import assignments, attributes
from pglife._resume.reach.assignments import CALL, NAME, OPERATION, Expression
from pglife._resume.reach.instructions import CONSTANT
from pglife._resume.reach.ownership import Ownership
from pglife._resume.reach.uses import Part
from pglife._resume.reach.variables import UNBOUND

_PLAIN = type(None), bool, int, float, datetime.datetime, datetime.timedelta, datetime.timezone
_FUNCTIONS = time.time, time.monotonic, time.perf_counter, datetime.timedelta, int, float, min, max
_METHODS = "now", "utcnow", "total_seconds"
_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class _Unknown(Exception):
    """The value cannot be computed safely."""


def outcome_of(test: Statement, frame: types.FrameType) -> bool | None:
    """Return how the test would come out now, or None if that cannot be told."""
    *steps, jump = (each for each in test.instructions if each.name != "TO_BOOL")
    if test.code != frame.f_code or not steps or "NONE" in jump.name:
        return None
    try:
        if steps[-1].name == "COMPARE_OP":
            operands = tuple(assignments.stack_after(steps[:-1])[-2:])
            expression = Expression(OPERATION, steps[-1].value, operands=operands)
        else:
            expression = assignments.stack_after(steps)[-1]
        return bool(_plain(expression, frame))
    except (_Unknown, ArithmeticError, LookupError, TypeError, ValueError):
        return None


def _plain(expression: Expression, frame: types.FrameType) -> Any:
    value = _value(expression, frame)
    if type(value) not in _PLAIN:
        raise _Unknown
    return value


def _value(expression: Expression, frame: types.FrameType) -> Any:
    if expression.kind == CONSTANT:
        return expression.value
    if expression.kind == OPERATION:
        return _OPERATORS[expression.value](*(_plain(e, frame) for e in expression.operands))
    if expression.kind == CALL:
        return _result(expression, frame)
    if expression.kind == NAME:
        value = attributes.namespace_in(frame).read(expression.value)
        if value is UNBOUND:
            value = frame.f_builtins[expression.value]
    else:  # This is an attribute of a computed value, as in `(now - start).total_seconds`.
        value = _value(expression.operands[0], frame)
    for part in expression.parts:
        value = _part_of(value, part)
    return value


def _part_of(value: Any, part: Part) -> Any:
    is_of_time = value is time or value is datetime or type(value) in _PLAIN
    if is_of_time or value is datetime.datetime or value is datetime.timezone:
        return getattr(value, str(part.key), None)
    reached = attributes.follow(value, (part,), Ownership(""))
    if reached.rest:
        raise _Unknown
    return reached.value


def _result(call: Expression, frame: types.FrameType) -> Any:
    function = _value(call.operands[0], frame)
    is_method = type(function) is types.BuiltinMethodType and function.__name__ in _METHODS
    if not (is_method or any(function is each for each in _FUNCTIONS)):
        raise _Unknown
    arguments = [_plain(each, frame) for each in call.operands[1:]]
    count = len(arguments) - len(call.value)
    return function(*arguments[:count], **dict(zip(call.value, arguments[count:], strict=True)))
