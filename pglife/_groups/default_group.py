"""Gives a scope its own default group in torch, and restores the outer one afterwards.

A world, a stage and a map each hold one ``DefaultGroup``.
"""

import contextlib
from collections.abc import Iterator

from pglife._core import steps
from pglife._core.scope import Plan, Scope
from pglife._groups import headroom
from pglife._groups.disposal import CacheKey
from pglife._groups.owned import ScopeResources
from pglife._groups.services import Services
from pglife._libraries import optuna
from pglife._text import shown
from pglife._torch import backends, caches, creation, registry, relay
from pglife._torch.following.lanes import FollowedGroup


class DefaultGroup:
    """Sets torch's tables of groups aside for one scope, and fills the empty ones.

    With ``may_reuse``, the group may come from the cache of an earlier stage, and goes back there.
    With ``is_made=False``, the tables stay empty, as they do in a map between its items.
    """

    _tables: registry.Registry  # from `install` on

    def __init__(
        self,
        services: Services,
        plan: Plan,
        backend: str,
        *,
        may_reuse: bool = False,
        is_made: bool = True,
    ) -> None:
        self._services = services
        self._plan = plan
        self._backend = backend
        self._may_reuse = may_reuse
        self._is_made = is_made
        owner = services.job.scopes[-1].key if plan.is_item else ""
        self._cache_key = CacheKey(tuple(plan.members), backend, plan.timeout, owner)

    def reusable_key(self) -> str | None:
        """Return the key of a cached group to reuse, '' if none is needed, or None to refuse."""
        if not self._may_reuse:
            return None
        if not self._plan.members:
            return ""
        return self._services.disposal.key_of_cached(self._cache_key)

    def shortage(self) -> str:
        """Return what the rank has too few of to make the group, or ''."""
        if not self._plan.members:
            return ""
        return headroom.shortage(self._backend, len(self._plan.members), self._services.disposal)

    def install(self, resources: ScopeResources, scope: Scope, *, reuse: bool) -> None:
        """Make or reuse the group, and push onto ``resources.undo`` what ends it."""
        services = self._services
        plan = self._plan
        outer = resources.parent.numbering if resources.parent else ()
        # These run in the reverse order: end the groups, restore the tables, free the groups.
        resources.undo.callback(self._free_groups, resources)
        resources.first_name = services.first_name(plan.space)
        self._tables = registry.Registry(resources.first_name, outer, plan.members)
        resources.undo.callback(self._tables.restore)
        resources.undo.callback(self._end_groups, resources)
        if plan.members:
            services.hardware.bind(self._backend)
            serve_other_devices(resources)
            if self._is_made:
                resources.default = self._make_or_reuse(resources, scope, reuse=reuse)
        else:
            registry.forbid_default(
                f"job rank {services.job.rank} is not a member of stage {shown(plan.name)}, so it "
                "has no default group there. Put this code under `if stage.member:`, or use "
                "pglife.stage as a decorator, which skips the body."
            )
        self._reset_caches(resources)

    def _make_or_reuse(
        self, resources: ScopeResources, scope: Scope, *, reuse: bool
    ) -> FollowedGroup:
        if not reuse:
            return self._services.factory.make_default(scope, self._backend)
        default = self._services.disposal.reuse(self._cache_key)
        resources.group_set.add(default)
        return default

    def _reset_caches(self, resources: ScopeResources) -> None:
        """Clear what torch has cached about the outer group, now and at the scope's end."""
        outer = resources.parent
        numbers = resources.rank, len(resources.ranks)
        is_same = outer is not None and (outer.rank, len(outer.ranks)) == numbers
        # Compiled code stays valid on a rank that sits the stage out.
        renumbered = not is_same and resources.rank >= 0
        caches.reset_torch(renumbered=renumbered and outer is not None)
        self._compiled = caches.compiled_graphs()
        resources.undo.callback(caches.reset_torch, renumbered=renumbered, compiled=self._compiled)

    def _end_groups(self, resources: ScopeResources) -> None:
        """Cache the default group if it may be reused, and destroy all the others."""
        default, resources.default = resources.default, None
        disposal = self._services.disposal
        timeout = self._plan.timeout
        if default and self._may_reuse and default.ranks == resources.ranks and _is_clean(default):
            resources.group_set.take(lambda each: each is default)
            disposal.cache(self._cache_key, default, timeout)
        disposal.destroy(resources.group_set.all, timeout)

    def _free_groups(self, resources: ScopeResources) -> None:
        self._services.disposal.free(resources.group_set.take())

    # What a user's own init and destroy do inside the scope

    @contextlib.contextmanager
    def destroying(self, resources: ScopeResources) -> Iterator[None]:
        """Surround the user's destroy of the default group, which ends only this scope's groups."""
        resources.background.finish_saves()
        with self._tables.surviving_destroy():
            yield
        optuna.forget()
        caches.reset_torch(renumbered=False, compiled=self._compiled)

    def make_again(self, resources: ScopeResources, scope: Scope, options: object) -> None:
        """Wait for the other members, and make a new default group after a destroy."""
        factory = self._services.factory
        plan = self._plan
        name = f"init-{scope.count('init')}"
        steps.gate(resources.job, scope, name, plan.members, None, plan.timeout)
        resources.default = None
        factory.free_destroyed_groups(resources)
        resources.default = factory.make_default(scope, self._backend, options)
        scope.raise_held()

    def set_timeout(self, resources: ScopeResources, seconds: float) -> None:
        """Set the timeout of the group's collectives. A changed group is never reused."""
        if seconds != self._plan.timeout:
            self._may_reuse = False
        creation.set_timeout(resources.default_group, seconds)


def serve_other_devices(resources: ScopeResources) -> None:
    """Relay the tensors of a rank's other devices, if the backend serves only one."""
    adapter = backends.accelerator_of(resources.backend)
    if adapter and adapter.serves_one_device and len(resources.devices) > 1:
        resources.undo.enter_context(relay.installed())


def _is_clean(default: FollowedGroup) -> bool:
    """Return whether the group is whole and has no unfinished operation."""
    # A send that nobody waited for could meet a receive of the next stage.
    lanes = default.lanes.values()
    is_idle = all(lane.posted == lane.completed and not lane.is_over for lane in lanes)
    return registry.is_registered(default.group) and not default.broken and is_idle
