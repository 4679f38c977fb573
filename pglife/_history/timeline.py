"""``PGLIFE_TRACE``: one Chrome-trace file for the job.

The file is whole after every write, so it survives ranks that are killed. Ranks on rank 0's host
add to it directly, and the others send their events through the store.
"""

import contextlib
import fcntl
import json
import logging
import os
import threading
import time
from typing import Any

from pglife._core import keys, ops
from pglife._core.job import BRIEFLY, Job, Listener
from pglife._core.ports import StoreLost
from pglife._core.scope import Scope
from pglife._diagnostics.tally import Tally
from pglife._errors import UsageError
from pglife._text import one_line, shown
from pglife._timing import timing

logger = logging.getLogger("pglife")

_HEAD, _TAIL = b'{"traceEvents":[\n', b"\n]}\n"
_MOST_HELD = 10_000  # events
_started: set[str] = set()  # a later world of this process adds to the file


def checked_path(value: str) -> str:
    path = os.path.abspath(os.path.expanduser(value))
    if os.path.isdir(path) or not os.access(os.path.dirname(path), os.W_OK):
        problem = "is a folder, or its folder is missing or not writable"
    elif os.path.exists(path) and not _is_trace(path):
        problem = "already holds something other than a trace"
    else:
        return path
    raise UsageError(f"PGLIFE_TRACE={shown(value)} {problem}. Name a new file, such as trace.json.")


def _is_trace(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return os.access(path, os.W_OK) and file.read(len(_HEAD)) in (_HEAD, b"")
    return False


class Timeline(Listener):
    """Made on rank 0 before any rank can flush, since the world's entry comes between."""

    def __init__(self, job: Job, path: str) -> None:
        self._job, self._path = job, os.path.abspath(os.path.expanduser(path))
        self._events: list[dict[str, Any]] = []
        self._epoch = time.time() - time.monotonic()
        self._writing = threading.RLock()  # a file's lock keeps out only other processes
        self._key = keys.trace(job.key)
        self._local = job.members[job.rank].machine == job.members[0].machine
        is_new = self._path not in _started
        _started.add(self._path)
        if job.rank == 0 and is_new:
            name = {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "pglife"}}
            with open(self._path, "wb") as file:
                file.write(_HEAD + json.dumps(name).encode() + _TAIL)
        self._add("M", "thread_name", args={"name": f"rank {job.rank}"})
        self._add("M", "thread_sort_index", args={"sort_index": job.rank})

    def span(self, category: str, name: str, began: float, ended: float, **details: object) -> None:
        start, end = self._micros(began), self._micros(ended)
        self._add("X", name, cat=category, ts=start, dur=end - start, args=details)

    def mark(self, category: str, name: str, **details: object) -> None:
        self._add("i", name, cat=category, ts=self._micros(time.monotonic()), s="t", args=details)

    def flush(self) -> None:
        events, self._events = self._events, []
        data = b"".join(b",\n" + json.dumps(event).encode() for event in events)
        with contextlib.suppress(StoreLost):
            if not self._local:
                chunks = range(0, len(data), ops.MAX_VALUE)
                requests = (ops.append(self._key, data[at : at + ops.MAX_VALUE]) for at in chunks)
                self._job.store.call(*requests, within=BRIEFLY)
        if self._local:
            self._write(data)

    def collect(self) -> None:
        """On rank 0, once the others have left: add what other hosts sent."""
        with contextlib.suppress(StoreLost):
            requests = ops.peek(self._key), ops.delete(self._key)
            self._write(self._job.store.call(*requests, within=5 * BRIEFLY)[0] or b"")

    def _write(self, data: bytes) -> None:
        try:
            with self._writing, open(self._path, "r+b") as file:
                fcntl.lockf(file, fcntl.LOCK_EX)
                file.seek(-len(_TAIL), os.SEEK_END)
                file.write(data + _TAIL)
        except OSError as error:
            logger.warning("pglife: cannot write the trace to %s: %s", shown(self._path), error)

    def waited(self, doing: str, began: float, ended: float) -> None:
        if ended - began >= timing.shortest_traced_wait:
            self.span("wait", f"wait: {doing}", began, ended)
        if len(self._events) > _MOST_HELD:
            self.flush()

    def ended(self, scope: Scope) -> None:
        plan, failure = scope.plan, scope.failure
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
        counts = {"done": tally.done, "failed": tally.failed, "running": tally.running}
        self._add("C", scope.plan.name, cat="map", ts=self._micros(time.monotonic()), args=counts)

    def _micros(self, moment: float) -> int:
        return round((self._epoch + moment) * 1e6)

    def _add(self, phase: str, name: str, **fields: object) -> None:
        row = {"pid": 1, "tid": self._job.rank + 2}  # Perfetto gives 0 and the pid other meanings
        self._events.append({"ph": phase, "name": one_line(name), **row, **fields})
