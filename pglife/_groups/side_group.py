"""What the block of ``pglife.group`` sets up: one plain group."""

from typing import Any

import torch.distributed as dist

from pglife._core.scope import Plan, Scope
from pglife._groups import headroom
from pglife._groups.owned import DefaultGroups, OwnedGroups, innermost_stage
from pglife._groups.stage_groups import Services
from pglife._options.options import Request
from pglife._torch import creation, registry, wrappers


class SideGroup(OwnedGroups):
    group: Any = dist.GroupMember.NON_GROUP_MEMBER

    def __init__(
        self, services: Services, plan: Plan, owner: DefaultGroups, request: Request
    ) -> None:
        super().__init__(services.job, owner.devices)
        self._services, self._plan, self._owner, self._request = services, plan, owner, request

    def shortage(self) -> str:
        request, owner = self._request, self._owner
        ranks, backend = request.ranks or range(len(owner.ranks)), request.backend or owner.backend
        return headroom.shortage(backend, len(ranks), self._services.disposal) * (
            owner.rank in ranks
        )

    def set_up(self, scope: Scope, /, *, reuse: bool) -> None:
        services, request, owner = self._services, self._request, self._owner
        if not self._plan.ranks:
            return
        if request.backend not in (None, owner.backend):
            is_member = request.ranks is None or owner.rank in request.ranks
            services.hardware.require_together(request.backend, scope, 0 if is_member else None)
        self.undo.callback(self._destroy)
        timeout = creation.as_timedelta(request.timeout or self._plan.timeout)
        with services.factory.making(scope), registry.no_trace_of_non_members():
            ranks = request.ranks and list(request.ranks)
            self.group = dist.new_group(ranks, timeout=timeout, backend=request.backend)

    def drain(self) -> None:
        self._owner.background.finish_saves(id(self.group))
        super().drain()

    def await_background(self) -> None:
        self._owner.background.linger_on(id(self.group))

    def release_wrappers(self) -> None:
        for wrapper in self._owner.wrappers:
            if getattr(wrapper, "process_group", None) is self.group:
                wrappers.retire(wrapper, self._plan.name)

    def _destroy(self) -> None:
        self.group = dist.GroupMember.NON_GROUP_MEMBER
        self._services.disposal.destroy(self.all, self._plan.timeout)
        self._services.disposal.free(self.take())


def plan_group(services: Services, request: Request, attempt: int) -> tuple[Plan, SideGroup]:
    """The block is a scope of all the stage's members."""
    job = services.job
    stage, owner = innermost_stage(job)
    ranks, limit = stage.plan.members, None
    if owner.ranks:
        request.require_within(len(owner.ranks), stage.plan.name)
    if ranks:
        members = [ranks[rank] for rank in request.ranks or range(len(ranks))]
        services.hardware.require(request.backend or owner.backend, members)
        limit = (request.timeout, members) if request.timeout and job.rank in members else None
    plan = Plan(
        key=job.scopes[-1].next_key() if ranks else "",
        name=stage.plan.name,
        request=request.describe(),
        ranks=ranks,
        members=ranks,
        timeout=stage.plan.timeout,
        group_limit=limit,
        is_stage=False,
    )
    return plan, SideGroup(services, plan, owner, request)
