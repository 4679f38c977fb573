"""A map's own scope: its teams are its parts, and their groups are those of the items."""

import collections
from collections.abc import Hashable, Sequence

import attrs

from pglife._core.scope import Plan, Scope
from pglife._errors import UsageError
from pglife._groups.owned import innermost_stage
from pglife._groups.stage_groups import Services, StageGroups, plan_parts
from pglife._options.options import Request
from pglife._rendezvous.directory import directory_of
from pglife._teams.display import Display
from pglife._text import shown
from pglife._torch.following.lanes import FollowedGroup


class TeamGroups(StageGroups):
    """It has no default group, and its items pass one on until it ends."""

    is_unseen = True

    def shortage(self) -> str:
        return ""

    def set_up(self, scope: Scope, /, *, reuse: bool) -> None:
        plan, disposal = scope.plan, self.services.disposal
        if not plan.ranks:
            return
        super().set_up(scope, reuse=reuse)
        self.undo.callback(disposal.drop_kept, plan.timeout, owner=plan.key)
        if self.job.rank == plan.ranks[0]:
            self.undo.callback(Display(self.job, scope).close)

    def _make_default(self, scope: Scope, *, reuse: bool) -> FollowedGroup | None:
        return None


def teams_of(hosts: Sequence[Hashable], size: int) -> list[list[int]]:
    """As many teams as can be are each on one host. ``hosts`` has one for each rank."""
    ranks: dict[Hashable, list[int]] = collections.defaultdict(list)
    for rank, host in enumerate(hosts):
        ranks[host].append(rank)
    whole = [rank for each in ranks.values() for rank in each[: len(each) // size * size]]
    order = whole + [rank for each in ranks.values() for rank in each[len(each) // size * size :]]
    return [order[start : start + size] for start in range(0, len(order), size)]


def plan_map(services: Services, request: Request, attempt: int) -> tuple[Plan, StageGroups]:
    job, (enclosing, parent) = services.job, innermost_stage(services.job)
    if len(parent.ranks) % request.ranks_each:
        size = len(parent.ranks)
        fitting = [each for each in range(1, size + 1) if not size % each]
        raise UsageError(
            f"ranks_each={request.ranks_each} does not divide the {size} ranks of stage "
            f"{shown(enclosing.plan.name)}, so some would have no team. Give one of "
            f"{shown(fitting)}, or call map() in a stage with fewer `ranks`."
        )
    nodes = list(directory_of(job).summary.nodes)
    hosts = [nodes[rank] for rank in parent.ranks]
    plan, ranks, backend = plan_parts(services, request, teams_of(hosts, request.ranks_each))
    # An item's timeout is its own. A team then waits this long for a member that is late.
    timeout = max(plan.timeout, enclosing.plan.timeout)
    plan = attrs.evolve(plan, timeout=timeout, deadline=None, items=request.items)
    return plan, TeamGroups(services, plan, parent, ranks, backend)
