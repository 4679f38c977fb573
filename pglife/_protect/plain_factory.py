"""Makes the groups of a protected world exactly as torch would, and follows them."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from pglife._core import keys, steps
from pglife._diagnostics import places
from pglife._groups.factory import Factory, NewGroup
from pglife._groups.owned import innermost_stage
from pglife._os import handlers
from pglife._os.environment import environment
from pglife._protect import timeouts
from pglife._text import name_ranks
from pglife._torch import backends, creation, registry
from pglife._torch.following import recorder
from pglife._torch.following.lanes import FollowedGroup, Lane


class PlainFactory(Factory):
    """Leaves each group with torch's name, store, timeout, device and handling of errors."""

    def name(self, name: str) -> str:
        return name

    @handlers.deferring
    def create(self, build: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        call = creation.HelperCall(build, arguments)
        own = self._own_scope()
        scope, stage = innermost_stage(self._job)
        make = functools.partial(build, **arguments)
        number = None
        if call.ranks:
            self.free_destroyed_groups(stage)
            number = scope.count("new_group") if call.name.isdigit() else None
        timeout = arguments.get("timeout")
        new = NewGroup(
            scope=scope,
            ranks=call.ranks or stage.numbering,
            timeout=timeout.total_seconds() if timeout else scope.plan.timeout,
            device=arguments.get("device_id"),
            key=keys.group(scope.plan.space, call.name),
        )
        # Libraries make groups of other jobs this way, such as one with an inference server.
        is_ours = call.is_member and bool(own or call.ranks) and backends.can_follow(call.backend)
        self._building = {call.name: new}
        try:
            made = self._build_ours(make, call, new, number) if is_ours else make()
        finally:
            self._building = {}
        if is_ours and made[0] != dist.GroupMember.NON_GROUP_MEMBER:
            self._add_to_scope(made[0], call.backend, new)
        return made

    def _build_ours(
        self, make: Callable[[], Any], call: creation.HelperCall, new: NewGroup, number: int | None
    ) -> Any:
        """Make a group of this job's ranks, after meeting them if making it would block."""
        adapters = backends.adapters_of(call.backend).values()
        if len(new.ranks) > 1 and any(each.waits_when_made() for each in adapters):
            new.connecting = len(new.ranks)
            if call.ranks:
                self._await_members(call.name, new, number)
        on_host = [each for each in adapters if not each.device_type]
        with self.connector.variables(on_host), environment(recorder.recorder_environment()):
            if len(on_host) == len(adapters):
                return self._connect(make, new, None)
            return make()  # Another thread would have another current device.

    def _await_members(self, name: str, new: NewGroup, number: int | None) -> None:
        """Wait for the group's other ranks, and raise torch's error if they do not come in time."""
        stack = list(places.outwards())[::-1]
        if timeouts.is_counted_on(new.timeout, stack, is_the_inits=False):
            number = None  # The wait is then no part of a proof.
        job = self._job
        seconds = new.timeout
        missing = steps.gate_or_give_up(job, new.scope, name, new.ranks, number, seconds)
        if missing:
            raise dist.DistStoreError(
                f"new_group() timed out after {round(1000 * seconds)} ms, waiting for "
                f"{name_ranks(missing)}. Every rank must make every group, in the same order."
            )

    def registered(self, group: Any, name: str) -> None:
        """Follow a new group, unless pglife cannot follow its backend, such as one in Python."""
        if name in self._building or _can_follow(group):
            super().registered(group, name)

    def derive(
        self,
        parent: Lane,
        ranks: list[int],
        among: Sequence[int],
        make: Callable[..., Any],
        options: dict[str, Any],
    ) -> Any:
        return make(**options)

    def _add_to_scope(self, group: Any, backend: str, new: NewGroup) -> FollowedGroup:
        made = super()._add_to_scope(group, backend, new)
        for lane in made.lanes.values():
            lane.since = time.time()
            lane.counts_on_timeout = functools.partial(_is_counted_on, new.scope.plan.timeout)
        return made

    def _prepare_lanes(self, group: FollowedGroup, new: NewGroup) -> None:
        """Do nothing, so that the group's calls wait and time out only as in plain torch."""

    def _device_for(self, backend: str) -> torch.device | None:
        return None  # The group's first operation will tell.

    def _origin(self, new: NewGroup) -> None:
        """Return no origin, so that use after a destroy fails as it does in plain torch."""
        return None


def _can_follow(group: Any) -> bool:
    return backends.can_follow(creation.resolved(registry.backend_of(group)))


def _is_counted_on(init_timeout: float, seconds: float, stack: places.Stack) -> bool:
    """Return whether the script counts on a wait's timeout of ``seconds``."""
    is_the_inits = abs(seconds - init_timeout) < 0.002
    return timeouts.is_counted_on(seconds, stack, is_the_inits=is_the_inits)
