"""What a rank leaves for the others on its host to read, in case that it dies.

Each rank has a file in the user's private folder, which is on a local disk. Its first line is JSON
that says where the rank was last seen. What follows is faulthandler's dump of a crash.
"""

import contextlib
import json
import os
import re
import signal
from typing import Any

import attrs

from pglife._diagnostics import places
from pglife._diagnostics.failure import CRASHED, OUT_OF_MEMORY
from pglife._history.crash_dumps import CrashDumps
from pglife._os import memory_kills, processes
from pglife._storage.location import Location
from pglife._text import one_line, to_json

_HEADER = 2048  # bytes for the first line
_NAME = re.compile(r"rank-(\d+)\.last")
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


@attrs.frozen(kw_only=True)
class LastWords:
    """The content of one rank's file."""

    rank: int
    pid: int
    started: str  # With the pid, this tells the process from a later one with its number.
    memory_counter: str  # the file in which its cgroup counts kills for lack of memory
    memory_kills: int | None  # that count, as the rank's world opened
    seen: str = ""  # the line of the user's code at which it was last seen
    dump: str = ""

    @property
    def is_alive(self) -> bool:
        return processes.start_of(self.pid) == self.started

    @property
    def crash(self) -> str:
        """Say how and where the rank has crashed, if it has left a dump."""
        how = re.match(r"Fatal Python error: (.*)", self.dump)
        if not how:
            return ""
        threads = self.dump.split("\n\n")
        # A thread of a C++ library has no Python stack. The main thread's is the last.
        current = [each for each in threads if each.startswith("Current thread")]
        with_frames = [each for each in threads if _FRAME.search(each)]
        frames = _FRAME.findall("".join(current)) or _FRAME.findall("".join(with_frames[-1:]))
        place = "  ".join(places.place_among((path, int(line)) for path, line, _ in frames))
        where = "at" if current else "on a thread of a library, while its main thread was at"
        return f"{CRASHED} ({one_line(how[1])})" + (f" {where} {place}" if place.strip() else ".")

    def evidence(self, killer: int) -> str:
        """Return the lines for the report of the rank's loss. ``killer`` is a signal, or 0."""
        if self.dump:
            return self.crash
        lines = [f"It was last seen at {one_line(self.seen, 400)}"] if self.seen else []
        count = memory_kills.count_in(self.memory_counter)
        if count is not None and self.memory_kills is not None:
            if count > self.memory_kills and killer in (0, signal.SIGKILL):
                lines.append(OUT_OF_MEMORY)
            elif killer == signal.SIGKILL:
                lines.append("Its cgroup has counted no out-of-memory kill.")
        return "\n".join(lines)


def read(job: Location, rank: int) -> LastWords | None:
    """Return what a rank has left in its job's private folder, if anything."""
    try:
        data = (job / f"rank-{rank}.last").read()
        fields: dict[str, Any] = json.loads(data[:_HEADER])
        return attrs.evolve(LastWords(**fields), dump=data[_HEADER:].decode(errors="replace"))
    except (OSError, ValueError, TypeError):
        return None


def all_in(job: Location) -> list[LastWords]:
    """Return the files of a job's ranks on this host that are live, or that have died."""
    ranks = sorted(int(each[1]) for each in map(_NAME.fullmatch, job.names()) if each)
    return [each for rank in ranks if (each := read(job, rank))]


class OwnLastWords:
    """This rank's file, from its construction until ``close``. That may raise an ``OSError``."""

    def __init__(self, job: Location, rank: int) -> None:
        counter = memory_kills.own_counter()
        self._words = LastWords(
            rank=rank,
            pid=os.getpid(),
            started=processes.start_of(os.getpid()) or "",
            memory_counter=counter,
            memory_kills=memory_kills.count_in(counter),
        )
        self._path = job / f"rank-{rank}.last"
        job.make()
        with contextlib.ExitStack() as on_error:
            self._file = on_error.enter_context(open(self._path.path, "wb", buffering=0))
            self._file.write(self._header())
            self._dumps = CrashDumps(self._file)
            on_error.pop_all()

    def _header(self) -> bytes:
        return to_json(self._words)[: _HEADER - 1].ljust(_HEADER - 1) + b"\n"

    def note(self, seen: str) -> None:
        """Note the line that the rank is at."""
        if seen and seen != self._words.seen:
            self._words = attrs.evolve(self._words, seen=seen)
            with contextlib.suppress(OSError, ValueError):
                os.pwrite(self._file.fileno(), self._header(), 0)

    def close(self) -> None:
        """Delete the file. A forked child only lets go of it."""
        if self._dumps.close():
            self._file.close()
        if self._words.pid == os.getpid():
            with contextlib.suppress(OSError):
                self._path.remove()
