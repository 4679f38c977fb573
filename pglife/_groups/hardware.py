"""Decides which devices are this rank's, and checks that the ranks of a group have enough.

A job that stays on the CPU never touches an accelerator.
"""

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
    """Return a unique name for each visible device of the backend's accelerator."""
    adapter = backends.accelerator_of(backend)
    return adapter.identities() if adapter else []


def device_in_use(backend: str) -> int | None:
    """Return the device that an adopted default group is bound to, or else this thread's."""
    if not backends.accelerator_of(backend):
        return None
    bound = getattr(dist.group.WORLD, "bound_device_id", None)
    return int(bound.index if bound else torch.accelerator.current_device_index())


class Hardware:
    """The devices of one rank in a world.

    ``backend`` is the world's. Only if that runs on an accelerator does the roster list each rank's
    devices.
    """

    def __init__(self, job: Job, backend: str, per_rank: int) -> None:
        self._job = job
        self._per_rank = per_rank
        self._world_accelerator = backends.accelerator_of(backend)
        self._user_chose = per_rank == 1 and directory_of(job).summary.chosen_apart

    def devices_for(self, backend: str | None) -> tuple[torch.device, ...]:
        """Return this rank's devices. ``backend`` is None for a non-member.

        This never refuses a rank that has too few, which is the job of ``require``.
        """
        adapter = backends.accelerator_of(backend) if backend else None
        adapter = adapter or self._world_accelerator
        if not adapter or not adapter.device_type:
            return (torch.device("cpu"),)
        me = self._job.members[self._job.rank]
        visible = adapter.device_count()
        if self._user_chose and me.device is not None:
            return (torch.device(adapter.device_type, me.device),)
        try:
            indices = devices.choose_devices(me.local_rank or 0, visible, self._per_rank)
        except UsageError:
            indices = ((me.local_rank or 0) % max(visible, 1),)  # This is torch's own guess.
        return tuple(torch.device(adapter.device_type, index) for index in indices)

    def bind(self, backend: str) -> None:
        """Make the rank's first device this thread's."""
        if adapter := backends.accelerator_of(backend) or self._world_accelerator:
            adapter.bind(self.devices_for(backend)[0])

    def require(self, backend: str, ranks: Sequence[int]) -> None:
        """Raise, on every rank and before the entry, if the roster shows too few devices."""
        members = directory_of(self._job)
        if self._world_accelerator and not (self._user_chose or members.summary.has_own_gpus):
            self._require_of(backend, members.some(ranks, self._job.grace))

    def require_together(self, backend: str, scope: Scope, part: int | None) -> None:
        """Do as ``require`` does in an entered scope, if the roster lists no devices.

        All the scope's ranks call this. ``part`` is None on a rank that will not be in a group.
        """
        if self._world_accelerator or not backends.accelerator_of(backend):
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
