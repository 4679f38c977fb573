"""Makes every process group of an open world, whoever asks torch for it, and files it."""

import contextlib
import functools
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch
import torch.distributed as dist

from pglife._core import connecting, keys, steps
from pglife._core.connecting import Connecting
from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._diagnostics import places
from pglife._groups import headroom, torch_support
from pglife._groups.connector import Connector
from pglife._groups.disposal import Disposal
from pglife._groups.hardware import Hardware
from pglife._groups.owned import DefaultGroups, innermost_stage
from pglife._os import handlers
from pglife._store.connection import Address
from pglife._torch import backends, creation, names, registry
from pglife._torch.adapters.base import EVERYONE
from pglife._torch.ended import Origin
from pglife._torch.following.lanes import FollowedGroup, Lane, followed
from pglife._torch.group_set import groups_of
from pglife._torch.names import Feature


@attrs.frozen
class Span:
    """The ranks of a default group, the prefix of its keys, and its timeout."""

    space: str
    ranks: Sequence[int]
    timeout: float


@attrs.define(kw_only=True)
class NewGroup:
    """What is known of a group before torch has made it."""

    scope: Scope
    ranks: Sequence[int]  # job ranks
    timeout: float
    device: torch.device | None = None
    key: str = ""
    connecting: int = 1  # how many ranks wait for each other while it is made
    is_warmed_up: bool = False  # pglife has run its first collective
    is_lazy: bool = False  # torch was given no device on which to make its communicator at once
    before_abort: Callable[[], None] = lambda: None
    keep: object = None
    helpers: list[Any] = attrs.field(factory=list)


class Factory:
    def __init__(self, job: Job, hardware: Hardware, disposal: Disposal, store: Address) -> None:
        self._job, self._hardware, self._disposal = job, hardware, disposal
        self.connector = Connector(job, store)
        self.follow: Callable[[FollowedGroup], None] = lambda group: None
        self._making: tuple[int, Scope] | None = None
        self._span: Span | None = None  # while a default group is made
        self._building: dict[str, NewGroup] = {}  # by name, while torch's helper runs
        self._derived: NewGroup | None = None  # until torch registers what it split or shrank

    @contextlib.contextmanager
    def making(self, scope: Scope) -> Iterator[None]:
        """The next group that this thread makes is the scope's own, whose ranks have just met."""
        self._making = threading.get_ident(), scope
        try:
            yield
        finally:
            self._making = None

    def make_default(
        self, scope: Scope, backend: str, options: object = None, span: Span | None = None
    ) -> FollowedGroup:
        """That of the scope's members, or of ``span``."""
        plan, adapters = scope.plan, backends.adapters_of(backend).values()
        self._span = span = span or Span(plan.space, plan.members, plan.timeout)
        try:
            store = self.connector.store_for(scope, span.space, adapters, span.timeout)
            unseen = () if names.has(Feature.CREATION) else adapters
            with self.making(scope), self.connector.variables(unseen):
                creation.init_default(
                    backend=backend,
                    rank=span.ranks.index(self._job.rank),
                    world_size=len(span.ranks),
                    timeout=creation.as_timedelta(span.timeout),
                    store=store,
                    pg_options=options,
                )
        finally:
            self._span = None
        default = followed[id(dist.group.WORLD)]
        default.keep = default.keep, store
        return default

    def _space(self, scope: Scope) -> str:
        return (self._span or scope.plan).space

    def _own_scope(self) -> Scope | None:
        making = self._making
        return making[1] if making and making[0] == threading.get_ident() else None

    # What torch tells us

    def name(self, name: str) -> str:
        """A hashed name repeats from stage to stage, and so does a count that torch has reset."""
        scope, stage = innermost_stage(self._job)
        is_fresh = name.isdigit() and (self._span or int(name) >= stage.first_name)
        if is_fresh or not scope.plan.ranks:
            return name
        unique = scope.plan.space.removeprefix("pglife/").replace("/", "-")
        return f"{unique}-{name}-{scope.count(name)}"

    def job_ranks(self, ranks: list[int]) -> list[int]:
        """No ranks stand for all, as they do in torch."""
        span = self._span
        numbering = span.ranks if span else innermost_stage(self._job)[1].numbering
        return [numbering[rank] for rank in ranks] or list(numbering)

    def helper_made(self, helper: Any) -> None:
        for new in self._building.values():
            new.helpers.append(helper)

    @handlers.deferring
    def create(self, build: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        call, own = creation.HelperCall(build, arguments), self._own_scope()
        scope, stage = innermost_stage(self._job)
        if not scope.plan.ranks or not (own or call.ranks):
            raise creation.refuse_init()
        scope, number = own or scope, None
        if not own:
            self.free_destroyed_groups(stage)
            number = scope.count("new_group") if call.name.isdigit() else None
        new = NewGroup(
            scope=scope,
            ranks=self.job_ranks(call.ranks),
            timeout=creation.inherit_timeout(arguments, scope.plan.timeout),
            key=keys.group(self._space(scope), call.name),
        )
        with call.among_members_only():
            if not call.is_member:
                return call.build()
            made = self._build(call, new, number, now=self._connects_at_once(call, own))
        if made[0] != dist.GroupMember.NON_GROUP_MEMBER:
            self._file(made[0], call.backend, new)
        return made

    def _connects_at_once(self, call: creation.HelperCall, own: Scope | None) -> bool:
        """Whether the group runs a first collective as it is made, when all its ranks are there."""
        if own:  # most jobs never use the world's own group, and connections take much memory
            return own is not self._job.scopes[0]
        accelerator = backends.accelerator_of(call.backend)
        return accelerator is not None and accelerator.connects_when_made

    def free_destroyed_groups(self, stage: DefaultGroups) -> None:
        """Let go of what the user has destroyed, unless a wrapper would then be its last holder."""
        used = [stage.default_group, *(getattr(w, "process_group", None) for w in stage.wrappers)]
        gone = (each for each in stage.all if not registry.is_registered(each.group))
        unused = [each for each in gone if not any(each.group is group for group in used)]
        self._disposal.free(stage.take(unused.__contains__))

    def _build(
        self, call: creation.HelperCall, new: NewGroup, number: int | None, *, now: bool
    ) -> Any:
        """``now``: connect even a backend that would wait for its first collective."""
        adapters = backends.adapters_of(call.backend).values()
        accelerator = backends.accelerator_of(call.backend)
        if accelerator:
            new.device = call.device or self._hardware.devices_for(call.backend)[0]
        space = self._space(new.scope)
        new.keep = store = self.connector.store_for(new.scope, space, adapters, new.timeout)
        now = now and accelerator is not None and len(new.ranks) > 1
        new.is_warmed_up = now
        new.is_lazy = call.device is None
        bound = accelerator and accelerator.connects_when_made

        def make() -> Any:
            made = call.build(store, new.device if bound else None)
            if accelerator and new.device and made[0] != dist.GroupMember.NON_GROUP_MEMBER:
                made[0].bound_device_id = new.device
                if now:
                    runner = creation.runner_of(made[0], new.device)
                    self.connector.warm_up(accelerator, runner, new.device)
            return made

        is_debugged = dist.get_debug_level() == dist.DebugLevel.DETAIL
        blocks = now or is_debugged or call.device or any(a.connects_when_made for a in adapters)
        new.connecting = len(new.ranks) if blocks else 1
        if len(new.ranks) > 1 and not self._own_scope():
            if blocks:
                short = headroom.shortage(call.backend, len(new.ranks), self._disposal)
                steps.gate(self._job, new.scope, call.name, new.ranks, number, new.timeout, short)
            else:
                steps.same_group(self._job, new.scope, call.name, new.ranks, new.timeout)
        self._building = {call.name: new}
        with self.connector.variables(adapters):
            made = self._connect(make, new, accelerator)
        self._building = {}
        return made

    @handlers.deferring
    def derive(
        self,
        parent: Lane,
        ranks: list[int],
        among: Sequence[int],
        make: Callable[..., Any],
        options: dict[str, Any],
    ) -> Any:
        """Split or shrink a group. ``among`` take part, and ``ranks`` are the new group's."""
        scope, _ = innermost_stage(self._job)
        if not scope.plan.ranks:
            return make(**options)
        taking_part = [parent.ranks[rank] for rank in among]
        name = f"{parent.name}-{zlib.crc32(repr(taking_part).encode())}"
        name = f"{name}-{scope.count(name)}"
        new = NewGroup(
            scope=scope,
            ranks=[parent.ranks[rank] for rank in ranks],
            timeout=creation.inherit_timeout(options, scope.plan.timeout),
            device=parent.device,
            key=keys.group(scope.plan.space, name),
            connecting=len(among),
            keep=[each.keep for each in followed.values() if parent in each.lanes.values()],
        )

        def derived() -> Any:
            # The old NCCL would guess the device from the rank.
            if (
                parent.device
                and not parent.adapter.connects_when_made
                and EVERYONE not in parent.connections
                and len(among) == len(parent.ranks)
            ):
                self.connector.warm_up(parent.adapter, parent.backend, parent.device)
                parent.connections.add(EVERYONE)
            return make(**options)

        steps.gate(self._job, scope, name, taking_part, None, new.timeout)
        with self.connector.variables([parent.adapter]):
            made = self._connect(derived, new, parent.adapter if parent.queued else None)
        self._derived = new if made is not None else None
        if made is None:
            scope.raise_held()
        return made

    def _connect(self, make: Callable[[], Any], new: NewGroup, accelerator: Any) -> Any:
        ranks = Connecting[Any](self._job, new.scope, new.key, new.connecting)
        new.before_abort = ranks.await_all
        if accelerator and new.device:
            connect = self.connector.connect_device
            return connect(ranks, make, accelerator, new.device, new.timeout)
        return ranks.run(make) if new.connecting > 1 else make()

    def registered(self, group: Any, name: str) -> None:
        """Every group comes by here, also one that was made in a way that pglife does not know."""
        try:
            connecting.require_wanted(self._job)
        except BaseException:
            registry.forget(group)  # the tables are another stage's by now
            raise
        (scope, stage), new, self._derived = innermost_stage(self._job), self._derived, None
        if name in self._building or not scope.plan.ranks:
            return
        backend = creation.resolved(registry.backend_of(group))
        new = new or NewGroup(
            scope=self._own_scope() or scope,
            ranks=self.job_ranks(creation.listed_ranks(group, backend)),
            timeout=creation.group_timeout(group, backend),
            device=group.bound_device_id or self._device_for(backend),
        )
        made = self._file(group, backend, new)
        if group is dist.group.WORLD and not self._span:  # shrink_group has replaced it
            stage.default = made

    def _device_for(self, backend: str) -> torch.device | None:
        return self._hardware.devices_for(backend)[0]

    def _origin(self, new: NewGroup) -> Origin | None:
        return Origin(new.scope.plan.name, "  ".join(places.here()).rstrip(), new.ranks)

    def _prepare_lanes(self, group: FollowedGroup, new: NewGroup) -> None:
        for lane in (each for each in group.lanes.values() if each.queued):
            lane.is_timed = True
            if new.is_warmed_up:
                lane.uncounted = lane.sequence()
            if new.is_lazy:
                lane.meet = functools.partial(_meet_for_first_call, self._job)

    def _file(self, group: Any, backend: str, new: NewGroup) -> FollowedGroup:
        key = keys.group(self._space(new.scope), registry.name_of(group))
        made = FollowedGroup(group, backend, new.ranks, key, timeout=new.timeout, device=new.device)
        made.keep, made.helpers, made.before_abort = new.keep, new.helpers, new.before_abort
        made.origin = self._origin(new)
        self._prepare_lanes(made, new)
        self.follow(made)
        groups_of(new.scope).add(made)
        torch_support.warn(self._job.rank)
        if new.scope.held and not self._own_scope():  # an entry raises it once it has set up
            registry.forget(group)
            new.scope.raise_held()
        return made


def _meet_for_first_call(job: Job, lane: Lane, pair: Sequence[int], doing: str) -> None:
    """``pair`` are two of the group's ranks, or none for all of them."""
    scopes = job.scopes
    ranks = [lane.ranks[each] for each in pair] or lane.ranks
    owner = next((each for each in scopes if lane in groups_of(each).lanes), None)
    if owner is not None and len(ranks) > 1:
        key = keys.step(lane.key, "first", "-".join(map(str, pair)) or "all")
        steps.first_call(job, scopes[-1], owner, key, ranks, doing, lane.timeout)
