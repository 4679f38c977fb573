"""Finds the code that only a library leads to: patches, hooks, modes and what is registered.

A stage runs such code without naming it, as it runs ``LlamaAttention.forward = my_forward``. So the
libraries that the stage uses are searched for it.
"""

import pkgutil
import re
import types
from collections.abc import Collection
from typing import Any

from pglife._resume.reach.library_search import MODE, OPERATORS, LibrarySearch, Place
from pglife._resume.reach.ownership import Ownership
from pglife._resume.reach.variables import UNBOUND, Attribute

_HOOK = re.compile(rf"^torch\..*hooks\[|^{MODE}")  # A mode counts as a hook here.

# At these paths a stage has installed code in a way that a skip does not repeat. A later run may
# lack that code, so it is no input of a later stage.
_installed_by_stages: set[str] = set()


class Patches:
    """The attributes that a stage has patched, as one variable that a record can hold."""

    def __init__(self) -> None:
        self._values: dict[Place, object] = {}

    def note(self, values: dict[Place, object]) -> None:
        self._values = values

    def has(self, place: Place | None) -> bool:
        return place in self._values

    def read(self) -> Any:
        return self._values or UNBOUND

    def write(self, value: dict[Place, object]) -> None:
        self.note(value)
        for (owner, name), each in value.items():
            setattr(pkgutil.resolve_name(owner), name, each)

    def delete(self) -> None:
        self.note({})


class Installed:
    """The code that had been installed as a stage began, and what the stage has done to it."""

    def __init__(self, packages: Collection[str], ownership: Ownership) -> None:
        self._search = LibrarySearch(packages, ownership)
        self._before = dict(self._search.run())
        self._after: dict[str, object] | None = None
        self._is_finished = False  # This never holds for a map's item.
        self.patches = Patches()
        # This is the code that every run has installed by now, by its path.
        paths = sorted(self._before.keys() - _installed_by_stages)
        self.code = {path: self._before[path] for path in paths}

    def _added(self) -> dict[str, object]:
        """Return what the stage has installed, by its path. Of a map's items, the first counts."""
        if self._after is None:
            self._after = dict(self._search.run())
        unwrapped = self._search.unwrapped
        return {
            path: value
            for path, value in self._after.items()
            if unwrapped(value) is not unwrapped(self._before.get(path))
        }

    def finish(self, assigned: Collection[Attribute]) -> str | None:
        """Give ``patches`` the attributes that the finished stage has set, for its record.

        If it has done something that changes later results, and that no record can hold, say what.
        A skip repeats the assignments to ``assigned`` in any case.
        """
        self._is_finished = True
        self._after = after = dict(self._search.run())
        places = self._search.places
        added = self._added()
        self.patches.note({places[path]: each for path, each in added.items() if path in places})
        if hook := next(filter(_HOOK.search, added.keys() - self._before.keys()), None):
            return f"left {hook} active"
        names = {each.name for each in assigned}
        for path in self._before.keys() - after.keys():
            is_there = self._search.last_seen_at(path) is self._before[path]
            is_undone = path in places and not is_there and places[path][1] not in names
            if is_undone or _HOOK.search(path):
                return f"removed {path}"
        return None

    def after_stage(self, assigned: Collection[Attribute]) -> None:
        """Note what the stage has installed in a way that a skip would not repeat.

        A skip repeats ``patches``, and the assignments to ``assigned``. A finished stage that has
        left a hook is never skipped.
        """
        repeated = {id(each.read()) for each in assigned}
        for path, value in self._added().items():
            is_repeated = id(value) in repeated or self.patches.has(self._search.places.get(path))
            if is_repeated or (self._is_finished and _HOOK.search(path)):
                _installed_by_stages.discard(path)  # An attempt that failed may have added it.
            elif path not in self._before:
                _installed_by_stages.add(path)


def may_run(path: str, code: Collection[types.CodeType]) -> bool:
    """Return whether what is installed at the path may change the result of this code.

    An operator must be named, and the way in which a file is saved computes nothing.
    """
    if not path.startswith(OPERATORS):
        return path != "torch.save"
    name = path.rpartition(".")[2]
    return any(name in each.co_names or name in each.co_consts for each in code)
