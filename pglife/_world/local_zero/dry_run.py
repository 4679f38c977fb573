"""Walks through a stage's source as one process would, and lists the work that it may come to.

None of the user's code runs. A test that the local rank or the stage's membership decides takes one
branch, and any other test takes both. *Work* is a call that does more than print or compute.
"""

import ast
import inspect
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from pglife._resume.reach.variables import UNBOUND
from pglife._world.local_zero.values import (
    Function,
    Instance,
    Known,
    Live,
    StageHandle,
    Value,
    bind,
    live,
    plain,
)

_LOCAL_RANK = re.compile(r".*local_?rank", re.IGNORECASE)
_ENVIRONMENT = re.compile(r"(.*\.)?(environ|environ\.get|getenv)")
# Nothing is lost without these calls, whatever their arguments compute.
_SHOWS = re.compile(
    r"(.*\.)?(p?print\w*|debug|info|warn|warning|error|exception|critical|setLevel|set_verbosity\w*"
    r"|addHandler|addFilter|setFormatter|tqdm|trange|set_description|set_postfix\w*|barrier|synchronize|summary)"
    r"|(.*\.)?(logging|stdout|stderr|tqdm|console|\w*bar|progress)\.\w+|.*logger\.log"
)
_COMPUTES = re.compile(
    r"int|str|bool|float|len|sum|min|max|abs|round|range|enumerate|zip|sorted|list|tuple|dict|repr"
    r"|type|isinstance|getattr|hasattr|vars|(time|datetime|math)\..*|.*\.(item|items|keys|values|get"
    r"|tolist|cpu|detach|float|mean|sum|min|max|norm|exp|size|numel|(named_)?parameters|format|join"
    r"|dumps|append|extend|is_\w+|device_count|current_device|get_\w+|\w*memory\w*)"
)
# A library does work if it is given true for such a keyword, as with `is_main_process`.
_SWITCHES = re.compile(r"save|write|download|main|master")
_CONVERSIONS: Mapping[str, Callable[[Any], Any]] = {"int": int, "str": str, "bool": bool}
_COMPARISONS: Mapping[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_MOST_CALLS = 2000


class TooLarge(Exception):
    """The code makes too many calls to be followed."""


class Role(NamedTuple):
    """The process as which a dry run walks through the code."""

    local_rank: int
    is_member: bool
    part: str | None


class Test(NamedTuple):
    """A condition in the source."""

    path: str
    node: ast.expr


@attrs.define
class Frame:
    """One call of a function, or the body of a ``with`` block."""

    path: str
    outer: Callable[[str], Value]
    tests: list[Test] = attrs.field(factory=list)  # those that were decided on the way here
    variables: dict[str, Value] = attrs.field(factory=dict)
    results: set[Value] = attrs.field(factory=set)
    has_work: bool = False

    def read(self, name: str) -> Value:
        return self.variables[name] if name in self.variables else self.outer(name)


class DryRun:
    """One walk. ``own_local_rank`` is the real one, which the user's variables may hold."""

    def __init__(self, role: Role, own_local_rank: int) -> None:
        self._role = role
        self._own_local_rank = own_local_rank
        self._stored: dict[tuple[Value, object], Value] = {}  # attributes and items, by owner
        self._calls: dict[object, Frame] = {}
        self._has_set_the_variable = False
        self.work: dict[ast.AST, list[Test]] = {}  # each piece, with the tests that lead to it
        self.outcomes: dict[Test, bool | None] = {}

    def run(self, body: Sequence[ast.stmt], frame: Frame) -> bool:
        """Walk through statements, and return whether the code after them may be reached."""
        return all(self._statement(each, frame) for each in body)

    def call(
        self, function: Function, args: Sequence[Value], keywords: Mapping[str, Value], by: Frame
    ) -> Value:
        """Walk through one of the user's functions, and return its result."""
        key = function, tuple(args), tuple(keywords.items())
        if key not in self._calls:
            if len(self._calls) > _MOST_CALLS:
                raise TooLarge
            frame = self._calls[key] = Frame(function.path, function.outer, list(by.tests))
            frame.variables = _parameters_of(function, args, keywords)
            body = function.node.body
            if not isinstance(body, list):
                frame.results.add(self._value(body, frame))
            elif self.run(body, frame):
                frame.results.add(None)
        frame = self._calls[key]
        by.has_work |= frame.has_work
        return next(iter(frame.results)) if len(frame.results) == 1 else None

    def close(self) -> None:
        """Let go of the user's objects, which a nested function would hold in a cycle."""
        for frame in self._calls.values():
            frame.variables.clear()
            frame.results.clear()

    def _statement(self, node: ast.stmt, frame: Frame) -> bool:
        match node:
            case ast.If():
                outcome = self._decide(node.test, frame)
                after_body = outcome is not False and self.run(node.body, frame)
                after_else = outcome is not True and self.run(node.orelse, frame)
                return after_body or after_else
            case ast.With():
                for item in node.items:
                    self._children(item, frame)
                return self.run(node.body, frame)
            case ast.Return(value=ast.Constant(value=bool(constant))):
                frame.results.add(Known(constant))
                return False
            case ast.Return():
                frame.results.add(self._value(node.value, frame) if node.value else None)
                return False
            case ast.Raise() | ast.Continue() | ast.Break():
                return False
            case ast.Assign() | ast.AnnAssign() if node.value:
                value = self._value(node.value, frame)
                # A variable that begins with a literal, such as a counter, seldom keeps it.
                is_literal = isinstance(node.value, ast.Constant)
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self._assign(target, None if is_literal else value, frame)
            case ast.FunctionDef():
                function = Function(node, frame.path, frame.read, id(frame))
                frame.variables[node.name] = None if node.decorator_list else function
            case ast.ClassDef() | ast.AsyncFunctionDef() | ast.Assert():
                pass
            case _:
                self._children(node, frame)
        return True

    def _children(self, node: ast.AST, frame: Frame) -> None:
        """Walk through all parts of a node, such as a loop, that has no rule of its own."""
        # A comprehension assigns to its variables before it computes its element.
        for _, field in sorted(ast.iter_fields(node), key=lambda each: each[0] != "generators"):
            parts = field if isinstance(field, list) else [field]
            if parts and isinstance(parts[0], ast.stmt):
                self.run(parts, frame)
                continue
            for part in parts:
                if isinstance(getattr(part, "ctx", None), ast.Store):
                    self._assign(part, None, frame)
                elif isinstance(part, ast.expr):
                    self._value(part, frame)
                elif isinstance(part, ast.AST):
                    self._children(part, frame)

    def _assign(self, target: ast.expr, value: Value, frame: Frame) -> None:
        """Store a value. Whatever is given two different values is unknown from then on."""

        def store(table: dict[Any, Value], key: object) -> None:
            table[key] = value if table.get(key, value) == value else None

        match target:
            case ast.Name():
                store(frame.variables, target.id)
            case ast.Subscript(slice=ast.Constant(value="LOCAL_RANK")):
                self._has_set_the_variable = True
            case ast.Attribute(attr=key) | ast.Subscript(slice=ast.Constant(value=str(key))):
                if owner := self._value(target.value, frame):
                    store(self._stored, (owner, key))
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                fits = isinstance(value, tuple) and len(value) == len(targets)
                values = value if fits and isinstance(value, tuple) else [None] * len(targets)
                for each, item in zip(targets, values, strict=True):
                    self._assign(each, item, frame)

    def _decide(self, node: ast.expr, frame: Frame) -> bool | None:
        """Return whether a condition holds, or None if that is unknown, and note the outcome."""
        value = self._value(node, frame)
        outcome = bool(value.value) if isinstance(value, Known) else None
        test = Test(frame.path, node)
        self.outcomes[test] = outcome
        frame.tests.append(test)
        return outcome

    def _value(self, node: ast.expr, frame: Frame) -> Value:
        match node:
            case ast.Constant():
                return Live(node.value)
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(number))):
                return Live(-number)
            case ast.Tuple() | ast.List() | ast.Set():
                return tuple(self._value(each, frame) for each in node.elts)
            case ast.Name():
                return self._named(node.id, frame.read(node.id))
            case ast.Subscript(slice=ast.Constant(value="LOCAL_RANK")):
                return self._from_environment(node.value)
            case ast.Attribute(attr=key) | ast.Subscript(slice=ast.Constant(value=str(key))):
                owner = self._value(node.value, frame)
                return self._named(key, self._part_of(owner, key, frame))
            case ast.UnaryOp(op=ast.Not()):
                value = self._value(node.operand, frame)
                return Known(not value.value) if isinstance(value, Known) else None
            case ast.Compare(ops=[comparison], comparators=[right]):
                sides = self._value(node.left, frame), self._value(right, frame)
                return _compared(comparison, *sides)
            case ast.BoolOp():
                return self._either_or_both(node, frame)
            case ast.IfExp():
                outcome = self._decide(node.test, frame)
                chosen = {True: [node.body], False: [node.orelse], None: [node.body, node.orelse]}
                values = [self._value(each, frame) for each in chosen[outcome]]
                return None if outcome is None else values[0]
            case ast.Lambda():
                return Function(node, frame.path, frame.read, id(frame))
            case ast.Call():
                return self._result_of(node, frame)
        self._children(node, frame)
        return None

    def _named(self, name: str, value: Value) -> Value:
        """Take a value for the local rank only if both its name and its number say so."""
        held = plain(value) if isinstance(value, Live) else UNBOUND
        own = self._own_local_rank
        if _LOCAL_RANK.fullmatch(name) and type(held) in (int, str) and held in (own, str(own)):
            return Known(type(held)(self._role.local_rank))
        return value

    def _from_environment(self, reader: ast.expr) -> Value:
        if _ENVIRONMENT.fullmatch(ast.unparse(reader)) and not self._has_set_the_variable:
            return Known(str(self._role.local_rank))
        return None

    def _part_of(self, owner: Value, key: str, frame: Frame) -> Value:
        """Return an attribute or an item, as far as it can be read without running code."""
        if (owner, key) in self._stored:
            return self._stored[owner, key]
        if isinstance(owner, StageHandle):
            return {"member": Known(self._role.is_member), "part": Known(self._role.part)}.get(key)
        if not isinstance(owner, Live | Instance):
            return None
        holder = owner.kind if isinstance(owner, Instance) else owner.value
        if type(holder) is dict:
            return live(holder.get(key, UNBOUND))
        found = inspect.getattr_static(holder, key, UNBOUND)
        kind = owner.kind if isinstance(owner, Instance) else type(holder)
        if found is not inspect.getattr_static(kind, key, None):
            return live(found)
        if type(found) is property:
            getter = live(found.fget)
            return self.call(getter, [owner], {}, frame) if isinstance(getter, Function) else None
        return bind(live(found), owner)

    def _either_or_both(self, node: ast.BoolOp, frame: Frame) -> Value:
        """Evaluate ``and`` or ``or``, up to the first operand that settles it."""
        settling = isinstance(node.op, ast.Or)
        is_known = True
        for each in node.values:
            outcome = self._decide(each, frame)
            if outcome is settling:
                return Known(settling)
            is_known &= outcome is not None
        return Known(not settling) if is_known else None

    def _result_of(self, node: ast.Call, frame: Frame) -> Value:
        callee = self._value(node.func, frame)
        name = ast.unparse(node.func)
        if not isinstance(callee, Function) and _SHOWS.fullmatch(name):
            return None
        args = [self._value(each, frame) for each in node.args]
        keywords = {each.arg or "": self._value(each.value, frame) for each in node.keywords}
        if any(isinstance(each, ast.Starred) for each in node.args):
            args = []

        made = None
        if isinstance(callee, Live) and issubclass(type(callee.value), type):
            made = Instance(callee.value)
            callee = self._part_of(made, "__init__", frame)
        if isinstance(callee, Function):
            inner = Frame(frame.path, frame.outer, frame.tests)
            result = self.call(callee, args, keywords, inner)
            if inner.has_work:
                self._note_work(node, frame)
            return made or result

        first = plain(args[0]) if args else UNBOUND
        if first == "LOCAL_RANK":
            return self._from_environment(node.func)
        if name.endswith("get_node_local_rank"):
            return Known(self._role.local_rank)
        if name in ("pglife.current", "current"):
            return StageHandle()
        if name in _CONVERSIONS and args and isinstance(args[0], Known):
            return _attempt(_CONVERSIONS[name], first)
        if not _COMPUTES.fullmatch(name):
            self._call_library(node, [*args, *keywords.values()], frame)
        return made

    def _call_library(self, node: ast.Call, arguments: Sequence[Value], frame: Frame) -> None:
        self._note_work(node, frame)
        for each in arguments:
            if isinstance(each, Function):  # The library may call it back.
                self.call(each, [], {}, frame)
        for keyword in node.keywords:
            is_switch = _SWITCHES.search(keyword.arg or "")
            if is_switch and self._decide(keyword.value, frame) is not False:
                self._note_work(keyword, frame)

    def _note_work(self, node: ast.AST, frame: Frame) -> None:
        frame.has_work = True
        if node not in self.work:
            self.work[node] = list(frame.tests)


def _parameters_of(
    function: Function, args: Sequence[Value], keywords: Mapping[str, Value]
) -> dict[str, Value]:
    """Return each parameter's value in a call. Those that are not given are unknown."""
    declared = function.node.args
    positional = [each.arg for each in (*declared.posonlyargs, *declared.args)]
    names = [*positional, *(each.arg for each in declared.kwonlyargs)]
    given = {**keywords, **dict(zip(positional, (*function.bound, *args), strict=False))}
    return {name: given.get(name) for name in names}


def _compared(comparison: ast.cmpop, left: Value, right: Value) -> Value:
    sides = plain(left), plain(right)
    compare = _COMPARISONS.get(type(comparison))
    if compare is None or UNBOUND in sides or Known not in (type(left), type(right)):
        return None
    return _attempt(compare, *sides)


def _attempt(function: Callable[..., Any], *args: object) -> Value:
    try:
        return Known(function(*args))
    except (TypeError, ValueError):  # The stage itself will raise this, if it comes there.
        return None
