"""The entries that code has left alone in a container or an instance which it has changed.

A later run has those itself. ``pglife.load`` has not, and needs them to give the whole value. So a
record holds them if they are small plain data, or objects that it holds anyway.
"""

import collections
import pathlib
from collections.abc import Collection
from typing import Any

import torch

from pglife._resume.values import anatomy, nodes, tools
from pglife._torch import tensors

_MOST_BYTES = 2**20  # for one snapshot
_BYTES_OF_A_VALUE = 16
_DEEPEST = 20
_CONTAINERS = {*anatomy.CONTAINERS, collections.OrderedDict, collections.Counter}
_CONSTANTS = pathlib.PurePath, torch.dtype, torch.device, torch.Size, range


class Unchanged:
    """Chooses what one snapshot holds of them."""

    def __init__(self, saved: Collection[int]) -> None:
        """``saved`` are the ids of the objects that the snapshot holds whole."""
        self._saved = saved
        self._room = _MOST_BYTES

    def of(self, path: str, node: nodes.Shallow, change: Any) -> dict[str, Any]:
        """Return the node's other ``entries``, and the ``order`` of all.

        If those cannot be held, return only the index at which any new elements ``start``.
        """
        room = self._room
        if isinstance(node, nodes.Entries):
            everything = node.with_ignored()
            entries: Any = {key: each for key, each in everything.items() if key not in change[0]}
            if not node.ignores_any(entries) and self._is_held(path, entries, _DEEPEST):
                return {"entries": entries, "order": list(everything)}
            self._room = room
            return {}
        has_grown, new = change
        elements = node.held()
        entries = elements[: len(elements) - len(new)] if has_grown else []
        if self._is_held(path, entries, _DEEPEST):
            return {"entries": entries}
        self._room = room
        return {"start": len(entries)}

    def _is_held(self, path: str, value: Any, depth: int) -> bool:
        """Return whether the snapshot can hold this value, and count its bytes."""
        kind = type(value)
        self._room -= _BYTES_OF_A_VALUE
        if id(value) in self._saved:
            return True
        if kind in _CONTAINERS:
            if issubclass(kind, dict):
                parts = (
                    (name, each)
                    for key, entry in value.items()
                    for name, each in (("", key), (key if type(key) is str else path, entry))
                )
            else:
                parts = ((path, each) for each in value)
            return depth > 0 and all(self._is_held(name, each, depth - 1) for name, each in parts)
        if kind in (str, bytes):
            self._room -= len(value)
            return self._room >= 0 and not (path and tools.is_secret(path, value))
        is_tensor = kind in (torch.Tensor, torch.nn.Parameter) and tensors.is_dense(value)
        is_numbers = kind.__module__ == "numpy" and hasattr(value, "nbytes")
        if is_tensor or (is_numbers and not value.dtype.hasobject):
            self._room -= value.nbytes
        elif not (kind in anatomy.ATOMS or issubclass(kind, _CONSTANTS)):
            return False
        return self._room >= 0
