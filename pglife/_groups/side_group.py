"""Plans the block of ``pglife.group``, and sets up its one plain group."""

from typing import Any

import torch.distributed as dist

from pglife._core.scope import Plan, Scope
from pglife._groups import headroom
from pglife._groups.owned import ScopeResources, Setup, innermost_stage, resources_of
from pglife._groups.services import Services
from pglife._options.options import Request
from pglife._torch import creation, registry, wrappers
from pglife._torch.group_set import GroupSet


class SideGroupSetup(Setup):
    """Makes a group beside the default one.

    The saves and DDP wrappers that use the group belong to ``stage``, which encloses the block.
    """

    def __init__(
        self, services: Services, plan: Plan, stage: ScopeResources, request: Request
    ) -> None:
        self._services = services
        self._plan = plan
        self._stage = stage
        self._request = request
        self.group: Any = dist.GroupMember.NON_GROUP_MEMBER

    def shortage(self) -> str:
        ranks = self._request.ranks or range(len(self._stage.ranks))
        backend = self._request.backend or self._stage.backend
        shortage = headroom.shortage(backend, len(ranks), self._services.disposal)
        return shortage if self._stage.rank in ranks else ""

    def set_up(self, resources: ScopeResources, scope: Scope, *, reuse: bool) -> None:
        if not self._plan.ranks:  # This rank only passes through the scope.
            return
        services = self._services
        request = self._request
        if request.backend not in (None, self._stage.backend):
            is_member = request.ranks is None or self._stage.rank in request.ranks
            services.hardware.require_together(request.backend, scope, 0 if is_member else None)
        resources.undo.callback(self._destroy, resources.group_set)
        timeout = creation.as_timedelta(request.timeout or self._plan.timeout)
        ranks = None if request.ranks is None else list(request.ranks)
        with services.factory.making(scope), registry.no_trace_of_non_members():
            self.group = dist.new_group(ranks, timeout=timeout, backend=request.backend)

    def drain(self, resources: ScopeResources) -> None:
        self._stage.background.finish_saves(id(self.group))
        resources.finish_work()
        self.release_wrappers(resources)

    def await_background(self, resources: ScopeResources) -> None:
        self._stage.background.await_saves_briefly(id(self.group))

    def release_wrappers(self, resources: ScopeResources) -> None:
        for wrapper in self._stage.wrappers:
            if getattr(wrapper, "process_group", None) is self.group:
                wrappers.retire(wrapper, self._plan.name)

    def _destroy(self, group_set: GroupSet) -> None:
        self.group = dist.GroupMember.NON_GROUP_MEMBER
        self._services.disposal.destroy(group_set.all, self._plan.timeout)
        self._services.disposal.free(group_set.take())


def side_group_of(scope: Scope) -> Any:
    """Return what ``dist.new_group`` gave this rank in a block of ``pglife.group``."""
    setup = resources_of(scope).setup
    assert isinstance(setup, SideGroupSetup)
    return setup.group


def plan_group(services: Services, request: Request, attempt: int) -> tuple[Plan, ScopeResources]:
    """Plan the block as a scope that all the members of the enclosing stage enter."""
    job = services.job
    enclosing, stage = innermost_stage(job)
    ranks = enclosing.plan.members
    if stage.ranks:
        request.require_within(len(stage.ranks), enclosing.plan.name)
    limit = None
    if ranks:
        members = [ranks[rank] for rank in request.ranks or range(len(ranks))]
        services.hardware.require(request.backend or stage.backend, members)
        if request.timeout and job.rank in members:
            limit = request.timeout, members
    plan = Plan(
        key=job.scopes[-1].next_key() if ranks else "",
        name=enclosing.plan.name,
        request=request.describe(),
        ranks=ranks,
        members=ranks,
        timeout=enclosing.plan.timeout,
        group_limit=limit,
        is_stage=False,
    )
    setup = SideGroupSetup(services, plan, stage, request)
    group_set = GroupSet(job.grace, stage.devices)
    return plan, ScopeResources(job, services.monitoring, setup, group_set, name=plan.name)
