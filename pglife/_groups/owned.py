"""What a scope owns in torch."""

import contextlib
import functools
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist

from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._errors import UsageError
from pglife._groups.background import Background
from pglife._timing import timing
from pglife._torch import wrappers
from pglife._torch.aborts.draining import Draining, devices_of
from pglife._torch.adapters.base import Adapter
from pglife._torch.following.lanes import FollowedGroup
from pglife._torch.following.recorder import Reading
from pglife._torch.group_set import Groups, groups_of


class OwnedGroups(Groups):
    """The core's ``Groups``. Subclasses set up, and push onto ``undo`` what reverses that."""

    def __init__(self, job: Job, devices: Sequence[torch.device]) -> None:
        super().__init__(job.grace)
        self.job, self.devices = job, tuple(devices)
        self.undo = contextlib.ExitStack()
        self.background = Background(job)

    def kept(self) -> str | None:
        return None

    def shortage(self) -> str:
        return ""

    def set_up(self, scope: Scope, /, *, reuse: bool) -> None:
        raise NotImplementedError

    def release_wrappers(self) -> None:
        raise NotImplementedError

    def advice(self) -> str:
        return ""

    def review(self) -> None:
        """Last in ``drain``, while the wrappers are whole."""

    def await_queued(self) -> None:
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
        self.job.free_devices()
        return super().await_abort(seconds)

    def await_background(self) -> None:
        self.background.finish_after_failure()

    def drain(self) -> None:
        self.background.finish()
        job, lanes = self.job, [lane for lane in self.lanes if not lane.cut_by]
        for operation in (each for lane in lanes if not lane.queued for each in lane.unfinished()):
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
        self.review()
        self.release_wrappers()

    def tear_down(self) -> None:
        with self.undo:
            self.background.close()
            self.release_wrappers()

    def close(self, *, settled: bool) -> None:
        pass


class DefaultGroups(OwnedGroups):
    """Those of a world, a stage or a split, one of which is torch's default."""

    is_unseen = False  # it is no stage's `parent`

    def __init__(
        self,
        job: Job,
        devices: Sequence[torch.device],
        parent: "DefaultGroups | None",
        ranks: Sequence[int],
        backend: str,
    ) -> None:
        """``ranks`` are the members', or in a split those of this rank's part."""
        super().__init__(job, devices)
        self.parent, self.ranks, self.backend = parent, tuple(ranks), backend
        self.rank = ranks.index(job.rank) if job.rank in ranks else -1
        # A WeakSet's callback is Python, and swallows what a signal handler raises in it.
        self._wrappers: dict[int, weakref.ref[Any]] = {}  # by id, oldest first
        self.dropped_advice = ""  # about a DDP wrapper that was in trouble when it was freed
        self.default: FollowedGroup | None = None
        self.first_name = 0  # from which torch numbers the groups that are made in it
        self.parts: Mapping[str, tuple[int, ...]] = {}  # of a split, in its parent's numbering
        self.handle: Any = None  # the user's `Stage`, while it is open

    @property
    def default_group(self) -> dist.ProcessGroup | None:
        return self.default.group if self.default else None

    @property
    def numbering(self) -> Sequence[int]:
        """The job rank of each of torch's global ranks."""
        return self.default.ranks if self.default else self.ranks

    @property
    def wrappers(self) -> list[Any]:
        return [each for held in list(self._wrappers.values()) if (each := held()) is not None]

    def add_wrapper(self, wrapper: Any) -> None:
        forget = functools.partial(self._wrappers.pop, id(wrapper))
        self._wrappers[id(wrapper)] = weakref.ref(wrapper, forget)
        self.dropped_advice = ""

    def advice(self) -> str:
        return next(filter(None, map(wrappers.unreduced, self.wrappers)), "")

    def close(self, *, settled: bool) -> None:
        self.handle = None


def innermost_stage(job: Job) -> tuple[Scope, DefaultGroups]:
    return next((s, s.groups) for s in reversed(job.stack) if isinstance(s.groups, DefaultGroups))


def check(job: Job) -> None:
    """Raise if the stage has failed, or if queued work has, which no call has said."""
    job.check()
    for scope in job.scopes:
        if fault := scope.groups.fault():
            raise fault.error
        cast(OwnedGroups, scope.groups).background.check()
