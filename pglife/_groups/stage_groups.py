"""Plans a stage or a split, and sets it up: a default group, and libraries that know of it."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs
import torch

from pglife._core.scope import Plan, Scope
from pglife._groups import torch_support
from pglife._groups.default_group import DefaultGroup
from pglife._groups.owned import ScopeResources, Setup, innermost_stage, resources_of
from pglife._groups.services import Services
from pglife._libraries.notifying import in_stage
from pglife._libraries.stage_ranks import StageRanks
from pglife._options.options import Request
from pglife._os.environment import environment
from pglife._text import one_line
from pglife._torch.checkpoints import saves
from pglife._torch.following import recorder
from pglife._torch.group_set import GroupSet


class StageSetup(Setup):
    """Sets up a stage, a split or one item of a map."""

    own_default: DefaultGroup

    def __init__(self, services: Services, default: DefaultGroup) -> None:
        self.services = services
        self.own_default = default

    def reusable_key(self) -> str | None:
        return self.own_default.reusable_key()

    def shortage(self) -> str:
        return self.own_default.shortage()

    def set_up(self, resources: ScopeResources, scope: Scope, *, reuse: bool) -> None:
        plan = scope.plan
        if not plan.ranks:  # This rank only passes through the scope.
            return
        if recorder.is_profiling():  # A range is slow to open even when nobody records it.
            name = f"pglife.stage: {one_line(plan.name)}"
            resources.undo.enter_context(torch.profiler.record_function(name))
        self.services.monitoring.install_signal_wakeup()
        if not reuse:
            part = plan.part if plan.members else None
            self.services.hardware.require_together(resources.backend, scope, part)
        self.own_default.install(resources, scope, reuse=reuse)
        torch_support.warn(resources.job.rank)
        tell_libraries(self.services, resources)
        resources.undo.enter_context(saves.own_helper())


def services_of(scope: Scope) -> Services:
    """Return the world's services, given a stage, a split or a map."""
    setup = resources_of(scope).setup
    assert isinstance(setup, StageSetup)
    return setup.services


def tell_libraries(services: Services, resources: ScopeResources) -> None:
    """Give a member's new rank to the environment and to libraries, until the scope ends."""
    job = services.job
    rank = resources.rank
    if rank < 0:
        return
    nodes = services.nodes
    hosts = [nodes[each] for each in resources.ranks]
    variables = {
        "RANK": str(rank),
        "WORLD_SIZE": str(len(hosts)),
        "LOCAL_RANK": str(job.members[job.rank].local_rank or 0),
        "LOCAL_WORLD_SIZE": str(hosts.count(hosts[rank])),
    }
    resources.undo.enter_context(environment(variables))
    outer = resources.parent
    if outer is None:
        return
    inside = StageRanks(
        rank=rank,
        size=len(hosts),
        local_rank=hosts[:rank].count(hosts[rank]),
        node_rank=list(dict.fromkeys(hosts)).index(hosts[rank]),
        spans_hosts=len(set(hosts)) > 1,
        device=resources.devices[0],
        # An outer stage's answers must not stay in force inside this one.
        renumbered={resources.ranks, outer.ranks} != {tuple(range(job.size))},
    )
    outside = StageRanks(rank=outer.rank, size=len(outer.ranks))
    resources.undo.enter_context(in_stage(inside, outside))


def plan_stage(
    services: Services, request: Request, attempt: int, item: int | None = None
) -> tuple[Plan, ScopeResources]:
    """Check a request against the enclosing stage, and plan it. No group is made yet.

    This runs before the ranks have compared their requests, and may run again for one entry.
    ``item`` is the index of the map's item that the stage runs, if it runs one.
    """
    job = services.job
    enclosing, parent = innermost_stage(job)
    if parent.ranks:  # A rank that is in no part of a split does not know the size.
        request.require_within(len(parent.ranks), enclosing.plan.name)
    parts = request.parts or {}
    names = sorted(parts)
    whole = [request.ranks or range(len(parent.ranks))]
    plan, ranks, backend = plan_parts(services, request, [parts[name] for name in names] or whole)
    name = request.name if item is None else f"{request.name}[{item}]"
    plan = attrs.evolve(
        plan,
        name=name,
        request=plan.request if item is None else f"stage({name!r})",
        part_name=names[plan.part] if names and plan.members else None,
        is_item=item is not None,
        attempt=attempt,
        attempts=request.retries + 1,
        retry_on=request.retry_on,
    )
    if parts and not plan.members:
        ranks = ()
    return plan, ScopeResources(
        job,
        services.monitoring,
        StageSetup(services, DefaultGroup(services, plan, backend, may_reuse=request.reuse)),
        GroupSet(job.grace, services.devices_for(plan, backend)),
        name=name,
        ranks=ranks,
        backend=backend,
        parent=parent,
        parts=parts,
    )


class PlannedParts(NamedTuple):
    """The plan of a scope, with what its resources need besides."""

    plan: Plan
    ranks: Sequence[int]  # the job ranks of this rank's part, or else of the first part
    backend: str


def plan_parts(
    services: Services, request: Request, parts: Sequence[Sequence[int]]
) -> PlannedParts:
    """Plan a scope whose ``parts`` are given in the numbering of the enclosing stage."""
    job = services.job
    enclosing, parent = innermost_stage(job)
    outer = parent.ranks
    backend = request.backend or parent.backend
    enters = parent.rank >= 0
    job_ranks = [tuple(outer[rank] for rank in part) for part in parts] if outer else [()]
    own_part = next((index for index, ranks in enumerate(job_ranks) if job.rank in ranks), -1)
    if enters:
        for ranks in job_ranks:
            services.hardware.require(backend, ranks)
    plan = Plan(
        key=job.scopes[-1].next_key() if enters else "",
        name=request.name,
        request=request.describe(),
        ranks=outer if enters else (),
        members=() if own_part < 0 else job_ranks[own_part],
        timeout=request.timeout or enclosing.plan.timeout,
        part=own_part,
        firsts=[ranks[0] for ranks in job_ranks] if enters else (),
        deadline=request.deadline,
    )
    return PlannedParts(plan, job_ranks[max(own_part, 0)], backend)
