"""Processes as the kernel sees them: their parents, their starts and their ends."""

import contextlib
import ctypes
import hashlib
import os
import signal
import socket
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from pglife._errors import signal_name

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent dies, for as long as this thread lives."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


class Stat(NamedTuple):
    """The fields that pglife uses of ``/proc/PID/stat``."""

    state: str  # a letter, such as R for running or Z for a zombie
    parent: int
    cpu_ticks: int  # the CPU time that it and the children which it has reaped have used
    start_ticks: int  # clock ticks from the boot to the start of the process
    exit_status: int | None  # None on a kernel that does not list it


def read_stat(entry: int | str) -> Stat:
    """Parse ``/proc/{entry}/stat``. Raise an ``OSError`` if the process or thread is gone."""
    # The command's name comes before these fields, and may itself hold spaces and brackets.
    fields = Path(f"/proc/{entry}/stat").read_bytes().rpartition(b")")[2].split()
    if len(fields) < 20:
        raise ProcessLookupError(entry)
    return Stat(
        state=fields[0].decode(),
        parent=int(fields[1]),
        cpu_ticks=sum(map(int, fields[11:15])),
        start_ticks=int(fields[19]),
        exit_status=int(fields[49]) if len(fields) > 49 else None,
    )


def start_of(pid: int) -> str | None:
    """Return when the process began, in the kernel's units, or None if it has ended.

    Without ``/proc``, the result is '' for any process that has not been reaped.
    """
    try:
        stat = read_stat(pid)
    except OSError:
        return "" if is_unreaped(pid) else None
    return None if stat.state == "Z" else str(stat.start_ticks)


def system_id() -> str:
    """Return a digest that is equal in two processes only if they can see each other's pids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        text = f"{boot} {os.stat('/proc/self/ns/pid').st_ino} {os.getuid()}"
    except OSError:
        text = socket.gethostname()
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def is_unreaped(pid: int) -> bool:
    """Return whether the process runs or is a zombie. This needs no ``/proc``."""
    with contextlib.suppress(OSError):
        os.kill(pid, 0)
        return True
    return False


def parent_of(pid: int) -> int:
    """Return the pid of the process's parent, or 0 if it has none or is gone."""
    try:
        return read_stat(pid).parent
    except OSError:
        return 0


def status_of(pid: int) -> int | None:
    """Return the status that ``wait`` would give, or None once the process has been reaped."""
    try:
        return read_stat(pid).exit_status
    except OSError:
        return None


def ancestors(pid: int) -> Iterator[int]:
    """Yield the pid of the process's parent, then that of its grandparent, and so on."""
    while pid := parent_of(pid):
        yield pid


def children_of(pid: int) -> list[int]:
    """Return the pids of the process's children, as far as ``/proc`` shows them."""
    found: list[int] = []
    with contextlib.suppress(OSError):
        if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):  # A kernel may lack it.
            everyone = map(int, filter(str.isdigit, os.listdir("/proc")))
            return [each for each in everyone if parent_of(each) == pid]
        for task in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):  # The thread has ended.
                found += map(int, Path(f"/proc/{pid}/task/{task}/children").read_bytes().split())
    return found


def descendants(pid: int, without: Collection[int] = ()) -> list[int]:
    """Return the process's children, theirs and so on, but nothing at or below ``without``."""
    found = [pid]
    for each in found:
        found += [child for child in children_of(each) if not (child in without or child in found)]
    return found[1:]


def describe_exit(code: int) -> str:
    """Say how a process ended, given its ``subprocess`` return code."""
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by {signal_name(-code)}"


def usable_cores() -> int:
    """Return how many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
