"""Finds the user's timers and threads that ask the training to end, by setting a flag or an event.

They count as signal handlers do. A thread may set a flag for other reasons, as a prefetcher does
at the end of its data. So its flag counts only by a name such as ``preempted``.
"""

import re
import threading
import types
from collections.abc import Iterator

from pglife._diagnostics import places
from pglife._resume.exits.outcomes import Interpreter
from pglife._resume.reach import assignments, attributes
from pglife._resume.reach.assignments import Expression
from pglife._resume.reach.attributes import Namespace
from pglife._resume.reach.instructions import CONSTANT

_OF_A_REQUEST = re.compile("preempt|evict|requeue|terminat|kill|expire|time", re.IGNORECASE)


class Watchdogs:
    """The flags and events of the watchdogs that were alive at some call of ``look``."""

    def __init__(self) -> None:
        self._flags: dict[types.CodeType, list[tuple[Expression, Namespace]]] = {}
        self.events: set[threading.Event] = set()

    def look(self) -> None:
        """Add the watchdogs among the threads that are alive now."""
        for thread in threading.enumerate():
            is_timer = isinstance(thread, threading.Timer)
            target = vars(thread).get("function" if is_timer else "_target") or thread.run
            if is_timer and type(event := getattr(target, "__self__", None)) is threading.Event:
                self.events.add(event)
            elif flags := list(_flags_of(target, is_timer=is_timer)):
                _, namespace = flags[0]
                self._flags[namespace.code] = flags

    def code(self) -> list[types.CodeType]:
        """Return the code of all watchdogs."""
        return list(self._flags)

    def fired(self) -> list[types.CodeType]:
        """Return the code of those that have set a flag."""
        truth_of = Interpreter().truth_of
        return [code for code, flags in self._flags.items() if any(truth_of(*e) for e in flags)]


def _flags_of(target: object, *, is_timer: bool) -> Iterator[tuple[Expression, Namespace]]:
    """Yield each variable or attribute that a function of the user's sets to ``True``."""
    function = target.__func__ if type(target) is types.MethodType else target
    if type(function) is not types.FunctionType or not places.is_own(function.__code__.co_filename):
        return
    owners = [target.__self__] if type(target) is types.MethodType else []
    arguments = dict(zip(function.__code__.co_varnames, owners, strict=False))
    for _, flag, value in assignments.effects_in(function.__code__):
        is_set = value.kind == CONSTANT and value.value is True
        if flag and is_set and (is_timer or _OF_A_REQUEST.search(str(flag.last_name))):
            yield flag, attributes.namespace_of(function, arguments)
