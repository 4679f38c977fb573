"""The state of a stage's DDP wrappers that no ``state_dict`` has, but an exact resume needs."""

import collections
from collections.abc import Sequence
from typing import Any

from pglife._resume.loop.holdings import Holdings
from pglife._resume.loop.interface import RecordWriter
from pglife._torch import hidden, static_graphs

# Each wrapper has the order of its buckets, and whether its next forward sends the buffers. One
# with a static graph then has the size of each bucket.
Saved = Sequence[tuple[Any, ...]]

_LONGEST_WAIT = 8  # A wrapper that the loop no longer trains holds up no more steps than this.


class DDPState:
    """Saves and restores that state for the wrappers of the models that a loop reaches."""

    def __init__(self, writer: RecordWriter, holdings: Holdings) -> None:
        self._writer = writer
        self._holdings = holdings
        self._orders: dict[int, list[str]] = {}
        self._waits = collections.Counter[int]()

    def _all(self) -> list[Any]:
        """Return the stage's wrappers whose models the loop reaches."""
        inside = {id(each) for module in self._holdings.models() for each in module.modules()}
        return [
            each for each in self._writer.wrappers if id(getattr(each, "module", None)) in inside
        ]

    def state(self, *, may_go_on: bool) -> Saved:
        """Return each wrapper's state. Its buckets matter only if a run may take more steps."""
        found = []
        for wrapper in self._all():
            order = self._order(wrapper) if may_go_on else []
            sizes = static_graphs.bucket_sizes(wrapper) if order and wrapper.static_graph else []
            found.append((order, wrapper.require_forward_param_sync, *sizes))
        return found

    def holds_saves(self) -> bool:
        """Return whether a save should wait a step, until a static graph has found its buckets."""
        learning = [id(each) for each in self._all() if static_graphs.is_learning(each)]
        self._waits.update(learning)
        return any(self._waits[each] <= _LONGEST_WAIT for each in learning)

    def _order(self, wrapper: Any) -> list[str]:
        if not self._orders.get(id(wrapper)):
            self._orders[id(wrapper)] = hidden.bucket_order(wrapper)
        return self._orders[id(wrapper)]

    def restore_buckets(self, saved: Saved) -> None:
        for wrapper, (order, _, *sizes) in zip(self._all(), saved, strict=False):
            if sizes:
                static_graphs.restore_buckets(wrapper, order, sizes)
            else:
                hidden.restore_buckets(wrapper, order)

    def restore_syncing(self, saved: Saved, *, is_resized: bool) -> None:
        for wrapper, (_, syncs, *_) in zip(self._all(), saved, strict=False):
            wrapper.require_forward_param_sync = syncs or is_resized
