"""Whether a rank can make one more group. gloo aborts or hangs if it runs out halfway."""

import os
import resource

from pglife._groups.disposal import Disposal
from pglife._os import threads
from pglife._torch import backends

_OWN = 4  # descriptors for the group's listener and loop, and for the store
_THREADS = 4  # gloo's three, and the one that connects


def shortage(backend: str, size: int, disposal: Disposal) -> str:
    """``descriptors``, ``threads``, or nothing."""
    needed = _OWN + sum(each.descriptors(size) for each in backends.adapters_of(backend).values())
    if _lack(needed):
        disposal.finish()  # the last stages' groups may be about to free some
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
