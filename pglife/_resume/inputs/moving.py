"""Making the paths in a loaded value lead to this run's files, and not to those of the record's.

The two differ if the run's folder has been moved or copied, between paths or URLs, or if the output
folder is named after the time of its run.
"""

import collections
import operator
import os
import pathlib
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from pglife._resume.disk import homes
from pglife._resume.inputs import files
from pglife._resume.inputs.kinds import Inputs
from pglife._resume.values import anatomy, tools
from pglife._storage.location import Location
from pglife._text import without_credentials

_DEEPEST = 100
_WITHOUT_PATHS = type, types.ModuleType, types.FunctionType, types.MethodType, torch.Tensor


class Mover:
    """Rewrites the paths in the values of one record."""

    def __init__(self, saved: Inputs, now: Inputs, folder: Location) -> None:
        """``saved`` are the record's inputs, and ``now`` and ``folder`` are this run's."""
        self._moves = files.moves(saved, now)
        # Each of these is the address of any `Stage.folder`, with `files.HOMES` in it.
        self._address = (folder / files.HOMES.lstrip("/")).address
        then = saved.get(files.RUNS_URL)
        if then is None and folder.local is None:
            then = saved.get(files.RUNS_PATH)
        self._earlier_address = then.shown if then and then.shown != self._address else ""

    def move(self, value: Any, known: Iterable[object] = ()) -> Any:
        """Return the value with its paths moved. What can be changed in place is.

        ``known`` are this run's own objects, to which the value may refer. They are left alone.
        """
        if not (self._moves or self._earlier_address):
            return value
        return self._moved(value, {id(each): (each, each) for each in known}, _DEEPEST)

    def _moved(self, value: Any, done: dict[int, tuple[object, object]], depth: int) -> Any:
        """``done`` has each value that has been met, with what takes its place."""
        kind = type(value)
        if kind in anatomy.ATOMS:
            return self._moved_text(value) if kind is str else value
        if id(value) in done:
            return done[id(value)][1]
        if issubclass(kind, pathlib.PurePath):
            text = self._moved_text(os.fspath(value))
            if text == os.fspath(value):
                return value
            return text if "://" in text else kind(text)
        if not depth or issubclass(kind, _WITHOUT_PATHS) or tools.is_tool(value):
            return value
        done[id(value)] = value, value
        found = self._with_moved_parts(value, lambda each: self._moved(each, done, depth - 1))
        done[id(value)] = value, found
        return found

    def _with_moved_parts(self, value: Any, move: Callable[[Any], Any]) -> Any:
        kind = type(value)
        if issubclass(kind, dict):
            entries = anatomy.entries_of(value)
            moved = {move(key): move(each) for key, each in entries.items()}
            if _differ([*entries, *entries.values()], [*moved, *moved.values()]):
                is_ordered = issubclass(kind, collections.OrderedDict)
                base: Any = collections.OrderedDict if is_ordered else dict
                base.clear(value)
                for key, each in moved.items():
                    base.__setitem__(value, key, each)
        elif issubclass(kind, anatomy.CONTAINERS):
            value = _with_elements(value, move)
        if kind not in anatomy.CONTAINERS:
            for name, each in anatomy.attributes_of(value).items():
                if (new := move(each)) is not each:
                    object.__setattr__(value, name, new)
        return value

    def _moved_text(self, text: str) -> str:
        if "/" not in text:
            return text
        if found := self._in_this_runs_folder(text):
            return found
        if "://" in text:
            return text
        name = files.name_of(text)
        now = files.moved_path(name, self._moves)
        if now == name:
            return text
        return os.path.abspath(now) if os.path.isabs(text) else now

    def _in_this_runs_folder(self, text: str) -> str:
        """Return this run's address for one in a ``Stage.folder``, if either run has a URL."""
        root, _, query = self._earlier_address.rpartition(files.HOMES)
        plain = without_credentials(text).removesuffix(query)
        if not (root and homes.is_among_files(plain, f"{root}/")):
            return ""
        return self._address.replace(files.HOMES, plain.removeprefix(root))


def _differ(before: list[object], after: list[object]) -> bool:
    return len(before) != len(after) or any(map(operator.is_not, before, after))


def _with_elements(value: Any, move: Callable[[Any], Any]) -> Any:
    """Return a sequence or a set with its elements moved, which is a new one if it is immutable."""
    base: Any = next(each for each in anatomy.CONTAINERS if issubclass(type(value), each))
    elements = list(base.__iter__(value))
    moved = list(map(move, elements))
    if not _differ(elements, moved):
        return value
    if base in (tuple, frozenset):
        return base.__new__(type(value), moved)
    base.clear(value)
    if base is set:
        base.update(value, moved)
    else:
        base.extend(value, moved)
    return value
