"""Finds the child process that a thread is waiting for."""

import contextlib
import os
import threading
from collections.abc import Collection
from pathlib import Path

from pglife._os import processes, stacks, thread_states
from pglife._text import one_line

# In these methods, `self.pid` is the process that is awaited.
_WAITS = {
    "subprocess.py": ("wait", "communicate"),
    os.path.join("multiprocessing", "popen_fork.py"): ("wait",),
}
_POOL = os.path.join("multiprocessing", "pool.py")


def describe_wait(thread: int, stack: stacks.Stack, others: Collection[int] = ()) -> str:
    """Say which child the thread waits for, or return '' if it is not known to wait for one.

    The processes in ``others`` are never guessed at.
    """
    pids = _by_stack(thread, stack) or [pid for pid in _by_kernel(thread) if pid not in others]
    if not pids:
        return ""
    # Only the program's name is shown, since its arguments may hold secrets.
    facts = one_line(_read(f"{pids[0]}/comm"), 40), thread_states.state_of(pids[0])
    more = f" or {len(pids) - 1} more" if len(pids) > 1 else ""
    return f"waiting for child process {pids[0]} ({', '.join(filter(None, facts))}){more}"


def _by_stack(thread: int, stack: stacks.Stack) -> list[int]:
    """Return the processes that a call of ``subprocess`` or ``multiprocessing`` waits for."""
    for code, _ in reversed(stack):
        owners = []
        path = code.co_filename
        if any(path.endswith(os.sep + file) and code.co_name in _WAITS[file] for file in _WAITS):
            owners = [stacks.receiver(thread, code)]
        elif path.endswith(_POOL) and code.co_name in ("wait", "next"):
            pool = getattr(stacks.receiver(thread, code), "_pool", None)
            owners = [getattr(each, "_popen", None) for each in list(getattr(pool, "_pool", ()))]
        pids = [getattr(each, "pid", None) for each in owners]
        if found := [pid for pid in pids if isinstance(pid, int)]:
            return found
    return []


def _by_kernel(thread: int) -> list[int]:
    """Return the children that a call in C waits for, as ``os.system`` or a pipe's read does."""
    found = (thread_states.task_of(each) for each in threading.enumerate() if each.ident == thread)
    task = f"self/task/{next(found, 0)}"
    channel = _read(f"{task}/wchan")
    arguments = _read(f"{task}/syscall").split()[1:]
    if not (arguments and (channel == "do_wait" or "pipe" in channel)):
        return []
    first = int(arguments[0], 16)  # a pid or a descriptor
    children = processes.children_of(os.getpid())
    if channel == "do_wait":
        return [first] if first in children else children
    with contextlib.suppress(OSError):
        pipe = os.readlink(f"/proc/self/fd/{first}")
        # A pipe that all inherit, such as a full stdout, has its other end elsewhere.
        other_end = os.O_WRONLY if _mode_of("self", str(first)) == os.O_RDONLY else os.O_RDONLY
        return [pid for pid in children if _has_end(pid, pipe, other_end)]
    return []


def _has_end(pid: int, pipe: str, mode: int) -> bool:
    """Return whether the process has this pipe open in this mode."""
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            if os.readlink(f"/proc/{pid}/fd/{name}") == pipe and _mode_of(pid, name) == mode:
                return True
    return False


def _mode_of(process: int | str, descriptor: str) -> int:
    """Return whether a descriptor is open for reading or for writing, as a flag of ``open``."""
    flags = _read(f"{process}/fdinfo/{descriptor}").partition("flags:")[2].split()
    return int(flags[0], 8) & os.O_ACCMODE if flags else -1


def _read(entry: str) -> str:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{entry}").read_text(errors="replace").strip()
    return ""
