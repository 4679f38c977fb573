"""Computes a simple test of the user's again, in its running frame, without running their code.

After ``if step >= most or time.time() > deadline: break``, that tells which of the two has held.
A short function of theirs, such as ``timer.is_late()``, is interpreted from its bytecode.
"""

import builtins
import datetime
import inspect
import operator
import time
import types
from typing import Any

from pglife._resume.exits.statements import Statement, statements_in
from pglife._resume.reach import assignments, attributes
from pglife._resume.reach.assignments import CALL, NAME, OPERATION, Expression
from pglife._resume.reach.attributes import Namespace
from pglife._resume.reach.instructions import CONSTANT, STORE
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
    "//": operator.floordiv,
    "%": operator.mod,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class _Unknown(Exception):
    """The value cannot be computed safely."""


def outcome_of(test: Statement, frame: types.FrameType) -> bool | None:
    """Return how the test would come out now, or None if that cannot be told."""
    if test.code != frame.f_code or "NONE" in test.instructions[-1].name:
        return None
    try:
        return bool(_plain(_expression_of(test), attributes.namespace_in(frame)))
    except (_Unknown, ArithmeticError, LookupError, TypeError, ValueError):
        return None


def _expression_of(statement: Statement) -> Expression:
    """Return the expression that the statement tests, assigns or returns."""
    steps = [each for each in statement.instructions[:-1] if each.name != "TO_BOOL"]
    if any(each.target is not None for each in steps):
        raise _Unknown
    if steps[-1].name != "COMPARE_OP":
        return assignments.stack_after(steps)[-1]
    operands = tuple(assignments.stack_after(steps[:-1])[-2:])
    return Expression(OPERATION, steps[-1].value, operands=operands)


def _plain(expression: Expression, namespace: Namespace) -> Any:
    value = _value(expression, namespace)
    if type(value) not in _PLAIN:
        raise _Unknown
    return value


def _value(expression: Expression, namespace: Namespace) -> Any:
    if expression.kind == CONSTANT:
        return expression.value
    if expression.kind == OPERATION:
        return _OPERATORS[expression.value](*(_plain(e, namespace) for e in expression.operands))
    if expression.kind == CALL:
        return _result(expression, namespace)
    if expression.kind == NAME:
        value = namespace.read(expression.value)
        if value is UNBOUND:
            value = vars(builtins)[expression.value]
    else:  # This is an attribute of a computed value, as in `(now - start).total_seconds`.
        value = _value(expression.operands[0], namespace)
    for part in expression.parts:
        value = _part_of(value, part)
    return value


def _part_of(value: Any, part: Part) -> Any:
    is_of_time = value is time or value is datetime or type(value) in _PLAIN
    if is_of_time or value is datetime.datetime or value is datetime.timezone:
        return getattr(value, str(part.key), None)
    reached = attributes.follow(value, (part,), Ownership(""))
    if not reached.rest:
        return reached.value
    member = None if part.is_item else inspect.getattr_static(value, str(part.key), None)
    if member is not inspect.getattr_static(type(value), str(part.key), None):
        raise _Unknown
    if type(member) is property:
        return _interpreted(member.fget, [value], {})
    if type(member) is types.FunctionType:
        return types.MethodType(member, value)
    raise _Unknown


def _result(call: Expression, namespace: Namespace) -> Any:
    function = _value(call.operands[0], namespace)
    is_method = type(function) is types.BuiltinMethodType and function.__name__ in _METHODS
    is_harmless = is_method or any(function is each for each in _FUNCTIONS)
    compute = _plain if is_harmless else _value
    values = [compute(each, namespace) for each in call.operands[1:]]
    count = len(values) - len(call.value)
    args, kwargs = values[:count], dict(zip(call.value, values[count:], strict=True))
    if is_harmless:
        return function(*args, **kwargs)
    if type(function) is types.MethodType:
        return _interpreted(function.__func__, [function.__self__, *args], kwargs)
    return _interpreted(function, args, kwargs)


def _interpreted(function: object, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Return the result of a function that only assigns to its own variables and then returns."""
    if type(function) is not types.FunctionType:
        raise _Unknown
    bound = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    bound.apply_defaults()
    variables = dict(bound.arguments)
    for statement in statements_in(function.__code__):
        last = statement.instructions[-1]
        value = _value(_expression_of(statement), attributes.namespace_of(function, variables))
        if last.name == "RETURN_VALUE":
            return value
        if last.name != STORE or last.value not in function.__code__.co_varnames:
            break
        variables[last.value] = value
    raise _Unknown
