"""``pglife.group``."""

from typing import Any

import torch.distributed as dist

from pglife._control import verdict
from pglife._control.job import Scope
from pglife._scopes import options
from pglife._scopes.block import Block
from pglife._scopes.frame import Frame
from pglife._scopes.options import Duration, Ranks, Request
from pglife._scopes.runtime import Runtime
from pglife._torch import creation, registry, wrappers


class GroupFrame(Frame):
    """The block of ``pglife.group``: a scope of the whole stage, which owns one plain group."""

    group: Any = dist.GroupMember.NON_GROUP_MEMBER

    def __init__(self, runtime: Runtime, request: Request) -> None:
        self._owner = owner = runtime.innermost_stage()
        stage, scope = owner.stage, None
        if stage.ranks:
            request.require_within(stage.size, stage.name)
        if stage.member:
            members = [stage.ranks[rank] for rank in request.ranks or range(stage.size)]
            runtime.hardware.require(request.backend or owner.backend, members)
            runtime.job.check()
            scope = Scope(
                key=verdict.next_key(runtime.job.scopes[-1]),
                name=stage.name,
                ranks=stage.ranks,
                members=stage.ranks,
                timeout=owner.timeout(),
                is_stage=False,
            )
        super().__init__(runtime, request, scope)

    def set_up(self, scope: Scope) -> None:
        runtime, request = self.runtime, self.request
        verdict.enter(runtime.job, runtime.job.scopes[-2], scope, request.describe())
        is_member = request.ranks is None or self._owner.stage.rank in request.ranks
        backend = request.backend or self._owner.backend
        if backend != self._owner.backend:
            runtime.hardware.require_together(backend, scope, 0 if is_member else None)
        self.undo.callback(self._destroy, scope)
        timeout = creation.as_timedelta(request.timeout or scope.timeout)
        with runtime.factory.making(scope), registry.no_trace_of_non_members():
            ranks = request.ranks and list(request.ranks)
            self.group = dist.new_group(ranks, timeout=timeout, backend=request.backend)

    def release_wrappers(self) -> None:
        for wrapper in list(self._owner.wrappers):
            if getattr(wrapper, "process_group", None) is self.group:
                wrappers.retire(wrapper, self._owner.stage.name)

    def _destroy(self, scope: Scope) -> None:
        self.group = dist.GroupMember.NON_GROUP_MEMBER
        self.runtime.disposal.destroy(scope.groups.all, scope.timeout)
        self.runtime.disposal.free(scope.groups.take())


class GroupBlock(Block[GroupFrame]):
    def __enter__(self) -> dist.ProcessGroup:
        return self._enter().group  # type: ignore[no-any-return]


def group(
    ranks: Ranks | None = None, *, backend: str | None = None, timeout: Duration | None = None
) -> GroupBlock:
    """A plain sub process group for the length of a ``with`` block: a side channel.

    Every member of the stage enters, with the same arguments, and gets what ``dist.new_group``
    gives. The group does not become the default. It inherits the stage's timeout, and the exit
    waits for every member before it destroys the group.
    """
    request = Request(
        kind="group",
        ranks=None if ranks is None else tuple(sorted(options.rank_list(ranks, "ranks"))),
        backend=options.optional_backend(backend),
        timeout=options.optional_seconds(timeout, "timeout"),
    )
    return GroupBlock(request, GroupFrame)
