"""Computes a simple expression of the user's again, without running their code.

After ``if step >= most or time.time() > deadline: break``, that tells which of the two has held.
A short function of theirs, such as ``timer.is_late()``, is interpreted from its bytecode.
"""

import builtins
import contextlib
import datetime
import inspect
import operator
import time
import types
from collections.abc import Sequence
from typing import Any

import attrs

from pglife._os.signatures import signature_of
from pglife._resume.exits.statements import Statement, statements_in
from pglife._resume.reach import assignments, attributes
from pglife._resume.reach.assignments import CALL, NAME, OPERATION, Expression
from pglife._resume.reach.attributes import Namespace
from pglife._resume.reach.instructions import CONSTANT, STORE, Instruction
from pglife._resume.reach.ownership import Ownership
from pglife._resume.reach.uses import Part
from pglife._resume.reach.variables import UNBOUND

_PLAIN = type(None), bool, int, float, datetime.datetime, datetime.timedelta, datetime.timezone
_CLOCKS = time.time, time.monotonic, time.perf_counter
_FUNCTIONS = *_CLOCKS, datetime.timedelta, int, float, min, max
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


_FAILURES = _Unknown, ArithmeticError, LookupError, TypeError, ValueError


def outcome_of(test: Statement, frame: types.FrameType) -> bool | None:
    """Return how the test would come out now, or None if that cannot be told."""
    if test.code != frame.f_code or "NONE" in test.instructions[-1].name:
        return None
    return Interpreter().truth_of(
        expression_of(test.instructions[:-1]), attributes.namespace_in(frame)
    )


def expression_of(instructions: Sequence[Instruction]) -> Expression:
    """Return what the instructions compute. It may be a comparison, but may not have a jump."""
    steps = [each for each in instructions if each.name != "TO_BOOL"]
    if not steps or any(each.target is not None for each in steps):
        return assignments.UNKNOWN
    if steps[-1].name != "COMPARE_OP":
        return (assignments.stack_after(steps) or [assignments.UNKNOWN])[-1]
    operands = tuple(assignments.stack_after(steps[:-1])[-2:])
    return Expression(OPERATION, steps[-1].value, operands=operands)


@attrs.frozen
class Interpreter:
    """Computes expressions as they would come out in ``ahead`` seconds."""

    ahead: float = 0

    def truth_of(self, expression: Expression, namespace: Namespace) -> bool | None:
        """Return whether the expression is true, or None if that cannot be told."""
        with contextlib.suppress(*_FAILURES):
            return bool(self._plain(expression, namespace))
        return None

    def namespace_of(self, call: Expression, namespace: Namespace) -> Namespace | None:
        """Return the namespace with which this call of a Python function would begin."""
        with contextlib.suppress(*_FAILURES):
            function = self._value(call.operands[0], namespace)
            values = [self._if_known(each, namespace) for each in call.operands[1:]]
            return attributes.namespace_of(*_bound(function, values, call.value))
        return None

    def _if_known(self, expression: Expression, namespace: Namespace) -> Any:
        with contextlib.suppress(*_FAILURES):
            return self._value(expression, namespace)
        return UNBOUND

    def _plain(self, expression: Expression, namespace: Namespace) -> Any:
        value = self._value(expression, namespace)
        if type(value) not in _PLAIN:
            raise _Unknown
        return value

    def _value(self, expression: Expression, namespace: Namespace) -> Any:
        if expression.kind == CONSTANT:
            return expression.value
        if expression.kind == OPERATION:
            operands = (self._plain(each, namespace) for each in expression.operands)
            return _OPERATORS[expression.value](*operands)
        if expression.kind == CALL:
            return self._result(expression, namespace)
        if expression.kind == NAME:
            value = namespace.read(expression.value)
            if value is UNBOUND:
                value = vars(builtins)[expression.value]
        elif expression.parts:  # It is taken from a computed value, as `(b - a).seconds` is.
            value = self._value(expression.operands[0], namespace)
        else:
            raise _Unknown
        for part in expression.parts:
            value = self._part_of(value, part)
        return value

    def _part_of(self, value: Any, part: Part) -> Any:
        is_of_time = value is time or value is datetime or type(value) in _PLAIN
        if is_of_time or value is datetime.datetime or value is datetime.timezone:
            return getattr(value, str(part.key), None)
        reached = attributes.follow(value, (part,), Ownership(""))
        if not reached.rest:
            return reached.value
        if part.is_item:
            raise _Unknown
        member = inspect.getattr_static(value, str(part.key), UNBOUND)
        if member is not inspect.getattr_static(type(value), str(part.key), UNBOUND):
            return member  # The object itself holds it, as a module holds its settings.
        if type(member) is property:
            return self._interpreted(*_bound(member.fget, [value], ()))
        if type(member) is types.FunctionType:
            return types.MethodType(member, value)
        raise _Unknown

    def _result(self, call: Expression, namespace: Namespace) -> Any:
        function = self._value(call.operands[0], namespace)
        is_method = type(function) is types.BuiltinMethodType and function.__name__ in _METHODS
        if not (is_method or any(function is each for each in _FUNCTIONS)):
            values = [self._value(each, namespace) for each in call.operands[1:]]
            return self._interpreted(*_bound(function, values, call.value))
        args, kwargs = _split([self._plain(e, namespace) for e in call.operands[1:]], call.value)
        result = function(*args, **kwargs)
        if type(result) is datetime.datetime and is_method:
            return result + datetime.timedelta(seconds=self.ahead)
        return result + self.ahead if function in _CLOCKS else result

    def _interpreted(self, function: types.FunctionType, variables: dict[str, Any]) -> Any:
        """Return the result of a function that only assigns to its own variables, and returns."""
        for statement in statements_in(function.__code__):
            *steps, last = statement.instructions
            value = self._value(expression_of(steps), attributes.namespace_of(function, variables))
            if last.name == "RETURN_VALUE":
                return value
            if last.name != STORE or last.value not in function.__code__.co_varnames:
                break
            variables[last.value] = value
        raise _Unknown


def _split(values: list[Any], keywords: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    """Divide a call's arguments into those without a keyword and those with one."""
    count = len(values) - len(keywords)
    return values[:count], dict(zip(keywords, values[count:], strict=True))


def _bound(
    function: Any, values: list[Any], keywords: Sequence[str]
) -> tuple[types.FunctionType, dict[str, Any]]:
    """Return the Python function that a call runs, and the value of each of its parameters."""
    if type(function) is types.MethodType:
        function, values = function.__func__, [function.__self__, *values]
    if type(function) is types.FunctionType:
        function = inspect.unwrap(function)
    if type(function) is not types.FunctionType:
        raise _Unknown
    args, kwargs = _split(values, keywords)
    bound = signature_of(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return function, dict(bound.arguments)
