"""What becomes of a group when its scope ends: it is kept for another, or destroyed and freed."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pglife._core.job import BRIEFLY, Job
from pglife._timing import timing
from pglife._torch import registry, shutdown
from pglife._torch.following.lanes import FollowedGroup, followed
from pglife._torch.group_set import Groups
from pglife._torch.reaper import Reaper

logger = logging.getLogger("pglife")


class Kind(NamedTuple):
    """Stages that are alike in this can pass a group on."""

    ranks: tuple[int, ...]
    backend: str
    timeout: float
    owner: str  # the key of the map whose items they are


class Disposal:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._reaper = Reaper()
        self.kept = Groups(job.grace, are_idle=True)  # those that wait to be reused
        self._kept: dict[Kind, tuple[FollowedGroup, registry.Entry]] = {}
        self._deadline: float | None = None  # while pglife, and not the user, destroys groups

    def kept_key(self, key: Kind) -> str | None:
        """That of the healthy group, if any, that is kept for this kind of stage."""
        group = self._kept.get(key, [None])[0]
        is_healthy = group and not group.broken and not any(e.fault() for e in group.lanes.values())
        return group.key if group and is_healthy else None

    def keep(self, key: Kind, group: FollowedGroup, timeout: float) -> None:
        self._drop_kept([key] if key in self._kept else [], timeout)
        for lane in group.lanes.values():
            lane.tidy()
        group.before_abort = lambda: None  # its ranks connected long ago
        self._kept[key] = group, registry.entry_of(group.group)
        self.kept.add(group)
        registry.forget(group.group)
        group.refuse_use()

    def reuse(self, key: Kind) -> FollowedGroup:
        """The kept group, as torch's default."""
        group, entry = self._kept.pop(key)
        self.kept.take(lambda each: each is group)
        registry.reinstate(group.group, entry)
        return group

    def destroy(self, groups: Sequence[FollowedGroup], timeout: float) -> None:
        """Newest first. Peers wait for ``timeout`` at the next entry, so this takes less."""
        self._deadline = time.monotonic() + min(self._job.grace, timeout / 2)
        try:
            for each in reversed(groups):
                if registry.is_registered(each.group):
                    try:
                        registry.destroy(each.group)
                    except RuntimeError as error:  # the outcome is decided, and is every rank's
                        logger.warning("pglife: a group did not shut down cleanly: %s", error)
        finally:
            self._deadline = None

    def free(self, groups: list[FollowedGroup]) -> None:
        self._reaper.free(groups)

    def shutting_down(self, group: Any, run: Callable[[], None]) -> None:
        """torch is destroying a group, for pglife or for the user."""
        if (each := followed.get(id(group))) is None:
            return run()
        lane = next((lane for lane in each.lanes.values() if lane.queued), None)
        if each.broken:
            return None  # an abort has taken its place
        if lane is None or lane.is_over:
            run()
            return each.end()
        job = self._job
        if self._deadline is None:  # the user's call may first have to wait for work
            patience = lane.timeout + job.grace
            lane.raise_fault()
            shutdown.await_work(lane, patience)
            if job.policy.directs_torch:
                # NCCL may wait for members that destroy the group only as their stage ends.
                patience = min(patience, timing.users_shutdown)
        else:
            patience = max(BRIEFLY, self._deadline - time.monotonic())
        if not lane.claim_end():
            return None  # an abort has just taken its place
        if lane.device is None or each.is_adopted:
            run()
        else:
            shutdown.shut_down(lane, run, patience, job.grace)
        return each.end()

    def drop_kept(self, timeout: float, owner: str | None = None) -> None:
        self._drop_kept([key for key in self._kept if owner in (None, key.owner)], timeout)

    def _drop_kept(self, keys: list[Kind], timeout: float) -> None:
        groups = []
        for key in keys:
            group, entry = self._kept.pop(key)
            registry.put_back(group.group, entry)
            groups.append(group)
        self.kept.take(groups.__contains__)
        self.destroy(groups, timeout)
        self.free(groups)

    def finish(self) -> None:
        self._reaper.finish()
