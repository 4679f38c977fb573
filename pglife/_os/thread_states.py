"""What Linux says that a thread or a process is doing."""

import contextlib
import os
import threading
import time

from pglife._os.processes import read_stat

_STATES = {"R": "computing", "S": "sleeping", "D": "in disk wait", "T": "stopped", "t": "stopped"}


def state_of(task: int) -> str:
    """Describe the state of a thread, or of a process's main thread, or return '' if unknown."""
    try:
        stat = read_stat(f"{task}/task/{task}")
    except OSError:
        return ""
    return _STATES.get(stat.state, "")


def state_of_thread(ident: int) -> str:
    """Do as ``state_of`` does, for the thread of this process that has this Python ident."""
    found = (task_of(each) for each in threading.enumerate() if each.ident == ident)
    return state_of(task) if (task := next(found, None)) else ""


def task_of(thread: threading.Thread) -> int | None:
    """Return the kernel's id of a thread.

    After ``os.fork``, Python 3.11 gives the main thread the id that it had in the parent.
    """
    return os.getpid() if thread is threading.main_thread() else thread.native_id


def cpu_time(ident: int) -> float:
    """Return the seconds of CPU that a thread has used, or 1 if unknown. It is never 0."""
    with contextlib.suppress(AttributeError, OSError):
        return time.clock_gettime(time.pthread_getcpuclockid(ident))
    return 1.0
