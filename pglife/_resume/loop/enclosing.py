"""The state that a stage's DDP wrappers keep out of every ``state_dict``."""

from collections.abc import Sequence
from typing import Any

from pglife._resume.loop.holdings import Holdings
from pglife._resume.loop.host import Host
from pglife._torch import hidden

# Each has the order of its buckets, and whether its next forward sends the buffers.
Saved = Sequence[tuple[list[str], bool]]


class Wrappers:
    def __init__(self, host: Host, holdings: Holdings) -> None:
        self._host = host
        self._holdings = holdings
        self._orders: dict[int, list[str]] = {}

    def _all(self) -> list[Any]:
        """Return those of the models that the loop reaches."""
        inside = {id(each) for module in self._holdings.models() for each in module.modules()}
        return [each for each in self._host.wrappers if id(getattr(each, "module", None)) in inside]

    def state(self, *, is_over: bool) -> Saved:
        return [
            ([] if is_over else self._order(e), e.require_forward_param_sync) for e in self._all()
        ]

    def _order(self, wrapper: Any) -> list[str]:
        self._orders[id(wrapper)] = self._orders.get(id(wrapper)) or hidden.bucket_order(wrapper)
        return self._orders[id(wrapper)]

    def restore_buckets(self, saved: Saved) -> None:
        for wrapper, (order, _) in zip(self._all(), saved, strict=False):
            hidden.restore_buckets(wrapper, order)

    def restore_syncing(self, saved: Saved, *, is_resized: bool) -> None:
        for wrapper, (_, syncs) in zip(self._all(), saved, strict=False):
            wrapper.require_forward_param_sync = syncs or is_resized
