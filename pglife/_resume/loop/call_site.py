"""The running code that takes a loop's items, found by walking the stack.

A ``keep`` loop has to know its ``for`` statement, since the bytecode there tells what the loop's
body reaches and which variables it carries from one step to the next.
"""

import inspect
import itertools
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from pglife._errors import UsageError
from pglife._resume.reach.flow import COMPREHENSIONS, Flow, Region, flow_of
from pglife._resume.reach.instructions import ATTRIBUTE, LOAD, STORE
from pglife._resume.reach.ownership import package_of
from pglife._resume.reach.variables import UNBOUND, Variable, variable_in

_PROGRESS_BARS = "tqdm", "rich", "fastprogress", "progressbar"
# These wrappers have a position of their own, which a record could not hold.
_COUNTING = (
    *(enumerate, zip, itertools.islice, itertools.accumulate, itertools.pairwise),
    *(itertools.cycle, itertools.chain, itertools.zip_longest, getattr(itertools, "batched", zip)),
)


@attrs.frozen(eq=False)
class Site:
    """A frame, and the instruction at which it waits for an item."""

    frame: types.FrameType
    head: int  # the index of that instruction

    @classmethod
    def of(cls, frame: types.FrameType) -> "Site":
        return cls(frame, flow_of(frame.f_code).index_at(frame.f_lasti))

    @property
    def flow(self) -> Flow:
        return flow_of(self.frame.f_code)

    @property
    def body(self) -> Region:
        """Return the instructions that run in the steps of the loop."""
        return self.flow.loop_at(self.head, self.flow.whole)

    def variable(self, name: str) -> Variable:
        return variable_in(self.frame, name)

    def needed(self, index: int | None = None) -> frozenset[str]:
        """Return the variables that some code may read before it assigns to them."""
        flow = self.flow
        return flow.live(self.head if index is None else index, flow.whole) | flow.read_by_functions

    def leaves_plainly(self) -> bool:
        """Return whether the frame, having dropped the loop, goes on as at the loop's end."""
        return self.flow.leaves_plainly(self.head, self.flow.index_at(self.frame.f_lasti))


def outwards() -> Iterator[types.FrameType]:
    """Yield this thread's frames, without pglife's own and those of progress bars."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame:
        if package_of(frame.f_globals.get("__name__")) not in ("pglife", *_PROGRESS_BARS):
            yield frame
        frame = frame.f_back


def consumers() -> list[Site]:
    """Return the frame that runs the loop, and then any generators that hand its items on."""
    found = []
    for frame in outwards():
        found.append(Site.of(frame))
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            break
    return found[::-1]


def inside(site: Site) -> list[Site] | None:
    """Return the sites from this one's frame to the running frame, or None if it is not running."""
    found = []
    for frame in outwards():
        found.append(Site.of(frame))
        if frame is site.frame:
            return found[::-1]
    return None


def collects(sites: Sequence[Site]) -> bool:
    """Return whether the items go into something that no variable holds, as in ``list(loop)``."""
    for site in sites:
        code = site.frame.f_code
        instructions = site.flow.instructions
        if code.co_name in (*COMPREHENSIONS, "__next__"):
            return True
        if instructions[site.head].name == "FOR_ITER":
            # Since Python 3.12 a comprehension has no frame of its own.
            if (
                instructions[site.head - 1].name == "SWAP"
                or instructions[site.head - 2].name == "SWAP"
            ):
                return True
        elif "next" not in code.co_names and not code.co_flags & inspect.CO_GENERATOR:
            return True
    return False


def refuse_counting(sites: Sequence[Site], loop_class: type) -> None:
    """Raise if the ``for`` statement wraps the loop in ``enumerate``, ``zip`` or their like."""
    for site in sites:
        for value in _wrappers(site, loop_class):
            kind = value if isinstance(value, type) else type(value)
            if kind in _COUNTING:
                raise UsageError(
                    f"{kind.__name__}() around a loop that is kept would begin from its start "
                    "in a later run. Use the loop's `index`, as in `for batch in (loop := "
                    f"stage.lockstep(...))` and `loop.index`, or put {kind.__name__}() inside "
                    "lockstep()."
                )


def _wrappers(site: Site, loop_class: type) -> Iterator[Any]:
    """Yield what the ``for`` statement names before it names the loop."""
    instructions = site.flow.instructions
    start = site.head
    if instructions[start].name != "FOR_ITER":
        return
    while start and not _ends_statement(site.flow, start - 1):
        start -= 1
    value = UNBOUND
    for each in instructions[start : site.head]:
        if each.name == LOAD:
            value = site.variable(each.value).read()
            if value is UNBOUND:
                value = site.frame.f_builtins.get(each.value, UNBOUND)
        elif each.name == ATTRIBUTE and type(value) is types.ModuleType:
            value = vars(value).get(each.value, UNBOUND)
        if type(value) is loop_class or (each.name, each.value) == (ATTRIBUTE, "lockstep"):
            return
        yield value


def _ends_statement(flow: Flow, index: int) -> bool:
    """Return whether the instruction at this index is the last of a statement."""
    each = flow.instructions[index]
    if each.name == STORE:  # An assignment expression copies its value first.
        return flow.instructions[index - 1].name not in ("COPY", "DUP_TOP")
    return each.target is not None or each.name.startswith(("POP_", "STORE_", "END_", "RETURN_"))
