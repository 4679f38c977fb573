"""The one way in which pglife takes part in the end of a process.

``ExceptionHook`` shows an uncaught exception and tells the launcher whom to blame, and
``finish_exit`` is the last step of the exit handlers. Two owners use them, and supply only the
decisions: ``process.py`` for a world that the program has opened, and ``_protect/script_exits.py``
for a protected script.
"""

import contextlib
import functools
import io
import logging
import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from types import TracebackType
from typing import TextIO, cast

import attrs

from pglife._core.job import Job
from pglife._diagnostics.failure import Failure
from pglife._torch.patching.installing import Patches
from pglife._world import root_cause

Hook = Callable[..., object]


@attrs.frozen(kw_only=True)
class Uncaught:
    """What a rank does about an exception that nothing has caught."""

    job: Job
    error: BaseException  # what the earlier hook is given to show
    summary: str = ""  # one line to print instead, where the full report is elsewhere
    remedy: str = ""  # one line to print after the exception
    root_cause: BaseException | None = None  # what torchrun is told, if this rank is to blame
    afterwards: Callable[[], object] | None = None  # what to run once the error has been shown


class ExceptionHook:
    """Stands in as ``sys.excepthook``, so that one rank reports a failure in full.

    ``decide`` is given the exception that ends the process, and its traceback. If it returns None,
    the earlier hook gets the exception as it would without pglife. So it does when a program calls
    the hook to print an error and goes on.
    """

    def __init__(
        self, decide: Callable[[BaseException, TracebackType | None], Uncaught | None]
    ) -> None:
        self._decide = decide
        self._patches = Patches()
        self._is_showing = False

    def show(self, error: BaseException) -> None:
        """Treat an error of an exit handler as uncaught. Python gives those to no hook."""
        self._is_showing = True
        sys.excepthook(type(error), error, None)

    def install(self) -> None:
        """Wrap whichever hook is there now, even one that has replaced this one."""
        self._patches.remove()
        self._patches.wrap("sys:excepthook", self._handle)

    def remove(self) -> None:
        self._patches.remove()

    def _handle(
        self,
        earlier: Hook,
        kind: type[BaseException],
        error: BaseException,
        trace: TracebackType | None,
    ) -> None:
        is_fatal = self._is_showing or error is uncaught_error()
        uncaught = self._decide(error, trace) if is_fatal else None
        if uncaught is None:
            earlier(kind, error, trace)
            return
        if uncaught.root_cause is not None:
            root_cause.tell_torchrun(uncaught.root_cause)
        _show(uncaught, earlier, trace)
        if uncaught.remedy:
            _show(attrs.evolve(uncaught, summary=f"pglife: {uncaught.remedy}"), earlier, trace)
        if uncaught.afterwards:
            uncaught.afterwards()


def uncaught_error() -> BaseException | None:
    """Return the exception that has left the main program, unless it leads to a prompt."""
    if hasattr(sys, "ps1") or sys.flags.inspect:
        return None
    last: BaseException | None = getattr(sys, "last_value", None)
    # pytest and consoles put there what they have caught, which has not left the outermost frame.
    if last is not None and last.__traceback__ and not last.__traceback__.tb_frame.f_back:
        return last
    return None


def at_childs_exit(run: Callable[[], None]) -> None:
    """Have a child of multiprocessing call ``run`` as it exits. A forked one skips ``atexit``."""
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, run, exitpriority=100)


@attrs.frozen
class FailedExit:
    """A failure that is ending the process."""

    job: Job
    failure: Failure
    is_spawned: bool = False  # `mp.spawn` has started this rank.


def finish_exit(failed: FailedExit | None, code: int) -> None:
    """Take the last step of an exit handler.

    After a failure, the rank that caused it gets to exit first. A ``code`` other than 0 replaces
    the exit code.
    """
    if failed:
        root_cause.let_the_culprit_exit_first(
            failed.job, failed.failure, is_spawned=failed.is_spawned
        )
    if code:
        exit_now(code)


def exit_now(code: int) -> None:
    """End the process with this code. An exit handler has no other way to change the code."""
    logging.shutdown()
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    os._exit(code)


def _show(uncaught: Uncaught, earlier: Hook, trace: TracebackType | None) -> None:
    """Write the summary or the exception to ``sys.stderr``, with the rank before each line."""
    job = uncaught.job
    if uncaught.summary:
        show = functools.partial(_write_line, uncaught.summary)
    else:
        show = functools.partial(earlier, type(uncaught.error), uncaught.error, trace)
    if job.size == 1 or sys.stderr is None:
        show()
    elif show.func is sys.__excepthook__:
        # In one write, the lines of several ranks do not interleave.
        with contextlib.redirect_stderr(io.StringIO()) as text:
            show()
        _Prefixed(sys.stderr, job.rank).write(text.getvalue())
    else:  # A hook of the user's may exit, so nothing that it writes is buffered.
        with contextlib.redirect_stderr(cast(TextIO, _Prefixed(sys.stderr, job.rank))):
            show()


def _write_line(text: str) -> object:
    return sys.stderr.write(f"{text}\n")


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
