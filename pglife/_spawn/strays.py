"""Finding and ending the processes that ranks have started, so that none outlives a local job.

A process whose parent has died is still known by a variable that it has inherited.
"""

import contextlib
import os
import signal
import time
from collections.abc import Collection
from pathlib import Path

from pglife._os.processes import parent_of, start_of
from pglife._timing import timing

_VARIABLE = "_PGLIFE_STARTED_BY"
_KILL_ROUNDS = 5  # It can take several, since a process may start another meanwhile.

# This maps each pid to the start time of its process, which tells it from a later one of that pid.
Processes = dict[int, str | None]


def mark(job: str) -> dict[str, str]:
    """Return the variable to set for the job's ranks. It also names the jobs around this one."""
    return {_VARIABLE: f"{os.environ.get(_VARIABLE, '')} {job}".strip()}


def find(job: str) -> Processes:
    """Return the processes that have the job's variable, and all that descend from them."""
    parents = {int(each.name): parent_of(int(each.name)) for each in Path("/proc").glob("[0-9]*")}
    found: set[int] = set()
    generation = {pid for pid in parents if _is_marked(pid, job)}
    while generation:
        found |= generation
        generation = {pid for pid, parent in parents.items() if parent in generation} - found
    return {pid: start_of(pid) for pid in found}


def _is_marked(pid: int, job: str) -> bool:
    with contextlib.suppress(OSError):
        for entry in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
            if entry.startswith(f"{_VARIABLE}=".encode()):
                return job.encode() in entry
    return False


def end(job: str, known: Processes, spared: Collection[int] = ()) -> None:
    """End the job's processes and the ``known`` ones, except those that are ``spared``.

    SIGTERM comes first, which lets multiprocessing's tracker remove what the others leave.
    """
    for number in (signal.SIGTERM, *[signal.SIGKILL] * _KILL_ROUNDS):
        found = living(known) | living(find(job))
        known = {pid: start for pid, start in found.items() if pid not in spared}
        if not known:
            return
        # The oldest goes first, or a shell would go on to its next command.
        for pid in sorted(known, key=lambda pid: (int(known[pid] or 0), pid)):
            with contextlib.suppress(OSError):
                os.kill(pid, number)
        deadline = time.monotonic() + timing.stray_exit
        while living(known) and time.monotonic() < deadline:
            time.sleep(0.005)


def living(found: Processes) -> Processes:
    """Return those of the processes that still run."""
    return {pid: start for pid, start in found.items() if start and start_of(pid) == start}
