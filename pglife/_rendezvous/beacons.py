"""An address that rank 0 publishes to the processes that share its loopback interface.

Ranks in containers may each have a ``/tmp`` of their own, and so cannot see each other's files.
They do share Linux's abstract Unix sockets, which belong to the network namespace. A beacon is such
a socket with the address in its name. The kernel lists the names, so nothing has to answer there.
"""

import contextlib
import os
import socket
import struct
import time
from collections.abc import Callable
from pathlib import Path

from pglife._store.connection import Address

_CREDENTIALS = struct.Struct("iII")  # These are the pid, the user and the group.


def publish(key: str, address: Address) -> Callable[[], None]:
    """Publish the address where the system allows it, and return what withdraws it."""
    host, port = address
    beacon = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(OSError):
        beacon.bind(f"\0pglife/{key}/{time.time_ns():020}/{host}/{port}")
        beacon.listen(socket.SOMAXCONN)
    owner = os.getpid()

    def withdraw() -> None:
        if os.getpid() == owner:
            with contextlib.suppress(OSError):
                beacon.shutdown(socket.SHUT_RDWR)  # A forked child may still hold a copy.
        beacon.close()

    return withdraw


def find(key: str) -> Address | None:
    """Return the newest address that a process of this user has published under the key."""
    names: set[str] = set()
    with contextlib.suppress(OSError):
        words = Path("/proc/net/unix").read_text(errors="replace").split()
        names = {word[1:] for word in words if word.startswith(f"@pglife/{key}/")}
    for name in sorted(names, reverse=True):
        *_, host, port = name.split("/")
        if port.isdecimal() and _is_this_users(name):
            return host, int(port)
    return None


def _is_this_users(name: str) -> bool:
    """Anyone may bind any name, so ask the kernel who listens there."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        probe.connect(f"\0{name}")
        credentials = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        _, user, _ = _CREDENTIALS.unpack(credentials)
        return bool(user == os.geteuid())
    return False
