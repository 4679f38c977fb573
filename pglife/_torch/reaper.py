"""Frees groups off the user's thread: gloo's destructor sleeps for about 20 ms."""

import threading
import time

from pglife._torch.lanes import FollowedGroup
from pglife._torch.threads import in_background

_BACKLOG = 4  # stages whose groups may be waiting to be freed
_PATIENCE = 1.0  # a destructor that takes longer has a stranded operation, and is left to it


class Reaper:
    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []

    def free(self, groups: list[FollowedGroup]) -> None:
        """Drop the references to ``groups``, last first, and empty the list."""
        if not groups:
            return
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) >= _BACKLOG:
            self._threads.pop(0).join(_PATIENCE)
        doomed = []
        while groups:
            doomed += groups.pop(0).release()
        if thread := in_background("reaper", _drop, doomed):
            self._threads.append(thread)

    def finish(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while self._threads:
            self._threads.pop().join(max(0, deadline - time.monotonic()))


def _drop(doomed: list[object]) -> None:
    while doomed:
        doomed.pop()
