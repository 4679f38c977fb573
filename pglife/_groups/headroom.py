"""Checks that a rank has the descriptors and threads for one more group.

gloo aborts or hangs if it runs out halfway, so the ranks check before they connect.
"""

import os
import resource

from pglife._groups.disposal import Disposal
from pglife._os import threads
from pglife._torch import backends

_DESCRIPTORS = 4  # for the group's listener and loop, and for the store
_THREADS = 4  # gloo's three, and the one that connects


def shortage(backend: str, size: int, disposal: Disposal) -> str:
    """Return what the rank lacks for a group of this size: ``descriptors``, ``threads`` or ''."""
    needed = _DESCRIPTORS + sum(
        each.descriptors(size) for each in backends.adapters_of(backend).values()
    )
    if _lack(needed):
        disposal.finish()  # The groups of the last stages may be about to free some.
        return _lack(needed)
    return ""


def _lack(descriptors: int) -> str:
    try:
        used = len(os.listdir("/dev/fd")) - 1
    except OSError:
        return "descriptors"
    if 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] < used + descriptors:
        return "descriptors"
    return "" if threads.can_start(_THREADS) else "threads"
