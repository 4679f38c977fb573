"""The state of a stage's DDP wrappers that no ``state_dict`` has, but an exact resume needs."""

from collections.abc import Sequence
from typing import Any

from pglife._resume.loop.holdings import Holdings
from pglife._resume.loop.interface import RecordWriter
from pglife._torch import hidden

# Each wrapper has the order of its buckets, and whether its next forward sends the buffers.
Saved = Sequence[tuple[list[str], bool]]


class DDPState:
    """Saves and restores that state for the wrappers of the models that a loop reaches."""

    def __init__(self, writer: RecordWriter, holdings: Holdings) -> None:
        self._writer = writer
        self._holdings = holdings
        self._orders: dict[int, list[str]] = {}

    def _all(self) -> list[Any]:
        """Return the stage's wrappers whose models the loop reaches."""
        inside = {id(each) for module in self._holdings.models() for each in module.modules()}
        return [
            each for each in self._writer.wrappers if id(getattr(each, "module", None)) in inside
        ]

    def state(self, *, is_over: bool) -> Saved:
        """Return each wrapper's state. Once the loop is over, its buckets no longer matter."""
        return [
            ([] if is_over else self._order(e), e.require_forward_param_sync) for e in self._all()
        ]

    def _order(self, wrapper: Any) -> list[str]:
        if not self._orders.get(id(wrapper)):
            self._orders[id(wrapper)] = hidden.bucket_order(wrapper)
        return self._orders[id(wrapper)]

    def restore_buckets(self, saved: Saved) -> None:
        for wrapper, (order, _) in zip(self._all(), saved, strict=False):
            hidden.restore_buckets(wrapper, order)

    def restore_syncing(self, saved: Saved, *, is_resized: bool) -> None:
        for wrapper, (_, syncs) in zip(self._all(), saved, strict=False):
            wrapper.require_forward_param_sync = syncs or is_resized
