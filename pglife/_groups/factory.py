"""Makes every process group of an open world, whoever asks torch for it.

torch's patched functions call the ``Factory`` at each step of making a group. It gives the group a
name, a store and a device, has the ranks meet before they connect, and adds the group to its scope.
"""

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
from pglife._diagnostics.rules import errors
from pglife._errors import UsageError
from pglife._groups import explaining, headroom, torch_support
from pglife._groups.connector import Connector
from pglife._groups.disposal import Disposal
from pglife._groups.hardware import Hardware
from pglife._groups.owned import ScopeResources, innermost_stage
from pglife._os import handlers
from pglife._store.connection import Address
from pglife._torch import backends, creation, names, registry
from pglife._torch.adapters.base import EVERYONE, Adapter
from pglife._torch.ended import Origin
from pglife._torch.following.lanes import FollowedGroup, Lane, followed
from pglife._torch.group_set import groups_of
from pglife._torch.names import Feature


@attrs.frozen
class Span:
    """The prefix of the store keys, the job ranks and the timeout of a default group."""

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
    is_warmed_up: bool = False  # pglife has run its first collective.
    is_lazy: bool = False  # torch was given no device on which to make its communicator at once.
    before_abort: Callable[[], None] = lambda: None
    references: object = None  # what must live as long as the group, such as its store
    helpers: list[Any] = attrs.field(factory=list)  # the extra groups of torch's debug mode


class Factory:
    """Makes the groups of one world, and gives each to ``follow``, which tracks its operations."""

    def __init__(
        self,
        job: Job,
        hardware: Hardware,
        disposal: Disposal,
        store: Address,
        follow: Callable[[FollowedGroup], None],
    ) -> None:
        self._job = job
        self._hardware = hardware
        self._disposal = disposal
        self.connector = Connector(job, store)
        self.follow = follow
        self._making: tuple[int, Scope] | None = None  # the thread and the scope of `making`
        self._span: Span | None = None  # while a default group is made
        self._building: dict[str, NewGroup] = {}  # by name, while torch's helper runs
        self._derived: NewGroup | None = None  # until torch registers what it split or shrank

    @contextlib.contextmanager
    def making(self, scope: Scope) -> Iterator[None]:
        """Treat the groups that this thread makes as the scope's own, whose ranks have met."""
        self._making = threading.get_ident(), scope
        try:
            yield
        finally:
            self._making = None

    def make_default(
        self, scope: Scope, backend: str, options: object = None, span: Span | None = None
    ) -> FollowedGroup:
        """Make torch's default group, of the scope's members or else of the ranks of ``span``."""
        plan = scope.plan
        adapters = backends.adapters_of(backend).values()
        span = span or Span(plan.space, plan.members, plan.timeout)
        self._span = span
        try:
            store = self.connector.store_for(scope, span.space, adapters, span.timeout)
            # `create` sets the variables, unless this torch does not let pglife follow a creation.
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
        default.held = default.held, store
        return default

    def _space(self, scope: Scope) -> str:
        """Return the prefix of the store keys for the group that is being made."""
        return (self._span or scope.plan).space

    def _own_scope(self) -> Scope | None:
        """Return the scope for which this thread is inside ``making``, if it is."""
        making = self._making
        return making[1] if making and making[0] == threading.get_ident() else None

    # torch's patched functions call the following methods.

    def name(self, name: str) -> str:
        """Return torch's name for a new group, made unique if need be.

        A hashed name repeats from stage to stage, and so does a count that torch has reset.
        """
        scope, stage = innermost_stage(self._job)
        is_fresh = name.isdigit() and (self._span or int(name) >= stage.first_name)
        if is_fresh or not scope.plan.ranks:
            return name
        unique = scope.plan.space.removeprefix("pglife/").replace("/", "-")
        return f"{unique}-{name}-{scope.count(name)}"

    def job_ranks(self, ranks: list[int]) -> list[int]:
        """Turn torch's global ranks into job ranks. An empty list means all, as in torch."""
        span = self._span
        numbering = span.ranks if span else innermost_stage(self._job)[1].numbering
        return [numbering[rank] for rank in ranks] or list(numbering)

    def helper_made(self, helper: Any) -> None:
        """Note an extra group that torch's debug mode has made for the group being built."""
        for new in self._building.values():
            new.helpers.append(helper)

    @handlers.deferring
    def create(self, build: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Stand in for ``build``, torch's helper behind every init and ``new_group``."""
        call = creation.HelperCall(build, arguments)
        own = self._own_scope()
        scope, stage = innermost_stage(self._job)
        if not scope.plan.ranks or not (own or call.ranks):
            raise creation.refuse_init()
        scope = own or scope
        number = None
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
            self._add_to_scope(made[0], call.backend, new)
        return made

    def _connects_at_once(self, call: creation.HelperCall, own: Scope | None) -> bool:
        """Return whether the group runs a first collective as it is made, with all ranks there."""
        if own:  # Most jobs never use the world's own group, and connections take much memory.
            return own is not self._job.scopes[0]
        accelerator = backends.accelerator_of(call.backend)
        return accelerator is not None and accelerator.connects_when_made

    def free_destroyed_groups(self, stage: ScopeResources) -> None:
        """Let go of what the user has destroyed, unless a wrapper would then be its last holder."""
        in_use = [stage.default_group]
        in_use += [getattr(wrapper, "process_group", None) for wrapper in stage.wrappers]
        destroyed = (each for each in stage.group_set.all if not registry.is_registered(each.group))
        unused = [each for each in destroyed if not any(each.group is group for group in in_use)]
        self._disposal.free(stage.group_set.take(lambda each: each in unused))

    def _build(
        self, call: creation.HelperCall, new: NewGroup, number: int | None, *, now: bool
    ) -> Any:
        """Meet the group's other ranks, and have torch build it.

        ``number`` counts the scope's calls of ``new_group``, if every rank must make this one. With
        ``now``, even a backend that would wait for its first collective connects at once.
        """
        adapters = backends.adapters_of(call.backend).values()
        accelerator = backends.accelerator_of(call.backend)
        if accelerator:
            new.device = call.device or self._hardware.devices_for(call.backend)[0]
        space = self._space(new.scope)
        store = self.connector.store_for(new.scope, space, adapters, new.timeout)
        new.references = store
        now = now and accelerator is not None and len(new.ranks) > 1
        new.is_warmed_up = now
        new.is_lazy = call.device is None
        needs_device = accelerator is not None and accelerator.connects_when_made

        def make() -> Any:
            made = call.build(store, new.device if needs_device else None)
            if accelerator and new.device and made[0] != dist.GroupMember.NON_GROUP_MEMBER:
                made[0].bound_device_id = new.device
                if now:
                    runner = creation.runner_of(made[0], new.device)
                    self.connector.warm_up(accelerator, runner, new.device)
            return made

        is_debugged = dist.get_debug_level() == dist.DebugLevel.DETAIL
        connects_when_made = any(adapter.connects_when_made for adapter in adapters)
        blocks = now or is_debugged or call.device or connects_when_made
        new.connecting = len(new.ranks) if blocks else 1
        if len(new.ranks) > 1 and not self._own_scope():
            if blocks:
                short = headroom.shortage(call.backend, len(new.ranks), self._disposal)
                with self._naming_a_leak():
                    steps.gate(
                        self._job, new.scope, call.name, new.ranks, number, new.timeout, short
                    )
            else:
                steps.same_group(self._job, new.scope, call.name, new.ranks, new.timeout)
        self._building = {call.name: new}
        with self.connector.variables(adapters):
            made = self._connect(make, new, accelerator)
        self._building = {}
        return made

    @contextlib.contextmanager
    def _naming_a_leak(self) -> Iterator[None]:
        """Add to the error of a shortage the line that has made the groups, if there is one."""
        try:
            yield
        except UsageError as error:
            groups = (each for scope in self._job.scopes for each in groups_of(scope).all)
            if leak := errors.for_leak(explaining.live_groups(groups)):
                error.args = (f"{error} {leak}",)
            raise

    @handlers.deferring
    def derive(
        self,
        parent: Lane,
        ranks: list[int],
        among: Sequence[int],
        make: Callable[..., Any],
        options: dict[str, Any],
    ) -> Any:
        """Split or shrink a group.

        The ranks ``among`` take part, and ``ranks`` are the new group's. Both are given in the
        numbering of ``parent``.
        """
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
            references=[each.held for each in followed.values() if parent in each.lanes.values()],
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
            # NCCL2 refuses to shrink with work pending, and pglife's own first collective may be.
            if parent.device and len(among) < len(parent.ranks) and not parent.launches:
                parent.adapter.drain(parent.device)
            return make(**options)

        steps.gate(self._job, scope, name, taking_part, None, new.timeout)
        with self.connector.variables([parent.adapter]):
            made = self._connect(derived, new, parent.adapter if parent.queued else None)
        self._derived = new if made is not None else None
        if made is None:
            scope.raise_held()
        return made

    def _connect(self, make: Callable[[], Any], new: NewGroup, accelerator: Adapter | None) -> Any:
        """Run ``make``, on another thread if it may block, so that a failure can end the wait."""
        ranks = Connecting[Any](self._job, new.scope, new.key, new.connecting)
        new.before_abort = ranks.await_all
        if accelerator and new.device:
            connect = self.connector.connect_device
            return connect(ranks, make, accelerator, new.device, new.timeout)
        return ranks.run(make) if new.connecting > 1 else make()

    def registered(self, group: Any, name: str) -> None:
        """Note a group that torch has put in its tables.

        Every group comes by here, even one that was made in a way that pglife does not know.
        """
        try:
            connecting.require_wanted(self._job)
        except BaseException:
            registry.forget(group)  # The tables are another stage's by now.
            raise
        scope, stage = innermost_stage(self._job)
        new, self._derived = self._derived, None
        if name in self._building or not scope.plan.ranks:
            return
        backend = creation.resolved(registry.backend_of(group))
        new = new or NewGroup(
            scope=self._own_scope() or scope,
            ranks=self.job_ranks(creation.listed_ranks(group, backend)),
            timeout=creation.group_timeout(group, backend),
            device=group.bound_device_id or self._device_for(backend),
        )
        made = self._add_to_scope(group, backend, new)
        if group is dist.group.WORLD and not self._span:  # shrink_group has replaced the default.
            stage.default = made

    def _device_for(self, backend: str) -> torch.device | None:
        return self._hardware.devices_for(backend)[0]

    def _origin(self, new: NewGroup) -> Origin | None:
        """Return where the group was made, for the error that its use after the scope raises."""
        return Origin(new.scope.plan.name, "  ".join(places.here()).rstrip(), new.ranks)

    def _prepare_lanes(self, group: FollowedGroup, new: NewGroup) -> None:
        """Have the group's lanes on a device timed, and a lazy one meet before its first call."""
        for lane in group.lanes.values():
            if not lane.queued:
                continue
            lane.is_timed = True
            if new.is_warmed_up:
                lane.uncounted = lane.sequence()
            if new.is_lazy:
                lane.meet = functools.partial(_meet_for_first_call, self._job)

    def _add_to_scope(self, group: Any, backend: str, new: NewGroup) -> FollowedGroup:
        """Start to follow a group that torch has made, and give it to its scope."""
        key = keys.group(self._space(new.scope), registry.name_of(group))
        made = FollowedGroup(group, backend, new.ranks, key, timeout=new.timeout, device=new.device)
        made.held = new.references
        made.helpers = new.helpers
        made.before_abort = new.before_abort
        made.made_at = "  ".join(places.here()).rstrip()
        made.origin = self._origin(new)
        self._prepare_lanes(made, new)
        self.follow(made)
        groups_of(new.scope).add(made)
        torch_support.warn(self._job.rank)
        # For a scope's own group, the entry raises the held exception after its setup.
        if new.scope.held and not self._own_scope():
            registry.forget(group)
            new.scope.raise_held()
        return made


def _meet_for_first_call(job: Job, lane: Lane, pair: Sequence[int], doing: str) -> None:
    """Wait for the ranks that a lazy lane's first call connects.

    ``pair`` holds two of the group's ranks, or is empty for all of them.
    """
    scopes = job.scopes
    ranks = [lane.ranks[each] for each in pair] or lane.ranks
    owner = next((each for each in scopes if lane in groups_of(each).lanes), None)
    if owner is not None and len(ranks) > 1:
        key = keys.step(lane.key, "first", "-".join(map(str, pair)) or "all")
        steps.first_call(job, scopes[-1], owner, key, ranks, doing, lane.timeout)
