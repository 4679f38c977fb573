"""Gets a warning to the console from a rank whose output torchrun hides.

With ``--local-ranks-filter``, torchrun shows only some ranks. A hidden rank hands its warning to
the first shown rank of its node, through the store. If that one cannot take it, the hidden rank
writes to torchrun's own stderr. That is only second best, since in a file which was not opened for
appending, torchrun's next output overwrites it.
"""

import contextlib
import os
import re
import time
from pathlib import Path

from pglife._core import keys, ops
from pglife._core.job import BRIEFLY, Job
from pglife._core.ports import StoreLost
from pglife._os import logs
from pglife._os.processes import ancestors
from pglife._rendezvous.directory import directory_of
from pglife._text import printable
from pglife._timing import timing

_OPTION = re.compile(rb"\0--local[-_]ranks[-_]filter[=\0]([\d, ]*)\0")


def shown_local_ranks(command: bytes, variable: str) -> set[int]:
    """Return the local ranks that torchrun shows, or none if it hides no rank.

    ``command`` is its command line as ``/proc`` has it, and ``variable`` is the option's default.
    """
    found = _OPTION.search(command)
    return {int(each) for each in re.findall(r"\d+", found[1].decode() if found else variable)}


class Console:
    """Knows whether this rank's output is hidden, and carries warnings past that."""

    def __init__(self, job: Job, launcher: str) -> None:
        self._job: Job | None = job
        self._launcher_pid = os.getppid()
        self._is_hidden = False
        self._speaker: int | None = None  # the rank that logs for the hidden ones of this node
        if launcher == "torchrun":
            self._read_filter(job)

    def _read_filter(self, job: Job) -> None:
        command = b""
        for pid in ancestors(os.getpid()):  # A shell script may stand between the two.
            with contextlib.suppress(OSError):
                command = Path(f"/proc/{pid}/cmdline").read_bytes()
            if _OPTION.search(command):
                self._launcher_pid = pid
                break
        if shown := shown_local_ranks(command, os.environ.get("PET_LOCAL_RANKS_FILTER", "")):
            me = job.members[job.rank]
            node = (each for each in directory_of(job).here if each.node == me.node)
            self._is_hidden = me.local_rank not in shown
            self._speaker = min((e.rank for e in node if e.local_rank in shown), default=None)

    def close(self) -> None:
        """Let go of the job, whose store can no longer be used."""
        self._job = None

    def show(self, message: str, *, is_dying: bool) -> None:
        """Get a message that this rank has logged to the console, if its own log does not."""
        if not self._is_hidden or (not is_dying and self._hand_over(message)):
            return
        with contextlib.suppress(OSError):
            flags = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
            if self._launcher_pid in ancestors(os.getpid()):
                with open(os.open(f"/proc/{self._launcher_pid}/fd/2", flags), "wb", 0) as stream:
                    stream.write(f"{message}\n".encode(errors="backslashreplace"))

    def _hand_over(self, message: str) -> bool:
        """Return whether the shown rank has taken the message."""
        job = self._job
        if job is None or self._speaker is None:
            return False
        key = keys.relayed_warning(job.key, self._speaker)
        mine = message.encode(errors="backslashreplace")
        deadline = time.monotonic() + timing.slow_rank_answers
        with contextlib.suppress(StoreLost):
            held, *_ = job.store.call(
                ops.claim(key, mine), *job.notify([self._speaker]), within=BRIEFLY
            )
            if held != mine:
                return False
            while time.monotonic() < deadline:
                time.sleep(timing.poll)
                if job.store.call(ops.peek(key), within=BRIEFLY) != [mine]:
                    return True
            job.store.call(ops.delete(key), within=BRIEFLY)
        return False

    def log_relayed(self) -> None:
        """Log what a hidden rank has handed over. The watcher calls this whenever it is woken."""
        job = self._job
        if job is None or job.rank != self._speaker:
            return
        key = keys.relayed_warning(job.key, job.rank)
        with contextlib.suppress(StoreLost):
            (data,) = job.store.call(ops.peek(key), within=BRIEFLY)
            if data:
                job.store.call(ops.delete(key), within=BRIEFLY)
                logs.warn_in_time(printable(data.decode(errors="replace")))
