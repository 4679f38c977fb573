"""The lock that lets only one live job use a ``resume`` folder.

The kernel holds the lock, so a job that is killed leaves none. These are POSIX record locks, which
network file systems honour and forked workers do not inherit.
"""

import contextlib
import errno
import fcntl
import logging
import os
import socket
import tempfile
from pathlib import Path

import tenacity

from pglife._errors import ResumeError
from pglife._resume.records import shown_path
from pglife._text import one_line
from pglife._timing import timing

logger = logging.getLogger("pglife")

# These bytes of the file `lock` are locked.
_TURN = 0  # A rank locks this for a moment, while it checks or writes the owner.
_CLAIM = 1  # This stays locked for as long as a job uses the folder.
_MOST = 64  # Only so many folders stay locked, so that one for each trial leaves descriptors free.
_UNSUPPORTED = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP

_retried_briefly = tenacity.retry(
    retry=tenacity.retry_if_exception_type(ResumeError),
    stop=lambda state: (state.seconds_since_start or 0) >= timing.folder_lock,
    wait=tenacity.wait_exponential(0.01, max=0.2),
    reraise=True,
)


class Locks:
    """The folders that this process has locked for its job."""

    def __init__(self, job: str) -> None:
        self._job = job
        self._held: dict[Path, int] = {}

    def hold(self, folder: Path) -> None:
        """Make the folder, and claim it for this job. Several of its ranks may do so."""
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = self._held.pop(folder, None)
        if descriptor and not os.fstat(descriptor).st_nlink:
            os.close(descriptor)  # The user has deleted the folder.
            descriptor = None
        self._held[folder] = descriptor or self._claim(folder)
        if len(self._held) > _MOST:
            os.close(self._held.pop(next(iter(self._held))))

    @_retried_briefly
    def _claim(self, folder: Path) -> int:
        """Lock the folder, and return the lock's descriptor. Raise if another job has it."""
        descriptor = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor)
            has_turn = _lock(descriptor, _TURN, fcntl.LOCK_EX)
            if has_turn and _lock(descriptor, _CLAIM, fcntl.LOCK_EX):
                self._write_owner(folder)
            elif has_turn is None:
                message = "pglife: %s has no file locks, so a second job there would go unnoticed."
                logger.warning(message, shown_path(folder))
                self._write_owner(folder)
            elif not has_turn or _owner(folder)[0] != self._job:
                raise ResumeError(
                    f"another job is using {shown_path(folder)} ({one_line(_owner(folder)[1])}). "
                    "Wait for it to end, or give this one a folder of its own. If that host has "
                    "gone down, delete the file 'lock' in the folder.",
                    path=str(folder),
                )
            _lock(descriptor, _CLAIM, fcntl.LOCK_SH)
            _lock(descriptor, _TURN, fcntl.LOCK_UN)
            stack.pop_all()
        return descriptor

    def _write_owner(self, folder: Path) -> None:
        """Write the file ``owner``, in place, so that a full disk does not lock a job out."""
        text = f"{self._job} {socket.gethostname()}, pid {os.getpid()}".ljust(199) + "\n"
        with open(os.open(folder / "owner", os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(text.encode())

    @_retried_briefly
    def require_shared(self, folder: Path, who: str) -> None:
        """Raise unless this rank sees the job's folder and can write to it.

        This runs on each member, once the first has claimed the folder.
        """
        if _owner(folder)[0] != self._job:
            raise ResumeError(
                f"{who} cannot see the stage's folder: {shown_path(folder)} there is not the one "
                "that its first member uses. Give `resume` a folder that every rank has mounted.",
                path=str(folder),
            )
        tempfile.TemporaryFile(dir=folder).close()

    def close(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1])


def _lock(descriptor: int, byte: int, how: int) -> bool | None:
    """Lock or unlock a byte without waiting. Return whether that worked, or None without locks."""
    try:
        fcntl.lockf(descriptor, how if how == fcntl.LOCK_UN else how | fcntl.LOCK_NB, 1, byte)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return None
    return True


def _owner(folder: Path) -> tuple[str, str]:
    """Return the key of the job that has claimed the folder, and where that job runs."""
    try:
        job, _, who = (folder / "owner").read_text(errors="replace").partition(" ")
    except FileNotFoundError:
        return "", "unknown"
    return job, who.strip()
