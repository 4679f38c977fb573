"""What the world sets up."""

from collections.abc import Callable

import torch.distributed as dist

from pglife._core import keys
from pglife._core.scope import Plan, Scope
from pglife._groups import torch_support
from pglife._groups.stage_groups import Services, StageGroups
from pglife._os import handlers
from pglife._torch import creation, registry
from pglife._torch.following.lanes import FollowedGroup


class WorldGroups(StageGroups):
    def __init__(
        self,
        services: Services,
        plan: Plan,
        backend: str,
        *,
        is_adopted: bool,
        is_implicit: bool,
        close_world: Callable[[bool], None],
    ) -> None:
        super().__init__(services, plan, None, plan.ranks, backend)
        self.is_adopted, self._is_implicit, self._close_world = is_adopted, is_implicit, close_world

    def set_up(self, scope: Scope, /, *, reuse: bool) -> None:
        if self.is_adopted:
            self._adopt(scope)
        else:
            self._become_default(scope, reuse=False)
            self._reset_torch()
        torch_support.warn(self.job.rank)
        if not self._is_implicit:  # nobody asked for that, so the variables stay as they are
            self._tell_libraries()
        handlers.checkpoint()  # Any later, a handler's exception would leave the world open.

    def _adopt(self, scope: Scope) -> None:
        self.undo.callback(lambda: [each.release() for each in self.take()])
        self._serve_other_devices()
        for group, (named, ranks) in registry.registered_groups().items():
            backend = creation.resolved(named)
            found = FollowedGroup(
                group,
                backend,
                ranks,
                keys.group(scope.plan.space, registry.name_of(group)),
                timeout=creation.group_timeout(group, backend),
                device=group.bound_device_id or self.services.hardware.devices_for(backend)[0],
            )
            found.is_adopted = True
            self.services.factory.follow(found)
            self.add(found)
            if group is dist.group.WORLD:
                self.default = found

    def tear_down(self) -> None:
        if self.is_adopted:  # all else is left as it is
            ours = self.background.close()
            groups = self.take(lambda each: any(each.group is group for group in ours))
            self.services.disposal.destroy(groups, self._plan.timeout)
            self.services.disposal.free(groups)
        super().tear_down()

    def abort(self, cause: str, /) -> None:
        self.services.disposal.kept.abort(cause)
        if not self.is_adopted:  # the user's groups are aborted only to end a wait
            super().abort(cause)

    def reprieve(self) -> None:
        self.services.disposal.kept.reprieve()
        super().reprieve()

    def release_wrappers(self) -> None:
        if not self.is_adopted:  # an adopted group goes on, and its wrappers too
            super().release_wrappers()

    def close(self, *, settled: bool) -> None:
        self.default = None
        super().close(settled=settled)
        self._close_world(settled)
