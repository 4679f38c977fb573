"""Tells whether a body that has returned may have left its work unfinished, and why.

``values/signal_flags.py`` knows of the user's signal handlers, and ``reach/early_exits.py`` reads
from the code how a clock or an ``Event`` may end a loop.
"""

import os
import threading

from pglife._resume.inputs import filenames
from pglife._resume.inputs.kinds import Ignored
from pglife._resume.inputs.watching import FileActivity
from pglife._resume.inventory import Inventory
from pglife._resume.loop.call_site import Site
from pglife._resume.reach import early_exits
from pglife._resume.reach.early_exits import EarlyExits
from pglife._resume.reach.statements import Statement, variable_of
from pglife._resume.values import signal_flags
from pglife._text import shown

_TESTS_OF_FILES = "exists", "isfile", "is_file"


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
        self._clocks = () if ignored.covers("time") else early_exits.CLOCKS
        self._exit_of_loop: Statement | None = None
        self._has_kept_loop = False
        # This has an entry for each trainer with `StopTogether`: whether it made all its steps.
        self.trainers: list[bool] = []

    def flags_of(self, site: Site) -> set[str]:
        """Return the paths of the flags that a ``keep`` loop at this site must not keep.

        That of an attribute is its name after a dot, and stands for any object's.
        """
        self._has_kept_loop = True
        questions = "is_set", *(_TESTS_OF_FILES if self._names_a_stop_file() else ())
        codes = {*self._inventory.regions, site.frame.f_code}
        exits = EarlyExits(codes, self._clocks, questions, signal_flags.code_of_handlers())
        flags = exits.flags_of_loops()
        variables = {e.text for e in flags if e == variable_of(site.frame.f_code, e.text)}
        return variables | {f".{each.text}" for each in flags if not each.is_variable}

    def _names_a_stop_file(self) -> bool:
        return any(map(filenames.is_stop_file, self._inventory.named))

    def note_exit(self, site: Site, *, is_dropped: bool) -> None:
        """Note that the ``keep`` loop was left early. With ``is_dropped``, its frame is there."""
        code = site.frame.f_code
        exits = self._exits()
        if is_dropped:
            self._exit_of_loop = exits.deciding(code, site.flow.index_at(site.frame.f_lasti))
        else:
            self._exit_of_loop = next((e for e in exits.of_loops() if e.code == code), None)

    def _is_an_event_set(self) -> bool:
        tools = self._inventory.objects.fixed().values()
        return any(type(each) is threading.Event and each.is_set() for each in tools)

    def _exits(self) -> EarlyExits:
        questions = ("is_set",) if self._is_an_event_set() else ()
        return early_exits.exits_in(tuple(self._inventory.regions), self._clocks, questions)

    def reason(self) -> str:
        """Return what may have ended the body early so far, or "" if nothing has."""
        # A flag from before the stage is among its inputs, unless it is an event.
        calls = signal_flags.count()
        if calls > self._handler_calls or (calls and self._is_an_event_set()):
            return "a signal handler of yours has run"
        word_lists = {each for each in list(self._files.read) if each.endswith(".txt")}
        if found := sorted(self._files.stop_files - word_lists):
            return f"it has found the file {shown(os.path.basename(found[0]))}"
        return _by_test(self._exit_of_loop) if self._exit_of_loop else ""

    def may_stop_a_trainer(self) -> bool:
        """Return whether a trainer that is told to stop may be so for one of these requests."""
        return bool(self.reason() or self._exits().of_trainers())

    def reason_at_end(self) -> str:
        """Do as ``reason`` does once the body is over, also for loops that pglife did not see."""
        if (reason := self.reason()) or self._has_kept_loop:
            return reason
        exits = self._exits()
        found = exits.of_loops()
        if not (self.trainers and all(self.trainers)):
            found += exits.of_trainers()
        return _by_test(found[0]) if found else ""


def _by_test(test: Statement) -> str:
    return (
        f"{test.code.co_name}() can stop at a time limit or an event. If a run that reaches its "
        "time limit has finished, give the stage ignore=['time']"
    )
