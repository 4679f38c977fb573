"""What a rank that waits for no other is doing instead."""

import time

from pglife._core.job import Job
from pglife._monitor import kernel
from pglife._monitor.glance import Glance
from pglife._os import stacks
from pglife._rendezvous.directory import directory_of
from pglife._timing import timing
from pglife._torch import loading


def of(glance: Glance) -> str:
    fetching = next((code for code, _ in glance.stack if loading.is_fetching(code)), None)
    if fetching and (found := loading.awaited_worker(stacks.receiver(glance.thread, fetching))):
        number, worker = found
        facts = f"pid {worker.pid}", kernel.state_of(worker.pid), loading.line_of(worker)
        return f"waiting for DataLoader worker {number} ({', '.join(filter(None, facts))})"
    if glance.has_queues and glance.is_at_a_sync:
        return "waiting for its device"
    # A thread that runs Python is asleep just now, since this one has the GIL.
    before = kernel.cpu_time(glance.thread)
    time.sleep(timing.cpu_sample)
    state = kernel.state_of_thread(glance.thread)
    used = kernel.cpu_time(glance.thread) - before
    return "computing" if used > timing.cpu_sample / 10 else state


def of_neighbours(job: Job) -> dict[str, str]:
    """For those that cannot answer."""
    here = (each for each in directory_of(job).here if each.rank != job.rank)
    return {str(each.rank): kernel.state_of(each.pid) for each in here}
