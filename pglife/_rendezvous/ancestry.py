"""Finds out what has started this process, beyond what its environment variables say."""

import multiprocessing
import os
import socket
import struct

from pglife._rendezvous import pals
from pglife._rendezvous.placement import Ancestry
from pglife._torch.frames import spawn_index


def this_process() -> Ancestry:
    """Return what this process can find out about its own start."""
    parent = multiprocessing.parent_process()
    return Ancestry(
        parent=parent.pid if parent else None,
        spawn_index=spawn_index(),
        hydra_proxy=_hydra_proxy(),
        pals_application=pals.read(os.environ),
    )


def _hydra_proxy() -> int:
    """Return the pid at the other end of hydra's socket.

    That is the parent, unless a script stands between them. Without the socket, it is taken to be.
    """
    try:
        with socket.fromfd(int(os.environ["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as sock:
            credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return int(struct.unpack("3i", credentials)[0])
    except (KeyError, ValueError, OSError, AttributeError):
        return os.getppid()
