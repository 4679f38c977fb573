"""Tells which of the user's time limits have been reached.

A comparison such as ``time.time() - start > limit`` is computed for now, for the far past and for
the far future. If it has changed since the past, the limit has been reached. If it has yet to
change, it cannot have ended any work. The function that has it need not be running: its variables
are then taken from the object whose method it is, or from a call of it in a running function.
"""

import inspect
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FrameType, FunctionType

from pglife._os.signatures import parameters_of
from pglife._resume.exits import branches, outcomes
from pglife._resume.exits.cues import CLOCKS
from pglife._resume.exits.outcomes import Interpreter
from pglife._resume.exits.statements import Statement
from pglife._resume.reach import assignments, attributes
from pglife._resume.reach.assignments import CALL, NAME, Expression
from pglife._resume.reach.attributes import Namespace
from pglife._resume.reach.flow import flow_of

_PAST, _NOW, _FUTURE = Interpreter(-1e9), Interpreter(), Interpreter(1e9)
_DEEPEST = 4  # No more calls than this are followed, and no more assignments.


class Limits:
    """The time limits in some code. ``objects`` are those whose methods it may have."""

    def __init__(
        self,
        comparisons: Collection[Statement],
        codes: Collection[CodeType],
        objects: Iterable[object],
    ) -> None:
        self._comparisons = comparisons
        # These are the functions that have a limit, and those that may call one that does.
        leading = {each.code for each in comparisons}
        self._names: set[str] = set()
        while more := {each.co_name for each in leading} - self._names:
            self._names |= more
            leading |= {e for e in codes if not more.isdisjoint(e.co_names + e.co_freevars)}
        self._methods = [e for owner in objects for e in self._methods_of(owner, leading)]

    def _methods_of(self, owner: object, codes: Collection[CodeType]) -> Iterator[Namespace]:
        for name in self._names:
            method = inspect.getattr_static(type(owner), name, None)
            if type(method) is FunctionType and method.__code__ in codes:
                yield attributes.namespace_of(
                    method, dict.fromkeys(method.__code__.co_varnames[:1], owner)
                )

    def reached(self, frames: Iterable[FrameType]) -> dict[Statement, bool]:
        """Return whether each limit has been reached. One for which that is unknown is left out."""
        if not self._comparisons:
            return {}
        running = [attributes.namespace_in(each) for each in frames]
        others = self._called_from([*running, *self._methods])
        found = {}
        for each in self._comparisons:
            is_running = any(namespace.code == each.code for namespace in running)
            namespaces = running if is_running else others
            answers = {_is_reached(each, e, is_running) for e in namespaces if e.code == each.code}
            if answers - {None}:
                found[each] = True in answers
        return found

    def _called_from(self, callers: list[Namespace]) -> list[Namespace]:
        """Return the methods, and the functions that these call on the way to a limit."""
        found = list(self._methods)
        for _ in range(_DEEPEST):
            called = (
                _NOW.namespace_of(call, caller)
                for caller in callers
                for _, target, call in assignments.effects_in(caller.code)
                if target is None and call.operands[0].last_name in self._names
            )
            callers = list(filter(None, called))
            found += callers
        return found


def _is_reached(comparison: Statement, namespace: Namespace, is_running: bool) -> bool | None:
    """Return whether the passing of time has changed the comparison, or None if it never does."""
    # Variables that are assigned from `first` on are computed again. A running function has its
    # variables, but one that its loop takes from a clock is stale.
    first = 0
    if is_running:
        head, _ = branches.loop_around(flow_of(comparison.code), comparison.end)
        first = comparison.end if head is None else head
    known: dict[str, Expression] = {}
    for name, value in _single_assignments(comparison.code, range(first, comparison.end)).items():
        calls = list(_calls_in(_expanded(value, known)))
        if (calls or not is_running) and not _measures_work(calls):
            known[name] = value
    expression = _expanded(outcomes.expression_of(comparison.instructions), known)
    if _measures_work(_calls_in(expression)):
        return None
    past, now, future = (each.truth_of(expression, namespace) for each in (_PAST, _NOW, _FUTURE))
    if None in (past, now, future) or past == future:
        return None
    return now == future


def _single_assignments(code: CodeType, places: range) -> dict[str, Expression]:
    """Return the values of the variables that get only one, and get it at one of these places."""
    parameters = parameters_of(code)
    assigned = assignments.assigned_in(code)
    return {
        target.value: value
        for place, target, value in assignments.effects_in(code)
        if place in places and target and target.kind == NAME and not target.parts
        if len(assigned[target.value]) == 1 and target.value not in parameters
    }


def _expanded(expression: Expression, known: dict[str, Expression], depth: int = 0) -> Expression:
    """Return the expression with these values in place of their variables."""
    if expression.kind != NAME or expression.value not in known or depth > _DEEPEST:
        operands = tuple(_expanded(each, known, depth) for each in expression.operands)
        return expression._replace(operands=operands)
    found = _expanded(known[expression.value], known, depth + 1)
    for part in expression.parts:
        found = found.taking(part)
    return found


def _calls_in(expression: Expression) -> Iterator[Expression]:
    if expression.kind == CALL:
        yield expression
    for each in expression.operands:
        yield from _calls_in(each)


def _measures_work(calls: Iterable[Expression]) -> bool:
    """Return whether the calls read a clock twice. Computed again, that duration would be 0."""
    return sum(each.operands[0].last_name in CLOCKS for each in calls) > 1
