"""A code object's instructions, in one spelling for Python 3.10 to 3.14.

pglife reads bytecode and not source, because people edit their files while a job runs. Bytecode
is what runs, and it holds no comments.
"""

import bisect
import dis
import inspect
from types import CodeType
from typing import Any

import attrs

# Each of these names stands for all the instructions that do the same in some version.
LOAD = "LOAD"
STORE = "STORE"
DELETE = "DELETE"
CONSTANT = "LOAD_CONST"
ATTRIBUTE = "LOAD_ATTR"
ITEM = "BINARY_SUBSCR"

# These depend on the layout of the source, or only prepare the interpreter.
_PADDING = {
    *("NOP", "EXTENDED_ARG", "RESUME", "PRECALL", "PUSH_NULL", "NOT_TAKEN"),
    *("MAKE_CELL", "COPY_FREE_VARS", "LOAD_LOCALS"),
}
_OF_VARIABLES = {
    LOAD: (
        *("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF", "LOAD_CLASSDEREF"),
        *("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FROM_DICT_OR_DEREF", "LOAD_FROM_DICT_OR_GLOBALS"),
    ),
    STORE: ("STORE_FAST", "STORE_DEREF", "STORE_NAME", "STORE_GLOBAL"),
    DELETE: ("DELETE_FAST", "DELETE_DEREF", "DELETE_NAME", "DELETE_GLOBAL"),
}
_SPELLINGS = {
    **{opname: name for name, opnames in _OF_VARIABLES.items() for opname in opnames},
    "LOAD_METHOD": ATTRIBUTE,
    "LOAD_SMALL_INT": CONSTANT,
}
# Python 3.13 joins two instructions of one line.
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": (LOAD, LOAD),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": (LOAD, LOAD),
    "STORE_FAST_LOAD_FAST": (STORE, LOAD),
    "STORE_FAST_STORE_FAST": (STORE, STORE),
}
_NOTES_OF_A_CLASS = "__doc__", "__firstlineno__"
_JUMPS = frozenset([*dis.hasjrel, *dis.hasjabs])


@attrs.frozen
class Instruction:
    """One instruction, with its argument as ``value``."""

    offset: int
    name: str
    value: Any
    target: int | None = None  # the index of the instruction that it may jump to
    handler: int | None = None  # the index of the instruction that an exception leads to


def instructions_of(code: CodeType) -> list[Instruction]:
    """Return the code's instructions, without padding and without the docstring of a class."""
    raw = list(dis.get_instructions(code))
    meaningful = [each for each in raw if each.opname not in _PADDING]
    plain = [(each, *spelled) for each in meaningful for spelled in _spelled(code, each)]
    offsets = [each.offset for each, _, _ in plain]

    handlers: dict[int, int] = {}
    for start, end, handler in _guarded_ranges(code, raw):
        covered = range(bisect.bisect_left(offsets, start), bisect.bisect_left(offsets, end))
        handlers.update(dict.fromkeys(covered, bisect.bisect_left(offsets, handler)))

    found: list[Instruction] = []
    is_function = code.co_flags & inspect.CO_OPTIMIZED
    for index, (each, name, value) in enumerate(plain):
        if name == STORE and value in _NOTES_OF_A_CLASS and not is_function:
            found[-1] = attrs.evolve(found[-1], name=CONSTANT, value=None)
        target = None
        if each.opcode in _JUMPS:
            target = bisect.bisect_left(offsets, value)
            value = None
        found.append(Instruction(each.offset, name, value, target, handlers.get(index)))
    return found


def _spelled(code: CodeType, each: dis.Instruction) -> list[tuple[str, Any]]:
    """Return the name and value of the one or two instructions that this one stands for."""
    if each.opname in _PAIRS:
        return list(zip(_PAIRS[each.opname], each.argval, strict=True))
    if each.opname == "BINARY_OP" and each.argrepr == "[]":
        return [(ITEM, None)]
    if each.opname == "KW_NAMES":  # Python 3.11 gives its index, and not its value.
        return [(each.opname, code.co_consts[each.arg or 0])]
    return [(_SPELLINGS.get(each.opname, each.opname), each.argval)]


def _guarded_ranges(code: CodeType, raw: list[dis.Instruction]) -> list[tuple[int, int, int]]:
    """Return the start, end and handler of each ``try`` or ``with``, the innermost last."""
    table = getattr(dis.Bytecode(code), "exception_entries", None)
    if table is not None:
        return [(each.start, each.end, each.target) for each in table]
    setups = (each for each in raw if each.opname in ("SETUP_FINALLY", "SETUP_WITH"))
    return [(each.offset + 1, each.argval, each.argval) for each in setups]
