"""The folder of one job's history, and the ways to write there that every storage has.

``docs/reference/formats.md`` shows the layout. Nothing is synced, since that could take seconds.
"""

import contextlib
import errno
import fcntl
import os
import re

from pglife._rendezvous import local
from pglife._storage.local import LocalLocation
from pglife._storage.location import Location

JOBS = "pglife-jobs"  # the folder that has one for each job
EVENTS = "events.jsonl"
LATEST = "latest.json"
_JOB = re.compile(r"\d{8}T\d{6}Z-[0-9a-f]+")


def private() -> Location:
    """Return the folder for the jobs that name none. Raise an ``OSError`` or a ``UsageError``."""
    return LocalLocation(str(local.private_directory()))


def jobs_in(folder: Location) -> list[Location]:
    """Return the folder of each job that has used this one, the oldest first."""
    return [
        folder / JOBS / name for name in sorted(filter(_JOB.fullmatch, (folder / JOBS).names()))
    ]


def replace(file: Location, data: bytes) -> None:
    """Write a file, in such a way that a kill leaves the earlier one wherever that is possible."""
    file.parent.make()
    if file.local is None:
        file.write(data)
        return
    try:
        local.write_whole(file.local, data, 0o666)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        file.remove()  # A mounted bucket may neither rename nor overwrite a file.
        file.write(data)


class EventFile:
    """One rank's lines in a job's events.

    All ranks append to one file. Where the storage cannot append, each rank writes one of its own,
    and does so whole each time.
    """

    def __init__(self, job: Location, rank: int, world: int) -> None:
        self._job = job
        is_first = rank == 0 and world == 1
        self._own = job / (EVENTS if is_first else f"events-{rank}-{world}.jsonl")
        self._can_append = job.local is not None
        self._written = 0

    def write(self, lines: list[bytes]) -> None:
        """Store those of this rank's lines that are new."""
        if self._written == len(lines):
            return
        if self._can_append:
            try:
                self._append(b"".join(lines[self._written :]))
            except PermissionError:
                self._can_append = False
        if not self._can_append:
            replace(self._own, b"".join(lines))
        self._written = len(lines)

    def _append(self, data: bytes) -> None:
        flags = os.O_WRONLY | os.O_APPEND
        if not self._written:  # To make it again would fail a script that is deleting the folder.
            self._job.make()
            flags |= os.O_CREAT
        path = os.path.join(self._job.path, EVENTS)
        with open(os.open(path, flags, 0o666), "ab", buffering=0) as file:
            with contextlib.suppress(OSError):  # Only NFS needs the lock, and it may have none.
                fcntl.lockf(file, fcntl.LOCK_EX)
            file.write(data)
