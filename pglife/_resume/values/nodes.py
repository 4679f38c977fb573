"""The objects that code can change in place. A node remembers how its object was at first.

A node refers to its object weakly where Python allows, so that ``del`` still frees the memory.
"""

import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from pglife._resume.exits import signal_flags
from pglife._resume.reach.variables import UNBOUND, Variable
from pglife._resume.values import anatomy, timers, tools
from pglife._resume.values.anatomy import ATOMS
from pglife._resume.values.holders import Holder

Reference = Callable[[], Any]


def reference_to(value: object) -> Reference:
    """Return a callable that gives the value, and that holds it weakly if it can.

    A parameter is held strongly, since ``Module.to`` may refuse one that has a weak reference.
    """
    if type(value).__weakrefoffset__ and not issubclass(type(value), torch.nn.Parameter):
        return weakref.ref(value)
    return lambda: value


def _is_same(before: Reference | None, value: object) -> bool:
    """Return whether the value is the same object as before, or an equal number or string."""
    if before is None:
        return False
    old = before()
    if old is None and type(before) is weakref.ref:
        return False
    return old is value or (type(old) is type(value) and type(old) in ATOMS and old == value)


class Node:
    """Tells whether one object has changed since the node was made or reset."""

    def __init__(self, value: object) -> None:
        self._reference = reference_to(value)
        # If this is true, an outer object's `state_dict` answers for what cannot be saved.
        self.is_excused = False

    @property
    def value(self) -> Any:
        """Return the object, or None once it has been freed."""
        return self._reference()

    def has_changed(self) -> bool:
        raise NotImplementedError

    def reset(self) -> None:
        """Count changes from the object's present state on."""
        raise NotImplementedError


class Whole(Node):
    """A node that is compared by a mark. Without a holder, a change cannot be put back."""

    def __init__(
        self, value: object, mark: Callable[[Any], object], holder: Callable[[Any], Holder] | None
    ) -> None:
        super().__init__(value)
        self._mark = mark
        self.holder = holder
        self.reset()

    def reset(self) -> None:
        self._before = self._read()
        self._has_changed = False

    def _read(self) -> object:
        try:
            return None if self.value is None else self._mark(self.value)
        except Exception:
            return "unreadable"

    def has_changed(self) -> bool:
        if self.value is None:
            return False
        self._has_changed = self._has_changed or self._read() != self._before
        return self._has_changed


class Shallow(Node):
    """A node that is compared entry by entry, so that only its changes are saved."""

    def change(self) -> Any:
        """Return what ``apply`` needs to repeat the changes, or None if there are none."""
        raise NotImplementedError

    def apply(self, change: Any, *, adds: bool) -> None:
        """Repeat saved changes. Other changes since the start stay with ``adds``, or are undone."""
        raise NotImplementedError

    def held(self) -> list[object]:
        """Return the object's present entries, which the node itself may hold only weakly."""
        raise NotImplementedError

    def entries(self) -> dict[Any, Any]:
        """Return a copy of the present entries, in which to look for a signal handler's writes."""
        raise NotImplementedError

    def has_changed(self) -> bool:
        return self.value is not None and self.change() is not None


def entries_of(nodes: Mapping[str, Node]) -> dict[int, dict[Any, Any]]:
    """Return the entries of the shallow nodes, by the nodes' ids."""
    return {id(each): each.entries() for each in list(nodes.values()) if isinstance(each, Shallow)}


class Entries(Shallow):
    """The node of a dict."""

    def __init__(self, value: object, is_ignored: Callable[[object], bool] | None = None) -> None:
        super().__init__(value)
        self._is_ignored = is_ignored
        self.reset()

    def reset(self) -> None:
        self._before = {key: reference_to(each) for key, each in self._read().items()}

    def held(self) -> list[object]:
        return list(self._read().values())

    def entries(self) -> dict[Any, Any]:
        return dict(self._read())

    def with_ignored(self) -> dict[Any, Any]:
        """Return the present entries, with those that ``ignore`` names."""
        return self._entries()

    def ignores_any(self, keys: Iterable[object]) -> bool:
        return self._is_ignored is not None and any(map(self._is_ignored, keys))

    def _read(self) -> dict[Any, Any]:
        found = {} if self.value is None else self._entries()
        if self._is_ignored is None:
            return found
        return {key: each for key, each in found.items() if not self._is_ignored(key)}

    def _entries(self) -> dict[Any, Any]:
        return anatomy.entries_of(self.value)

    def _write(self, key: Any, value: object) -> None:
        self.value[key] = value

    def _delete(self, key: Any) -> None:
        del self.value[key]

    def change(self) -> Any:
        """Return the written entries, the removed keys, and the keys' order if that is unusual."""
        now = signal_flags.undone(self, self._read())
        before = self._before
        written = {
            key: each
            for key, each in now.items()
            if not (_is_same(before.get(key), each) or is_left_alone(each))
        }
        removed = [key for key in before if key not in now]
        usual = [key for key in before if key in now] + [key for key in now if key not in before]
        order = list(now) if type(self) is Entries and list(now) != usual else None
        return (written, removed, order) if written or removed or order else None

    def apply(self, change: Any, *, adds: bool) -> None:
        written, removed, order = change or ({}, [], None)
        now = self._read()
        if not adds and (own := self.change()):
            own_written, own_removed, _ = own
            touched = [*own_written, *own_removed]
            first = {key: self._before[key]() for key in touched if key in self._before}
            removed = [*removed, *(key for key in own_written if key not in self._before)]
            written = {key: each for key, each in first.items() if key not in removed} | written
        for key in removed:
            if key in now and key not in written:
                self._delete(key)
        for key, each in written.items():
            # A timer goes on by this run's clock.
            if adds or not timers.is_time_of_this_run(now.get(key), self.value):
                self._write(key, each)
        for key in order or ():
            if key in self.value:
                self.value[key] = self.value.pop(key)


class Attributes(Entries):
    """The node of an instance, a class or a module. It bypasses properties and frozen classes."""

    def _entries(self) -> dict[Any, Any]:
        return anatomy.attributes_of(self.value)

    def _is_in_dict(self, key: str) -> bool:
        kind = type(self.value)
        is_slot = type(getattr(kind, key, None)) is types.MemberDescriptorType
        return not (is_slot or issubclass(kind, type))

    def _write(self, key: Any, value: object) -> None:
        if self._is_in_dict(key):
            vars(self.value)[key] = value
        else:
            base: Any = type if isinstance(self.value, type) else object
            base.__setattr__(self.value, key, value)

    def _delete(self, key: Any) -> None:
        if self._is_in_dict(key):
            del vars(self.value)[key]
        else:
            delattr(self.value, key)


class Binding(Entries):
    """The node of a variable that a function assigns to with ``global`` or ``nonlocal``."""

    def __init__(self, variable: Variable) -> None:
        self._variable = variable
        super().__init__(UNBOUND)

    def _entries(self) -> dict[Any, Any]:
        value = self._variable.read()
        return {} if value is UNBOUND else {"value": value}

    def _write(self, key: Any, value: object) -> None:
        self._variable.write(value)

    def _delete(self, key: Any) -> None:
        self._variable.delete()


class Elements(Shallow):
    """The node of a list, a deque or a set."""

    def __init__(self, value: object) -> None:
        super().__init__(value)
        self.reset()

    def reset(self) -> None:
        self._before = list(map(reference_to, self.held()))

    def held(self) -> list[object]:
        return [] if self.value is None else list(self.value)

    def entries(self) -> dict[Any, Any]:
        return signal_flags.entries_of(self.value)

    def change(self) -> Any:
        """Return ``(True, new elements)`` if it has only grown, or ``(False, all elements)``."""
        now = [] if self.value is None else list(signal_flags.undone_in(self, self.value))
        count = len(self._before)
        has_grown = len(now) >= count and all(map(_is_same, self._before, now))
        if has_grown and len(now) == count:
            return None
        return (True, now[count:]) if has_grown else (False, now)

    def apply(self, change: Any, *, adds: bool) -> None:
        has_grown, elements = change or (True, [])
        value = self.value
        if not (has_grown and (adds or self.change() is None)):
            if has_grown:
                elements = [*(each() for each in self._before), *elements]
            value.clear()
        if isinstance(value, set):
            value.update(elements)
        else:
            value.extend(elements)


def is_left_alone(value: object) -> bool:
    """Return whether the value is a tool that a record cannot hold."""
    is_plain = type(value) in (str, torch.device) or type(value).__module__ == "logging"
    return tools.is_tool(value) and not is_plain
