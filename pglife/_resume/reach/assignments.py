"""What a piece of code assigns to what, and what it calls, as far as plain expressions show.

An expression with a branch, or with an instruction that is not known here, is ``UNKNOWN``.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

from pglife._resume.reach.flow import flow_of
from pglife._resume.reach.instructions import (
    ATTRIBUTE,
    CONSTANT,
    ITEM,
    LOAD,
    STORE,
    Instruction,
)
from pglife._resume.reach.uses import Part

# These are the kinds of expressions, beside `CONSTANT`.
NAME = "name"
CALL = "call"
TUPLE = "tuple"
NEW = "new container"
OPERATION = "operation"
TEXT = "f-string"
FORMATTED = "field of an f-string"  # Its value says whether it has a conversion or a format.

ANY_ITEM = Part("", is_item=True, is_test=True)  # This stands for an item with a computed key.

# Python 3.10 has an instruction for each operator, and later ones a number.
_OPERATORS = {0: "+", 2: "//", 5: "*", 6: "%", 10: "-", 11: "/"}
_OPERATORS |= {13: "+=", 18: "*=", 23: "-=", 24: "/="}
_OLD_OPERATORS = {"ADD": "+", "MULTIPLY": "*", "SUBTRACT": "-", "MODULO": "%"}
_OLD_OPERATORS |= {"TRUE_DIVIDE": "/", "FLOOR_DIVIDE": "//"}
_CALLS = "CALL", "CALL_FUNCTION", "CALL_METHOD"
_CALLS_WITH_NAMES = "CALL_KW", "CALL_FUNCTION_KW"
_CONTAINERS = "BUILD_LIST", "BUILD_SET", "BUILD_SLICE"


class Expression(NamedTuple):
    """An expression of the user's code, rebuilt from its bytecode."""

    kind: str
    # This is a constant, a variable's name, an operator, a call's keywords or a dict's keys.
    value: Any = None
    parts: tuple[Part, ...] = ()  # the attributes and items that are taken from it
    operands: tuple["Expression", ...] = ()  # A call's first is its function.

    def taking(self, part: Part) -> "Expression":
        """Return the expression that takes this attribute or item from this one.

        Unless this is a name, the result is of an unknown kind, and has this as its operand.
        """
        if self.kind == NAME:
            return self._replace(parts=(*self.parts, part))
        operands = self.operands if self.kind == UNKNOWN.kind else (self,)
        return Expression(UNKNOWN.kind, parts=(*self.parts, part), operands=operands)

    def entries(self) -> Iterator[tuple[Part, "Expression"]]:
        """Yield what a new dict holds, or the keywords of a call that may make an object."""
        keys = self.value if self.kind in (NEW, CALL) and self.value else ()
        is_item = self.kind == NEW or (self.kind == CALL and self.operands[0].value == "dict")
        for key, each in zip(reversed(keys), reversed(self.operands), strict=False):
            if type(key) is str:
                yield Part(key, is_item), each

    @property
    def last_name(self) -> object:
        """Return the name of the last attribute or item, or else of the variable."""
        return self.parts[-1].key if self.parts else self.value


UNKNOWN = Expression("unknown")
RESULT = Expression(NAME, "<result>")  # A `return` assigns to this.


class Effect(NamedTuple):
    """An assignment, or a call. A call has no target."""

    place: int  # the index of its last instruction
    target: Expression | None
    value: Expression


def nested_in(code: CodeType) -> Iterator[CodeType]:
    """Yield the code, and that of all functions and classes that are defined in it."""
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from nested_in(each)


def owner_of(function: Expression) -> Expression | None:
    """Return ``x`` for the expression ``x.method``, or None if it is not of that form."""
    if not function.parts:
        return None
    if len(function.parts) == 1 and function.operands:
        return function.operands[0]
    return function._replace(parts=function.parts[:-1])


def effects_in(code: CodeType) -> Sequence[Effect]:
    """Return the assignments and calls in the code, in the order of its instructions."""
    return _machine_after(code).effects


def dropped_in(code: CodeType) -> Sequence[Expression]:
    """Return the expressions that no assignment holds, such as statements and computed keys."""
    return _machine_after(code).dropped


def stack_after(instructions: Sequence[Instruction]) -> Sequence[Expression]:
    """Return the expressions that some instructions without a jump compute, the topmost last."""
    machine = _Machine()
    for each in instructions:
        machine.run(each)
    return machine.stack


@functools.lru_cache(4096)
def assigned_in(code: CodeType) -> Mapping[str, Sequence[Expression]]:
    """Return what the code assigns to each variable, and to ``RESULT``."""
    found: dict[str, list[Expression]] = {}
    for _, target, value in effects_in(code):
        if target and target.kind == NAME and not target.parts:
            found.setdefault(target.value, []).append(value)
    return found


@functools.lru_cache(4096)
def _machine_after(code: CodeType) -> "_Machine":
    """Return a machine that has run all the code's instructions."""
    instructions = flow_of(code).instructions
    joins = {each.target for each in instructions}
    machine = _Machine()
    for place, each in enumerate(instructions):
        machine.place = place
        if place in joins:
            machine.clear()
        machine.run(each)
    return machine


class _Machine:
    """A stack machine that runs instructions on expressions in place of values.

    What lies below its stack is unknown.
    """

    def __init__(self) -> None:
        self.stack: list[Expression] = []
        self.effects: list[Effect] = []
        self.dropped: list[Expression] = []
        self.place = 0
        self._keywords: tuple[str, ...] = ()

    def _pop(self, count: int) -> list[Expression]:
        """Pop and return this many expressions, the topmost last."""
        found = [self.stack.pop() if self.stack else UNKNOWN for _ in range(count)]
        return found[::-1]

    def run(self, each: Instruction) -> None:
        if (expression := self._computed(each)) is not None:
            self.stack.append(expression)
        elif not (self._assigns(each) or self._reorders(each)):
            self.clear()

    def clear(self) -> None:
        """Forget the stack. A bare name on it is about to be compared or passed on unseen."""
        self.dropped += [each for each in self.stack if each.kind != NAME]
        self.stack.clear()

    def _pop_item(self, count: int) -> Expression:
        """Pop a container with a key or the two ends of a slice, and return that item."""
        container, *keys = self._pop(count)
        key = keys[0]
        if count == 2 and key.kind == CONSTANT and type(key.value) in (str, int):
            return container.taking(Part(key.value, is_item=True))
        self.dropped += keys
        return container.taking(ANY_ITEM)

    def _computed(self, each: Instruction) -> Expression | None:
        """Run an instruction that computes a value, and return that. Return None for any other."""
        name = each.name
        value = each.value
        if name in (LOAD, CONSTANT):
            return Expression(NAME if name == LOAD else CONSTANT, value)
        if name == ATTRIBUTE:
            return self._pop(1)[0].taking(Part(value))
        if name == ITEM:
            return self._pop_item(2)
        if name == "BINARY_SLICE":
            return self._pop_item(3)
        if name.startswith(("BINARY_", "INPLACE_")):
            return Expression(OPERATION, _operator_of(each), operands=tuple(self._pop(2)))
        if name in _CALLS or name in _CALLS_WITH_NAMES:
            return self._call(each)
        if name.startswith("FORMAT_") or name == "CONVERT_VALUE":
            return self._formatted(each)
        if name == "BUILD_STRING":
            return Expression(TEXT, operands=tuple(self._pop(value)))
        if name == "BUILD_TUPLE":
            return Expression(TUPLE, operands=tuple(self._pop(value)))
        if name in _CONTAINERS:
            return Expression(NEW, operands=tuple(self._pop(value)))
        if name == "BUILD_MAP":
            pairs = self._pop(2 * value)
            keys = tuple(each.value if each.kind == CONSTANT else None for each in pairs[::2])
            return Expression(NEW, keys, operands=tuple(pairs[1::2]))
        if name == "BUILD_CONST_KEY_MAP":
            *entries, names = self._pop(value + 1)
            return Expression(NEW, names.value, operands=tuple(entries))
        return None

    def _formatted(self, each: Instruction) -> Expression:
        is_converted = each.name == "CONVERT_VALUE"
        has_format = each.name == "FORMAT_WITH_SPEC"
        if each.name == "FORMAT_VALUE":  # Before Python 3.13, this does all of that.
            conversion, has_format = each.value
            is_converted = conversion not in (None, str)
        elif is_converted:
            is_converted = each.value is not str
        operands = self._pop(2 if has_format else 1)
        return Expression(FORMATTED, is_converted or has_format, operands=(operands[0],))

    def _call(self, each: Instruction) -> Expression:
        if each.name in _CALLS_WITH_NAMES:
            self._keywords = self._pop(1)[0].value or ()
        call = Expression(CALL, self._keywords, operands=tuple(self._pop(each.value + 1)))
        self._keywords = ()
        self.effects.append(Effect(self.place, None, call))
        return call

    def _assigns(self, each: Instruction) -> bool:
        """Run an instruction that assigns, and return whether it was one."""
        if each.name in (STORE, "RETURN_VALUE"):
            target = Expression(NAME, each.value) if each.name == STORE else RESULT
        elif each.name == "STORE_ATTR":
            target = self._pop(1)[0].taking(Part(each.value))
        elif each.name == "STORE_SUBSCR":
            target = self._pop_item(2)
        elif each.name == "STORE_SLICE":
            target = self._pop_item(3)
        else:
            return False
        self.effects.append(Effect(self.place, target, self._pop(1)[0]))
        return True

    def _reorders(self, each: Instruction) -> bool:
        """Run an instruction that only prepares the stack or a call. Return whether it is one."""
        name = each.name
        count = each.value
        if name == "KW_NAMES":
            self._keywords = each.value
        elif name == "SWAP":
            expressions = self._pop(count)
            self.stack += [expressions[-1], *expressions[1:-1], expressions[0]]
        elif name in ("ROT_TWO", "ROT_THREE"):
            *below, top = self._pop(2 if name == "ROT_TWO" else 3)
            self.stack += [top, *below]
        elif name in ("COPY", "DUP_TOP"):
            expressions = self._pop(count or 1)
            self.stack += [*expressions, expressions[0]]
        elif name == "DUP_TOP_TWO":
            self.stack += self._pop(2) * 2
        elif name == "UNPACK_SEQUENCE" and self.stack and self.stack[-1].kind == TUPLE:
            self.stack += self.stack.pop().operands[::-1]
        else:
            return False
        return True


def _operator_of(each: Instruction) -> str:
    if each.name == "BINARY_OP":
        return _OPERATORS.get(each.value, "")
    way, _, operator = each.name.partition("_")
    symbol = _OLD_OPERATORS.get(operator, "")
    return f"{symbol}=" if symbol and way == "INPLACE" else symbol
