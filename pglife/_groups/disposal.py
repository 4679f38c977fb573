"""Ends the groups of a scope: each is cached for a later stage, or destroyed and freed.

To destroy a group is to shut it down and remove it from torch's tables. To free it is to drop the
last reference, which the ``Reaper`` does because the destructor may block.
"""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pglife._core.job import BRIEFLY, Job
from pglife._timing import timing
from pglife._torch import registry, shutdown
from pglife._torch.following.lanes import FollowedGroup, followed
from pglife._torch.group_set import GroupSet
from pglife._torch.reaper import Reaper

logger = logging.getLogger("pglife")


class CacheKey(NamedTuple):
    """A stage can reuse the default group of an earlier one that is alike in all of these."""

    ranks: tuple[int, ...]
    backend: str
    timeout: float
    owner: str  # the key of the map whose items the stages are, or ''


class Disposal:
    """Caches, destroys and frees the groups of one world."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._reaper = Reaper()
        self.cached = GroupSet(job.grace, are_idle=True)  # the groups that wait to be reused
        self._entries: dict[CacheKey, tuple[FollowedGroup, registry.Entry]] = {}
        self._deadline: float | None = None  # set while pglife itself destroys groups

    def key_of_cached(self, key: CacheKey) -> str | None:
        """Return the store key of the group that is cached for such a stage, if it is healthy."""
        if key not in self._entries:
            return None
        group, _ = self._entries[key]
        if group.broken or any(lane.fault() for lane in group.lanes.values()):
            return None
        return group.key

    def cache(self, key: CacheKey, group: FollowedGroup, timeout: float) -> None:
        """Take a default group out of torch's tables, and cache it in place of any earlier one."""
        self._drop_cached([key] if key in self._entries else [], timeout)
        for lane in group.lanes.values():
            lane.tidy()
        group.before_abort = lambda: None  # Its ranks connected long ago.
        self._entries[key] = group, registry.entry_of(group.group)
        self.cached.add(group)
        registry.forget(group.group)
        group.refuse_use()

    def reuse(self, key: CacheKey) -> FollowedGroup:
        """Take a group out of the cache, and make it torch's default."""
        group, entry = self._entries.pop(key)
        self.cached.take(lambda each: each is group)
        registry.reinstate(group.group, entry)
        return group

    def destroy(self, groups: Sequence[FollowedGroup], timeout: float) -> None:
        """Destroy the groups, newest first.

        Peers wait for ``timeout`` at the next entry, so this takes less than that.
        """
        self._deadline = time.monotonic() + min(self._job.grace, timeout / 2)
        try:
            for each in reversed(groups):
                if registry.is_registered(each.group):
                    try:
                        registry.destroy(each.group)
                    except RuntimeError as error:  # The ranks have agreed on the outcome already.
                        logger.warning("pglife: a group did not shut down cleanly: %s", error)
        finally:
            self._deadline = None

    def free(self, groups: list[FollowedGroup]) -> None:
        """Hand destroyed groups to the reaper, which empties the list."""
        self._reaper.free(groups)

    def shutting_down(self, group: Any, run: Callable[[], None]) -> None:
        """Decide how a group shuts down, as torch destroys it for pglife or for the user.

        ``run`` is the group's own ``shutdown``. On a device it gets a time limit, unless it is
        adopted.
        """
        known = followed.get(id(group))
        if known is None:
            run()
            return
        lane = next((lane for lane in known.lanes.values() if lane.queued), None)
        if known.broken:
            return  # An abort has taken the place of the shutdown.
        if lane is None or lane.is_over:
            run()
            known.end()
            return
        job = self._job
        if self._deadline is None:  # This is the user's call, which may have to wait for work.
            patience = lane.timeout + job.grace
            lane.raise_fault()
            shutdown.await_work(lane, patience)
            if job.policy.directs_torch:
                # NCCL may wait for members that destroy the group only as their stage ends.
                patience = min(patience, timing.users_shutdown)
        else:
            patience = max(BRIEFLY, self._deadline - time.monotonic())
        if not lane.claim_end():
            return  # An abort has just taken the place of the shutdown.
        if lane.device is None or known.is_adopted:
            run()
        else:
            shutdown.shut_down(lane, run, patience, job.grace)
        known.end()

    def drop_cached(self, timeout: float, owner: str | None = None) -> None:
        """Destroy and free the cached groups, or only those of the map with the key ``owner``."""
        self._drop_cached([key for key in self._entries if owner in (None, key.owner)], timeout)

    def _drop_cached(self, keys: list[CacheKey], timeout: float) -> None:
        groups = []
        for key in keys:
            group, entry = self._entries.pop(key)
            registry.put_back(group.group, entry)
            groups.append(group)
        self.cached.take(lambda each: each in groups)
        self.destroy(groups, timeout)
        self.free(groups)

    def finish(self) -> None:
        """Wait for the reaper to free the groups that it has been given."""
        self._reaper.finish()
