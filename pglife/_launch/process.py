"""What this process can learn about its parent, and how it dies with its launcher."""

import ctypes
import multiprocessing
import os
import signal
import socket
import struct
import sys

from pglife._launch.placement import Process
from pglife._torch.frames import spawn_index

_PR_SET_PDEATHSIG = 1


def this_process() -> Process:
    parent = multiprocessing.parent_process()
    return Process(
        parent=parent.pid if parent else None, spawn_index=spawn_index(), hydra_proxy=_hydra_proxy()
    )


def _hydra_proxy() -> int:
    """The pid at the other end of hydra's socket: the parent, unless a script stands between."""
    try:
        with socket.fromfd(int(os.environ["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as sock:
            credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return int(struct.unpack("3i", credentials)[0])
    except (KeyError, ValueError, OSError, AttributeError):
        return os.getppid()


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent dies, for as long as this thread lives."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def describe_exit(code: int) -> str:
    """From a ``subprocess`` return code."""
    if code >= 0:
        return f"exited with code {code}"
    names = {int(each): each.name for each in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"
