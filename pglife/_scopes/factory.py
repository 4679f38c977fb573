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

from pglife._control import steps
from pglife._control.job import Job, Scope
from pglife._scopes import support
from pglife._scopes.connector import Connector
from pglife._scopes.hardware import Hardware
from pglife._scopes.stage_frame import StageFrame
from pglife._torch import backends, creation, names, registry
from pglife._torch.lanes import Lane, Tracked, tracked
from pglife._torch.names import Feature


@attrs.define(kw_only=True)
class _Plan:
    """What is known of a group before torch has made it."""

    scope: Scope
    ranks: Sequence[int]  # job ranks
    timeout: float
    device: torch.device | None = None
    key: str = ""  # under which `connecting` ranks count themselves once they are connected
    connecting: int = 1
    keep: object = None
    helpers: list[Any] = attrs.field(factory=list)


class Factory:
    def __init__(self, job: Job, hardware: Hardware, innermost: Callable[[], StageFrame]) -> None:
        self._job, self._hardware, self._innermost = job, hardware, innermost
        self.connector = Connector(job)
        self.follow: Callable[[Tracked], None] = lambda group: None
        self._making: tuple[int, Scope] | None = None
        self._building: dict[str, _Plan] = {}  # by name, while torch's helper runs
        self._derived: _Plan | None = None  # until torch registers what it split or shrank

    @contextlib.contextmanager
    def making(self, scope: Scope) -> Iterator[None]:
        """The next group that this thread makes is the scope's own, whose ranks have just met."""
        self._making = threading.get_ident(), scope
        try:
            yield
        finally:
            self._making = None

    def make_default(self, scope: Scope, backend: str, rank: int) -> Tracked:
        adapters = backends.adapters_of(backend).values()
        store = self.connector.store_for(scope, adapters, scope.timeout)
        unseen = () if names.has(Feature.CREATION) else adapters
        with self.making(scope), self.connector.variables(unseen):
            creation.init_default(backend, rank, len(scope.members), scope.timeout, store)
        default = scope.groups.all[0]
        default.keep = default.keep, store
        return default

    def _own_scope(self) -> Scope | None:
        making = self._making
        return making[1] if making and making[0] == threading.get_ident() else None

    # What torch tells us

    def name(self, name: str) -> str:
        """A hashed name repeats from stage to stage, and so does a count that torch has reset."""
        frame = self._innermost()
        if (scope := frame.scope) is None or (name.isdigit() and int(name) >= frame.first_name):
            return name
        unique = scope.space.removeprefix("pglife/").replace("/", "-")
        return f"{unique}-{name}-{scope.count(name)}"

    def job_ranks(self, ranks: list[int]) -> list[int]:
        numbering = self._innermost().numbering
        return [numbering[rank] for rank in ranks]

    def helper_made(self, helper: Any) -> None:
        for plan in self._building.values():
            plan.helpers.append(helper)

    def create(self, build: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        order, frame, own = creation.Order(build, arguments), self._innermost(), self._own_scope()
        if frame.scope is None or not (own or order.ranks):
            raise creation.refuse_init()
        scope, number = own or frame.scope, None
        if not own:
            frame.free_destroyed_groups(scope)
            number = scope.count("new_group") if order.name.isdigit() else None
        plan = _Plan(
            scope=scope,
            ranks=self.job_ranks(order.ranks) or frame.numbering,
            timeout=creation.inherit_timeout(arguments, scope.timeout),
            key=f"{scope.space}/{order.name}",
        )
        with order.among_members_only():
            if not order.is_member:
                return order.build()
            # Most jobs never use the world's own group, and a communicator takes much memory.
            made = self._build(
                order, plan, number, now=bool(own and own is not self._job.scopes[0])
            )
        if made[0] != dist.GroupMember.NON_GROUP_MEMBER:
            self._file(made[0], order.backend, plan)
        return made

    def _build(self, order: creation.Order, plan: _Plan, number: int | None, *, now: bool) -> Any:
        """``now``: connect even a backend that would wait for its first collective."""
        adapters = backends.adapters_of(order.backend).values()
        accelerator = backends.accelerator_of(order.backend)
        if accelerator:
            plan.device = order.device or self._hardware.devices_for(order.backend)[0]
        plan.keep = store = self.connector.store_for(plan.scope, adapters, plan.timeout)
        now = now and accelerator is not None and len(plan.ranks) > 1
        bound = accelerator and accelerator.connects_when_made

        def make() -> Any:
            made = order.build(store, plan.device if bound else None)
            if accelerator and plan.device and made[0] != dist.GroupMember.NON_GROUP_MEMBER:
                made[0].bound_device_id = plan.device
                if now:
                    accelerator.connect(creation.runner_of(made[0], plan.device), plan.device)
            return made

        is_debugged = dist.get_debug_level() == dist.DebugLevel.DETAIL
        blocks = now or is_debugged or order.device or any(a.connects_when_made for a in adapters)
        plan.connecting = len(plan.ranks) if blocks else 1
        if len(plan.ranks) > 1 and not self._own_scope():
            if blocks:
                steps.gate(self._job, plan.scope, order.name, plan.ranks, number, plan.timeout)
            else:
                steps.same_group(self._job, plan.scope, order.name, plan.ranks, plan.timeout)
        self._building = {order.name: plan}
        with self.connector.variables(adapters):
            made = self._connect(make, plan, accelerator)
        self._building = {}
        return made

    def derive(
        self,
        parent: Lane,
        ranks: list[int],
        among: Sequence[int],
        make: Callable[..., Any],
        options: dict[str, Any],
    ) -> Any:
        """Split or shrink a group. ``among`` take part, and ``ranks`` are the new group's."""
        if (scope := self._innermost().scope) is None:
            return make(**options)
        taking_part = [parent.ranks[rank] for rank in among]
        name = f"{parent.name}-{zlib.crc32(repr(taking_part).encode())}"
        name = f"{name}-{scope.count(name)}"
        plan = _Plan(
            scope=scope,
            ranks=[parent.ranks[rank] for rank in ranks],
            timeout=creation.inherit_timeout(options, scope.timeout),
            device=parent.device,
            key=f"{scope.space}/{name}",
            connecting=len(among),
            keep=[each.keep for each in tracked.values() if parent in each.lanes.values()],
        )

        def derived() -> Any:
            # The old NCCL would guess the device from the rank.
            if (
                parent.device
                and "all" not in parent.connections
                and len(among) == len(parent.ranks)
            ):
                parent.adapter.connect(parent.backend, parent.device)
                parent.connections.add("all")
            return make(**options)

        steps.gate(self._job, scope, name, taking_part, None, plan.timeout)
        with self.connector.variables([parent.adapter]):
            made = self._connect(derived, plan, parent.adapter if parent.queued else None)
        self._derived = plan if made is not None else None
        return made

    def _connect(self, make: Callable[[], Any], plan: _Plan, accelerator: Any) -> Any:
        where = plan.scope, plan.key, plan.connecting
        return self.connector.connect(make, *where, accelerator, plan.device, plan.timeout)

    def registered(self, group: Any) -> None:
        """Every group comes by here, also one that was made in a way that pglife does not know."""
        frame, plan, self._derived = self._innermost(), self._derived, None
        if group.group_name in self._building or frame.scope is None:
            return
        backend = creation.resolved(registry.backend_of(group))
        plan = plan or _Plan(
            scope=self._own_scope() or frame.scope,
            ranks=self.job_ranks(creation.listed_ranks(group, backend)) or frame.numbering,
            timeout=creation.group_timeout(group, backend),
            device=group.bound_device_id or self._hardware.devices_for(backend)[0],
        )
        made = self._file(group, backend, plan)
        if group is dist.group.WORLD:  # shrink_group has replaced it
            frame.default = made

    def _file(self, group: Any, backend: str, plan: _Plan) -> Tracked:
        key = f"{plan.scope.space}/{group.group_name}"
        made = Tracked(group, backend, plan.ranks, key, timeout=plan.timeout, device=plan.device)
        made.keep, made.helpers = plan.keep, plan.helpers
        if plan.connecting > 1:
            wait = self.connector.await_connected
            made.before_abort = functools.partial(wait, plan.key, plan.connecting)
        self.follow(made)
        plan.scope.groups.add(made)
        support.warn(self._job.rank)
        return made
