"""Frees groups off the user's thread: gloo's destructor sleeps for about 20 ms."""

import functools
import time
from typing import NamedTuple

from pglife._os.threads import Thread, in_background
from pglife._timing import timing
from pglife._torch import ended, shutdown
from pglife._torch.following.lanes import FollowedGroup

_BACKLOG = 8  # stages whose groups may be waiting to be freed


class _EndedGroup(NamedTuple):
    group: object  # which the user may still hold


class Reaper:
    def __init__(self) -> None:
        self._threads: list[Thread] = []

    def free(self, groups: list[FollowedGroup]) -> None:
        """Drop the references to ``groups``, last first, and empty the list."""
        if not groups:
            return
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) >= _BACKLOG:
            self._threads.pop(0).join(timing.group_destructor)
        doomed: list[object] = []
        while groups:
            each = groups.pop(0)
            each.refuse_use()
            # An abort or a shutdown that still runs may be reading the group's table of backends.
            lanes = (lane for lane in each.lanes.values() if lane.queued)
            is_quiet = not any(lane.is_broken or shutdown.is_held(lane) for lane in lanes)
            group = [_EndedGroup(each.group)] * is_quiet
            doomed += [*each.release(), *group]
        if thread := in_background("reaper", functools.partial(_drop, doomed)):
            self._threads.append(thread)

    def finish(self) -> None:
        deadline = time.monotonic() + timing.group_destructor
        while self._threads:
            self._threads.pop().join(max(0, deadline - time.monotonic()))


def _drop(doomed: list[object]) -> None:
    while doomed:
        if isinstance(doomed[-1], _EndedGroup):
            ended.release_backends(doomed[-1].group)
        doomed.pop()
