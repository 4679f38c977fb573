"""What a stage or a split sets up: a default group, and libraries that know of it."""

import hashlib
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from pglife._control import verdict
from pglife._control.job import Scope
from pglife._scopes import support
from pglife._scopes.frame import Frame
from pglife._scopes.handle import Stage
from pglife._scopes.options import Request
from pglife._text import one_line, shown
from pglife._torch import caches, libraries, recorder, registry, wrappers
from pglife._torch.environment import environment
from pglife._torch.lanes import Tracked

if TYPE_CHECKING:
    from pglife._scopes.runtime import Runtime


class StageFrame(Frame):
    """A scope whose group is torch's default."""

    def __init__(
        self,
        runtime: "Runtime",
        request: Request,
        scope: Scope | None,
        *,
        parent: "StageFrame | None",
        ranks: Sequence[int],
        backend: str,
    ) -> None:
        super().__init__(runtime, request, scope)
        self.parent, self.backend = parent, backend
        self.wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.default: Tracked | None = None
        self.first_name = 0  # from which torch numbers the groups that are made in it
        self.stage: Stage = Stage(
            name=request.name,
            rank=ranks.index(runtime.job.rank) if scope and scope.members else -1,
            ranks=tuple(ranks),
            job_rank=runtime.job.rank,
            part=scope.part_name if scope else None,
            attempt=scope.attempt if scope else 1,
            parent=parent.stage if parent else None,
            devices=runtime.hardware.devices_for(backend if scope and scope.members else None),
            frame=self,
        )
        if scope:
            scope.advice = _advisor(self.wrappers)

    def default_group(self) -> dist.ProcessGroup | None:
        return self.default.group if self.default else None

    @property
    def numbering(self) -> Sequence[int]:
        """The job rank of each of torch's global ranks."""
        return self.default.ranks if self.default else self.stage.ranks

    def timeout(self) -> float:
        assert self.scope is not None
        return self.scope.timeout

    def set_up(self, scope: Scope) -> None:
        assert self.parent is not None
        runtime, job = self.runtime, self.runtime.job
        self._show_in_profiler()
        key = (tuple(scope.members), self.backend, scope.timeout)
        willing = self.request.reuse and (runtime.disposal.has_kept(key) or not scope.members)
        reuse = verdict.enter(job, job.scopes[-2], scope, self.request.describe(), willing)
        runtime.sentinel.wakeup.install()
        if not reuse:
            runtime.hardware.require_together(
                self.backend, scope, scope.part if scope.members else None
            )
        self._become_default(scope, key if reuse else None)
        self._tell_libraries(scope)

    def _become_default(self, scope: Scope, kept_under: object = None) -> None:
        runtime, stage = self.runtime, self.stage
        outer = self.parent.numbering if self.parent else ()
        self.undo.callback(self._free_groups, scope)
        self.first_name = _first_name(runtime, scope)
        tables = registry.Registry(self.first_name)
        self.undo.callback(tables.restore)
        self.undo.callback(self._end_groups, scope)
        if not stage.member:
            registry.forbid_default(
                f"job rank {stage.job_rank} is not a member of stage {shown(stage.name)}, so it "
                "has no default group there. Put this code under `if stage.member:`, or use "
                "pglife.stage as a decorator, which skips the body."
            )
        elif kept_under:
            runtime.hardware.bind(self.backend)
            self.default = runtime.disposal.reuse(kept_under)
            scope.groups.add(self.default)
        else:
            runtime.hardware.bind(self.backend)
            self.default = runtime.factory.make_default(scope, self.backend, stage.rank)
        tables.inherit(outer, stage.ranks if stage.member else ())

    def _tell_libraries(self, scope: Scope, *, variables: bool = True) -> None:
        stage, job = self.stage, self.runtime.job
        outer = stage.parent
        renumbered = outer is None or (outer.rank, outer.size) != (stage.rank, stage.size)
        if outer is not None or not scope.adopted:
            # A stage that this rank sits out leaves its compiled code valid.
            renumbered = renumbered and stage.member
            caches.reset_torch(renumbered=renumbered and outer is not None)
            compiled = caches.compiled_graphs()
            self.undo.callback(caches.reset_torch, renumbered=renumbered, compiled=compiled)
        support.warn(job.rank)
        if not (stage.member and variables):
            return
        hosts = [(job.members[rank].machine, job.members[rank].node) for rank in scope.members]
        here = hosts[stage.rank]
        values = {
            "RANK": stage.rank,
            "WORLD_SIZE": stage.size,
            "LOCAL_RANK": job.members[job.rank].local_rank or 0,
            "LOCAL_WORLD_SIZE": hosts.count(here),
        }
        self.undo.enter_context(environment({n: str(v) for n, v in values.items()}))
        if outer is not None:
            seat = libraries.Seat(
                rank=stage.rank,
                size=stage.size,
                local_rank=hosts[: stage.rank].count(here),
                node_rank=list(dict.fromkeys(hosts)).index(here),
                renumbered=stage.ranks != tuple(range(job.size)),
            )
            before = libraries.Seat(rank=outer.rank, size=outer.size)
            self.undo.enter_context(libraries.seated(seat, before))

    def _show_in_profiler(self) -> None:
        if recorder.is_profiling():  # a range is slow to open even when nobody records it
            name = f"pglife.stage: {one_line(self.stage.name)}"
            self.undo.enter_context(torch.profiler.record_function(name))

    def release_wrappers(self) -> None:
        for wrapper in list(self.wrappers):
            wrappers.retire(wrapper, self.stage.name)
        self.wrappers.clear()

    def _end_groups(self, scope: Scope) -> None:
        default, self.default = self.default, None
        disposal, is_wanted = (
            self.runtime.disposal,
            self.request.reuse and not scope.failed.is_set(),
        )
        if default and is_wanted and default.ranks == self.stage.ranks and _is_reusable(default):
            scope.groups.take(lambda each: each is default)
            disposal.keep(
                (tuple(scope.members), self.backend, scope.timeout), default, scope.timeout
            )
        disposal.destroy(scope.groups.all, scope.timeout)

    def _free_groups(self, scope: Scope) -> None:
        self.runtime.disposal.free(scope.groups.take())

    def free_destroyed_groups(self, scope: Scope) -> None:
        """Let go of what the user has destroyed, unless a wrapper would then be its last holder."""
        used = [self.default_group(), *(getattr(w, "process_group", None) for w in self.wrappers)]
        self.runtime.disposal.free(
            scope.groups.take(
                lambda each: (
                    not registry.is_registered(each.group)
                    and not any(each.group is group for group in used)
                )
            )
        )

    def closed(self) -> None:
        self.stage._frame = None


def _is_reusable(default: Tracked) -> bool:
    # A send that nobody waited for could meet a receive of the next stage.
    is_idle = all(e.posted == e.completed and not e.is_over for e in default.lanes.values())
    return registry.is_registered(default.group) and not default.broken and is_idle


def _advisor(built: "weakref.WeakSet[Any]") -> Any:
    return lambda: next(filter(None, map(wrappers.unreduced, list(built))), "")


def _first_name(runtime: "Runtime", scope: Scope) -> int:
    """The same on every member and in every run, so that compile caches hit, and never repeated."""
    path = f"{runtime.ordinal}{scope.space.removeprefix(runtime.job.key)}"
    return int.from_bytes(hashlib.sha256(path.encode()).digest()[:6], "big") * 10**4


def stage_frame(runtime: "Runtime", request: Request, attempt: int = 1) -> StageFrame:
    """Checks the request against the enclosing stage. Nothing is created until ``open``."""
    job, parent = runtime.job, runtime.innermost_stage()
    outer = parent.stage.ranks
    if outer:  # a rank that is in no part of a split does not know the size
        request.require_within(len(outer), parent.stage.name)
    parts = request.parts or {"": request.ranks or tuple(range(len(outer)))}
    lists = [tuple(outer[rank] for rank in ranks) if outer else () for ranks in parts.values()]
    index = next((index for index, ranks in enumerate(lists) if job.rank in ranks), None)
    ranks = lists[index or 0] if index is not None or not request.parts else ()
    backend, scope = request.backend or parent.backend, None
    if parent.stage.member:
        for each in lists:
            runtime.hardware.require(backend, each)
        job.check()
        enclosing = job.scopes[-1]
        scope = Scope(
            key=verdict.next_key(enclosing),
            name=request.name,
            ranks=outer,
            members=() if index is None else ranks,
            timeout=request.timeout or parent.timeout(),
            part=-1 if index is None else index,
            part_name=list(parts)[index] if request.parts and index is not None else None,
            attempt=attempt,
            deadline=request.deadline,
        )
    return StageFrame(runtime, request, scope, parent=parent, ranks=ranks, backend=backend)
