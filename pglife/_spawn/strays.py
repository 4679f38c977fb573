"""The processes that ranks have started. One whose parent has died is known by a variable."""

import contextlib
import os
import signal
import time
from collections.abc import Collection
from pathlib import Path

from pglife._os.processes import parent_of, start_of
from pglife._timing import timing

_VARIABLE = "_PGLIFE_STARTED_BY"
_ROUNDS = 5  # one may start another meanwhile


def mark(job: str) -> dict[str, str]:
    """The variable for the job's ranks. It names the jobs around it too."""
    return {_VARIABLE: f"{os.environ.get(_VARIABLE, '')} {job}".strip()}


def find(job: str) -> dict[int, str | None]:
    """Each with its start: those that have the variable, and all that descend from them."""
    parents = {int(each.name): parent_of(int(each.name)) for each in Path("/proc").glob("[0-9]*")}
    found = fresh = {pid for pid in parents if _is_marked(pid, job)}
    while fresh := {pid for pid, parent in parents.items() if parent in fresh} - found:
        found |= fresh
    return {pid: start_of(pid) for pid in found}


def _is_marked(pid: int, job: str) -> bool:
    with contextlib.suppress(OSError):
        for entry in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
            if entry.startswith(f"{_VARIABLE}=".encode()):
                return job.encode() in entry
    return False


def end(job: str, known: dict[int, str | None], spared: Collection[int] = ()) -> None:
    """SIGTERM comes first, which lets multiprocessing's tracker remove what the others leave."""
    for number in (signal.SIGTERM, *[signal.SIGKILL] * _ROUNDS):
        found = _living(known) | _living(find(job))
        if not (known := {pid: start for pid, start in found.items() if pid not in spared}):
            return
        # Oldest first, or a shell would go on to its next command.
        for pid in sorted(known, key=lambda pid: (int(known[pid] or 0), pid)):
            with contextlib.suppress(OSError):
                os.kill(pid, number)
        deadline = time.monotonic() + timing.stray_exit
        while _living(known) and time.monotonic() < deadline:
            time.sleep(0.005)


def _living(found: dict[int, str | None]) -> dict[int, str | None]:
    return {pid: start for pid, start in found.items() if start and start_of(pid) == start}
