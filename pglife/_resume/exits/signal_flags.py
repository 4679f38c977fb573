"""Follows what the user's own signal handlers do when a job is asked to end.

Such a handler usually sets a flag, at which the training stops. The flag describes one run, so no
record may hold it: the next run would stop at its first step. And a stage that has seen the flag
may have returned early, so it has not finished.
"""

import contextlib
import dis
import signal
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pglife._diagnostics import places
from pglife._os import handlers
from pglife._resume.reach import assignments
from pglife._resume.reach.variables import UNBOUND

Entries = dict[Any, Any]  # an object's attributes, or the items of a container
_Write = tuple[object, object]  # an entry's value before a handler ran, and afterwards

_EFFECTS = "STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "STORE_SUBSCR", "RAISE_VARARGS"
_PRINTING = frozenset(
    [
        *("print", "write", "flush", "format", "join", "debug", "info", "warning", "error"),
        *("print_stack", "format_stack", "dump_traceback"),
    ]
)
_watches: weakref.WeakSet["Writes"] = weakref.WeakSet()


class _Calls:
    """Counts this process's calls of handlers that may set a flag."""

    count = 0
    timeouts = 0  # These are alarms whose handlers have raised, which often ends only one call.

    @contextlib.contextmanager
    def around(self, handler: object, number: int) -> Iterator[None]:
        may_set_a_flag = not _only_prints(handler)
        try:
            yield
        except BaseException:
            if number == signal.SIGALRM:
                self.timeouts += 1
                may_set_a_flag = False
            raise
        finally:
            if may_set_a_flag:
                self.count += 1


_calls = _Calls()
handlers.observers.add(_calls)


def count() -> int:
    """Return how often a handler may have set a flag so far."""
    return _calls.count


def timeouts() -> int:
    """Return how often an alarm's handler has raised so far."""
    return _calls.timeouts


def code_of_handlers() -> list[types.CodeType]:
    """Return the code of the user's own functions that now handle a request to end."""
    found = (getattr(each, "__code__", None) for each in handlers.of_requests())
    return [each for each in found if each and places.is_own(each.co_filename)]


def _only_prints(handler: object) -> bool:
    """Return whether the handler is a function of the user's that changes and raises nothing."""
    if not isinstance(handler, types.FunctionType | types.MethodType):
        return False
    code = getattr(handler, "__code__", None)
    if code is None or not places.is_own(code.co_filename):
        return False
    steps = [e.opname for each in assignments.nested_in(code) for e in dis.get_instructions(each)]
    calls = [each.value for each in assignments.effects_in(code) if not each.target]
    has_other_calls = "CALL_FUNCTION_EX" in steps or any(
        each.operands[0].last_name not in _PRINTING for each in calls
    )
    return not (has_other_calls or any(each in _EFFECTS for each in steps))


class Writes:
    """Notes what handlers write to some objects, for as long as something refers to this.

    ``read`` returns a copy of each object's entries, by the object's id.
    """

    def __init__(self, read: Callable[[], Mapping[int, Entries]]) -> None:
        self._read = read
        self.found: dict[int, dict[Any, _Write]] = {}
        handlers.observers.add(self)
        _watches.add(self)

    @contextlib.contextmanager
    def around(self, handler: object, number: int) -> Iterator[None]:
        before = self._read_quietly()
        try:
            yield
        finally:
            after = self._read_quietly()
            for owner in before.keys() & after.keys():
                self._compare(owner, before[owner], after[owner])

    def _read_quietly(self) -> Mapping[int, Entries]:
        try:
            return self._read()
        except Exception:  # The handler has to run, even if another thread is changing a dict.
            return {}

    def _compare(self, owner: int, before: Entries, after: Entries) -> None:
        for key, new in after.items():
            old = before.get(key, UNBOUND)
            # A rate that a signal has changed is a setting, and no flag.
            if old is not new and not (type(old) is float and type(new) is float):
                writes = self.found.setdefault(owner, {})
                first, last = writes.get(key, (old, old))
                writes[key] = (first if last is old else old), new


def undone(owner: object, entries: Entries) -> Entries:
    """Return the owner's entries, with the earlier values where a handler was the last to write."""
    for watch in list(_watches):
        for key, (old, new) in list(watch.found.get(id(owner), {}).items()):
            if entries.get(key, UNBOUND) is new:
                entries = {**entries, key: old}
                if old is UNBOUND:
                    del entries[key]
    return entries


def entries_of(container: Any) -> Entries:
    """Return a list's elements by their indices, a set's by themselves, or a copy of a dict."""
    if isinstance(container, list):
        return dict(enumerate(container))
    if isinstance(container, set):
        return {each: each for each in container}
    return dict(container) if isinstance(container, dict) else {}


def undone_in(owner: object, container: Any) -> Any:
    """Do as ``undone`` does for a container. The result is a dict, a list, or the container."""
    if not any(id(owner) in watch.found for watch in list(_watches)):
        return container
    entries = undone(owner, entries_of(container))
    return entries if isinstance(container, dict) else list(entries.values())
