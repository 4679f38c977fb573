"""The objects that an open world shares among all its scopes."""

import functools
import hashlib

import attrs
import torch

from pglife._core.job import Job
from pglife._core.scope import Plan
from pglife._groups.disposal import Disposal
from pglife._groups.factory import Factory
from pglife._groups.hardware import Hardware
from pglife._groups.owned import Monitoring
from pglife._rendezvous.directory import directory_of


@attrs.frozen(slots=False)
class Services:
    """The objects that all scopes of a world share. Every ``Setup`` is given them."""

    job: Job
    hardware: Hardware
    factory: Factory
    disposal: Disposal
    monitoring: Monitoring

    @functools.cached_property
    def nodes(self) -> list[int]:
        """Return the node of each job rank."""
        return list(directory_of(self.job).summary.nodes)

    @property
    def ordinal(self) -> int:
        """Return how many worlds the job's processes have been in, this one included."""
        return directory_of(self.job).summary.worlds + 1

    def first_name(self, space: str) -> int:
        """Return the number from which torch names the groups under this prefix of store keys.

        It is the same on every member and in every run, so that compile caches hit. No two scopes
        of a job get the same one.
        """
        path = f"{self.ordinal}{space.removeprefix(self.job.key)}"
        return int.from_bytes(hashlib.sha256(path.encode()).digest()[:6], "big") * 10**4

    def devices_for(self, plan: Plan, backend: str) -> tuple[torch.device, ...]:
        """Return this rank's devices in a scope. A non-member's do not depend on the backend."""
        return self.hardware.devices_for(backend if plan.members else None)
