"""Plans and sets up a map's own scope. Its parts are the teams, and each item is a stage inside."""

import collections
from collections.abc import Hashable, Sequence

import attrs

from pglife._core.scope import Plan, Scope
from pglife._errors import UsageError
from pglife._groups.default_group import DefaultGroup
from pglife._groups.owned import ScopeResources, innermost_stage
from pglife._groups.services import Services
from pglife._groups.stage_groups import StageSetup, plan_parts
from pglife._options.options import Request
from pglife._teams.display import Display
from pglife._text import shown
from pglife._torch.group_set import GroupSet


class MapSetup(StageSetup):
    """Sets up a map as a split that has no default group.

    Each item reuses the group of its team's last one, and the cached groups end with the map.
    """

    def __init__(self, services: Services, plan: Plan, backend: str) -> None:
        super().__init__(services, DefaultGroup(services, plan, backend, is_made=False))

    def shortage(self) -> str:
        return ""

    def set_up(self, resources: ScopeResources, scope: Scope, *, reuse: bool) -> None:
        plan = scope.plan
        if not plan.ranks:  # This rank only passes through the scope.
            return
        super().set_up(resources, scope, reuse=reuse)
        resources.undo.callback(self.services.disposal.drop_cached, plan.timeout, owner=plan.key)
        if resources.job.rank == plan.ranks[0]:
            resources.undo.callback(Display(resources.job, scope).close)


def teams_of(hosts: Sequence[Hashable], size: int) -> list[list[int]]:
    """Divide ranks into teams of ``size``, of which as many as possible are each on one host.

    ``hosts`` lists the host of each rank.
    """
    ranks: dict[Hashable, list[int]] = collections.defaultdict(list)
    for rank, host in enumerate(hosts):
        ranks[host].append(rank)
    in_whole_teams: list[int] = []
    left_over: list[int] = []
    for on_host in ranks.values():
        count = len(on_host) // size * size
        in_whole_teams += on_host[:count]
        left_over += on_host[count:]
    order = in_whole_teams + left_over
    return [order[start : start + size] for start in range(0, len(order), size)]


def plan_map(services: Services, request: Request, attempt: int) -> tuple[Plan, ScopeResources]:
    """Check a map's request against the enclosing stage, and plan its teams."""
    job = services.job
    enclosing, parent = innermost_stage(job)
    if len(parent.ranks) % request.ranks_each:
        size = len(parent.ranks)
        fitting = [each for each in range(1, size + 1) if size % each == 0]
        raise UsageError(
            f"ranks_each={request.ranks_each} does not divide the {size} ranks of stage "
            f"{shown(enclosing.plan.name)}, so some would have no team. Give one of "
            f"{shown(fitting)}, or call map() in a stage with fewer `ranks`."
        )
    hosts = [services.nodes[rank] for rank in parent.ranks]
    plan, ranks, backend = plan_parts(services, request, teams_of(hosts, request.ranks_each))
    # An item's timeout is its own. A team then waits this long for a member that is late.
    timeout = max(plan.timeout, enclosing.plan.timeout)
    plan = attrs.evolve(plan, timeout=timeout, deadline=None, items=request.items)
    return plan, ScopeResources(
        job,
        services.monitoring,
        MapSetup(services, plan, backend),
        GroupSet(job.grace, services.devices_for(plan, backend)),
        name=plan.name,
        ranks=ranks,
        backend=backend,
        parent=parent,
        is_unseen=True,
    )
