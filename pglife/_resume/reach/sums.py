"""Finding the values that the user's code adds up on each rank, and then joins over the ranks.

``seen += len(batch)`` with a later ``all_reduce`` is such a value. It may be equal on all ranks,
just as a step counter is, so only the code tells the two apart. The search goes by names, and
where an expression is not plain, it takes every name in the statement.
"""

import collections
import functools
import re
from collections.abc import Collection, Iterable, Iterator
from types import CodeType

from pglife._resume.reach import assignments, writes
from pglife._resume.reach.assignments import CALL, NAME, OPERATION, UNKNOWN, Expression
from pglife._resume.reach.attributes import Namespace, namespace_of
from pglife._resume.reach.flow import flow_of
from pglife._resume.reach.instructions import ATTRIBUTE, CONSTANT, LOAD
from pglife._resume.reach.ownership import Ownership

# A function's own variable comes with its code. Any other variable, an attribute and a key are
# known by the name alone, and a function's result by its name with "()".
Name = str | tuple[CodeType, str]

_COLLECTIVE = re.compile(
    r"(all_?reduce|all_?gather|reduce_scatter|sync_and_compute).*|gather_(object|for_metrics)"
)
# `reduce` and `gather` are collectives only as attributes of these.
_COMMUNICATOR = re.compile(r".*(dist|accelerat|fabric|comm).*", re.IGNORECASE)
_EXTREMES = "MIN", "MAX"  # These reductions give the same for any number of copies.
_GROWING = re.compile(r"append(left)?|extend|insert|update|add|.*add_")
# What these functions return is no sum of their arguments.
_OPAQUE = re.compile(r"m(in|ax)(imum)?|range|rand.*|.*_like|.*(model|net|module|criterion|forward)")


class Sums:
    """The names in some code that grow, and the names whose values may go into a collective."""

    def __init__(self, codes: Iterable[CodeType]) -> None:
        every = {each for code in codes for each in assignments.nested_in(code)}
        self._functions = collections.defaultdict[object, list[CodeType]](list)
        for code in every:
            self._functions[code.co_name].append(code)
        self._sources = collections.defaultdict[Name, set[Name]](set)  # what goes into each name
        for name in self._functions:  # A property is called wherever it is named.
            self._sources[str(name)].add(f"{name}()")
        self._arguments = collections.defaultdict[Name, set[Name]](set)  # for each parameter
        self._growing: set[Name] = set()
        self._joined: set[Name] = set()
        self._losses: set[Name] = set()
        for code in every:
            self._read(code)
        # A step counter may weight a loss, and is no part of a sum if that loss is reduced.
        for each in self._losses:
            self._sources.pop(each, None)
        self._joined = _reached(self._joined, self._sources)
        self._growing = _reached(self._growing, self._arguments)

    def is_part(self, names: Collection[Name]) -> bool:
        """Return whether a value that is reached through these names may be a part of a sum."""
        return not (self._growing.isdisjoint(names) or self._joined.isdisjoint(names))

    def _read(self, code: CodeType) -> None:
        for place, target, value in assignments.effects_in(code):
            if target is None:
                self._note_call(code, place, value)
                continue
            name = f"{code.co_name}()" if target == assignments.RESULT else _name_of(code, target)
            if name is None:
                continue
            sources = set(self._names_in(code, place, value))
            self._sources[name] |= sources
            is_update = name in sources and (value.kind, value.value) != (OPERATION, "-=")
            if is_update or target.parts[-1:] == (assignments.ANY_ITEM,):
                self._growing.add(name)

    def _note_call(self, code: CodeType, place: int, call: Expression) -> None:
        function, *arguments = call.operands
        if function == UNKNOWN and all(each.kind == CONSTANT for each in arguments):
            return  # This is the exit of a `with`, whose statement would be the whole block.
        method = str(function.last_name)
        owner = assignments.owner_of(function)
        given = [set(self._names_in(code, place, each)) for each in arguments]
        if function == UNKNOWN:
            self._note_hidden_call(set(_names_in_statement(code, place)))
        elif _is_collective(method, owner):
            if not any(each.parts and each.last_name in _EXTREMES for each in arguments):
                self._joined.update(*given)
        elif method == "backward":
            self._losses.update(*given, self._names_in(code, place, owner) if owner else ())
        is_statement = flow_of(code).instructions[place + 1].name == "POP_TOP"
        if is_statement and owner and (name := _name_of(code, owner)):
            if _GROWING.fullmatch(method):
                self._growing.add(name)
            if _GROWING.fullmatch(method) or method.endswith("_"):
                self._sources[name].update(*given)
        for callee in self._functions.get(method, ()):
            named = [
                e for e in callee.co_varnames[: callee.co_argcount] if e not in ("self", "cls")
            ]
            by_position = len(given) - len(call.value)
            pairs = [
                *zip(named, given[:by_position], strict=False),
                *zip(call.value, given[by_position:], strict=True),
            ]
            # The remaining arguments may go to `*args`, which is among the next variables.
            rest = set[Name]().union(*given[len(named) : by_position])
            pairs += [(each, rest) for each in callee.co_varnames[callee.co_argcount :] if rest]
            for parameter, names in pairs:
                self._sources[variable(callee, parameter)] |= names
                self._arguments[variable(callee, parameter)] |= names

    def _note_hidden_call(self, names: set[Name]) -> None:
        """Note a call whose function is one of these names, and whose arguments may be any.

        A branch or a comprehension among the arguments hides which is which.
        """
        for name in names:
            if isinstance(name, str) and _COLLECTIVE.fullmatch(name):
                self._joined |= names
            for callee in self._functions.get(name, ()):
                for parameter in callee.co_varnames[: callee.co_argcount + 1]:
                    self._sources[variable(callee, parameter)] |= names

    def _names_in(self, code: CodeType, place: int, expression: Expression) -> Iterator[Name]:
        """Yield the names whose values may add to the value of an expression."""
        operands = expression.operands
        if expression.kind == NAME:
            yield from filter(None, [_name_of(code, expression)])
        elif expression.kind == UNKNOWN.kind and not operands:
            yield from _names_in_statement(code, place)
        elif expression.kind == OPERATION and expression.value in ("/", "//", "/="):
            operands = operands[:1]
        elif expression.kind == OPERATION and expression.value == "%":
            operands = ()
        elif expression.kind == CALL:
            function, *arguments = operands
            if function.last_name in self._functions:
                yield f"{function.last_name}()"
                return
            if _OPAQUE.fullmatch(str(function.last_name)):
                return
            # In `counts.sum()` the owner is the value, and in `self.head(x)` it is not.
            owner = assignments.owner_of(function)
            if owner is None or owner == Expression(NAME, "self"):
                owner = function
            operands = (owner, *arguments)
        for each in operands:
            yield from self._names_in(code, place, each)


def code_reached_by(namespaces: Iterable[Namespace], ownership: Ownership) -> set[CodeType]:
    """Return this code, and that of the user's functions which it names, at any depth."""
    pending = list(namespaces)
    found = {each.code for each in pending}
    while pending:
        namespace = pending.pop()
        for function in writes.functions_named(namespace, flow_of(namespace.code).whole, ownership):
            if function.__code__ not in found:
                found.add(function.__code__)
                pending.append(namespace_of(function, {}))
    return found


def variable(code: CodeType, name: str) -> Name:
    """Return the ``Name`` of a variable in this code."""
    is_own = flow_of(code).is_function and name in code.co_varnames and name not in code.co_cellvars
    return (code, name) if is_own else name


def _name_of(code: CodeType, expression: Expression) -> Name | None:
    """Return the last attribute or constant key of an expression, or else its variable."""
    keys = [each.key for each in expression.parts if each.key and isinstance(each.key, str)]
    if keys and keys[-1] != "data":
        return keys[-1]
    if len(keys) > 1:
        return keys[-2]
    return variable(code, expression.value) if expression.kind == NAME else None


def _is_collective(method: str, owner: Expression | None) -> bool:
    if method in ("reduce", "gather"):
        return owner is not None and bool(_COMMUNICATOR.fullmatch(str(owner.last_name)))
    return bool(_COLLECTIVE.fullmatch(method))


def _names_in_statement(code: CodeType, place: int) -> Iterator[Name]:
    """Yield what a statement has read before this instruction, unless it only compares that."""
    instructions = flow_of(code).instructions
    lines = _lines_of(code)
    first = lines.get(instructions[place].offset) or 0
    for index in reversed(range(place)):
        each = instructions[index]
        if (lines.get(each.offset) or first) < first:
            return
        if any(later.name == "COMPARE_OP" for later in instructions[index + 1 : index + 3]):
            continue
        if each.name == LOAD:
            yield variable(code, each.value)
        elif each.name in (ATTRIBUTE, CONSTANT) and isinstance(each.value, str):
            yield each.value
        elif isinstance(each.value, CodeType):
            yield from (*each.value.co_names, *each.value.co_freevars)


@functools.lru_cache(64)
def _lines_of(code: CodeType) -> dict[int, int | None]:
    """Return the line of each offset in the code."""
    return {offset: line for start, end, line in code.co_lines() for offset in range(start, end)}


def _reached(start: set[Name], links: dict[Name, set[Name]]) -> set[Name]:
    """Return these names, and all to which a chain of links leads from them."""
    found = set(start)
    pending = list(start)
    while pending:
        more = links.get(pending.pop(), set()) - found
        found |= more
        pending += more
    return found
