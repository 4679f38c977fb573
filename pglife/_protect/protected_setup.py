"""Sets up a protected world by running the script's own init, and ends it with its destroy."""

import contextlib
from collections.abc import Callable
from typing import Any

import attrs
import torch.distributed as dist

from pglife._core import keys, parting
from pglife._core.scope import Plan, Scope
from pglife._diagnostics.failure import Failure
from pglife._diagnostics.rank_snapshot import FINISHED, Activity, Snapshot
from pglife._errors import StageError
from pglife._groups.owned import ScopeResources, Setup
from pglife._groups.services import Services
from pglife._os import handlers
from pglife._store.adapter import native_client
from pglife._store.connection import Address
from pglife._torch import creation
from pglife._torch.following.lanes import followed
from pglife._torch.group_set import GroupSet


@attrs.frozen(kw_only=True)
class Exit:
    """How a rank leaves a protected world."""

    destroy: Callable[[], None] | None = None  # None if the groups stay in torch
    is_final: bool = False  # The process is exiting.
    handling: Failure | None = None  # an exception that the script is cleaning up after
    place: tuple[str, str] = "", ""  # where in the script it leaves


class ProtectedSetup(Setup):
    """Makes and ends the default group just as the script asks, with torch's tables as they are.

    ``arguments`` are those for torch's init, and ``store`` is the address of the job's store.
    ``snapshot`` describes this rank for its farewell.
    """

    def __init__(
        self,
        services: Services,
        plan: Plan,
        group_set: GroupSet,
        *,
        arguments: dict[str, Any],
        store: Address,
        snapshot: Callable[[], Snapshot],
    ) -> None:
        self._services = services
        self._plan = plan
        self._group_set = group_set
        self._arguments = arguments
        self._store = store
        self._snapshot = snapshot
        self._users_store: dist.Store | None = None  # until the default group holds it
        self.exit = Exit(destroy=self.destroy_all)  # The world replaces this as the rank leaves.
        self.farewell = Snapshot(rank=services.job.rank)

    def set_up(self, resources: ScopeResources, scope: Scope, *, reuse: bool) -> None:
        with self._services.factory.making(scope):
            self._init()
        resources.default = followed.get(id(dist.group.WORLD))
        if resources.default:
            # A store in Python, or a server, lives only as long as something holds it.
            resources.default.held = self._users_store
        self._users_store = None
        # A signal handler's exception is raised now, since later it would leave the world open.
        handlers.checkpoint()

    def _init(self) -> None:
        """Run torch's init under a new prefix, so that it reads no address of an earlier group."""
        self._users_store = self._arguments.pop("store")
        store = self._users_store or native_client(self._store, self._plan.timeout)
        prefix = keys.for_torch(self._plan.space)
        creation.init_default(store=dist.PrefixStore(prefix, store), **self._arguments)

    def drain(self, resources: ScopeResources) -> None:
        """Take the farewell's snapshot, and run the destroy.

        The farewell is written only after the destroy, which may block until a failure ends it.
        """
        job = resources.job
        root = job.scopes[0]
        how = self.exit
        for loop in list(root.loops):
            loop.stop("left the loop")
        resources.background.finish_saves()
        if not (how.destroy or how.is_final):  # pglife's own API is about to adopt the group.
            return
        if not how.handling:
            resources.review()
        root.counts["exit"] = 1
        with job.waiting(
            FINISHED,
            activity=Activity.FINISHED,
            place=how.place,
            key=keys.verdict(root.key),
            need=parting.need_of(root),
        ):
            with contextlib.suppress(StageError), job.reaching_store():
                self.farewell = attrs.evolve(self._snapshot(), handling=how.handling)
            self._destroy_once()

    def tear_down(self, resources: ScopeResources) -> None:
        resources.background.close()
        self._destroy_once()

    def _destroy_once(self) -> None:
        destroy, self.exit = self.exit.destroy, attrs.evolve(self.exit, destroy=None)
        if destroy and creation.has_default():
            destroy()

    def destroy_all(self) -> None:
        """Destroy the groups on the script's behalf, and so within a time limit."""
        self._services.disposal.destroy(self._group_set.all, self._plan.timeout)
