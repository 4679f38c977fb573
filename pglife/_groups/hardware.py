"""Which devices are this rank's. A job that stays on the CPU asks an accelerator nothing."""

import json
from collections.abc import Sequence

import attrs
import torch
import torch.distributed as dist

from pglife._core import entry
from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._errors import UsageError
from pglife._rendezvous import devices
from pglife._rendezvous.directory import directory_of
from pglife._rendezvous.roster import Member
from pglife._torch import backends


def identities(backend: str) -> list[str]:
    adapter = backends.accelerator_of(backend)
    return adapter.identities() if adapter else []


def device_in_use(backend: str) -> int | None:
    """For an adopted group: the device that it is bound to, or else this thread's."""
    if not backends.accelerator_of(backend):
        return None
    bound = getattr(dist.group.WORLD, "bound_device_id", None)
    return int(bound.index if bound else torch.accelerator.current_device_index())


class Hardware:
    def __init__(self, job: Job, backend: str, per_rank: int) -> None:
        """``backend`` is the world's. If it runs on an accelerator, the roster lists those."""
        self._job, self._per_rank = job, per_rank
        self._worlds = backends.accelerator_of(backend)
        self._is_users = per_rank == 1 and directory_of(job).summary.chosen_apart

    def devices_for(self, backend: str | None) -> tuple[torch.device, ...]:
        """``backend`` is None for a non-member. It is ``require`` that refuses too few."""
        adapter = (backend and backends.accelerator_of(backend)) or self._worlds
        if not adapter or not adapter.device_type:
            return (torch.device("cpu"),)
        me, visible = self._job.members[self._job.rank], adapter.device_count()
        if self._is_users and me.device is not None:
            return (torch.device(adapter.device_type, me.device),)
        try:
            indices = devices.choose_devices(me.local_rank or 0, visible, self._per_rank)
        except UsageError:
            indices = ((me.local_rank or 0) % max(visible, 1),)  # as torch would guess
        return tuple(torch.device(adapter.device_type, index) for index in indices)

    def bind(self, backend: str) -> None:
        """Make the rank's first device this thread's."""
        if adapter := backends.accelerator_of(backend) or self._worlds:
            adapter.bind(self.devices_for(backend)[0])

    def require(self, backend: str, ranks: Sequence[int]) -> None:
        """Before a scope is entered: raise on every rank if the roster shows that it cannot run."""
        members = directory_of(self._job)
        if self._worlds and not (self._is_users or members.summary.has_own_gpus):
            self._require_of(backend, members.some(ranks, self._job.grace))

    def require_together(self, backend: str, scope: Scope, part: int | None) -> None:
        """The same once it is entered, where the roster lists no devices. All its ranks call this.

        ``part`` is None on a rank that will not be in a group.
        """
        if self._worlds or not backends.accelerator_of(backend):
            return

        def decide(offers: dict[int, str]) -> str:
            parts: dict[int, list[Member]] = {}
            ranks = sorted(rank for rank in offers if offers[rank])
            for member in directory_of(self._job).some(ranks, self._job.grace):
                index, gpus = json.loads(offers[member.rank])
                parts.setdefault(index, []).append(attrs.evolve(member, gpus=gpus))
            try:
                for members in parts.values():
                    self._require_of(backend, members)
            except UsageError as error:
                return str(error)
            return ""

        offer = "" if part is None else json.dumps([part, identities(backend)])
        if problem := entry.gather(self._job, scope, "devices", offer, decide):
            raise UsageError(problem)

    def _require_of(self, backend: str, members: Sequence[Member]) -> None:
        if adapter := backends.accelerator_of(backend):
            devices.require_own_gpus(members, self._per_rank, may_share=not adapter.refuses_sharing)
