"""What the world sets up."""

from typing import TYPE_CHECKING

import torch.distributed as dist

from pglife._control import verdict
from pglife._control.job import Scope
from pglife._scopes.options import Request
from pglife._scopes.stage_frame import StageFrame
from pglife._torch import creation, registry
from pglife._torch.lanes import Tracked

if TYPE_CHECKING:
    from pglife._scopes.runtime import Runtime


class RootFrame(StageFrame):
    """The world's own stage. Closing it closes the world."""

    def __init__(self, runtime: "Runtime", backend: str, timeout: float, adopted: bool) -> None:
        job = runtime.job
        ranks = tuple(range(job.size))
        scope = Scope(
            key=f"{job.key}/world",
            name="world",
            ranks=ranks,
            members=ranks,
            timeout=timeout,
            adopted=adopted,
        )
        request = Request(kind="world", name="world")
        super().__init__(runtime, request, scope, parent=None, ranks=ranks, backend=backend)

    def set_up(self, scope: Scope) -> None:
        runtime = self.runtime
        runtime.start_threads()
        request = f"world(backend={self.backend!r}, devices_per_rank={runtime.devices_per_rank})"
        verdict.enter(runtime.job, scope, scope, request)
        if scope.adopted:
            self._adopt(scope)
        else:
            self._become_default(scope)
        # Nobody asked for an implicit world, so outside its stages the variables are untouched.
        self._tell_libraries(scope, variables=not runtime.implicit)

    def _adopt(self, scope: Scope) -> None:
        self.undo.callback(lambda: [each.release() for each in scope.groups.take()])
        for group, (named, ranks) in registry.registered_groups().items():
            backend = creation.resolved(named)
            found = Tracked(
                group,
                backend,
                ranks,
                f"{scope.key}/{group.group_name}",
                timeout=creation.group_timeout(group, backend),
                device=group.bound_device_id or self.runtime.hardware.devices_for(backend)[0],
            )
            found.is_adopted = True
            self.runtime.factory.follow(found)
            scope.groups.add(found)
            if group is dist.group.WORLD:
                self.default = found

    def release_wrappers(self) -> None:
        if self.scope and not self.scope.adopted:  # an adopted group goes on, and its wrappers too
            super().release_wrappers()

    def is_timed(self) -> bool:
        """A rank may work on alone after its last stage, as it may in plain torch."""
        return not self.runtime.implicit

    def leave(self, scope: Scope, *, settled: bool) -> None:
        self.default = None
        self.runtime.close(scope, settled=settled)
