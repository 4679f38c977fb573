"""Tells whether a body that has returned may have left its work unfinished, and why."""

import functools
import os
import threading
from collections.abc import Mapping
from types import CodeType

from pglife._resume.exits import outcomes, signal_flags
from pglife._resume.exits.cues import CLOCKS, Cues
from pglife._resume.exits.statements import Statement, variable_of
from pglife._resume.inputs import filenames
from pglife._resume.inputs.kinds import Ignored
from pglife._resume.inputs.watching import FileActivity
from pglife._resume.inventory import Inventory
from pglife._resume.loop.call_site import Site
from pglife._resume.reach.flow import Region
from pglife._text import shown

_TESTS_OF_FILES = "exists", "isfile", "is_file"
_cues_in = functools.lru_cache(64)(Cues)  # Each item of a map asks about the same code.


class Requests:
    """The ways in which one call of a stage may be asked to end early.

    ``handler_calls`` is the ``signal_flags.count`` from which calls of handlers concern it.
    """

    def __init__(
        self, inventory: Inventory, ignored: Ignored, files: FileActivity, handler_calls: int
    ) -> None:
        self._inventory = inventory
        self._files = files
        self._handler_calls = handler_calls
        self._clocks = () if ignored.covers("time") else CLOCKS
        self._has_kept_loop = False
        self._timeouts = 0  # the count of `signal_flags.timeouts` at that loop's latest step
        self._reason_of_loop = ""  # why that loop, or one inside it, was left
        # This has an entry for each trainer with `StopTogether`: whether it made all its steps.
        self.trainers: list[bool] = []

    def begin_loop(self, site: Site) -> set[str]:
        """Note that a ``keep`` loop begins, and return the flags that it must not keep.

        An attribute is given by its name after a dot, which stands for that of any object.
        """
        self._has_kept_loop = True
        self._reason_of_loop = ""
        self.note_step()
        names_a_file = any(map(filenames.is_stop_file, self._inventory.named))
        questions = "is_set", *(_TESTS_OF_FILES if names_a_file else ())
        code = site.frame.f_code
        codes = {*self._inventory.regions, code}
        flags = Cues(codes, self._clocks, questions, signal_flags.code_of_handlers()).pure_flags()
        variables = {each.text for each in flags if each == variable_of(code, each.text)}
        return variables | {f".{each.text}" for each in flags if not each.is_variable}

    def note_step(self) -> None:
        """Note that the ``keep`` loop goes on, so that no alarm so far has ended it."""
        self._timeouts = signal_flags.timeouts()

    def leave_loop(self, site: Site, *, is_at_exit: bool) -> None:
        """Note that the ``keep`` loop was left early.

        With ``is_at_exit``, the site's frame is still at the ``break`` or ``return`` that did so.
        """
        frame = site.frame
        if is_at_exit:
            outcome_of = functools.partial(outcomes.outcome_of, frame=frame)
            cues = Cues(self._inventory.regions, self._clocks, self._questions(), (), outcome_of)
            test = cues.deciding(frame.f_code, site.flow.index_at(frame.f_lasti))
        else:
            test = next((e for e in self._cues().of_loops() if e.code == frame.f_code), None)
        if test:
            self._reason_of_loop = self._because_of(test, "has ended")
        elif signal_flags.timeouts() > self._timeouts:
            self._reason_of_loop = "an alarm has ended its loop"

    def has_ended_inner_loop(self, site: Site, regions: Mapping[CodeType, Region]) -> bool:
        """Return whether a request has led to the ``break`` at which the site's frame is.

        ``regions`` is the code of the ``keep`` loop's steps. A time that is measured within those
        is a budget for each step, which a run without any stop has too.
        """
        frame = site.frame
        questions = *self._questions(), *(_TESTS_OF_FILES if self._files.stop_files else ())
        has_handled = signal_flags.count() > self._handler_calls
        handlers = signal_flags.code_of_handlers() if has_handled else []
        outcome_of = functools.partial(outcomes.outcome_of, frame=frame)
        cues = Cues(self._inventory.regions, self._clocks, questions, handlers, outcome_of)
        test = cues.proving(frame.f_code, site.flow.index_at(frame.f_lasti), site.body)
        if not test or cues.is_a_budget(test, regions):
            return False
        self._reason_of_loop = self._because_of(test, "has ended")
        return True

    def _is_an_event_set(self) -> bool:
        tools = self._inventory.objects.fixed().values()
        return any(type(each) is threading.Event and each.is_set() for each in tools)

    def _questions(self) -> tuple[str, ...]:
        return ("is_set",) if self._is_an_event_set() else ()

    def _cues(self) -> Cues:
        return _cues_in(tuple(self._inventory.regions), self._clocks, self._questions())

    def reason(self) -> str:
        """Return what may have ended the body early so far, or "" if nothing has."""
        # A flag from before the stage is among its inputs, unless it is an event.
        calls = signal_flags.count()
        if calls > self._handler_calls or (calls and self._is_an_event_set()):
            return "a signal handler of yours has run"
        if found := sorted(self._files.stop_files):
            return f"it has found the file {shown(os.path.basename(found[0]))}"
        return self._reason_of_loop

    def may_stop_a_trainer(self) -> bool:
        """Return whether a trainer that is told to stop may be so for one of these requests."""
        return bool(self.reason() or self._cues().of_trainers())

    def reason_at_end(self) -> str:
        """Do as ``reason`` does once the body is over, also for loops that pglife did not see."""
        if (reason := self.reason()) or self._has_kept_loop:
            return reason
        cues = self._cues()
        found = cues.of_training()
        if not (self.trainers and all(self.trainers)):
            found += cues.of_trainers()
        return self._because_of(found[0], "can end") if found else ""

    def _because_of(self, test: Statement, verb: str) -> str:
        where = f"{os.path.basename(test.code.co_filename)}:{test.line}"
        if "is_set" in test.words or not self._clocks:
            return f"an event {verb} its work, at {where}"
        return (
            f"a time limit {verb} its work, at {where}. If a run that reaches the limit has "
            "finished, give the stage ignore=['time']"
        )
