"""Checks that a rank has the descriptors and threads for one more group.

gloo aborts or hangs if it runs out halfway, so the ranks check before they connect.
"""

import os
import resource

import torch.distributed as dist

from pglife._groups.disposal import Disposal
from pglife._os import threads
from pglife._torch import backends
from pglife._torch.adapters import choice

# Other threads go on opening files and connections between the check and the group's last socket.
_SPARE_DESCRIPTORS = 12
_LEAST_THREADS = 3  # for a backend that does not say how many it needs


def shortage(backend: str, size: int, disposal: Disposal) -> str:
    """Return what the rank lacks for a group of this size: ``descriptors``, ``threads`` or ''."""
    adapters = list(backends.adapters_of(backend).values())
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:
        # torch checks each backend through a gloo group of its own.
        adapters += [choice.adapter_for("gloo", None)] * len(adapters)
    descriptors = _SPARE_DESCRIPTORS + sum(each.descriptors(size) for each in adapters)
    # One more thread does the connecting.
    thread_count = 1 + max(_LEAST_THREADS, sum(each.threads() for each in adapters))
    if _lack(descriptors, thread_count):
        disposal.finish()  # The groups of the last stages may be about to free some.
        return _lack(descriptors, thread_count)
    return ""


def _lack(descriptors: int, thread_count: int) -> str:
    try:
        used = len(os.listdir("/dev/fd")) - 1
    except OSError:
        return "descriptors"
    if 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] < used + descriptors:
        return "descriptors"
    return "" if threads.can_start(thread_count) else "threads"
