"""What a rank prints, and tells torchrun, when an error ends it."""

import contextlib
import io
import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from types import TracebackType

from pglife._core.job import Job
from pglife._diagnostics.failure import cause_of
from pglife._errors import ResumeError, StageError
from pglife._rendezvous.process import start_of
from pglife._torch import frames

_EXITING = 5.0  # seconds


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

    def let_the_culprit_exit_first(self) -> None:
        """An older torchrun finds its root cause among the ranks that have already exited."""
        job, cause = self._job, self.fatal and cause_of(self.fatal)
        under_torchrun = os.getpid() == self._pid and os.environ.get("TORCHELASTIC_ERROR_FILE")
        if not (cause and under_torchrun) or job.rank in cause.ranks:
            return
        me, deadline = job.members[job.rank], time.monotonic() + _EXITING
        culprits = (job.members[rank] for rank in cause.ranks)
        pids = [each.pid for each in culprits if (each.machine, each.node) == (me.machine, me.node)]
        while pids and None not in map(start_of, pids) and time.monotonic() < deadline:
            time.sleep(0.02)

    def __call__(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        job = self._job
        if os.getpid() != self._pid or hasattr(sys, "ps1") or sys.flags.inspect:
            self._previous(kind, error, trace)
            return
        victim = frames.is_transport_error(error)
        if victim and job.failure:
            job.told = job.failure.token
            error = job.failure.error().with_traceback(trace)
        self.fatal, cause = error, cause_of(error)
        if job.rank in cause.ranks if cause else not victim:
            _tell_torchrun(error)
        text = io.StringIO()
        if cause and isinstance(error, StageError) and cause.reporter != job.rank:
            name = type(error).__name__
            text.write(f"pglife.{name}: {cause.headline} (rank {cause.reporter} has the report)\n")
        elif cause and isinstance(error, ResumeError) and cause.reporter != job.rank:
            text.write(f"pglife.ResumeError: {error}\n")
        else:
            with contextlib.redirect_stderr(text):
                self._previous(type(error), error, trace)
        prefix = (
            f"[rank{job.rank}]: " if job.size > 1 and "[rank" not in text.getvalue()[:5] else ""
        )
        sys.stderr.write("".join(prefix + line for line in text.getvalue().splitlines(True)))
        sys.stderr.flush()


def _tell_torchrun(error: BaseException) -> None:
    """torchrun's root cause is the rank with the earliest error file, in whole seconds."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        with contextlib.suppress(Exception):
            details = {
                "py_callstack": "".join(traceback.format_exception(error)),
                "timestamp": str(int(time.time()) - 2),
            }
            summary = traceback.format_exception_only(error)[0].partition("\n")[0]
            with open(path, "w") as file:
                json.dump({"message": {"message": summary, "extraInfo": details}}, file)
