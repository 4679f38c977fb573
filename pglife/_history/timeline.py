"""The timeline that ``PGLIFE_TRACE`` asks for, which is one Chrome-trace file for the job.

The file is whole after every write, so it survives ranks that are killed. Ranks on rank 0's host
add to it directly, under a lock. The others send their events through the store, and so do all but
rank 0 if the file system has no locks.

A signal may kill a rank without warning. So a thread writes the events as they come, and with them
the stages and the wait that have not ended. Each of those has a slot in the file, which is
rewritten as it goes on and blanked once it ends.
"""

import contextlib
import fcntl
import json
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import IO, Any

from pglife._core import keys, ops
from pglife._core.job import BRIEFLY, Job, Listener
from pglife._core.ports import StoreLost
from pglife._core.scope import Phase, Scope
from pglife._diagnostics.tally import Tally
from pglife._errors import UsageError
from pglife._monitor import activity
from pglife._monitor.glance import Glance
from pglife._os.threads import Thread
from pglife._text import one_line, shown
from pglife._timing import timing

logger = logging.getLogger("pglife")

_HEAD = b'{"traceEvents":[\n'
_TAIL = b"\n]}\n"
_MOST_HELD = 10_000  # With more events than this in memory, a rank flushes them.
_SPARE = 16  # A slot has so many bytes for its event's duration to grow into.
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


def _encode(event: dict[str, Any]) -> bytes:
    """Return an event as it stands in the file. A lone surrogate becomes an escape of JSON's."""
    return b",\n" + json.dumps(event, ensure_ascii=False).encode(errors="backslashreplace")


def _details_of(scope: Scope) -> dict[str, object]:
    plan = scope.plan
    return {
        "attempt": plan.attempt,
        "member": bool(plan.members),
        "part": plan.part_name and one_line(plan.part_name),
        "failed": scope.failure is not None,
    }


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
        self._slots: dict[object, tuple[int, int]] = {}  # the offset and size of each open span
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
        self._events.append(self._span(category, name, began, ended, details))

    def _span(
        self, category: str, name: str, began: float, ended: float, details: dict[str, object]
    ) -> dict[str, Any]:
        start = self._micros(began)
        end = self._micros(ended)
        return self._event("X", name, cat=category, ts=start, dur=end - start, args=details)

    def keep_current(self, look: Callable[[], Glance]) -> Callable[[], None]:
        """Keep the file up to date from a thread, and return the function that stops that."""
        stopping = threading.Event()

        def run() -> None:
            while self._is_on_first_host and not stopping.wait(timing.trace_flush):
                scopes = self._job.scopes
                if not scopes or scopes[0].phase is Phase.ENTERING:
                    continue  # Rank 0 may have yet to create the file.
                with self._writing:
                    if not self._write_open_spans(look()):
                        return
                    self.flush()

        def stop() -> None:
            stopping.set()
            thread.join(self._job.grace)

        thread = Thread("trace", run, is_listed=False)
        return stop

    def _open_spans(self, glance: Glance) -> dict[object, dict[str, Any]]:
        """Return an event for each scope, and for the wait, that has not ended."""
        now = time.monotonic()
        found: dict[object, dict[str, Any]] = {}
        for scope in glance.scopes:
            if scope.phase < Phase.DECIDED:
                details = {**_details_of(scope), "unfinished": True}
                found[scope.key] = self._span("stage", scope.plan.name, scope.began, now, details)
        began = glance.wait.began
        if found and began is not None and now - began > timing.trace_flush:
            doing = glance.wait.show(activity.context_of(glance.stack)).doing
            found[began] = self._span("wait", f"wait: {doing}", began, now, {"unfinished": True})
        return found

    def _write_open_spans(self, glance: Glance) -> bool:
        """Bring the slots up to date. Return False if this rank cannot write to the file."""
        spans = self._open_spans(glance)
        self._blank([key for key in self._slots if key not in spans])
        try:
            with open(self._path, "r+b", buffering=0) as file:
                if not _lock(file) and self._job.rank != 0:
                    return False
                for key, event in spans.items():
                    self._fill_slot(file, key, _encode(event))
        except OSError:
            return False  # The next flush says so.
        return True

    def _fill_slot(self, file: IO[bytes], key: object, data: bytes) -> None:
        if key in self._slots:
            offset, size = self._slots[key]
            if len(data) <= size:
                os.pwrite(file.fileno(), data.ljust(size), offset)
        else:
            size = len(data) + _SPARE
            self._slots[key] = file.seek(-len(_TAIL), os.SEEK_END), size
            file.write(data.ljust(size) + _TAIL)

    def _blank(self, ended: list[object]) -> None:
        """Overwrite these slots with spaces, since their events are written in full."""
        with self._writing, contextlib.suppress(OSError):
            if slots := [self._slots.pop(key) for key in ended if key in self._slots]:
                with open(self._path, "r+b", buffering=0) as file:
                    _lock(file)
                    for offset, size in slots:
                        os.pwrite(file.fileno(), b" " * size, offset)

    def mark(self, category: str, name: str, **details: object) -> None:
        """Add an event for this instant."""
        self._add("i", name, cat=category, ts=self._micros(time.monotonic()), s="t", args=details)

    def flush(self) -> None:
        """Write the events to the file, or from another host to the store."""
        with self._writing:  # Other threads may append meanwhile.
            events = self._events[:]
            del self._events[: len(events)]
        data = b"".join(map(_encode, events))
        if not data:
            return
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
        self.span("stage", plan.name, scope.began, time.monotonic(), **_details_of(scope))
        with self._writing:
            self.flush()
            waits = [key for key in self._slots if isinstance(key, float)]
            self._blank([scope.key, *waits])

    def counted(self, scope: Scope, tally: Tally) -> None:
        """Add a map's tally, which a viewer draws as a graph."""
        counts = {"done": tally.done, "failed": tally.failed, "running": tally.running}
        self._add("C", scope.plan.name, cat="map", ts=self._micros(time.monotonic()), args=counts)

    def _micros(self, moment: float) -> int:
        """Convert a time on the monotonic clock to microseconds of wall time."""
        return round((self._epoch + moment) * 1e6)

    def _add(self, phase: str, name: str, **fields: object) -> None:
        """Hold one event until the next flush."""
        self._events.append(self._event(phase, name, **fields))

    def _event(self, phase: str, name: str, **fields: object) -> dict[str, Any]:
        """Return an event of this rank. ``phase`` is the trace format's letter for its kind."""
        # Each rank is shown as a thread. Perfetto gives the thread ids 0 and 1, which is the pid,
        # other meanings.
        row = {"pid": 1, "tid": self._job.rank + 2}
        return {"ph": phase, "name": one_line(name), **row, **fields}
