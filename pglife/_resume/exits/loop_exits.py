"""Tells whether a request has ended a ``keep`` loop, or a loop inside one of its steps."""

import functools
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType

from pglife._resume.exits import branches, outcomes, signal_flags
from pglife._resume.exits.cues import Cues
from pglife._resume.exits.requests import Requests
from pglife._resume.exits.statements import Statement
from pglife._resume.loop import call_site
from pglife._resume.loop.call_site import Site
from pglife._resume.reach.flow import Region, flow_of
from pglife._resume.values.objects import ObjectTable

_CONSTRUCTORS = "__init__", "__post_init__"


class LoopExits:
    """Follows one ``keep`` loop, and gives the stage's ``requests`` the reason for an early end.

    ``steps`` is the code of the loop's steps, and ``objects`` are those that it reaches.
    """

    def __init__(
        self,
        requests: Requests,
        site: Site,
        steps: Mapping[CodeType, Region],
        objects: ObjectTable,
    ) -> None:
        self._requests = requests
        self._site = site
        cues = requests.possible_cues()
        known = objects.known().values() if cues.comparisons else ()
        # A timer that was made before the loop does not start anew in each step.
        earlier = _constructors_of(known)
        self._steps = {code: region for code, region in steps.items() if code not in earlier}
        requests.add_events(objects)
        self._limits = requests.limits(lambda: known)
        self._timeouts = signal_flags.timeouts()  # the count at the latest step
        self._in_lockstep = {(site.frame.f_code, site.head)}  # the loops whose end pglife sees
        self._has_cues = bool(cues.of_loops() or cues.of_raises())
        self._has_plain_loop = bool(cues.of_caught_raises(steps)) or any(
            map(self._ends_plain_loop, cues.of_loops())
        )

    def note_step(self) -> None:
        """Note that the loop goes on, so that no alarm so far has ended it."""
        self._timeouts = signal_flags.timeouts()

    def note_inner_loop(self, site: Site) -> None:
        """Note that this site takes its items from ``lockstep``."""
        self._in_lockstep.add((site.frame.f_code, site.head))

    def leave(self, *, is_at_exit: bool) -> None:
        """Note that the loop was left early.

        With ``is_at_exit``, its frame is still at the ``break`` or ``return`` that did so.
        """
        requests = self._requests
        frame = self._site.frame
        reached = self._reached()
        cues = requests.cues(reached)
        if is_at_exit:
            cues = cues.knowing(functools.partial(outcomes.outcome_of, frame=frame))
            test = cues.deciding(frame.f_code, self._site.flow.index_at(frame.f_lasti))
        else:
            test = next((each for each in cues.of_loops() if each.code == frame.f_code), None)
        # A limit's outcome may have reached this test unseen, as through a list that is broadcast.
        handed_on = (each for each in cues.handed_on() if reached.get(each))
        raises = () if is_at_exit and _is_at_break(self._site) else cues.of_raises()
        test = test or next((e for e in [*handed_on, *raises] if self._is_a_limit(cues, e)), None)
        if test:
            requests.end_by(test)
        elif signal_flags.timeouts() > self._timeouts:
            requests.reason_of_loop = "an alarm has ended its loop"

    def has_ended_inner_loop(self, site: Site) -> bool:
        """Return whether a request has ended the loop that the site's frame is just leaving."""
        if not self._has_cues:
            return False
        frame = site.frame
        index = site.flow.index_at(frame.f_lasti)
        reached = self._reached()
        outcome_of = functools.partial(outcomes.outcome_of, frame=frame)
        cues = self._requests.cues(reached).knowing(outcome_of)
        certain = self._requests.certain_cues(reached).knowing(outcome_of)
        if not _is_at_break(site) and any(self._ends_by(cues, e) for e in cues.of_raises()):
            return True
        test = cues.proving(frame.f_code, index, site.body)
        return self._ends_by(cues, test or certain.deciding(frame.f_code, index, site.body))

    def may_have_ended_plain_loop(self) -> bool:
        """Return whether a request has come at which a loop without ``lockstep`` ends."""
        if not self._has_plain_loop:
            return False
        cues = self._requests.certain_cues(self._reached())
        training = cues.of_training()
        # A thread's loop often ends at an event that only says that its work is done.
        tests = (e for e in cues.of_loops() if e in training or "is_set" not in e.words)
        found = [*filter(self._ends_plain_loop, tests), *cues.of_caught_raises(self._steps)]
        return any(self._ends_by(cues, each) for each in found)

    def close(self) -> None:
        """Drop the references to the user's frame and objects."""
        del self._site, self._limits

    def _reached(self) -> dict[Statement, bool]:
        return self._limits.reached({self._site.frame, *call_site.outwards()})

    def _ends_plain_loop(self, test: Statement) -> bool:
        head, _ = branches.loop_around(flow_of(test.code), test.end)
        is_in_step = test.end in self._steps.get(test.code, ())
        return is_in_step and (test.code, head) not in self._in_lockstep

    def _is_a_limit(self, cues: Cues, test: Statement) -> bool:
        """Return whether the test is no budget of each step, which a run with no stop has too."""
        return not cues.is_a_budget(test, self._steps)

    def _ends_by(self, cues: Cues, test: Statement | None) -> bool:
        if test is None or not self._is_a_limit(cues, test):
            return False
        self._requests.end_by(test)
        return True


def _constructors_of(objects: Iterable[object]) -> set[CodeType]:
    classes = {base for each in objects for base in type(each).__mro__}
    methods = (vars(each).get(name) for each in classes for name in _CONSTRUCTORS)
    return {each.__code__ for each in methods if type(each) is FunctionType}


def _is_at_break(site: Site) -> bool:
    """Return whether a frame that drops its loop does so for a ``break`` or a ``return``."""
    instruction = site.flow.instructions[site.flow.index_at(site.frame.f_lasti)]
    return instruction.name.startswith(("POP_", "RETURN_"))
