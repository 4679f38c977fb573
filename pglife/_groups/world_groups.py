"""Sets up the outermost scope, which either makes a default group or adopts the user's."""

import torch.distributed as dist

from pglife._core import keys
from pglife._core.scope import Plan, Scope
from pglife._groups import torch_support
from pglife._groups.default_group import DefaultGroup, serve_other_devices
from pglife._groups.owned import ScopeResources, Setup
from pglife._groups.services import Services
from pglife._groups.stage_groups import tell_libraries
from pglife._os import handlers
from pglife._torch import creation, registry
from pglife._torch.following.lanes import FollowedGroup
from pglife._torch.group_set import GroupSet


class WorldSetup(Setup):
    """Sets up a world that makes its own default group."""

    own_default: DefaultGroup

    def __init__(self, services: Services, default: DefaultGroup, *, is_implicit: bool) -> None:
        self._services = services
        self.own_default = default
        self._is_implicit = is_implicit

    def shortage(self) -> str:
        return self.own_default.shortage()

    def set_up(self, resources: ScopeResources, scope: Scope, *, reuse: bool) -> None:
        self.own_default.install(resources, scope, reuse=False)
        _finish_opening(self._services, resources, is_implicit=self._is_implicit)


class AdoptedSetup(Setup):
    """Sets up a world around groups that the user has made, and leaves those as it found them."""

    def __init__(self, services: Services, plan: Plan, *, is_implicit: bool) -> None:
        self._services = services
        self._plan = plan
        self._is_implicit = is_implicit

    def set_up(self, resources: ScopeResources, scope: Scope, *, reuse: bool) -> None:
        services = self._services
        resources.undo.callback(_stop_following, resources.group_set)
        serve_other_devices(resources)
        for group, (backend_name, ranks) in registry.registered_groups().items():
            backend = creation.resolved(backend_name)
            adopted = FollowedGroup(
                group,
                backend,
                ranks,
                keys.group(scope.plan.space, registry.name_of(group)),
                timeout=creation.group_timeout(group, backend),
                device=group.bound_device_id or services.hardware.devices_for(backend)[0],
            )
            adopted.is_adopted = True
            services.factory.follow(adopted)
            resources.group_set.add(adopted)
            if group is dist.group.WORLD:
                resources.default = adopted
        _finish_opening(services, resources, is_implicit=self._is_implicit)

    def release_wrappers(self, resources: ScopeResources) -> None:
        """Do nothing, since an adopted group goes on, and so do its wrappers."""

    def tear_down(self, resources: ScopeResources) -> None:
        """Destroy only the side groups that pglife has made for background work."""
        ours = resources.background.close()
        groups = resources.group_set.take(lambda each: any(each.group is group for group in ours))
        self._services.disposal.destroy(groups, self._plan.timeout)
        self._services.disposal.free(groups)
        resources.undo.close()


def _finish_opening(services: Services, resources: ScopeResources, *, is_implicit: bool) -> None:
    torch_support.warn(services.job.rank)
    if not is_implicit:  # Nobody asked for an implicit world, so it leaves the variables alone.
        tell_libraries(services, resources)
    # A signal handler's exception is raised now, since later it would leave the world open.
    handlers.checkpoint()


def _stop_following(group_set: GroupSet) -> None:
    for group in group_set.take():
        group.release()
