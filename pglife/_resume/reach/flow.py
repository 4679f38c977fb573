"""The control flow of one code object: its blocks, its loops, and which variables are live.

A region is a set of indices of instructions. A variable is live at an instruction if some path
from there reads it before it assigns to it.
"""

import bisect
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import CodeType

from pglife._resume.reach.instructions import (
    CONSTANT,
    DELETE,
    LOAD,
    STORE,
    Instruction,
    instructions_of,
)

Region = frozenset[int]

_GOTOS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD_NO_INTERRUPT"}
_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_TIDYING = {"POP_TOP", "POP_ITER", "END_FOR"}
_ENTRIES = {"SETUP_WITH", "BEFORE_WITH"}
COMPREHENSIONS = "<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"


class Flow:
    """The graph of one code object's instructions, and the answers that follow from it."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.instructions = instructions_of(code)
        self.whole = Region(range(len(self.instructions)))
        self._offsets = [each.offset for each in self.instructions]
        self._next = [self._successors(index) for index in range(len(self.instructions))]
        self._previous: list[list[int]] = [[] for _ in self._next]
        for index, successors in enumerate(self._next):
            for each in successors:
                self._previous[each].append(index)
        self._liveness: dict[Region, dict[int, frozenset[str]]] = {}
        self._digests: dict[Region, str] = {}

    def _successors(self, index: int) -> list[int]:
        """Return the instructions that may run right after this one."""
        each = self.instructions[index]
        following = None if each.name in _GOTOS | _ENDS else index + 1
        # `no_grad` and its like swallow no exception, so no path leads on from their handler.
        if each.name == "WITH_EXCEPT_START" and "suppress" not in self.code.co_names:
            following = None
        found = following, each.target, each.handler
        return [one for one in found if one is not None and one < len(self.instructions)]

    def plain_successors(self, index: int) -> list[int]:
        """Return the instructions that may run right after this one, unless it raises."""
        found = self._next[index]
        return found if self.instructions[index].handler is None else found[:-1]

    @functools.cached_property
    def without_exceptions(self) -> Region:
        """Return the instructions that may run if none raises."""
        return _closure([0], self.plain_successors, self.whole)

    def index_at(self, offset: int) -> int:
        """Return the index of the instruction that a frame with this ``f_lasti`` is running."""
        return max(0, bisect.bisect_right(self._offsets, offset) - 1)

    # Regions

    def block_at(self, index: int) -> Region:
        """Return the body of the ``with`` that is entered here, or else all that may follow."""
        here = self.instructions[index]
        is_entry = here.name in _ENTRIES or self.instructions[index - 1].name == "LOAD_SPECIAL"
        if not is_entry:
            return self.after(index, self.whole)
        handler = self.instructions[index + 1].handler
        guarded = [each for each in self.whole if handler in list(self._handlers_of(each))]
        # The few instructions that cannot raise have no handler, but lie on the way to others.
        outside = self.whole - {index, handler}
        ahead = _closure([index + 1], self._next.__getitem__, outside)
        return ahead & _closure(guarded, self._previous.__getitem__, outside)

    def _handlers_of(self, index: int) -> Iterator[int]:
        """Yield the handlers that an exception here may pass, the innermost first."""
        handler = self.instructions[index].handler
        for _ in self.instructions:
            if handler is None:
                return
            yield handler
            handler = self.instructions[handler].handler

    def after(self, index: int, within: Region) -> Region:
        """Return all that may run after this instruction, by paths inside the region."""
        return _closure(self._next[index], self._next.__getitem__, within)

    def up_to(self, region: Iterable[int], within: Region) -> Region:
        """Return the region with all that may run before it."""
        return _closure(region, self._previous.__getitem__, within)

    def loop_at(self, index: int, within: Region) -> Region:
        """Return what runs in the steps of the loop that takes its items at this instruction."""
        head = self.instructions[index]
        later = self.after(index, within)
        if head.name != "FOR_ITER" or head.target is None:
            return (later & self.up_to([index], within)) or later | {index}
        # A loop around this one leads back here too, but through the instruction before the head.
        cycle = later & self.up_to([index], within - {index - 1})
        # A path that ends in a `break` does not lead back to the head.
        return cycle | (Region(range(index, head.target)) & within)

    def leaves_plainly(self, head: int, index: int) -> bool:
        """Return whether leaving a loop early leads to the same code as running it to its end.

        ``head`` is the loop's first instruction, and ``index`` is where it is left. The code
        differs after a ``return``, or after a ``break`` that passes over an ``else``.
        """
        end = self.instructions[head].target
        if end is None or self.instructions[head].name != "FOR_ITER":
            return True
        # The compiler may have copied a short way out to each place that takes it.
        for first, second in zip(self._straight(index), self._straight(end), strict=False):
            if first is second:
                return True
            if (first.name, first.value) != (second.name, second.value):
                return False
        return True

    def _straight(self, index: int) -> Iterator[Instruction]:
        """Yield the instructions from here on, following plain jumps and skipping tidying."""
        for _ in self.instructions:
            each = self.instructions[index]
            if each.name not in _GOTOS | _TIDYING:
                yield each
            if each.name in _ENDS:
                return
            index = each.target if each.name in _GOTOS and each.target is not None else index + 1

    # Variables

    def stored(self, region: Region) -> frozenset[str]:
        """Return the variables that the region assigns to."""
        found = (self.instructions[index] for index in region)
        return frozenset(each.value for each in found if each.name == STORE)

    def live(self, index: int, within: Region) -> frozenset[str]:
        """Return the variables that are live at this instruction, by paths inside the region."""
        if within not in self._liveness:
            self._liveness[within] = self._solve_liveness(within)
        return self._liveness[within].get(index, frozenset())

    def _solve_liveness(self, within: Region) -> dict[int, frozenset[str]]:
        live = dict.fromkeys(within, frozenset[str]())
        pending = sorted(within)
        while pending:
            index = pending.pop()
            each = self.instructions[index]
            names = frozenset[str]().union(*(live.get(one, ()) for one in self._next[index]))
            if each.name == STORE:
                names -= {each.value}
            names |= _read_by(each)
            if names != live[index]:
                live[index] = names
                pending += [one for one in self._previous[index] if one in within]
        return live

    @functools.cached_property
    def outer_reads(self) -> frozenset[str]:
        """Return the globals and the variables of enclosing functions that this code reads."""
        names = frozenset[str]().union(*map(_read_by, self.instructions))
        return names - {*self.code.co_varnames, *self.code.co_cellvars}

    @functools.cached_property
    def read_by_functions(self) -> frozenset[str]:
        """Return the variables that the functions defined here may read, whenever they run."""
        found: set[str] = set()
        for each in self.code.co_consts:
            if isinstance(each, CodeType):
                is_inline = each.co_name in COMPREHENSIONS
                found |= flow_of(each).read_by_functions if is_inline else flow_of(each).outer_reads
        return frozenset(found)

    @property
    def is_function(self) -> bool:
        return bool(self.code.co_flags & inspect.CO_OPTIMIZED)

    # The digest

    def digest(self, region: Region) -> str:
        """Return a digest of the region that comments, docstrings and positions do not change."""
        if region not in self._digests:
            places = {index: place for place, index in enumerate(sorted(region))}
            rows: list[object] = [self.code.co_varnames[: self.code.co_argcount]]
            for index in places:
                each = self.instructions[index]
                leads_to = [places.get(one, -1) for one in self._next[index]]
                rows.append((each.name, _constant(each.value), leads_to))
            self._digests[region] = hashlib.sha256(ascii(rows).encode()).hexdigest()[:32]
        return self._digests[region]


@functools.lru_cache(4096)
def flow_of(code: CodeType) -> Flow:
    """Return the code's ``Flow``, from a cache."""
    return Flow(code)


def _constant(value: object) -> object:
    """Return an instruction's argument in a form that is printed alike in every process."""
    if isinstance(value, CodeType):
        return flow_of(value).digest(flow_of(value).whole)
    if isinstance(value, frozenset):
        return sorted(map(ascii, value))
    return list(map(_constant, value)) if isinstance(value, tuple) else value


def _read_by(each: Instruction) -> frozenset[str]:
    """Return the variables that an instruction reads, also through a function that it defines."""
    if each.name in (LOAD, DELETE):
        return frozenset([each.value])
    if each.name == CONSTANT and isinstance(each.value, CodeType):
        return flow_of(each.value).outer_reads
    return frozenset()


def _closure(start: Iterable[int], step: Callable[[int], list[int]], within: Region) -> Region:
    """Return all instructions in the region that repeated steps lead to from ``start``."""
    found: set[int] = set()
    pending = list(start)
    while pending:
        index = pending.pop()
        if index in within and index not in found:
            found.add(index)
            pending += step(index)
    return Region(found)
