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

from pglife._core.job import Job
from pglife._diagnostics.failure import Failure, cause_of
from pglife._errors import ResumeError, StageError
from pglife._rendezvous.directory import directory_of
from pglife._rendezvous.process import is_unreaped, start_of
from pglife._rendezvous.roster import Member
from pglife._timing import timing
from pglife._torch import frames

_EARLIER = 2  # seconds


class Reporter:
    """Stands in as ``sys.excepthook``, so that a failure is reported in full by one rank."""

    def __init__(self, job: Job) -> None:
        self._job, self._pid = job, os.getpid()
        previous = sys.excepthook
        self._previous: Callable[..., object]
        self._previous = previous._previous if isinstance(previous, Reporter) else previous
        self.fatal: BaseException | None = None
        sys.excepthook = self

    def remove(self) -> None:
        if sys.excepthook is self:
            sys.excepthook = self._previous

    def before_exit(self) -> None:
        if os.getpid() == self._pid and (cause := self.fatal and cause_of(self.fatal)):
            let_the_culprit_exit_first(self._job, cause)

    def __call__(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        job = self._job
        if os.getpid() != self._pid or is_interactive():
            self._previous(kind, error, trace)
            return
        victim = frames.is_transport_error(error)
        if victim and job.failure:
            job.told = job.failure.token
            error = job.failure.error().with_traceback(trace)
        self.fatal, cause = error, cause_of(error)
        if job.rank in cause.ranks if cause else not victim:
            tell_torchrun(error)
        show: Callable[[], object] = functools.partial(self._previous, type(error), error, trace)
        if cause and isinstance(error, StageError) and cause.reporter != job.rank:
            name = type(error).__name__
            show = saying(f"pglife.{name}: {cause.headline} (rank {cause.reporter} has the report)")
        elif cause and isinstance(error, ResumeError) and cause.reporter != job.rank:
            show = saying(f"pglife.ResumeError: {error}")
        show_with_rank(job, show)


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect)


def saying(text: str) -> Callable[[], object]:
    return lambda: print(text, file=sys.stderr)


def show_with_rank(job: Job, show: Callable[[], object]) -> None:
    """``show`` writes to ``sys.stderr``."""
    with contextlib.redirect_stderr(text := io.StringIO()):
        show()
    prefix = f"[rank{job.rank}]: " if job.size > 1 and "[rank" not in text.getvalue()[:5] else ""
    sys.stderr.write("".join(prefix + line for line in text.getvalue().splitlines(True)))
    sys.stderr.flush()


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


def exit_failed() -> None:
    """An exit handler has no other way to change the exit code."""
    logging.shutdown()
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    os._exit(1)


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
