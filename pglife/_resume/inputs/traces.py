"""Signs of an edit that has kept the size and the date of data that is too large to read.

Every write moves a file's ``ctime``, which no program can set. But so does a copy or a ``chown``,
and those must cost no record. A *trace* has what tells them apart: the latest ``ctime``, and a
digest of which files these are on their disk.
"""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Sequence

MARK = "~"  # This stands between a digest and its trace.

_GET_GENERATION = 0x80087601  # This is Linux's FS_IOC_GETVERSION.


def of_file(path: str) -> str:
    """Return the trace of one file, or an empty string if it is gone."""
    with contextlib.suppress(OSError):
        status = os.stat(path)
        folder = os.stat(os.path.dirname(os.path.realpath(path)))
        # A new file may get the number of a deleted one. That changes the date of its folder.
        birth = _generation_of(path) or folder.st_mtime_ns
        # A `chown -R` shows in the folder too, even if it changes no owner.
        swept = folder.st_ctime_ns != folder.st_mtime_ns and folder.st_ctime_ns
        return _joined(status.st_ctime_ns, [_identity_of(status), birth, swept])
    return ""


def is_file_edited(trace: str, path: str) -> bool:
    """Return whether this is still the file that had the trace, and it has been written to."""
    then, _, identity = trace.partition(":")
    now, _, identity_now = of_file(path).partition(":")
    return identity == identity_now and then != now


def of_group(statuses: Sequence[os.stat_result]) -> str:
    """Return the trace of many files."""
    latest = max((each.st_ctime_ns for each in statuses), default=0)
    return _joined(latest, list(map(_identity_of, statuses)))


def is_group_edited(trace: str, statuses: Sequence[os.stat_result]) -> bool:
    """Return whether these are still the files that had the trace, and some have been written to.

    What has happened to all of them was a copy or a ``chown``.
    """
    latest, _, identity = trace.partition(":")
    if identity != of_group(statuses).partition(":")[2]:
        return False
    return 0 < sum(each.st_ctime_ns > int(latest) for each in statuses) < len(statuses)


def _identity_of(status: os.stat_result) -> tuple[int, ...]:
    """Return the file's number, and the attributes whose change moves its ``ctime`` too."""
    return status.st_ino, status.st_mode, status.st_uid, status.st_gid, status.st_nlink


def _generation_of(path: str) -> int:
    """Return what tells a file from an earlier one with its number, or 0 if the disk has none."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return int.from_bytes(fcntl.ioctl(file, _GET_GENERATION, bytes(8)), "little")
    return 0


def _joined(changed: int, identity: object) -> str:
    return f"{changed}:{hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]}"
