"""What Linux says that a thread or a process is doing."""

import threading
import time
from pathlib import Path

from pglife._diagnostics.handlers import Ignoring, raise_if_a_handlers

_STATES = {"R": "computing", "S": "sleeping", "D": "in disk wait", "T": "stopped", "t": "stopped"}


def state_of(task: int) -> str:
    """Of a thread, or of a process's main thread. Empty if that cannot be read."""
    try:
        letter = Path(f"/proc/{task}/task/{task}/stat").read_bytes().rpartition(b")")[2].split()[0]
    except (OSError, IndexError) as error:
        raise_if_a_handlers(error)
        return ""
    return _STATES.get(letter.decode(), "")


def state_of_thread(ident: int) -> str:
    found = (each.native_id for each in threading.enumerate() if each.ident == ident)
    return state_of(task) if (task := next(found, None)) else ""


def cpu_time(ident: int) -> float:
    """Never 0."""
    with Ignoring(AttributeError, OSError):
        return time.clock_gettime(time.pthread_getcpuclockid(ident))
    return 1.0
