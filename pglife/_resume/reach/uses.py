"""How a region of code uses its variables: ``args.lr`` reads less than ``vars(args)`` does."""

import functools
from types import CodeType
from typing import NamedTuple

import attrs

from pglife._resume.reach.flow import Flow, Region, flow_of
from pglife._resume.reach.instructions import (
    ATTRIBUTE,
    CONSTANT,
    ITEM,
    LOAD,
    STORE,
    Instruction,
)

_CALLS = {"CALL", "CALL_FUNCTION", "CALL_METHOD"}
_CALLS_WITH_NAMES = {"CALL_KW", "CALL_FUNCTION_KW"}


class Part(NamedTuple):
    """An attribute, an item with a constant key, or a test such as ``"--fast" in words``."""

    key: str | int
    is_item: bool = False
    is_test: bool = False


@attrs.frozen
class Use:
    """One read of a variable, with the attributes and items that the code takes from it."""

    name: str
    parts: tuple[Part, ...] = ()
    callee: "Use | None" = None  # the function to which it is at once passed, if that is plain
    parameter: int | str = 0  # its position in that call, or its keyword
    assigns: str | None = None  # the attribute of it that the code assigns to


@attrs.frozen
class Uses:
    """All that a region of code names."""

    reads: tuple[Use, ...]
    stores: frozenset[str]  # the variables that it assigns to
    texts: tuple[str, ...]  # the constant strings, any of which may name a file
    imports: tuple[tuple[str, int, tuple[str, ...]], ...]  # each one's module, level and names


@functools.lru_cache(4096)
def uses_in(flow: Flow, region: Region) -> Uses:
    """Return what a region names. Nested functions count too, except for their own variables."""
    listed = [flow.instructions[index] for index in sorted(region)]
    reads = _reads(listed)
    stores = {each.value for each in listed if each.name == STORE}
    texts: list[str] = []
    imports = []
    for index, each in enumerate(listed):
        if each.name == "IMPORT_NAME":
            imports.append((each.value, listed[index - 2].value, listed[index - 1].value or ()))
        elif each.name in (CONSTANT, "RETURN_CONST") and isinstance(each.value, CodeType):
            nested = flow_of(each.value)
            inner = uses_in(nested, nested.whole)
            own = {*each.value.co_varnames, *each.value.co_cellvars}
            reads += [use for use in inner.reads if use.name not in own]
            if nested.is_function:
                stores |= inner.stores - own
            texts += inner.texts
            imports += inner.imports
        elif each.name in (CONSTANT, "RETURN_CONST"):
            values = each.value if isinstance(each.value, tuple) else [each.value]
            texts += [value for value in values if isinstance(value, str)]
    return Uses(tuple(dict.fromkeys(reads)), frozenset(stores), tuple(texts), tuple(imports))


@functools.lru_cache(4096)
def own_reads_in(flow: Flow, region: Region) -> tuple[Use, ...]:
    """Return the reads of the region itself, without those of the functions that it defines."""
    return tuple(dict.fromkeys(_reads([flow.instructions[index] for index in sorted(region)])))


def _reads(listed: list[Instruction]) -> list[Use]:
    """Return the reads of variables among these instructions, with the calls that they go to."""
    found: list[Use] = []
    # These are the reads and constants right before this instruction. A read is an index into
    # `found`, and a constant is None.
    operands: list[int | None] = []
    keywords: tuple[str, ...] = ()
    index = 0
    while index < len(listed):
        each = listed[index]
        if each.name == LOAD:
            before = listed[index - 1]
            use, index = _use_at(listed, index)
            is_test = index < len(listed) and listed[index].name == "CONTAINS_OP"
            if is_test and before.name == CONSTANT and type(before.value) is str:
                use = attrs.evolve(use, parts=(*use.parts, Part(before.value, is_test=True)))
            operands.append(len(found))
            found.append(use)
            continue
        if each.name == CONSTANT:
            operands.append(None)
        elif each.name == "KW_NAMES":
            keywords = each.value
        else:
            if each.name in _CALLS_WITH_NAMES:
                keywords = listed[index - 1].value
                operands = operands[:-1]
            if each.name in _CALLS | _CALLS_WITH_NAMES and len(operands) > each.value:
                _note_call(found, operands[-each.value - 1 :], keywords)
            operands = []
            keywords = ()
        index += 1
    return found


def _use_at(listed: list[Instruction], index: int) -> tuple[Use, int]:
    """Return the use that begins here, and the index after it."""
    name = listed[index].value
    parts = []
    index += 1
    while index + 1 < len(listed):
        first = listed[index]
        second = listed[index + 1]
        is_key = second.name == CONSTANT and type(second.value) in (str, int)
        if first.name == ATTRIBUTE and first.value in ("get", "getenv") and is_key:
            parts += [Part(first.value), Part(second.value, is_item=True)]
            # The constant stays, because it is also an argument of the call.
            return Use(name, tuple(parts)), index + 1
        if first.name == ATTRIBUTE:
            parts.append(Part(first.value))
            index += 1
        elif first.name == CONSTANT and second.name == ITEM and type(first.value) in (str, int):
            parts.append(Part(first.value, is_item=True))
            index += 2
        else:
            assigns = first.value if first.name == "STORE_ATTR" else None
            return Use(name, tuple(parts), assigns=assigns), index
    return Use(name, tuple(parts)), index


def _note_call(found: list[Use], operands: list[int | None], keywords: tuple[str, ...]) -> None:
    """Note in ``found``, for each argument of a call, its function and its parameter."""
    callee, *arguments = operands
    if callee is None:
        return
    parameters: list[int | str] = [*range(len(arguments) - len(keywords)), *keywords]
    for argument, parameter in zip(arguments, parameters, strict=True):
        if argument is not None:
            use = found[argument]
            found[argument] = attrs.evolve(use, callee=found[callee], parameter=parameter)
