"""What a stage or a split sets up: a default group, and libraries that know of it."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence

import attrs
import torch

from pglife._core import steps
from pglife._core.job import Job
from pglife._core.scope import Plan, Scope
from pglife._groups import headroom, torch_support
from pglife._groups.disposal import Disposal, Kind
from pglife._groups.factory import Factory
from pglife._groups.hardware import Hardware
from pglife._groups.owned import DefaultGroups, innermost_stage
from pglife._libraries import optuna
from pglife._libraries.notifying import in_stage
from pglife._libraries.stage_ranks import StageRanks
from pglife._options.options import Request
from pglife._os.environment import environment
from pglife._rendezvous.directory import directory_of
from pglife._text import one_line, shown
from pglife._torch import backends, caches, creation, registry, relay, wrappers
from pglife._torch.checkpoints import saves
from pglife._torch.following import recorder
from pglife._torch.following.lanes import FollowedGroup


@attrs.frozen(slots=False)
class Services:
    """What an open world has for all its scopes."""

    job: Job
    hardware: Hardware
    factory: Factory
    disposal: Disposal
    hear_signals: Callable[[], None]
    review: Callable[[Scope], None]

    @functools.cached_property
    def nodes(self) -> list[int]:
        """That of each rank."""
        return list(directory_of(self.job).summary.nodes)

    @property
    def ordinal(self) -> int:
        """Counts the worlds that the job's processes have been in."""
        return directory_of(self.job).summary.worlds + 1

    def first_name(self, space: str) -> int:
        """The same on every member and in every run, so that compile caches hit. Never repeated."""
        path = f"{self.ordinal}{space.removeprefix(self.job.key)}"
        return int.from_bytes(hashlib.sha256(path.encode()).digest()[:6], "big") * 10**4


class StageGroups(DefaultGroups):
    is_adopted = False
    _tables: registry.Registry

    def __init__(
        self,
        services: Services,
        plan: Plan,
        parent: DefaultGroups | None,
        ranks: Sequence[int],
        backend: str,
        *,
        reuse: bool = False,
    ) -> None:
        devices = services.hardware.devices_for(backend if plan.members else None)
        super().__init__(services.job, devices, parent, ranks, backend)
        self.services, self._plan, self._reuse = services, plan, reuse
        owner = services.job.scopes[-1].key if plan.is_item else ""
        self._kind = Kind(tuple(plan.members), backend, plan.timeout, owner)

    def kept(self) -> str | None:
        if not self._reuse:
            return None
        return self.services.disposal.kept_key(self._kind) if self._plan.members else ""

    def shortage(self) -> str:
        size = len(self._plan.members)
        is_made = size and self.job.policy.directs_torch and not self.is_adopted
        return headroom.shortage(self.backend, size, self.services.disposal) if is_made else ""

    def set_up(self, scope: Scope, /, *, reuse: bool) -> None:
        plan = self._plan
        if not plan.ranks:
            return
        if recorder.is_profiling():  # a range is slow to open even when nobody records it
            name = f"pglife.stage: {one_line(plan.name)}"
            self.undo.enter_context(torch.profiler.record_function(name))
        self.services.hear_signals()
        if not reuse:
            part = plan.part if plan.members else None
            self.services.hardware.require_together(self.backend, scope, part)
        self._become_default(scope, reuse=reuse)
        self._reset_torch()
        self._tell_libraries()
        self.undo.enter_context(saves.own_helper())

    def _become_default(self, scope: Scope, *, reuse: bool) -> None:
        services, plan = self.services, self._plan
        outer = self.parent.numbering if self.parent else ()
        self.undo.callback(lambda: services.disposal.free(self.take()))
        self.first_name = services.first_name(plan.space)
        self._tables = tables = registry.Registry(self.first_name, outer, plan.members)
        self.undo.callback(tables.restore)
        self.undo.callback(self._end_groups)
        if not plan.members:
            registry.forbid_default(
                f"job rank {self.job.rank} is not a member of stage {shown(plan.name)}, so it "
                "has no default group there. Put this code under `if stage.member:`, or use "
                "pglife.stage as a decorator, which skips the body."
            )
        else:
            services.hardware.bind(self.backend)
            self._serve_other_devices()
            self.default = self._make_default(scope, reuse=reuse)

    def _serve_other_devices(self) -> None:
        adapter = backends.accelerator_of(self.backend)
        if adapter and adapter.serves_one_device and len(self.devices) > 1:
            self.undo.enter_context(relay.installed())

    def _make_default(self, scope: Scope, *, reuse: bool) -> FollowedGroup | None:
        if not reuse:
            return self.services.factory.make_default(scope, self.backend)
        self.add(default := self.services.disposal.reuse(self._kind))
        return default

    @contextlib.contextmanager
    def destroying(self) -> Iterator[None]:
        """Around the user's destroy of the default group, which ends this stage's groups only."""
        self.background.finish_saves()
        with self._tables.surviving_destroy():
            yield
        optuna.forget()
        caches.reset_torch(renumbered=False, compiled=self._compiled)

    def make_default_again(self, scope: Scope, options: object) -> None:
        factory, plan = self.services.factory, self._plan
        steps.gate(self.job, scope, f"init-{scope.count('init')}", plan.members, None, plan.timeout)
        self.default = None
        factory.free_destroyed_groups(self)
        self.default = factory.make_default(scope, self.backend, options)
        scope.raise_held()

    def set_timeout(self, seconds: float) -> None:
        """That of the default group's collectives."""
        if seconds != self._plan.timeout:
            self._reuse = False
        creation.set_timeout(self.default_group, seconds)

    def _reset_torch(self) -> None:
        outer = self.parent
        is_same = outer and (outer.rank, len(outer.ranks)) == (self.rank, len(self.ranks))
        renumbered = not is_same and self.rank >= 0  # to sit one out leaves compiled code valid
        caches.reset_torch(renumbered=renumbered and outer is not None)
        self._compiled = compiled = caches.compiled_graphs()
        self.undo.callback(caches.reset_torch, renumbered=renumbered, compiled=compiled)

    def _tell_libraries(self) -> None:
        job, outer, rank = self.job, self.parent, self.rank
        torch_support.warn(job.rank)
        if rank < 0:
            return
        hosts = list(map(self.services.nodes.__getitem__, self.ranks))
        values = {
            "RANK": rank,
            "WORLD_SIZE": len(hosts),
            "LOCAL_RANK": job.members[job.rank].local_rank or 0,
            "LOCAL_WORLD_SIZE": hosts.count(hosts[rank]),
        }
        self.undo.enter_context(environment({n: str(v) for n, v in values.items()}))
        if outer is not None:
            ranks = StageRanks(
                rank=rank,
                size=len(hosts),
                local_rank=hosts[:rank].count(hosts[rank]),
                node_rank=list(dict.fromkeys(hosts)).index(hosts[rank]),
                spans_hosts=len(set(hosts)) > 1,
                device=self.devices[0],
                # An outer stage's answers must not stay in force inside this one.
                renumbered={self.ranks, outer.ranks} != {tuple(range(job.size))},
            )
            self.undo.enter_context(
                in_stage(ranks, StageRanks(rank=outer.rank, size=len(outer.ranks)))
            )

    def review(self) -> None:
        self.services.review(self.job.scopes[-1])

    def release_wrappers(self) -> None:
        for wrapper in self.wrappers:
            wrappers.retire(wrapper, self._plan.name)
        self._wrappers.clear()

    def _end_groups(self) -> None:
        default, self.default = self.default, None
        disposal, timeout = self.services.disposal, self._plan.timeout
        if default and self._reuse and default.ranks == self.ranks and _is_reusable(default):
            self.take(lambda each: each is default)
            disposal.keep(self._kind, default, timeout)
        disposal.destroy(self.all, timeout)


def _is_reusable(default: FollowedGroup) -> bool:
    # A send that nobody waited for could meet a receive of the next stage.
    is_idle = all(e.posted == e.completed and not e.is_over for e in default.lanes.values())
    return registry.is_registered(default.group) and not default.broken and is_idle


def plan_stage(
    services: Services, request: Request, attempt: int, item: int | None = None
) -> tuple[Plan, StageGroups]:
    """Checks the request against the enclosing stage. Nothing is created."""
    enclosing, parent = innermost_stage(services.job)
    if parent.ranks:  # a rank that is in no part of a split does not know the size
        request.require_within(len(parent.ranks), enclosing.plan.name)
    names = sorted(request.parts or ())
    parts = [(request.parts or {})[name] for name in names]
    whole = [request.ranks or range(len(parent.ranks))]
    plan, ranks, backend = plan_parts(services, request, parts or whole)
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
    ranks = ranks if plan.members or not names else ()
    groups = StageGroups(services, plan, parent, ranks, backend, reuse=request.reuse)
    groups.parts = request.parts or {}
    return plan, groups


def plan_parts(
    services: Services, request: Request, parts: Sequence[Sequence[int]]
) -> tuple[Plan, Sequence[int], str]:
    """Also gives the job ranks of this rank's part, or else of the first, and the backend."""
    job, (enclosing, parent) = services.job, innermost_stage(services.job)
    outer, backend, enters = parent.ranks, request.backend or parent.backend, parent.rank >= 0
    lists = [tuple(outer[rank] for rank in ranks) for ranks in parts] if outer else [()]
    index = next((index for index, ranks in enumerate(lists) if job.rank in ranks), -1)
    for each in lists if enters else ():
        services.hardware.require(backend, each)
    plan = Plan(
        key=job.scopes[-1].next_key() if enters else "",
        name=request.name,
        request=request.describe(),
        ranks=outer if enters else (),
        members=() if index < 0 else lists[index],
        timeout=request.timeout or enclosing.plan.timeout,
        part=index,
        firsts=[ranks[0] for ranks in lists] if enters else (),
        deadline=request.deadline,
    )
    return plan, lists[max(index, 0)], backend
