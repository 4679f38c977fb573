"""A code object as a list of statements, each with the names that it reads and assigns to.

A condition counts as a statement of its own, and so does each operand of its ``and`` and ``or``.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

import attrs

from pglife._resume.reach.flow import flow_of
from pglife._resume.reach.instructions import ATTRIBUTE, CONSTANT, ITEM, LOAD, STORE, Instruction

_ORDERINGS = "<", "<=", ">", ">="
_COMPUTING = "BINARY_", "INPLACE_", "COMPARE_", "CONTAINS_", "BUILD_", "CALL"
_COMPUTED = object()
_NO_CALLS = "CALL_INTRINSIC_1", "CALL_INTRINSIC_2"


class Name(NamedTuple):
    """A variable, or an attribute or a key of any object."""

    text: str
    is_variable: bool = False
    function: str = ""  # where the function is defined, if the variable is one of its own


@attrs.frozen
class Statement:
    """The instructions of one statement. ``end`` is the index of the last one."""

    code: CodeType
    end: int
    instructions: Sequence[Instruction] = attrs.field(eq=False)
    reads: frozenset[Name] = attrs.field(eq=False)
    # What it assigns to or fills. A `return` assigns to the function's name.
    targets: frozenset[Name] = attrs.field(eq=False)

    @property
    def start(self) -> int:
        return self.end + 1 - len(self.instructions)

    @property
    def line(self) -> int | None:
        offset = self.instructions[-1].offset
        return next(line for first, last, line in self.code.co_lines() if first <= offset < last)

    @property
    def is_test(self) -> bool:
        last = self.instructions[-1]
        return last.target is not None and "_IF_" in last.name

    @property
    def words(self) -> set[str]:
        """Return the names that it reads, of whatever kind."""
        return {each.text for each in self.reads}

    @property
    def calls(self) -> int:
        names = (each.name for each in self.instructions)
        return sum(each.startswith("CALL") and each not in _NO_CALLS for each in names)

    @property
    def called_bare(self) -> list[str]:
        """Return the names of what it calls with no arguments."""
        pairs = itertools.pairwise(self.instructions)
        called = (e for e, after in pairs if after.name.startswith("CALL") and after.value == 0)
        return [each.value for each in called if each.name in (LOAD, ATTRIBUTE)]

    @property
    def compares_order(self) -> bool:
        return any(e.name == "COMPARE_OP" and e.value in _ORDERINGS for e in self.instructions)

    def comparisons(self) -> Iterator["Statement"]:
        """Yield each comparison by order in it, as a statement of its own."""
        first = 0
        for index, each in enumerate(self.instructions):
            if each.name == "COMPARE_OP" and each.value in _ORDERINGS:
                own = self.instructions[first : index + 1]
                reads = frozenset(_reads(self.code, own))
                yield Statement(self.code, self.start + index, own, reads, self.targets)
            if each.target is not None or each.name in ("COMPARE_OP", "POP_TOP"):
                first = index + 1

    @property
    def builds_a_container(self) -> bool:
        return any(each.name.startswith(("BUILD_", "UNPACK_")) for each in self.instructions)

    @property
    def catches(self) -> bool:
        """Return whether it is an ``except`` clause with classes, or a call of ``suppress``."""
        return "suppress" in self.words or any("EXC_MATCH" in e.name for e in self.instructions)

    @property
    def has_or(self) -> bool:
        """Return whether its value is that of an ``or``."""
        return any("_IF_TRUE" in each.name for each in self.instructions[:-1])

    @property
    def is_computed(self) -> bool:
        """Return whether the value that it assigns is more than a constant."""
        return self._constant() is _COMPUTED

    @property
    def clears(self) -> bool:
        """Return whether it assigns ``False``, ``None``, 0, or a tensor of zeros."""
        constants = [each.value for each in self.instructions if each.name == CONSTANT]
        is_zero = "tensor" in self.words and constants[:1] in ([0], [(0,)])
        return is_zero or "zeros" in self.words or not self._constant()

    @property
    def gives_true(self) -> bool:
        """Return whether the value that it assigns or fills in is the constant ``True`` or 1."""
        value = self._constant()
        return type(value) in (bool, int) and value == 1

    def _constant(self) -> object:
        """Return the constant that it assigns or fills in, or ``_COMPUTED``."""
        if "fill_" in self.words:
            given = [each for each in self.instructions if each.name == CONSTANT]
        elif any(each.name.startswith(_COMPUTING) for each in self.instructions):
            given = []
        else:
            given = [e for e in self.instructions if e.name in (LOAD, CONSTANT, "RETURN_CONST")]
        return given[0].value if given and given[0].name != LOAD else _COMPUTED


@functools.lru_cache(4096)
def statements_in(code: CodeType) -> list[Statement]:
    """Return the code's statements, in the order of its instructions."""
    instructions = flow_of(code).instructions
    found = []
    start = 0
    for index, each in enumerate(instructions):
        is_last = each.target is not None or each.name.startswith(("POP_", "STORE", "RETURN_"))
        if is_last and not _joins_values(instructions, index):
            own = instructions[start : index + 1]
            reads = list(_reads(code, own))
            targets = frozenset(_targets(code, own, reads))
            found.append(Statement(code, index, own, frozenset(reads), targets))
            start = index + 1
    return found


def _joins_values(instructions: Sequence[Instruction], index: int) -> bool:
    """Return whether the instruction is of an ``and``, ``or`` or ``if`` whose value is used."""
    name = instructions[index].name
    if name.endswith("_OR_POP"):
        return True
    # `1 if test else 0` has two jumps: that of its test, and two places later one past the 0.
    if _chooses_a_truth(instructions, index) or _chooses_a_truth(instructions, index - 2):
        return True
    # From Python 3.12 on, the value is copied, tested, and dropped if the next operand is needed.
    before = [each.name for each in instructions[max(0, index - 2) : index]]
    if name == "POP_TOP" and before and before[-1].startswith("POP_JUMP_IF_"):
        return _joins_values(instructions, index - 1)
    return "_IF_" in name and (before[-1:] == ["COPY"] or before == ["COPY", "TO_BOOL"])


def _chooses_a_truth(instructions: Sequence[Instruction], index: int) -> bool:
    """Return whether the instruction at this index is the test of ``1 if test else 0``."""
    if index < 0 or instructions[index].target != index + 3:
        return False
    true, jump, false = instructions[index + 1 : index + 4]
    are_constants = true.name == false.name == CONSTANT
    return are_constants and jump.target == index + 4 and (true.value, false.value) == (1, 0)


def variable_of(code: CodeType, name: str) -> Name:
    """Return the variable that this name stands for in the code."""
    is_function = any(type(each) is CodeType and each.co_name == name for each in code.co_consts)
    is_own = name in code.co_varnames and not (name in code.co_cellvars or is_function)
    return Name(name, True, f"{code.co_filename}:{code.co_firstlineno}" if is_own else "")


def _reads(code: CodeType, instructions: Sequence[Instruction]) -> Iterator[Name]:
    for each, following in itertools.pairwise(instructions):
        is_key = following.name in (ITEM, "STORE_SUBSCR") and type(each.value) is str
        if each.name == LOAD:
            yield variable_of(code, each.value)
        elif each.name == ATTRIBUTE or (each.name == CONSTANT and is_key):
            yield Name(each.value)


def _targets(code: CodeType, instructions: Sequence[Instruction], reads: list[Name]) -> list[Name]:
    last = instructions[-1]
    if last.name == STORE:
        return [variable_of(code, last.value)]
    if last.name == "STORE_ATTR":
        return [Name(last.value)]
    if last.name == "STORE_SUBSCR":
        return reads[-1:] if instructions[-2:][0].name == CONSTANT else []
    if last.name.startswith("RETURN_"):
        return [Name(code.co_name), Name(code.co_name, is_variable=True)]
    return reads[: reads.index(Name("fill_"))][-1:] if Name("fill_") in reads else []
