"""Tells whether a body that has returned may have left its work unfinished, and why."""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from types import CodeType

from pglife._resume.exits import signal_flags
from pglife._resume.exits.cues import CLOCKS, Cues
from pglife._resume.exits.limits import Limits
from pglife._resume.exits.statements import Statement, variable_of
from pglife._resume.exits.watchdogs import Watchdogs
from pglife._resume.inputs import filenames
from pglife._resume.inputs.kinds import Ignored
from pglife._resume.inputs.watching import FileActivity
from pglife._resume.inventory import Inventory
from pglife._resume.loop import call_site
from pglife._resume.reach.flow import flow_of
from pglife._resume.values import deadlines
from pglife._resume.values.objects import ObjectTable
from pglife._text import shown

_TESTS_OF_FILES = "exists", "isfile", "is_file"
_IF_A_BUDGET = "If a run that reaches the limit has finished, give the stage ignore=['time']"
_cues_in = functools.lru_cache(64)(Cues)  # Each item of a map asks about the same code.


class Requests:
    """The ways in which one call of a stage may be asked to end early.

    ``handler_calls`` is the ``signal_flags.count`` from which calls of handlers concern it.
    """

    def __init__(
        self, inventory: Inventory, ignored: Ignored, files: FileActivity, handler_calls: int
    ) -> None:
        self._inventory = inventory
        self._codes = tuple(inventory.regions)
        self._files = files
        self._handler_calls = handler_calls
        self._clocks = () if ignored.covers("time") else CLOCKS
        self._events: set[threading.Event] = set()
        self.add_events(inventory.objects)
        self._watchdogs = Watchdogs()
        self._watchdogs.look()
        self._has_kept_loop = False
        self.reason_of_loop = ""  # why that loop, or one inside it, was left
        # This has an entry for each trainer with `StopTogether`: whether it has finished.
        self.trainers: list[bool] = []

    def add_events(self, objects: ObjectTable) -> None:
        self._events |= {e for e in objects.fixed().values() if type(e) is threading.Event}

    def begin_loop(self, code: CodeType) -> set[str]:
        """Note that a ``keep`` loop begins in this code. Return the flags that it must not keep.

        An attribute is given by its name after a dot, which stands for that of any object.
        """
        self._has_kept_loop = True
        self.reason_of_loop = ""
        self._codes = tuple(dict.fromkeys([*self._codes, code]))
        self._watchdogs.look()
        flags = self.possible_cues().pure_flags()
        variables = {each.text for each in flags if each == variable_of(code, each.text)}
        return variables | {f".{each.text}" for each in flags if not each.is_variable}

    # The cues

    def possible_cues(self) -> Cues:
        """Return the cues of all requests that may ever come."""
        names_a_file = any(map(filenames.is_stop_file, self._inventory.named))
        questions = "is_set", *(_TESTS_OF_FILES if names_a_file else ())
        handlers = *signal_flags.code_of_handlers(), *self._watchdogs.code()
        return _cues_in(self._codes, self._clocks, questions, handlers)

    def limits(self, objects: Callable[[], Iterable[object]]) -> Limits:
        """Return the stage's time limits. ``objects`` gives those whose methods may have some."""
        comparisons = _cues_in(self._codes, self._clocks).fixed_limits()
        return Limits(comparisons, self._codes, objects() if comparisons else ())

    def cues(self, reached: Mapping[Statement, bool]) -> Cues:
        """Return the cues of the requests that may have come, given which limits are reached."""
        return self._cues_without(each for each, is_reached in reached.items() if not is_reached)

    def certain_cues(self, reached: Mapping[Statement, bool]) -> Cues:
        """Return the cues of the requests that are known to have come."""
        every = _cues_in(self._codes, self._clocks).comparisons
        return self._cues_without(each for each in every if not reached.get(each))

    def _cues_without(self, comparisons: Iterable[Statement]) -> Cues:
        questions: tuple[str, ...] = ("is_set",) if self._is_an_event_set() else ()
        questions += _TESTS_OF_FILES if self._files.stop_files else ()
        handlers = self._watchdogs.fired()
        if signal_flags.count() > self._handler_calls:
            handlers += signal_flags.code_of_handlers()
        return _cues_in(
            self._codes, self._clocks, questions, tuple(handlers), frozenset(comparisons)
        )

    def _cues_now(self, objects: Iterable[object] = ()) -> Cues:
        limits = self.limits(lambda: [*objects, *self._inventory.objects.known().values()])
        return self.cues(limits.reached(call_site.outwards()))

    def _is_an_event_set(self) -> bool:
        return any(each.is_set() for each in self._events | self._watchdogs.events)

    # The reasons

    def end_by(self, test: Statement) -> None:
        """Note that this test has ended the ``keep`` loop, or a loop inside it."""
        self.reason_of_loop = self._because_of(test, "has ended")

    def reason(self) -> str:
        """Return what may have ended the body early so far, or "" if nothing has."""
        # A flag from before the stage is among its inputs, unless it is an event.
        calls = signal_flags.count()
        if calls > self._handler_calls or (calls and self._is_an_event_set()):
            return "a signal handler of yours has run"
        if found := sorted(self._files.stop_files):
            return f"it has found the file {shown(os.path.basename(found[0]))}"
        return self.reason_of_loop

    def may_stop_a_trainer(self, hooks: Iterable[object]) -> bool:
        """Return whether one of these requests may have told a trainer to stop.

        ``hooks`` are the objects whose methods it calls, such as callbacks.
        """
        return bool(self.reason() or self._cues_now(hooks).of_trainers())

    def reason_at_end(self) -> str:
        """Do as ``reason`` does once the body is over, also for loops that pglife did not see."""
        if reason := self.reason():
            return reason
        # A deadline from before the stage is no input, which is right only if it has had no effect.
        for path, deadline in self._inventory.deadlines.items():
            if deadlines.has_passed(deadline):
                return f"its time limit {shown(path)} has passed. {_IF_A_BUDGET}"
        if self._has_kept_loop:
            return ""
        cues = self._cues_now()
        found = cues.of_training()
        for each in cues.of_caught_raises(self._inventory.regions):
            # A function that waits for something may time that wait itself.
            if not cues.is_a_budget(each, {each.code: flow_of(each.code).whole}):
                found.append(each)
        if not (self.trainers and all(self.trainers)):
            found += cues.of_trainers()
        return self._because_of(found[0], "can end") if found else ""

    def _because_of(self, test: Statement, verb: str) -> str:
        where = f"{os.path.basename(test.code.co_filename)}:{test.line}"
        if "is_set" in test.words or self._watchdogs.fired() or not self._clocks:
            return f"an event {verb} its work, at {where}"
        return f"a time limit {verb} its work, at {where}. {_IF_A_BUDGET}"
