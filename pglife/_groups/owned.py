"""What one scope owns in torch on this rank: groups, devices, background work and DDP wrappers.

Every scope has one ``ScopeResources``, which the core drives through its ``Groups`` port. The kinds
of scope differ only in the ``Setup`` that they give it:

==================  ===================================  ===============================
``StageSetup``      a stage, a split or a map's item     ``stage_groups.py``
``WorldSetup``      a world that makes its own group     ``world_groups.py``
``AdoptedSetup``    a world around the user's group      ``world_groups.py``
``SideGroupSetup``  the block of ``pglife.group``        ``side_group.py``
``MapSetup``        the scope around a map's items       ``_teams/layout.py``
``ProtectedSetup``  the world of a protected script      ``_protect/protected_setup.py``
==================  ===================================  ===============================
"""

import abc
import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, cast

import torch.distributed as dist

from pglife._core.job import Job
from pglife._core.ports import Fault
from pglife._core.scope import Scope
from pglife._diagnostics.advice import for_error
from pglife._errors import UsageError
from pglife._groups import explaining
from pglife._groups.background import Background
from pglife._timing import timing
from pglife._torch import wrappers
from pglife._torch.aborts.draining import Draining, devices_of
from pglife._torch.adapters.base import Adapter
from pglife._torch.following.lanes import FollowedGroup
from pglife._torch.following.recorder import Reading
from pglife._torch.group_set import GroupSet, Mark, groups_of


class Monitoring(Protocol):
    """What a scope asks of the threads and checks that watch its world."""

    def install_signal_wakeup(self) -> None:
        """Make signals wake the liveness thread."""

    def review(self, scope: Scope, /) -> None:
        """Run the checks that are due once this rank has finished the scope's work."""

    def free_devices(self) -> None:
        """Begin the aborts of groups on a device, which are held back after a failure."""


class OwnDefault(Protocol):
    """A default group that pglife has made, on which a user's init and destroy act."""

    def destroying(self, resources: "ScopeResources") -> contextlib.AbstractContextManager[None]:
        """Surround the user's destroy of the group."""

    def make_again(self, resources: "ScopeResources", scope: Scope, options: object) -> None:
        """Make a new default group after such a destroy."""

    def set_timeout(self, resources: "ScopeResources", seconds: float) -> None:
        """Set the timeout of the group's collectives."""


class Setup(abc.ABC):
    """The steps in which one kind of scope differs from the others.

    Only ``set_up`` is required. A setup is handed the resources with each call and does not hold
    them, so the two make no reference cycle.
    """

    own_default: OwnDefault | None = None  # None if a user's init and destroy are left to torch

    def reusable_key(self) -> str | None:
        """Return the key of a cached group to reuse, '' if none is needed, or None to refuse."""
        return None

    def shortage(self) -> str:
        """Return what the rank has too few of to make the scope's group, or ''."""
        return ""

    @abc.abstractmethod
    def set_up(self, resources: "ScopeResources", scope: Scope, *, reuse: bool) -> None:
        """Make the scope's groups, and push onto ``resources.undo`` what reverses each step."""

    def drain(self, resources: "ScopeResources") -> None:
        """Wait for the rank's work, and raise if it has not ended well."""
        resources.finish_work()
        resources.review()  # This needs the DDP wrappers, so it comes before their release.
        self.release_wrappers(resources)

    def await_background(self, resources: "ScopeResources") -> None:
        """Give background work up to ``grace`` to finish after a failure."""
        resources.background.finish_after_failure()

    def release_wrappers(self, resources: "ScopeResources") -> None:
        """Make the scope's DDP wrappers let go of its groups."""
        resources.retire_wrappers()

    def tear_down(self, resources: "ScopeResources") -> None:
        """Undo as much of ``set_up`` as was done. This is safe to repeat."""
        with resources.undo:
            resources.background.close()
            self.release_wrappers(resources)


class ScopeResources:
    """Everything that one scope owns on this rank. This is the core's ``Groups`` port.

    ``ranks`` are the job ranks of the members, or in a split those of this rank's part. ``parent``
    is the enclosing stage, and ``parts`` are a split's, in the parent's numbering. A scope that
    ``is_unseen`` is never shown as a ``Stage.parent``. The block of ``pglife.group`` has no default
    group, and so leaves all of these out. ``on_close`` is the very last step, and is told whether
    all other ranks have left the scope.
    """

    def __init__(
        self,
        job: Job,
        monitoring: Monitoring,
        setup: Setup,
        group_set: GroupSet,
        *,
        name: str,
        ranks: Sequence[int] = (),
        backend: str = "",
        parent: "ScopeResources | None" = None,
        parts: Mapping[str, tuple[int, ...]] | None = None,
        is_unseen: bool = False,
        on_close: Callable[[bool], None] | None = None,
    ) -> None:
        self.job = job
        self._monitoring = monitoring
        self.setup = setup
        self.group_set = group_set
        self.devices = group_set.devices
        self.background = Background(job)
        self.undo = contextlib.ExitStack()
        self._name = name
        self._on_close = on_close

        self.ranks = tuple(ranks)
        self.rank = ranks.index(job.rank) if job.rank in ranks else -1
        self.backend = backend
        self.parent = parent
        self.parts = parts or {}
        self.is_unseen = is_unseen

        self.default: FollowedGroup | None = None
        self.first_name = 0  # the number from which torch names the groups that are made here
        self.handle: object = None  # the user's `Stage`, while the scope is open
        self.folder = ""  # `Stage.folder`, which can still be read once the stage has ended
        self.destroys = explaining.Destroys()
        # A WeakSet's callback is Python, and swallows what a signal handler raises in it.
        self._wrappers: dict[int, weakref.ref[Any]] = {}  # by id, oldest first
        self.dropped_advice = ""  # about a DDP wrapper that was in trouble when it was freed

    @property
    def default_group(self) -> dist.ProcessGroup | None:
        return self.default.group if self.default else None

    @property
    def numbering(self) -> Sequence[int]:
        """This lists the job rank of each of torch's global ranks."""
        return self.default.ranks if self.default else self.ranks

    # DDP wrappers

    @property
    def wrappers(self) -> list[Any]:
        """These are the living DDP wrappers that were built in the scope, oldest first."""
        found = [reference() for reference in list(self._wrappers.values())]
        return [wrapper for wrapper in found if wrapper is not None]

    def add_wrapper(self, wrapper: Any) -> None:
        forget = functools.partial(self._wrappers.pop, id(wrapper))
        self._wrappers[id(wrapper)] = weakref.ref(wrapper, forget)
        self.dropped_advice = ""

    def retire_wrappers(self) -> None:
        """Make every wrapper let go of its group, and forget them all."""
        for wrapper in self.wrappers:
            wrappers.retire(wrapper, self._name)
        self._wrappers.clear()

    def remedy_for(self, error: BaseException, /) -> str:
        """Return the remedy for an exception that this rank has raised in the scope, or ''."""
        groups = [each for scope in self.job.scopes for each in groups_of(scope).all]
        evidence = explaining.evidence_for(error, self.wrappers, groups, self.destroys)
        return for_error(evidence)

    def advice(self) -> str:
        """Return advice about the oldest wrapper whose gradients were not all reduced, or ''."""
        for wrapper in self.wrappers:
            if advice := wrappers.unreduced(wrapper):
                return advice
        return ""

    # Waiting for the rank's work

    def finish_work(self) -> None:
        """Wait for background work, operations and devices, and raise if any has gone wrong."""
        self.background.finish()
        job = self.job
        lanes = [lane for lane in self.group_set.lanes if not lane.cut_by]
        for lane in lanes:
            if not lane.queued:
                for operation in lane.unfinished():
                    if (work := operation.work) is not None:
                        work.wait()
        # Work on a device has only been queued, and may yet fail.
        owned = self.devices if job.scopes[-1].plan.members else ()
        used = (lane.device for lane in lanes if lane.device and lane.connections)
        for device in dict.fromkeys([*owned, *used]):
            if device.type != "cpu":
                with job.waiting("waiting for the GPU", drains=True):
                    Adapter.drain(device)
        check(job)
        if advice := self.advice():
            raise UsageError(advice)

    def review(self) -> None:
        """Run the checks that are due once this rank has finished the scope's work."""
        self._monitoring.review(self.job.scopes[-1])

    def await_queued(self) -> None:
        """Give queued device work a moment to finish, before this rank fails the scope."""
        job = self.job
        lanes = [lane for scope in job.scopes for lane in groups_of(scope).lanes if lane.queued]
        if not any(lane.may_have_work(Reading()) for lane in lanes):
            return
        deadline = time.monotonic() + min(timing.queued_before_failure, job.grace)
        with job.waiting("waiting for the GPU"), Draining(devices_of(lanes)) as draining:
            while not (draining.has_drained(timing.poll) or job.failure):
                if time.monotonic() > deadline:
                    return

    def await_abort(self, seconds: float, /) -> bool:
        """Begin any aborts that were held back, and return whether all end within ``seconds``."""
        self._monitoring.free_devices()
        return self.group_set.await_abort(seconds)

    def close(self, *, settled: bool) -> None:
        self.default = None
        self.handle = None
        if self._on_close:
            self._on_close(settled)

    # The steps of the port that depend on the kind of scope

    def reusable_key(self) -> str | None:
        return self.setup.reusable_key()

    def shortage(self) -> str:
        return self.setup.shortage()

    def set_up(self, scope: Scope, /, *, reuse: bool) -> None:
        self.setup.set_up(self, scope, reuse=reuse)

    def drain(self) -> None:
        self.setup.drain(self)

    def await_background(self) -> None:
        self.setup.await_background(self)

    def release_wrappers(self) -> None:
        self.setup.release_wrappers(self)

    def tear_down(self) -> None:
        self.setup.tear_down(self)

    # The steps of the port that concern only the process groups

    @property
    def is_spoilt(self) -> bool:
        return self.group_set.is_spoilt

    @is_spoilt.setter
    def is_spoilt(self, value: bool) -> None:
        self.group_set.is_spoilt = value

    def mark(self) -> Mark:
        return self.group_set.mark()

    def unsettled(self, mark: Mark, /) -> list[str]:
        return self.group_set.unsettled(mark)

    def is_coalescing(self) -> bool:
        return self.group_set.has_open_batch()

    def fault(self) -> Fault | None:
        return self.group_set.fault()

    def abort(self, cause: str, /) -> None:
        self.group_set.abort(cause)

    def cut(self, key: str, error: Callable[[], Exception], since: float, /) -> bool:
        return self.group_set.cut(key, error, since)


def resources_of(scope: Scope) -> ScopeResources:
    """Return the scope's resources, which the core knows only by their port."""
    return cast(ScopeResources, scope.groups)


def innermost_stage(job: Job) -> tuple[Scope, ScopeResources]:
    """Return the innermost open scope that is not a block of ``pglife.group``."""
    scope = next(each for each in reversed(job.stack) if each.plan.is_stage)
    return scope, resources_of(scope)


def check(job: Job) -> None:
    """Raise if the stage has failed, or if queued or background work has failed unnoticed."""
    job.check()
    for scope in job.scopes:
        if fault := scope.groups.fault():
            raise fault.error
        resources_of(scope).background.check()
