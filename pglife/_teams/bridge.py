"""A process group of pglife's own, whose ranks need not share a default group."""

import functools
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist

from pglife._core import keys
from pglife._core.scope import Scope
from pglife._groups.factory import Span
from pglife._groups.stage_groups import StageGroups
from pglife._torch import registry, tensors
from pglife._torch.following.lanes import FollowedGroup


class Bridge:
    """Its ranks have just met. It ends with the scope, and is in none of torch's tables."""

    def __init__(
        self, scope: Scope, name: str, ranks: Sequence[int], backend: str, timeout: float
    ) -> None:
        groups = cast(StageGroups, scope.groups)
        self._places = {rank: place for place, rank in enumerate(ranks)}
        self._rank = groups.job.rank
        span = Span(keys.barrier(scope.key, name), ranks, timeout)
        tables = registry.Registry(
            groups.services.first_name(span.space), groups.ranks, groups.ranks
        )
        try:
            made = groups.services.factory.make_default(scope, backend, span=span)
            entry = registry.entry_of(made.group)
            groups.undo.callback(functools.partial(_destroy, groups, made, entry, timeout))
        finally:
            tables.restore()
        self._made = made
        lanes = (lane.device for lane in made.lanes.values() if lane.device)
        self.device = next(lanes, torch.device("cpu"))
        scope.raise_held()

    def start(self, data: torch.Tensor, source: int) -> Any:
        """A broadcast from that job rank. Gives its ``Work``."""
        # By position, or torch's error logger would look the group up in its tables.
        return dist.broadcast(data, None, self._made.group, True, self._places[source])

    def pass_bytes(self, data: bytes, source: int) -> bytes:
        """``data`` counts on the source, and is not empty there."""
        size = torch.tensor([len(data)], device=self.device)
        self.start(size, source).wait()
        if self._rank == source:
            self.start(tensors.from_bytes(data).to(self.device), source).wait()
            return data
        found = torch.empty(int(size.item()), dtype=torch.uint8, device=self.device)
        self.start(found, source).wait()
        return tensors.to_bytes(found)


def _destroy(groups: StageGroups, made: FollowedGroup, entry: Any, timeout: float) -> None:
    registry.put_back(made.group, entry)
    groups.services.disposal.destroy([made], timeout)
    groups.services.disposal.free(groups.take(lambda each: each is made))
