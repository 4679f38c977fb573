"""Frees groups off the user's thread: gloo's destructor sleeps for about 20 ms."""

import functools
import time
from typing import NamedTuple

from pglife._os.threads import Thread, in_background
from pglife._timing import timing
from pglife._torch import ended, shutdown
from pglife._torch.following.lanes import FollowedGroup

_BACKLOG = 8  # stages whose groups may be waiting to be freed


class _ToRelease(NamedTuple):
    """A group that must let go of its backends, because the user may still hold it."""

    group: object


class Reaper:
    """Drops the last references to ended groups, on one thread for each stage."""

    def __init__(self) -> None:
        self._threads: list[Thread] = []

    def free(self, groups: list[FollowedGroup]) -> None:
        """Drop the references to ``groups``, last first, and empty the list."""
        if not groups:
            return
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) >= _BACKLOG:
            self._threads.pop(0).join(timing.group_destructor)
        references: list[object] = []
        while groups:
            each = groups.pop(0)
            each.refuse_use()
            # An abort or a shutdown that still runs may be reading the group's table of backends.
            lanes = (lane for lane in each.lanes.values() if lane.queued)
            is_quiet = not any(lane.is_broken or shutdown.is_held(lane) for lane in lanes)
            to_release = [_ToRelease(each.group)] if is_quiet else []
            references += [*each.release(), *to_release]
        thread = in_background("reaper", functools.partial(_drop, references))
        if thread:
            self._threads.append(thread)

    def finish(self) -> None:
        """Wait a bounded time for the groups that are still being freed."""
        deadline = time.monotonic() + timing.group_destructor
        while self._threads:
            self._threads.pop().join(max(0, deadline - time.monotonic()))


def _drop(references: list[object]) -> None:
    while references:
        if isinstance(references[-1], _ToRelease):
            ended.release_backends(references[-1].group)
        references.pop()
