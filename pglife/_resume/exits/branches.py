"""Where the two branches of a test lead, within one step of the loop around it.

In ``if late or done: save(); break``, the test of ``late`` *decides* ``save(); break`` if it comes
out true. That is because only this branch leads there, while the other goes on with the loop.
"""

import functools
import re

from pglife._resume.exits.statements import statements_in
from pglife._resume.reach.flow import Flow, Region

_TRAINS = re.compile("backward|step", re.IGNORECASE)
_MAY_TRAIN = re.compile("train|fit|epoch", re.IGNORECASE)


class Branches:
    """The two branches of the test that ends with the instruction at ``test``."""

    def __init__(self, flow: Flow, test: int) -> None:
        self._flow = flow
        self._jumps_if_true = "_IF_TRUE" in flow.instructions[test].name
        self._head, self._last = loop_around(flow, test)
        # Each of these has two entries: for falling through, and for jumping.
        self._ahead = [self._ahead_of(test, each) for each in _starts_of(flow, test)]
        self._goes_on = [self._head is None or self._head in each for each in self._ahead]

    def decided(self, outcome: bool | None = None) -> Region:
        """Return what the test decides with this outcome, or with either."""
        sides = (0, 1) if outcome is None else (int(outcome == self._jumps_if_true),)
        found = (self._ahead[e] - self._ahead[1 - e] for e in sides if self._goes_on[1 - e])
        return Region().union(*found)

    @property
    def ends_loop(self) -> bool:
        """Return whether one branch leaves the loop, and not by an exception."""
        if self._goes_on[0] == self._goes_on[1]:
            return False
        leaving = self._ahead[self._goes_on.index(False)]
        names = {self._flow.instructions[each].name for each in leaving}
        return "RAISE_VARARGS" not in names or any(each.startswith("RETURN_") for each in names)

    @property
    def raised(self) -> set[str]:
        """Return the names in a branch that can only end with a ``raise``, if there is just one."""
        found = []
        for ahead in self._ahead:
            instructions = [self._flow.instructions[each] for each in ahead]
            ends = {e.name for e in instructions if e.name.startswith(("RAISE_", "RETURN_"))}
            if ends == {"RAISE_VARARGS"} and self._head not in ahead:
                found.append({each.value for each in instructions if type(each.value) is str})
        return found[0] if len(found) == 1 else set()

    @property
    def is_in_training(self) -> bool:
        """Return whether the loop seems to train, going by its names, and not only to wait."""
        # A `for` statement names what it goes through just before its head.
        start = max(0, (self._head or 0) - 8)
        values = (each.value for each in self._flow.instructions[start : self._last])
        words = " ".join(each for each in values if type(each) is str and each.isidentifier())
        return bool(_TRAINS.search(words) or (_MAY_TRAIN.search(words) and "sleep" not in words))

    def _ahead_of(self, test: int, start: int) -> Region:
        """Return what may run from ``start`` on. A loop that is entered again counts as over."""
        found: set[int] = set()
        pending = [(test, start)]
        while pending:
            source, index = pending.pop()
            each = self._flow.instructions[index]
            if index > source and index not in found:
                pending += [(index, one) for one in self._flow.plain_successors(index)]
            elif index <= source and each.name == "FOR_ITER" and each.target is not None:
                pending.append((index, each.target))
            found.add(index)
        return Region(found)


branches_of = functools.lru_cache(4096)(Branches)


@functools.lru_cache(4096)
def loop_around(flow: Flow, index: int) -> tuple[int | None, int]:
    """Return the first and last instruction of the innermost loop here, or None and ``index``."""
    jumps = ((flow.instructions[each].target, each) for each in flow.without_exceptions)
    loops = [(start, end) for start, end in jumps if start is not None and start <= index <= end]
    return max(loops) if loops else (None, index)


def _starts_of(flow: Flow, test: int) -> list[int]:
    """Return where a test's branches begin, past the later operands of its ``and`` or ``or``."""
    starts = flow.plain_successors(test)
    for each in statements_in(flow.code):
        following = set(flow.plain_successors(each.end))
        if each.is_test and each.start in starts and len(others := following - set(starts)) == 1:
            starts = [min(others) if one == each.start else one for one in starts]
    return starts


def nearest_tests(flow: Flow, index: int) -> set[int]:
    """Return the tests that lead to this instruction with no other test in between."""
    found = set()
    for test in (each.end for each in statements_in(flow.code) if each.is_test):
        for place in flow.plain_successors(test):
            while place < index and len(following := flow.plain_successors(place)) == 1:
                if following[0] < place:
                    break
                place = following[0]
            if place == index:
                found.add(test)
    return found
