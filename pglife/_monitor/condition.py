"""Says what a rank that waits for no other is doing instead, for the warning of a stall."""

import time

from pglife._core.job import Job
from pglife._monitor.glance import Glance
from pglife._os import children, stacks, thread_states
from pglife._rendezvous.directory import directory_of
from pglife._timing import timing
from pglife._torch.loaders import loading


def of(job: Job, glance: Glance) -> str:
    """Describe the user's thread in a few words. This may sleep briefly, to measure its CPU."""
    fetching = next((code for code, _ in glance.stack if loading.is_fetching(code)), None)
    found = loading.awaited_worker(stacks.receiver(glance.thread, fetching)) if fetching else None
    if found:
        number, worker = found
        facts = f"pid {worker.pid}", thread_states.state_of(worker.pid), loading.line_of(worker)
        return f"waiting for DataLoader worker {number} ({', '.join(filter(None, facts))})"
    if child := children.describe_wait(glance.thread, glance.stack, pids_of_neighbours(job)):
        return child
    if glance.has_queues and glance.is_at_a_sync:
        return "waiting for its device"
    # A thread that runs Python is asleep just now, since this one has the GIL.
    before = thread_states.cpu_time(glance.thread)
    time.sleep(timing.cpu_sample)
    state = thread_states.state_of_thread(glance.thread)
    used = thread_states.cpu_time(glance.thread) - before
    return "computing" if used > timing.cpu_sample / 10 else state


def pids_of_neighbours(job: Job) -> set[int]:
    """Return the pids of the other ranks on this host, which may be this one's children."""
    return {each.pid for each in directory_of(job).here if each.rank != job.rank}


def of_neighbours(job: Job) -> dict[str, str]:
    """Return the kernel's state of each other rank on this host, in case it cannot answer."""
    here = (each for each in directory_of(job).here if each.rank != job.rank)
    return {str(each.rank): thread_states.state_of(each.pid) for each in here}
