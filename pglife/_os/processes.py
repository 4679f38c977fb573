"""Processes as the kernel sees them: their parents, their starts and their ends."""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from pglife._errors import signal_name

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent dies, for as long as this thread lives."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def facts_of(pid: int) -> list[bytes]:
    """The fields of its ``stat``, from its state on. Empty if it is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []


def start_of(pid: int) -> str | None:
    """When the process began, in the kernel's units. None if it is gone."""
    if facts := facts_of(pid):
        return None if facts[0] == b"Z" else facts[19].decode()
    return "" if is_unreaped(pid) else None


def is_unreaped(pid: int) -> bool:
    """It runs, or its parent has yet to take its status. This needs no ``/proc``."""
    with contextlib.suppress(OSError):
        os.kill(pid, 0)
        return True
    return False


def parent_of(pid: int) -> int:
    """0 if it has none, or is gone."""
    return int(facts[1]) if (facts := facts_of(pid)) else 0


def status_of(pid: int) -> int | None:
    """As ``wait`` would give it. None once its parent has taken that."""
    return int(facts[49]) if len(facts := facts_of(pid)) > 49 else None


def ancestors(pid: int) -> Iterator[int]:
    while pid := parent_of(pid):
        yield pid


def describe_exit(code: int) -> str:
    """From a ``subprocess`` return code."""
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by {signal_name(-code)}"
