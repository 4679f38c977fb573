"""Finds where the user's code leaves its work for a reason that lies outside the program.

A script for a cluster often ends its training when its time is nearly up, or when a signal handler
or a file asks it to. It has then not finished, and its next run must not find the request again.

A *cue* is such a reason. A *flag* is a variable, an attribute or a function that hands a cue on.
"""

import functools
import re
from collections.abc import Collection, Iterable, Iterator
from types import CodeType

from pglife._resume.reach.flow import Flow, Region, flow_of
from pglife._resume.reach.statements import Name, Statement, statements_in

CLOCKS = frozenset(["time", "monotonic", "perf_counter", "default_timer", "now", "utcnow"])
_OF_TRAINERS = Name("should_training_stop"), Name("should_stop")
# Such a call gives its argument in another form.
_CONVERSIONS = frozenset(
    [
        *("int", "float", "bool", "round", "total_seconds", "timedelta", "Path", "join"),
        *("tensor", "item", "to", "cuda", "any", "fill_"),
    ]
)
_LIKE_A_FLAG = re.compile("stop|exit|quit|kill|terminat|preempt|time|flag", re.IGNORECASE)


class EarlyExits:
    """The flags of some code, and the tests of cues by which it leaves loops.

    The cues are the comparisons with these ``clocks``, the calls of ``questions`` such as
    ``is_set``, and whatever the ``handlers`` of signals assign to.
    """

    def __init__(
        self,
        codes: Collection[CodeType],
        clocks: Collection[str],
        questions: Collection[str] = (),
        handlers: Iterable[CodeType] = (),
    ) -> None:
        self._clocks = set(clocks)
        self._questions = set(questions)
        self._times: set[Name] = set()
        assigned = (each for code in handlers for each in statements_in(code))
        self._flags = {name for each in assigned if each.gives_true for name in each.targets}
        cues = self._clocks | self._questions
        has_cues = self._flags or any(cues.intersection(each.co_names) for each in codes)
        self._statements = [e for code in codes for e in statements_in(code)] if has_cues else []
        while self._spread():
            continue

    def _spread(self) -> bool:
        """Add the names that are assigned a time or a cue, and return whether there were any."""
        before = len(self._times) + len(self._flags)
        for each in self._statements:
            if not self._has_cue(each):
                if self._has_time(each) and self._only_converts(each):
                    self._times |= each.targets
            elif each.is_test:
                guarded = _sides(flow_of(each.code), each.end).decided
                others = (e for e in statements_in(each.code) if e.end in guarded and e.gives_true)
                self._flags.update(*(other.targets for other in others))
            else:
                self._flags |= self._flags_assigned_by(each)
        return len(self._times) + len(self._flags) > before

    def _flags_assigned_by(self, statement: Statement) -> set[Name]:
        is_plain = self._only_converts(statement)
        return {each for each in statement.targets if is_plain or _LIKE_A_FLAG.search(each.text)}

    def _has_time(self, statement: Statement) -> bool:
        return bool(
            self._clocks.intersection(statement.called_bare) or statement.reads & self._times
        )

    def _has_cue(self, statement: Statement) -> bool:
        is_asked = statement.reads & self._flags or statement.words & self._questions
        return bool(is_asked) or (statement.compares_order and self._has_time(statement))

    def _only_converts(self, statement: Statement) -> bool:
        """Return whether the statement hands a time or a cue on, and no result of other work."""
        known = {each.text for each in statement.reads & (self._times | self._flags)} | self._clocks
        named = [each.value for each in statement.instructions if type(each.value) is str]
        harmless = sum(each in known for each in statement.called_bare)
        harmless += sum(each in _CONVERSIONS or each in self._questions for each in named)
        has_other_calls = statement.calls > harmless
        is_tensor = "tensor" in statement.words  # Its argument may be a list.
        return not has_other_calls and (is_tensor or not statement.builds_a_container)

    def _tests(self) -> Iterator[Statement]:
        return (each for each in self._statements if each.is_test and self._has_cue(each))

    def deciding(self, code: CodeType, index: int) -> Statement | None:
        """Return a test of a cue that leads to this instruction, at which a loop was left."""
        tests = (each for each in self._tests() if each.code == code)
        return next((e for e in tests if index in _sides(flow_of(code), e.end).decided), None)

    def of_loops(self) -> list[Statement]:
        """Return the tests of cues that end a loop, unless that loop sleeps and so only waits."""
        return [each for each in self._tests() if _sides(flow_of(each.code), each.end).ends_loop]

    def of_trainers(self) -> list[Statement]:
        """Return the statements by which a cue tells a library's trainer to stop."""
        names = self._flags.intersection(_OF_TRAINERS)
        return [each for each in self._statements if each.targets & names]

    def flags_of_loops(self) -> set[Name]:
        """Return the flags that end a loop."""
        return {name for each in self.of_loops() for name in each.reads & self._flags}


exits_in = functools.lru_cache(64)(EarlyExits)  # Each item of a map asks about the same code.


class _Sides:
    """Where the two sides of one test lead, within one step of the loop around it."""

    def __init__(self, flow: Flow, test: int) -> None:
        self._instructions = instructions = flow.instructions
        self._flow = flow
        jumps = ((instructions[index].target, index) for index in flow.without_exceptions)
        loops = [(start, end) for start, end in jumps if start is not None and start <= test <= end]
        head, last = max(loops, default=(None, test))  # This is the innermost one.
        sleeps = any(each.value == "sleep" for each in instructions[head:last])
        sides = [self._ahead(test, each) for each in _branches_of(flow, test)]
        first, second = sides
        goes_on = [head is None or head in each for each in sides]
        leaves = not all(goes_on) and not self._only_raises(second if goes_on[0] else first)
        self.ends_loop = any(goes_on) and leaves and not sleeps
        # This is what only one side leads to, while the other goes on with the loop.
        self.decided = Region().union(
            first - second if goes_on[1] else (), second - first if goes_on[0] else ()
        )

    def _ahead(self, source: int, start: int) -> Region:
        """Return what may run from here on. A loop that is entered again is taken to be over."""
        found: set[int] = set()
        pending = [(source, start)]
        while pending:
            source, index = pending.pop()
            each = self._instructions[index]
            if index > source and index not in found:
                pending += [(index, one) for one in self._flow.plain_successors(index)]
            elif index <= source and each.name == "FOR_ITER" and each.target is not None:
                pending.append((index, each.target))
            found.add(index)
        return Region(found)

    def _only_raises(self, side: Region) -> bool:
        names = {self._instructions[index].name for index in side}
        return "RAISE_VARARGS" in names and not any(each.startswith("RETURN_") for each in names)


def _branches_of(flow: Flow, test: int) -> list[int]:
    """Return the two places that a test leads to, past the other operands of its ``or``."""
    branches = flow.plain_successors(test)
    for each in statements_in(flow.code):
        start = each.end + 1 - len(each.instructions)
        following = flow.plain_successors(each.end)
        if each.is_test and start in branches and set(following) & set(branches):
            branches = following
    return branches


_sides = functools.lru_cache(4096)(_Sides)
