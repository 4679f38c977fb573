"""A process group of pglife's own, whose ranks need not share a default group."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from pglife._core import keys
from pglife._core.scope import Scope
from pglife._groups.disposal import Disposal
from pglife._groups.factory import Span
from pglife._groups.owned import resources_of
from pglife._groups.stage_groups import services_of
from pglife._torch import registry, tensors
from pglife._torch.following.lanes import FollowedGroup
from pglife._torch.group_set import GroupSet


class Bridge:
    """A group of the job ranks ``ranks``, which must have just met.

    It ends with ``scope``, which is a stage, a split or a map, and is in none of torch's tables.
    """

    def __init__(
        self, scope: Scope, name: str, ranks: Sequence[int], backend: str, timeout: float
    ) -> None:
        resources = resources_of(scope)
        services = services_of(scope)
        self._group_ranks = {rank: index for index, rank in enumerate(ranks)}  # by job rank
        self._rank = services.job.rank
        span = Span(keys.barrier(scope.key, name), ranks, timeout)
        # The group is made as a default group in empty tables, and then the stage's are put back.
        first_name = services.first_name(span.space)
        tables = registry.Registry(first_name, resources.ranks, resources.ranks)
        try:
            made = services.factory.make_default(scope, backend, span=span)
            entry = registry.entry_of(made.group)
            resources.undo.callback(
                _destroy, services.disposal, resources.group_set, made, entry, timeout
            )
        finally:
            tables.restore()
        self._made = made
        devices = (lane.device for lane in made.lanes.values() if lane.device)
        self.device = next(devices, torch.device("cpu"))
        scope.raise_held()

    def start(self, data: torch.Tensor, source: int) -> Any:
        """Start a broadcast from the job rank ``source``, and return its ``Work``."""
        # Given the group by keyword, torch's error logger would look it up in its tables.
        return dist.broadcast(data, None, self._made.group, True, self._group_ranks[source])

    def pass_bytes(self, data: bytes, source: int) -> bytes:
        """Return the source's ``data`` on every rank. It must not be empty on the source."""
        size = torch.tensor([len(data)], device=self.device)
        self.start(size, source).wait()
        if self._rank == source:
            self.start(tensors.from_bytes(data).to(self.device), source).wait()
            return data
        found = torch.empty(int(size.item()), dtype=torch.uint8, device=self.device)
        self.start(found, source).wait()
        return tensors.to_bytes(found)


def _destroy(
    disposal: Disposal,
    group_set: GroupSet,
    made: FollowedGroup,
    entry: registry.Entry,
    timeout: float,
) -> None:
    """Put a bridge's group back in torch's tables, so that torch can destroy it."""
    registry.put_back(made.group, entry)
    disposal.destroy([made], timeout)
    disposal.free(group_set.take(lambda each: each is made))
