"""The paths that the user's code builds from its values, and gives to libraries.

No audit event shows what compiled code opens. So this works out, from bytecode and without running
anything, which paths a call like ``load_file(f"{folder}/{name}.safetensors")`` can be given.
"""

import collections
import enum
import inspect
import itertools
import math
import os
import pathlib
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from pglife._resume.reach import assignments, attributes
from pglife._resume.reach.assignments import CALL, FORMATTED, NAME, OPERATION, TEXT, Expression
from pglife._resume.reach.attributes import Namespace
from pglife._resume.reach.flow import Region, flow_of
from pglife._resume.reach.instructions import CONSTANT
from pglife._resume.reach.ownership import Ownership, package_of
from pglife._resume.reach.variables import UNBOUND

ANYTHING = "\0"  # This stands for a part of a path that is not known. No real path has it.

Texts = Sequence[str]  # the texts that an expression may give
_UNKNOWN: Texts = (ANYTHING,)

_MOST_TEXTS = 16
_DEEPEST = 8  # An expression is followed through this many variables and calls.
_MOST_STEPS = 100_000
_READS = re.compile(
    r"load|read|open|^from_?|^scan_|connect|map$|file$|dataset$|session$|capture$|^array_from",
    re.IGNORECASE,
)
_WRITES = re.compile(r"save|write|dump|export|^to_|^tofile$", re.IGNORECASE)
_MODES_TO_WRITE = re.compile(r"[wax][b+-]?")
_PLACEHOLDER = re.compile(r"%[-+ #0-9.]*[sdif]")
# Each of these gives the path that it is given, or joins several.
_JOINERS = (
    *("Path", "PurePath", "PosixPath", "str", "fspath", "abspath", "realpath", "normpath"),
    *("expanduser", "resolve", "absolute", "as_posix", "joinpath", "join"),
)
# The audit hook sees all that these do to a file, or they do nothing to it.
_SEEN = frozenset(["open", "print", "read_text", "read_bytes", "write_text", "write_bytes"])


class Access(enum.Enum):
    """What a call seems to do with a path, going by its name."""

    UNKNOWN = enum.auto()
    WRITE = enum.auto()
    READ = enum.auto()


class Lead(NamedTuple):
    """A path that the code may give to a library."""

    text: str
    access: Access
    label: str  # the keyword or the variable by which it is given
    code: types.CodeType  # the code that has led to the call
    place: int  # the index of the instruction in that code


@attrs.frozen(eq=False)
class _Scope:
    """The variables of one call of some code."""

    code: types.CodeType
    namespace: Namespace  # that of the code itself, or of the function that it is defined in
    given: Mapping[str, Texts] = attrs.field(factory=dict)  # the arguments that are known
    outer: "_Scope | None" = None


class PathFinder:
    """Finds the leads in all code that a stage reaches.

    ``fields`` has the strings among the stage's values by the last name in their paths. It stands
    in for the attributes of objects that are not known, such as ``self``.
    """

    def __init__(self, ownership: Ownership, fields: Mapping[str, Texts]) -> None:
        self._ownership = ownership
        self._fields = collections.defaultdict[str, Texts](tuple, fields)
        self._followed: set[types.CodeType] = set()  # the functions that were read at a call
        self._steps = 0

    def leads_in(self, regions: Sequence[tuple[Namespace, Region]]) -> Iterator[Lead]:
        """Yield the leads in these regions, of which callers must come before what they call."""
        for _ in range(2):  # The first pass finds the attributes that constructors assign to.
            self._followed.clear()
            found = [each for region in regions for each in self._in_region(*region)]
        yield from dict.fromkeys(found)

    def _in_region(self, namespace: Namespace, region: Region) -> Iterator[Lead]:
        code = namespace.code
        if code not in self._followed:
            for place, (text, access, label) in self._given(_Scope(code, namespace), region, 2):
                yield Lead(text, access, label, code, place)

    def _given(
        self, scope: _Scope, region: Region, calls: int
    ) -> Iterator[tuple[int, tuple[str, Access, str]]]:
        """Yield each path that the region gives away, within so many ``calls``, and its place."""
        for place, target, value in assignments.effects_in(scope.code):
            if place not in region:
                continue
            if target is None:
                yield from ((place, each) for each in self._given_to(value, scope, calls))
            elif target.parts and not target.parts[-1].is_item:
                name = str(target.last_name)
                texts = filter(_is_partly_known, self._texts(value, scope, _DEEPEST))
                self._fields[name] = _limited([*self._fields[name], *texts])
        for place, each in enumerate(flow_of(scope.code).instructions):
            if place in region and isinstance(each.value, types.CodeType):
                inner = _Scope(each.value, scope.namespace, outer=scope)
                found = self._given(inner, flow_of(each.value).whole, calls)
                yield from ((place, lead) for _, lead in found)

    def _given_to(
        self, call: Expression, scope: _Scope, calls: int
    ) -> Iterator[tuple[str, Access, str]]:
        """Yield each path that one call gives to a library, with its access and its label."""
        function, *arguments = call.operands
        if not arguments:
            return
        if inner := self._scope_of_call(call, scope, _DEEPEST):
            if calls:
                self._followed.add(inner.code)
                found = self._given(inner, flow_of(inner.code).whole, calls - 1)
                yield from (lead for _, lead in found)
            return
        if self._is_seen(function, scope):
            return
        access = _access_of(call)
        keywords = [""] * (len(arguments) - len(call.value)) + list(call.value)
        for index, (keyword, argument) in enumerate(zip(keywords, arguments, strict=True)):
            # What a reader is given beside its path may be a folder for its cache, or a mode.
            is_main = index == 0 or re.search(r"file|path|source", keyword)
            own = access if is_main or access is Access.WRITE else Access.UNKNOWN
            if own is Access.UNKNOWN and argument.kind == CONSTANT:
                continue  # It is among the stage's strings already.
            label = keyword or (str(argument.last_name) if argument.kind == NAME else "")
            for text in filter(_is_partly_known, self._texts(argument, scope, _DEEPEST)):
                if own is Access.READ or ANYTHING not in text:
                    yield text, own, label

    def _is_seen(self, function: Expression, scope: _Scope) -> bool:
        """Return whether the function cannot use a file without an audit event."""
        root = self._value_of(function._replace(parts=()), scope)
        if type(root) in (types.ModuleType, types.FunctionType, types.BuiltinFunctionType):
            module = root.__name__ if type(root) is types.ModuleType else root.__module__
            package = package_of(module)
            is_torchs = package == "torch" and function.last_name in ("load", "save")
            return is_torchs or package == "pglife" or package in sys.stdlib_module_names
        is_method = bool(function.parts) and function.last_name in ("write", "append", "format")
        return is_method or function.last_name in _SEEN or function.last_name in _JOINERS

    def _scope_of_call(self, call: Expression, scope: _Scope, depth: int) -> _Scope | None:
        """Return the scope in which a function or a constructor of the user's would run."""
        function = self._value_of(call.operands[0], scope)
        is_class = issubclass(type(function), type)
        if is_class:
            function = inspect.getattr_static(function, "__init__")
        if type(function) is not types.FunctionType:
            return None
        if not self._ownership.has_namespace(function.__globals__):
            return None
        code = function.__code__
        arguments = call.operands[1:]
        names = code.co_varnames[: code.co_argcount]
        defaults = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
        given = {name: _texts_of(each) for name, each in defaults}
        count = len(arguments) - len(call.value)
        positional = zip(names[is_class:], arguments[:count], strict=False)
        for name, argument in [*positional, *zip(call.value, arguments[count:], strict=True)]:
            given[name] = self._texts(argument, scope, depth - 1)
        return _Scope(code, attributes.namespace_of(function, {}), given)

    def _value_of(self, expression: Expression, scope: _Scope) -> object:
        """Return the present value of a variable, or of a part of one, or else ``UNBOUND``."""
        if expression.kind != NAME:
            return UNBOUND
        while scope.outer:
            if _is_local(expression.value, scope.code):
                return UNBOUND
            scope = scope.outer
        value = scope.namespace.read(expression.value)
        reached = attributes.follow(value, expression.parts, self._ownership)
        return UNBOUND if reached.rest else reached.value

    # The texts that an expression may give

    def _texts(self, expression: Expression, scope: _Scope, depth: int) -> Texts:
        self._steps += 1
        if expression.kind == CONSTANT:
            return _texts_of(expression.value)
        if depth <= 0 or self._steps > _MOST_STEPS:
            return _UNKNOWN
        if expression.kind == NAME:
            return self._of_name(expression, scope, depth)
        if expression.kind == CALL:
            return self._of_call(expression, scope, depth)
        if expression.kind == FORMATTED and not expression.value:
            return self._texts(expression.operands[0], scope, depth)
        if expression.kind == TEXT or (expression.kind, expression.value) == (OPERATION, "+"):
            return _limited(map("".join, self._choices(expression.operands, scope, depth)))
        if (expression.kind, expression.value) == (OPERATION, "/"):
            return self._joined(expression.operands, scope, depth)
        if (expression.kind, expression.value) == (OPERATION, "%"):
            form, values = expression.operands
            rest = values.operands if values.kind == assignments.TUPLE else [values]
            return _limited(map(_interpolated, self._choices([form, *rest], scope, depth)))
        return _UNKNOWN

    def _choices(
        self, expressions: Iterable[Expression], scope: _Scope, depth: int
    ) -> Iterator[tuple[str, ...]]:
        """Return all combinations of one text for each expression."""
        choices = [self._texts(each, scope, depth) for each in expressions]
        if math.prod(map(len, choices)) > _MOST_TEXTS**2:
            choices = [each if len(each) == 1 else _UNKNOWN for each in choices]
        return itertools.product(*choices)

    def _joined(self, parts: Sequence[Expression], scope: _Scope, depth: int) -> Texts:
        return _limited(os.path.join("", *each) for each in self._choices(parts, scope, depth))

    def _of_name(self, expression: Expression, scope: _Scope, depth: int) -> Texts:
        name = expression.value
        if expression.parts:
            if len(expression.parts) == 2 and expression.parts[0].key == "environ":
                return _texts_of(os.environ.get(str(expression.last_name)))
            value = self._value_of(expression, scope)
            if value is not UNBOUND:
                return _texts_of(value)
            return self._fields.get(str(expression.last_name)) or _UNKNOWN
        while scope.outer and not _is_local(name, scope.code):
            scope = scope.outer
        found = list(scope.given.get(name, ()))
        if (value := self._value_of(expression, scope)) is not UNBOUND:
            found += _texts_of(value)
        for each in assignments.assigned_in(scope.code).get(name, ()):
            found += self._texts(each, scope, depth - 1)
        return _limited(found) or _UNKNOWN

    def _of_call(self, call: Expression, scope: _Scope, depth: int) -> Texts:
        function, *arguments = call.operands
        if inner := self._scope_of_call(call, scope, depth):
            results = assignments.assigned_in(inner.code).get(assignments.RESULT.value, ())
            return (
                _limited(t for e in results for t in self._texts(e, inner, depth - 1)) or _UNKNOWN
            )
        owner = assignments.owner_of(function)
        name = function.last_name
        if name == "format" and owner:
            choices = self._choices([owner, *arguments], scope, depth)
            return _limited(_formatted(each, call.value) for each in choices)
        if name == "with_suffix" and owner and len(arguments) == 1:
            choices = self._choices([owner, *arguments], scope, depth)
            return _limited(os.path.splitext(path)[0] + end for path, end in choices)
        if name not in _JOINERS or call.value:
            return _UNKNOWN
        if owner and (name == "joinpath" or not arguments):
            return self._joined([owner, *arguments], scope, depth)
        return self._joined(arguments, scope, depth)


def _is_local(name: str, code: types.CodeType) -> bool:
    return name in code.co_varnames or name in code.co_cellvars


def _access_of(call: Expression) -> Access:
    name = str(call.operands[0].last_name)
    modes = (each.value for each in call.operands[2:] if each.kind == CONSTANT)
    has_mode_to_write = any(type(e) is str and _MODES_TO_WRITE.fullmatch(e) for e in modes)
    if has_mode_to_write or _WRITES.search(name):
        return Access.WRITE
    return Access.READ if _READS.search(name) else Access.UNKNOWN


def _texts_of(value: object) -> Texts:
    """Return the text that a value adds to a path, if that is plain."""
    is_number = type(value) is int and abs(value) < 2**64
    if is_number or type(value) in (str, float) or issubclass(type(value), pathlib.PurePath):
        text = str(value)
        if len(text) < 1000 and text.isprintable():
            return (text,)
    return _UNKNOWN


def _is_partly_known(text: str) -> bool:
    return len(text) < 1000 and any(map(str.isalpha, text))


def _limited(texts: Iterable[str]) -> Texts:
    """Return the different texts. If they are many, return one that stands for all."""
    found = list(dict.fromkeys(texts))
    if len(found) <= _MOST_TEXTS:
        return found
    start = _common_start(found)
    end = _common_start([each[len(start) :][::-1] for each in found])[::-1]
    return (start + ANYTHING + end,)


def _common_start(texts: Sequence[str]) -> str:
    same = itertools.takewhile(lambda each: len(set(each)) == 1, zip(*texts, strict=False))
    return "".join(each[0] for each in same)


def _interpolated(texts: Sequence[str]) -> str:
    """Return what ``%`` makes of a form and its values."""
    values = iter(texts[1:])

    def replacement(found: re.Match[str]) -> str:
        value = next(values, ANYTHING)
        return value if found[0] in ("%s", "%d") else ANYTHING

    return _PLACEHOLDER.sub(replacement, texts[0])


def _formatted(texts: Sequence[str], keywords: Sequence[str]) -> str:
    """Return what ``str.format`` makes of a form and its values, the last under ``keywords``."""
    form, *values = texts
    by_field = {str(index): each for index, each in enumerate(values)}
    by_field.update(zip(reversed(keywords), reversed(values), strict=False))
    positions = map(str, itertools.count())

    def replacement(found: re.Match[str]) -> str:
        value = by_field.get(found[1] or next(positions), ANYTHING)
        return ANYTHING if found[2] else value

    return re.sub(r"\{(\w*)([^{}]*)\}", replacement, form)
