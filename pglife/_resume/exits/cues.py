"""Finds where the user's code leaves its work for a reason that lies outside the program.

A *cue* is such a reason, as ``time.time() > deadline`` is. A *flag* is a variable, an attribute or
a function that hands a cue on, as ``late`` does after ``if time.time() > deadline: late = True``.
Attributes are known by their names alone, whatever object has them.
"""

import collections
import copy
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from types import CodeType

from pglife._resume.exits import branches
from pglife._resume.exits.branches import Branches
from pglife._resume.exits.statements import Name, Statement, statements_in
from pglife._resume.reach.flow import Region, flow_of

CLOCKS = frozenset(["time", "monotonic", "perf_counter", "default_timer", "now", "utcnow"])
_OF_TRAINERS = Name("should_training_stop"), Name("should_stop")
# Such a call gives its argument in another form.
_CONVERSIONS = frozenset(
    [
        *("int", "float", "bool", "round", "min", "max", "total_seconds", "timedelta"),
        *("Path", "join", "tensor", "item", "to", "any", "fill_", "getattr"),
    ]
)
# A name like this is a flag also after an unknown call, as in `stop = broadcast(late)`.
_LIKE_A_FLAG = re.compile("stop|exit|quit|kill|terminat|preempt|time|flag", re.IGNORECASE)
# A name like this is a flag whatever a cue's test assigns to it, as in `if late: stop += 1`.
_LIKE_A_STOP = re.compile(r"^(should_|do_)?(stop|exit|quit)(_now|_flag|_signal|_tensor)?$|^flag$")
# A test of such a name may be a request, though no clock shows in it.
_OF_TIME_LEFT = re.compile("time|left|remain|preempt", re.IGNORECASE)


class Cues:
    """The flags of some code, and the tests of cues by which it leaves loops.

    The cues are the comparisons with these ``clocks``, the calls of ``questions`` such as
    ``is_set``, and whatever the ``handlers`` of signals set. The comparisons that are
    ``ruled_out`` are no cues.
    """

    def __init__(
        self,
        codes: Collection[CodeType],
        clocks: Collection[str],
        questions: Collection[str] = (),
        handlers: Iterable[CodeType] = (),
        ruled_out: Collection[Statement] = (),
    ) -> None:
        self._clocks = set(clocks)
        self._questions = set(questions)
        self._ruled_out = ruled_out
        self._outcome_of: Callable[[Statement], bool | None] = lambda test: None
        self._handlers = set(handlers)
        self._flags = self._flags_of_handlers()
        words = self._clocks | self._questions
        has_cues = self._flags or any(words.intersection(each.co_names) for each in codes)
        self._statements = [e for code in codes for e in statements_in(code)] if has_cues else []
        self._times: set[Name] = set()  # the names that hold a reading of a clock or a duration
        self._find_times()
        self.comparisons = [e for each in self._statements for e in self._timed(each)]
        self._find_flags()

    def knowing(self, outcome_of: Callable[[Statement], bool | None]) -> "Cues":
        """Return the cues that are left, given a function that may know how a test has come out."""
        other = copy.copy(self)
        other._outcome_of = outcome_of
        other._flags = self._flags_of_handlers()
        other._find_flags()
        return other

    def _flags_of_handlers(self) -> set[Name]:
        assigned = (each for code in self._handlers for each in statements_in(code))
        return {name for each in assigned if each.gives_true for name in each.targets}

    def _find_times(self) -> None:
        """Find the names that get times. One that also gets another computed value is none."""
        assignments = [each for each in self._statements if each.targets and each.is_computed]
        while more := self._timed_by(assignments) - self._times:
            self._times |= more
        while mixed := self._times & {
            name for each in assignments if not self._gives_time(each) for name in each.targets
        }:
            self._times -= mixed

    def _timed_by(self, assignments: Iterable[Statement]) -> set[Name]:
        return {name for each in assignments if self._gives_time(each) for name in each.targets}

    def _gives_time(self, statement: Statement) -> bool:
        is_time = self._has_time(statement) and not statement.compares_order
        return is_time and self._only_converts(statement)

    def _find_flags(self) -> None:
        while more := self._flagged() - self._flags:
            self._flags |= more
        self._tests = [each for each in self._statements if each.is_test and self._has_cue(each)]

    def _flagged(self) -> set[Name]:
        """Return the names that are assigned a cue, or are set where a test of one leads."""
        found: set[Name] = set()
        for each in filter(self._has_cue, self._statements):
            if each.is_test:
                decided = self._decided_by(each)
                others = (e for e in statements_in(each.code) if e.end in decided)
                found.update(*(other.targets for other in others if _raises_a_flag(other)))
            else:
                is_plain = self._only_converts(each)
                found.update(e for e in each.targets if is_plain or _LIKE_A_FLAG.search(e.text))
        return found

    def _has_time(self, statement: Statement) -> bool:
        return bool(self._readings_in(statement) or statement.reads & self._times)

    def _readings_in(self, statement: Statement) -> int:
        """Return how often the statement calls a clock. Only ``now`` takes an argument."""
        bare = [each for each in statement.called_bare if each in self._clocks]
        if "now" in self._clocks and "now" not in bare and {"now", "datetime"} <= statement.words:
            return len(bare) + 1
        return len(bare)

    def _has_cue(self, statement: Statement) -> bool:
        is_asked = statement.reads & self._flags or statement.words & self._questions
        return bool(is_asked) or any(e not in self._ruled_out for e in self._timed(statement))

    def _timed(self, statement: Statement) -> list[Statement]:
        """Return the statement's comparisons with a time."""
        has_some = statement.compares_order and self._has_time(statement)
        return list(filter(self._has_time, statement.comparisons())) if has_some else []

    def _only_converts(self, statement: Statement) -> bool:
        """Return whether the statement only hands a time or a cue on.

        ``hours = int(elapsed / 3600)`` does, and ``loss = step(batch, elapsed)`` does not.
        """
        known = {each.text for each in statement.reads & (self._times | self._flags)}
        named = [each.value for each in statement.instructions if type(each.value) is str]
        harmless = self._readings_in(statement) + sum(e in known for e in statement.called_bare)
        harmless += sum(each in _CONVERSIONS or each in self._questions for each in named)
        may_build = "tensor" in statement.words  # Its argument may be a list.
        return statement.calls <= harmless and (may_build or not statement.builds_a_container)

    def _decided_by(self, test: Statement) -> Region:
        return _branches(test).decided(self._known_outcome(test))

    def _known_outcome(self, test: Statement) -> bool | None:
        """Return how the test has come out, unless what it reads may have been assigned since."""
        if any(each.targets & test.reads for each in _statements_after(test)):
            return None
        return self._outcome_of(test)

    def deciding(self, code: CodeType, index: int, body: Region | None = None) -> Statement | None:
        """Return a test of a cue that leads to this instruction, at which a loop was left."""
        tests = (e for e in self._tests if e.code == code and (body is None or e.end in body))
        leading = (each for each in tests if self._may_have_led(each, index))
        return next((each for each in leading if not self._only_schedules(each)), None)

    def _only_schedules(self, test: Statement) -> bool:
        """Return whether the test times periodic work, such as an evaluation that may end the loop.

        Such a test resets its timer, and either of its branches may go on.
        """
        after = _statements_after(test)
        is_periodic = any(each.targets & test.reads & self._times for each in after)
        words = (word for each in after if each.is_test for word in each.words)
        may_end = _branches(test).ends_loop or any(map(_OF_TIME_LEFT.search, words))
        return is_periodic and not may_end

    def proving(self, code: CodeType, index: int, body: Region) -> Statement | None:
        """Do as ``deciding`` does for the loop with this body, if no other reason is possible."""
        nearest = branches.nearest_tests(flow_of(code), index)
        tests = [each for each in self.of_loops() if each.code == code and each.end in body]
        are_all_cues = nearest <= {each.end for each in tests}
        for each in tests:
            is_certain = are_all_cues or self._known_outcome(each) is not None
            if is_certain and self._may_have_led(each, index):
                return each
        return None

    def _may_have_led(self, test: Statement, index: int) -> bool:
        """Return whether the test may have led here. If no other can, its outcome is not needed."""
        is_alone = branches.nearest_tests(flow_of(test.code), index) == {test.end}
        return index in (_branches(test).decided() if is_alone else self._decided_by(test))

    def is_a_budget(self, test: Statement, regions: Mapping[CodeType, Region]) -> bool:
        """Return whether the test compares readings of a clock that only these regions take."""
        readings: dict[Name, int] = {}
        inside = [each for each in self._statements if each.end in regions.get(each.code, ())]
        pending = list(test.reads)
        while pending:
            name = pending.pop()
            if name not in readings and (name in self._times or name in self._flags):
                sources = [each for each in inside if name in each.targets]
                if name in self._times and not sources:
                    return False
                readings[name] = max(map(self._readings_in, sources), default=0)
                pending += [read for each in sources for read in each.reads]
        return self._readings_in(test) + sum(readings.values()) >= 2

    def handed_on(self) -> list[Statement]:
        """Return the comparisons with a time whose outcomes are values, and not tested at once."""
        return [e for each in self._statements if not each.is_test for e in self._timed(each)]

    def fixed_limits(self) -> list[Statement]:
        """Return the comparisons with a time, but for those whose timers the code may reset."""
        sources = [e for e in self._statements if e.is_computed and e.targets & self._times]
        counts = collections.Counter(name for each in sources for name in each.targets)
        reset = {name for name, count in counts.items() if count > 1}
        while more := {name for e in sources if e.reads & reset for name in e.targets} - reset:
            reset |= more
        return [each for each in self.comparisons if not each.reads & reset]

    def of_loops(self) -> list[Statement]:
        """Return the tests of cues that end a loop."""
        return [each for each in self._tests if _branches(each).ends_loop]

    def of_training(self) -> list[Statement]:
        """Return the tests of cues that end a loop which seems to train."""
        return [each for each in self.of_loops() if _branches(each).is_in_training]

    def of_raises(self) -> list[Statement]:
        """Return the tests of cues that raise an exception."""
        return [each for each in self._tests if _branches(each).raised]

    def of_caught_raises(self, regions: Mapping[CodeType, Region]) -> list[Statement]:
        """Return the tests of cues that raise an exception, whose class these regions catch."""
        inside = (each for each in self._statements if each.end in regions.get(each.code, ()))
        caught = {word for each in inside if each.catches for word in each.words}
        return [each for each in self.of_raises() if _branches(each).raised & caught]

    def of_trainers(self) -> list[Statement]:
        """Return the statements by which a cue tells a library's trainer to stop."""
        names = self._flags.intersection(_OF_TRAINERS)
        found = [each for each in self._statements if each.targets & names]
        return sorted(found, key=lambda each: not each.gives_true)

    def pure_flags(self) -> set[Name]:
        """Return the variables and attributes that end a loop, and that only a cue can set."""
        found = set(self._flags)
        while mixed := found & {
            name
            for each in self._statements
            if each.targets & found and not self._is_only_by_cue(each, found)
            for name in each.targets
        }:
            found -= mixed
        functions = {each.code.co_name for each in self._statements}
        tested = {name for each in self.of_loops() for name in each.reads & found}
        return {each for each in tested if each.text not in functions}

    def _is_only_by_cue(self, assignment: Statement, pure: set[Name]) -> bool:
        """Return whether the assignment clears its flag, or sets it only for a cue."""

        def is_pure(statement: Statement) -> bool:
            has_others = statement.has_or or statement.reads & (self._flags - pure)
            return self._has_cue(statement) and not has_others

        if assignment.code in self._handlers or assignment.clears:
            return True
        if not assignment.gives_true:
            return is_pure(assignment)
        nearest = branches.nearest_tests(flow_of(assignment.code), assignment.end)
        tests = [each for each in statements_in(assignment.code) if each.end in nearest]
        return bool(tests) and all(map(is_pure, tests))


def _branches(test: Statement) -> Branches:
    return branches.branches_of(flow_of(test.code), test.end)


def _raises_a_flag(assignment: Statement) -> bool:
    """Return whether it is like ``late = True``, or by its name like ``stop += 1``."""
    is_named = any(_LIKE_A_STOP.search(each.text) for each in assignment.targets)
    return assignment.gives_true or (is_named and not assignment.clears)


def _statements_after(test: Statement) -> list[Statement]:
    """Return the statements that run only for one outcome of the test."""
    decided = _branches(test).decided()
    return [each for each in statements_in(test.code) if each.end in decided]
