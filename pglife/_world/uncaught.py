"""What a rank prints, and tells torchrun, when an error ends it."""

import contextlib
import functools
import io
import json
import logging
import multiprocessing
import multiprocessing.util
import os
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import TextIO, cast

from pglife._core.job import Job
from pglife._diagnostics.failure import Failure, cause_of
from pglife._errors import ResumeError, StageError
from pglife._os.processes import is_unreaped, start_of
from pglife._rendezvous.directory import directory_of
from pglife._rendezvous.roster import Member
from pglife._timing import timing
from pglife._torch import frames
from pglife._torch.patching.installing import Patches

_EARLIER = 2  # seconds


class Reporter:
    """Stands in as ``sys.excepthook``, so that a failure is reported in full by one rank."""

    def __init__(self, job: Job) -> None:
        self._job, self._pid = job, os.getpid()
        self.fatal: BaseException | None = None
        self._patches = Patches()
        self._patches.wrap("sys:excepthook", self._report)

    def remove(self) -> None:
        self._patches.remove()

    def show(self, error: BaseException) -> None:
        """Report an error as if it had not been caught."""
        sys.excepthook(type(error), error, None)

    def before_exit(self) -> None:
        if os.getpid() == self._pid and (cause := self.fatal and cause_of(self.fatal)):
            let_the_culprit_exit_first(self._job, cause)

    def _report(
        self,
        previous: Callable[..., object],
        kind: type[BaseException],
        error: BaseException,
        trace: TracebackType | None,
    ) -> None:
        job = self._job
        if os.getpid() != self._pid or is_interactive():
            previous(kind, error, trace)
            return
        victim = frames.is_transport_error(error)
        if victim and job.failure:
            job.told = job.failure.token
            error = job.failure.error().with_traceback(trace)
        self.fatal, cause = error, cause_of(error)
        if job.rank in cause.ranks if cause else not victim:
            tell_torchrun(error)
        show: Callable[[], object] = functools.partial(previous, type(error), error, trace)
        if cause and isinstance(error, StageError) and cause.reporter != job.rank:
            name = type(error).__name__
            show = saying(f"pglife.{name}: {cause.headline} (rank {cause.reporter} has the report)")
        elif cause and isinstance(error, ResumeError) and cause.reporter != job.rank:
            show = saying(f"pglife.ResumeError: {error}")
        show_with_rank(job, show)


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect)


def saying(text: str) -> Callable[[], object]:
    return lambda: sys.stderr.write(f"{text}\n")


def show_with_rank(job: Job, show: Callable[[], object]) -> None:
    """Call ``show``, and put the rank before each line that it writes to ``sys.stderr``."""
    if job.size == 1 or sys.stderr is None:
        show()
    elif isinstance(show, functools.partial) and show.func is sys.__excepthook__:
        # In one write, the lines of several ranks do not interleave.
        with contextlib.redirect_stderr(io.StringIO()) as text:
            show()
        _Prefixed(sys.stderr, job.rank).write(text.getvalue())
    else:  # A hook of the user's may exit, so nothing that it writes is kept back.
        with contextlib.redirect_stderr(cast(TextIO, _Prefixed(sys.stderr, job.rank))):
            show()


class _Prefixed:
    """A stream that writes a rank at the start of each line, unless torch's hook has done so."""

    def __init__(self, stream: TextIO, rank: int) -> None:
        self._stream = stream
        self._prefix = f"[rank{rank}]: "
        self._is_at_start = True

    def write(self, text: str) -> int:
        pieces = []
        for line in text.splitlines(keepends=True):
            if self._is_at_start and not line.startswith("[rank"):
                pieces.append(self._prefix)
            pieces.append(line)
            self._is_at_start = line.endswith("\n")
        self._stream.write("".join(pieces))
        self._stream.flush()
        return len(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


def let_the_culprit_exit_first(job: Job, cause: Failure, *, is_spawned: bool = False) -> None:
    """``mp.spawn`` and an older torchrun find the root cause among the ranks that have exited.

    ``mp.spawn`` takes the lowest of them, so its ranks stay until it has reaped the culprit.
    """
    is_watched = os.environ.get("TORCHELASTIC_ERROR_FILE") or multiprocessing.parent_process()
    if not is_watched or job.rank in cause.ranks:
        return
    if cause.kind in ("timeout", "deadlock"):
        _speak_for(job, cause)
    me, deadline = job.members[job.rank], time.monotonic() + timing.culprit_exit
    culprits = _on_this_host(job, cause)
    pids = [each.pid for each in culprits if (each.machine, each.node) == (me.machine, me.node)]
    is_there = is_unreaped if is_spawned else lambda pid: start_of(pid) is not None
    while pids and all(map(is_there, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)


def _on_this_host(job: Job, cause: Failure) -> list[Member]:
    return [each for each in directory_of(job).here if each.rank in cause.ranks]


def _speak_for(job: Job, cause: Failure) -> None:
    """A late rank has not raised, and torchrun is about to end it. Its folder is beside ours."""
    me, own = job.members[job.rank], Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    for each in _on_this_host(job, cause):
        path = own.parent.parent / str(each.local_rank) / own.name
        is_beside = (each.machine, each.node, own.parent.name) == (
            me.machine,
            me.node,
            str(me.local_rank),
        )
        if is_beside and not path.exists():
            _write(path, cause.error(), _EARLIER)
    if own.name and not own.exists():  # where torchrun can name only this rank, it says why
        _write(own, cause.error(), 0)


def at_childs_exit(run: Callable[[], None]) -> None:
    """A forked child of multiprocessing skips atexit."""
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, run, exitpriority=100)


def exit_failed(code: int = 1) -> None:
    """An exit handler has no other way to change the exit code."""
    logging.shutdown()
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    os._exit(code)


def tell_torchrun(error: BaseException) -> None:
    """torchrun's root cause is the rank with the earliest error file, in whole seconds."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        _write(Path(path), error, _EARLIER)


def _write(path: Path, error: BaseException, earlier: int) -> None:
    with contextlib.suppress(Exception):
        details = {
            "py_callstack": "".join(traceback.format_exception(error)),
            "timestamp": str(int(time.time()) - earlier),
        }
        summary = traceback.format_exception_only(error)[0].partition("\n")[0]
        path.write_text(json.dumps({"message": {"message": summary, "extraInfo": details}}))
