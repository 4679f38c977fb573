"""What a test must leave as it found it."""

import contextlib
import os
import sys
import threading
import time
from pathlib import Path

from pglife._os import threads

# Set by pytest, and by torch's compiler when it is first imported.
_NOT_OURS = ("PYTEST_CURRENT_TEST", "TORCHINDUCTOR_CACHE_DIR")


def sockets():
    found = set()
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            found.add(os.readlink(path))
    return {name for name in found if name.startswith("socket:")} - _sockets_of_cuda()


def _sockets_of_cuda():
    """CUDA's driver listens on one from a process's first use of a GPU until its end."""
    if not os.path.exists("/dev/nvidiactl"):
        return set()
    rows = map(str.split, Path("/proc/net/unix").read_text().splitlines())
    return {f"socket:[{row[6]}]" for row in rows if row[-1].startswith("@cuda-uvmfd-")}


def children(pid="self"):
    found = set()
    for task in os.listdir(f"/proc/{pid}/task"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # the thread has ended
            found.update(map(int, Path(f"/proc/{pid}/task/{task}/children").read_text().split()))
    return found


def state_of(entry):
    """The kernel's letter for a process or thread in /proc, or "gone"."""
    try:
        return Path(f"/proc/{entry}/stat").read_bytes().rpartition(b")")[2].split()[0].decode()
    except OSError:
        return "gone"


def is_alive(pid):
    return state_of(pid) not in ("Z", "gone")


def unlisted_threads():
    return [each for each in threads.running().values() if not each.is_listed]


def _helpers_of_multiprocessing():
    """From Python 3.14, any lock or worker starts these, and they last as long as the process."""
    if sys.version_info < (3, 14):
        return set()
    from multiprocessing import forkserver, resource_tracker

    return {resource_tracker._resource_tracker._pid, forkserver._forkserver._forkserver_pid}


def census():
    return {
        "threads": {*threading.enumerate(), *unlisted_threads()},
        "sockets": sockets(),
        "processes": children() - _helpers_of_multiprocessing(),
        "variables": {item for item in os.environ.items() if item[0] not in _NOT_OURS},
    }


def require_none(before, kinds=("threads", "sockets", "processes", "variables")):
    after = census()
    leaked = {kind: after[kind] - before[kind] for kind in kinds}
    if "variables" in kinds:
        leaked["variables"] = after["variables"] ^ before["variables"]
    assert not any(leaked.values()), f"leaked: {leaked}"


def await_freeing():
    for thread in threading.enumerate():
        if thread.name in ("pglife-reaper", "pglife-abort"):
            thread._started.wait(30)  # The list includes threads that cannot be joined yet.
            thread.join(30)


def resources():
    """Native threads and descriptors, once the groups that are being freed have gone."""
    await_freeing()
    others = set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}
    return 1 + sum(map(_stays, others)), len(os.listdir("/proc/self/fd"))


def _stays(task):
    """A join returns while the kernel still has the thread, which then runs until it is gone."""

    def rest():
        return (state := state_of(f"self/task/{task}")) in ("S", "gone") and state

    return until(rest, f"thread {task} to rest") == "S"


def until(condition, what, seconds=60):
    """Wait for something that must happen, and return it."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"waited {seconds} s for {what() if callable(what) else what}"
        time.sleep(min(0.005 + waited / 20, 0.04))
    return result
