"""What Linux says that a thread or a process is doing."""

import contextlib
import os
import threading
import time
from pathlib import Path

_STATES = {"R": "computing", "S": "sleeping", "D": "in disk wait", "T": "stopped", "t": "stopped"}


def state_of(task: int) -> str:
    """Of a thread, or of a process's main thread. Empty if that cannot be read."""
    try:
        letter = Path(f"/proc/{task}/task/{task}/stat").read_bytes().rpartition(b")")[2].split()[0]
    except (OSError, IndexError):
        return ""
    return _STATES.get(letter.decode(), "")


def state_of_thread(ident: int) -> str:
    found = (task_of(each) for each in threading.enumerate() if each.ident == ident)
    return state_of(task) if (task := next(found, None)) else ""


def task_of(thread: threading.Thread) -> int | None:
    """After ``os.fork``, Python 3.11 gives the main thread the id that it had in the parent."""
    return os.getpid() if thread is threading.main_thread() else thread.native_id


def cpu_time(ident: int) -> float:
    """Never 0."""
    with contextlib.suppress(AttributeError, OSError):
        return time.clock_gettime(time.pthread_getcpuclockid(ident))
    return 1.0
