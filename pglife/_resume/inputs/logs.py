"""What a finished stage has written to a log, which a skip writes again if the log lacks it.

Scripts empty their logs as they start, and people delete them. That must not cost a record, so the
record holds the text itself.
"""

import base64
import contextlib
import fcntl
import mmap
import os
import time
import zlib
from typing import BinaryIO

from pglife._resume.inputs.kinds import Input

# The `method` of a log's input is one of these, followed by the packed text.
APPENDED = "appended:"
REWRITTEN = "rewritten:"

_LONGEST = 2**24  # A record holds up to this many bytes of a log,
_LONGEST_PACKED = 2**20  # if they take no more than this many when they are compressed.
_MOST_TRIES = 1000  # The lock is tried this often, at intervals of `_PAUSE` seconds.
_PAUSE = 0.005


def packed(path: str, start: int, end: int) -> str:
    """Return this range of a log as text for a record, or an empty string if it is too long."""
    if end - start > _LONGEST:
        return ""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(start)
        data = zlib.compress(file.read(end - start))
        return base64.b64encode(data).decode() if len(data) <= _LONGEST_PACKED else ""
    return ""


def is_held(saved: Input) -> bool:
    """Return whether the input holds the text of a log."""
    return saved.method.startswith((APPENDED, REWRITTEN))


def restore(saved: Input, path: str, began: int) -> None:
    """Write what the log lacks of the saved text. The stage ``began`` at this time, in ns."""
    text = zlib.decompress(base64.b64decode(saved.method.partition(":")[2]))
    start = int(saved.bounds[0])
    if _read(path, start, len(text)) == text:
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "a+b") as file:
        _take_turn(file)
        if saved.method.startswith(REWRITTEN) and _read(path, 0, len(text)) != text:
            file.truncate(0)
        if lacking := _lacking(file, text, start, began):
            file.write(lacking)
            file.flush()
            # The file system's own clock is too coarse to show other members that this is new.
            with contextlib.suppress(OSError):
                os.utime(path, ns=(time.time_ns(), time.time_ns()))


def _read(path: str, start: int, length: int) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(start)
        return file.read(length)
    return b""


def _take_turn(file: BinaryIO) -> None:
    """Lock the log until it is closed, if that can be done soon. Members may share one log."""
    for _ in range(_MOST_TRIES):
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(_PAUSE)
            continue
        except OSError:  # The file system has no locks.
            pass
        return


def _lacking(file: BinaryIO, text: bytes, start: int, began: int) -> bytes:
    """Return the part of the text that is not in the log, where it once stood at ``start``."""
    status = os.fstat(file.fileno())
    if not status.st_size:
        return text
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as log:
        in_place = log[start : start + len(text)]
        if len(log) >= start and text.startswith(in_place):
            return text[len(in_place) :]
        if log.find(text) >= 0:  # What stands before it has another length now.
            return b""
        if status.st_mtime_ns < began:
            return text
        # A member that opened the log later has the end of this text, and may have written it.
        lines = text.splitlines(keepends=True)
        latest = log[-len(text) :].splitlines(keepends=True)
        while lines and latest and lines[-1] == latest.pop():
            lines.pop()
        return b"".join(lines)


def move_to_end(path: str) -> None:
    """Move this process's handles on the log to its end, so that they overwrite nothing."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            is_same = os.path.samestat(os.fstat(descriptor), os.stat(path))
            if is_same and fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR):
                os.lseek(descriptor, 0, os.SEEK_END)
