"""Where rank 0 posts its address when the others cannot know it beforehand.

A posting is a file, or a key in the user's own store. On one host it also has a *beacon*, because
ranks in containers may each have a ``/tmp`` of their own, and so cannot see each other's files.
They do share Linux's abstract Unix sockets, which belong to the network namespace. A beacon is such
a socket with the address in its name. The kernel lists the names, so nothing has to answer there.
"""

import contextlib
import hashlib
import json
import os
import socket
import struct
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

from pglife._core import keys
from pglife._errors import UsageError
from pglife._rendezvous import local, network
from pglife._rendezvous.addresses import is_loopback
from pglife._rendezvous.placement import Placement
from pglife._store.connection import Address
from pglife._text import shown, to_json

_CREDENTIALS = struct.Struct("iII")  # These are the pid, the user and the group.


class Posting(Protocol):
    """A place that all ranks know, and that holds one notice."""

    def post(self, notice: bytes) -> None: ...
    def read(self) -> bytes | None: ...
    def clear(self) -> None: ...


class FilePosting:
    """A posting in a file that every rank can read."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def post(self, notice: bytes) -> None:
        local.write_whole(self.path, notice)

    def read(self) -> bytes | None:
        with contextlib.suppress(OSError):
            return self.path.read_bytes()
        return None

    def clear(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()


class HostPosting(FilePosting):
    """A file in this user's folder on the host, with a beacon for ranks that see another folder."""


class StorePosting:
    """A posting in the store of an adopted group, when that is no TCPStore."""

    def __init__(self, store: Any, timeout: float) -> None:
        self._store = store
        self._timeout = timedelta(seconds=timeout)

    def post(self, notice: bytes) -> None:
        self._store.set(keys.ADDRESS, notice)

    def read(self) -> bytes | None:
        try:
            is_there = self._store.check([keys.ADDRESS])
        except RuntimeError:  # A store in Python may have no more than gloo calls.
            self._store.wait([keys.ADDRESS], self._timeout)
            is_there = True
        return self._store.get(keys.ADDRESS) if is_there else None

    def clear(self) -> None:
        """Do nothing. The next world posts over it, and deleting would race with a ``get``."""


def posting_for(placement: Placement) -> Posting | None:
    """Return where rank 0 of this job posts its address, or None if it posts none."""
    if placement.file:
        # Beside the named file, which may be the user's own or a FileStore's.
        path = Path(placement.file + ".pglife")
        if not os.access(path.parent, os.W_OK | os.X_OK):
            raise UsageError(
                f"init_method names {shown(placement.file)}, but its folder is missing or not "
                "writable. Name a file in a folder that every rank can write to."
            )
        return FilePosting(path)
    known = placement.family or (placement.job and placement.one_host)
    if placement.server != "pglife" or placement.size == 1 or not known:
        return None
    identity = to_json([network.machine_id(), placement.job, placement.family, placement.port])
    name = f"meet-{hashlib.sha256(identity).hexdigest()[:24]}"
    return HostPosting(local.private_directory() / name)


def post_address(posting: Posting, address: Address, job: str) -> Callable[[], None]:
    """Post the address, and return what takes it down unless a later job has posted over it."""
    notice = to_json(
        [network.machine_id(), socket.gethostname(), network.own_addresses(), *address, job]
    )
    posting.post(notice)
    withdraw = None
    if isinstance(posting, HostPosting):
        withdraw = _publish_beacon(posting.path.name, address)

    def clear() -> None:
        if withdraw:
            withdraw()
        with contextlib.suppress(RuntimeError):  # The user's store may have gone.
            if posting.read() == notice:
                posting.clear()

    return clear


def posted_addresses(posting: Posting) -> list[Address]:
    """Return where to try for rank 0. Another host may be unable to resolve its name."""
    # The beacon comes first, because a file may be left from a rank 0 that was killed.
    if isinstance(posting, HostPosting) and (address := _find_beacon(posting.path.name)):
        return [address]
    notice = posting.read()
    try:
        machine, name, numeric, host, port, _ = json.loads(notice or b"")
        is_elsewhere = machine != network.machine_id() and is_loopback(host)
        return [(each, port) for each in ([name, *numeric] if is_elsewhere else [host])]
    except (ValueError, TypeError):
        return []


def posted_address(posting: Posting) -> Address | None:
    return next(iter(posted_addresses(posting)), None)


def _publish_beacon(key: str, address: Address) -> Callable[[], None]:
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


def _find_beacon(key: str) -> Address | None:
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
    """Ask the kernel whether this user listens at the name, since anyone may bind any name."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        probe.connect(f"\0{name}")
        credentials = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        _, user, _ = _CREDENTIALS.unpack(credentials)
        return bool(user == os.geteuid())
    return False
