"""Where rank 0 posts its address when the others cannot know it beforehand."""

import contextlib
import hashlib
import json
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

from pglife._core import keys
from pglife._errors import UsageError
from pglife._rendezvous import beacons, local, network
from pglife._rendezvous.placement import Placement, is_loopback
from pglife._store.connection import Address
from pglife._text import shown, to_json


class Posting(Protocol):
    def post(self, notice: bytes) -> None: ...
    def read(self) -> bytes | None: ...
    def clear(self) -> None: ...


class FilePosting:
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
    """The store of an adopted group, when that is no TCPStore."""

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
        """The next world posts over it, and deleting would race with a reader's ``get``."""


def posting_for(placement: Placement) -> Posting | None:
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
    """Gives what takes it down, unless a later job has posted over it."""
    posting.post(
        notice := to_json(
            [network.machine_id(), socket.gethostname(), network.own_addresses(), *address, job]
        )
    )
    withdraw = None
    if isinstance(posting, HostPosting):
        withdraw = beacons.publish(posting.path.name, address)

    def clear() -> None:
        if withdraw:
            withdraw()
        with contextlib.suppress(RuntimeError):  # the user's store may have gone
            if posting.read() == notice:
                posting.clear()

    return clear


def posted_addresses(posting: Posting) -> list[Address]:
    """Return where to try for rank 0. Another host may be unable to resolve its name."""
    # The beacon comes first, because a file may be left from a rank 0 that was killed.
    if isinstance(posting, HostPosting) and (address := beacons.find(posting.path.name)):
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
