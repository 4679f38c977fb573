"""Tells whether a rank is dormant: in the middle of the user's code, and doing next to nothing.

One dormant rank is no stall, since it may be waiting for another that works. A job whose ranks are
all dormant is stuck, as on a dead file server.
"""

import os
import sys
import time
from collections.abc import Collection

from pglife._diagnostics import places
from pglife._monitor.glance import Glance, Mark
from pglife._os.usage import Idleness

_PYTEST_PLUGIN = os.path.join(places.PGLIFE, "_pytest", "")


class Dormancy:
    """The timekeeper's thread calls ``start`` and ``look``, and any thread calls ``holds_at``."""

    def __init__(self) -> None:
        self._idleness: Idleness | None = None
        self._enough = 0.0
        self._dormant_at: Mark | None = None

    def start(self, warn_after: float, neighbours: Collection[int]) -> None:
        """``neighbours`` are the pids of the other ranks on this host."""
        self._idleness = Idleness(warn_after, neighbours)
        self._enough = warn_after / 2  # The rank that warns may have become idle first.

    def look(self, glance: Glance, *, has_moved: bool) -> float:
        """Return for how many seconds the rank has been idle in the user's code."""
        idleness = self._idleness
        assert idleness
        now = time.monotonic()
        if has_moved:
            idleness.reset(now)
        else:
            idleness.look(glance.thread, now)
        # A sync may sleep while the device computes.
        if idleness.seconds >= self._enough and (_is_at_rest(glance.stack) or glance.is_at_a_sync):
            idleness.reset(now)
        self._dormant_at = glance.mark if idleness.seconds >= self._enough else None
        return idleness.seconds

    def holds_at(self, glance: Glance) -> bool:
        """Return whether the rank was dormant at the last look, and has not moved since."""
        return self._dormant_at == glance.mark


def _is_at_rest(stack: places.Stack) -> bool:
    """Return whether the thread has nothing to do: at a prompt, in a debugger or between tests.

    A main thread that has ended is left to ``exit_watch``.
    """
    paths = [code.co_filename for code, _ in stack]
    if any(os.path.basename(path) == "bdb.py" for path in paths):
        return True
    if hasattr(sys, "ps1"):
        return not any(map(places.is_own, paths))
    for code, _ in reversed(stack):
        if code.co_filename.startswith(_PYTEST_PLUGIN):
            return True
        if places.is_users(code):
            return False
    return True
