"""The timeline that ``PGLIFE_TRACE`` asks for, which is one Chrome-trace file for the job.

The file is whole after every write, so it survives ranks that are killed. Ranks on rank 0's host
add to it directly, under a lock. The others send their events through the store, and so do all but
rank 0 if the file system has no locks.
"""

import contextlib
import fcntl
import json
import logging
import os
import threading
import time
from typing import IO, Any

from pglife._core import keys, ops
from pglife._core.job import BRIEFLY, Job, Listener
from pglife._core.ports import StoreLost
from pglife._core.scope import Scope
from pglife._diagnostics.tally import Tally
from pglife._errors import UsageError
from pglife._text import one_line, shown
from pglife._timing import timing

logger = logging.getLogger("pglife")

_HEAD = b'{"traceEvents":[\n'
_TAIL = b"\n]}\n"
_MOST_HELD = 10_000  # With more events than this in memory, a rank flushes them.
# This process has begun these files. A later world adds to them, and does not start them anew.
_started: set[str] = set()


def checked_path(value: str) -> str:
    """Return the absolute path of the trace, or raise if it cannot or must not be written."""
    path = os.path.abspath(os.path.expanduser(value))
    if os.path.isdir(path) or not os.access(os.path.dirname(path), os.W_OK):
        problem = "is a folder, or its folder is missing or not writable"
    elif os.path.exists(path) and not _is_trace(path):
        problem = "already holds something other than a trace"
    else:
        return path
    raise UsageError(f"PGLIFE_TRACE={shown(value)} {problem}. Name a new file, such as trace.json.")


def _is_trace(path: str) -> bool:
    """Return whether the file is writable, and is empty or an earlier trace."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return os.access(path, os.W_OK) and file.read(len(_HEAD)) in (_HEAD, b"")
    return False


def _lock(file: IO[bytes]) -> bool:
    """Lock the file until it is closed. Return False if its file system has no locks."""
    try:
        fcntl.lockf(file, fcntl.LOCK_EX)
    except OSError:
        return False
    return True


class Timeline(Listener):
    """One rank's events, which it holds in memory until it flushes them.

    Rank 0 creates the file here. No rank can flush before that, since the world's entry comes
    between.
    """

    def __init__(self, job: Job, path: str) -> None:
        self._job = job
        self._path = os.path.abspath(os.path.expanduser(path))
        self._events: list[dict[str, Any]] = []
        self._epoch = time.time() - time.monotonic()
        self._writing = threading.RLock()  # The file's lock keeps out only other processes.
        self._key = keys.trace(job.key)
        self._is_on_first_host = job.members[job.rank].machine == job.members[0].machine
        is_new = self._path not in _started
        _started.add(self._path)
        if job.rank == 0 and is_new:
            name = {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "pglife"}}
            with open(self._path, "wb") as file:
                file.write(_HEAD + json.dumps(name).encode() + _TAIL)
        self._add("M", "thread_name", args={"name": f"rank {job.rank}"})
        self._add("M", "thread_sort_index", args={"sort_index": job.rank})

    def span(self, category: str, name: str, began: float, ended: float, **details: object) -> None:
        """Add an event that lasted from ``began`` to ``ended``, on the monotonic clock."""
        start = self._micros(began)
        end = self._micros(ended)
        self._add("X", name, cat=category, ts=start, dur=end - start, args=details)

    def mark(self, category: str, name: str, **details: object) -> None:
        """Add an event for this instant."""
        self._add("i", name, cat=category, ts=self._micros(time.monotonic()), s="t", args=details)

    def flush(self) -> None:
        """Write the events to the file, or from another host to the store."""
        events, self._events = self._events, []
        data = b"".join(b",\n" + json.dumps(event).encode() for event in events)
        if self._is_on_first_host and self._write(data):
            return
        starts = range(0, len(data), ops.MAX_VALUE)
        requests = (ops.append(self._key, data[at : at + ops.MAX_VALUE]) for at in starts)
        with contextlib.suppress(StoreLost):
            self._job.store.call(*requests, within=BRIEFLY)

    def collect(self) -> None:
        """Add what other hosts have sent to the file. Rank 0 calls this once the rest have left."""
        with contextlib.suppress(StoreLost):
            requests = ops.peek(self._key), ops.delete(self._key)
            self._write(self._job.store.call(*requests, within=5 * BRIEFLY)[0] or b"")

    def _write(self, data: bytes) -> bool:
        """Insert events before the file's closing brackets. Return False if rank 0 has to."""
        try:
            with self._writing, open(self._path, "r+b") as file:
                if not _lock(file) and self._job.rank != 0:
                    return False
                file.seek(-len(_TAIL), os.SEEK_END)
                file.write(data + _TAIL)
        except OSError as error:
            logger.warning("pglife: cannot write the trace to %s: %s", shown(self._path), error)
        return True

    def waited(self, doing: str, began: float, ended: float) -> None:
        """Add a wait of this rank, unless it was very short."""
        if ended - began >= timing.shortest_traced_wait:
            self.span("wait", f"wait: {doing}", began, ended)
        if len(self._events) > _MOST_HELD:
            self.flush()

    def ended(self, scope: Scope) -> None:
        """Add a scope that has ended, with its failure if it had one, and flush."""
        plan = scope.plan
        failure = scope.failure
        if failure:
            name = type(failure.error()).__name__
            self.mark("failure", name, cause=failure.headline, ranks=failure.ranks)
        self.span(
            "stage",
            plan.name,
            scope.began,
            time.monotonic(),
            attempt=plan.attempt,
            member=bool(plan.members),
            part=plan.part_name and one_line(plan.part_name),
            failed=failure is not None,
        )
        self.flush()

    def counted(self, scope: Scope, tally: Tally) -> None:
        """Add a map's tally, which a viewer draws as a graph."""
        counts = {"done": tally.done, "failed": tally.failed, "running": tally.running}
        self._add("C", scope.plan.name, cat="map", ts=self._micros(time.monotonic()), args=counts)

    def _micros(self, moment: float) -> int:
        """Convert a time on the monotonic clock to microseconds of wall time."""
        return round((self._epoch + moment) * 1e6)

    def _add(self, phase: str, name: str, **fields: object) -> None:
        """Hold one event. ``phase`` is the trace format's letter for its kind."""
        # Each rank is shown as a thread. Perfetto gives the thread ids 0 and 1, which is the pid,
        # other meanings.
        row = {"pid": 1, "tid": self._job.rank + 2}
        self._events.append({"ph": phase, "name": one_line(name), **row, **fields})
