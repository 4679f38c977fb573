"""``world``, ``current`` and ``shutdown``: the one world that a process can have open."""

import atexit
import contextlib
import functools
import logging
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import ParamSpec, TypeVar

from pglife._control import blame
from pglife._control.failure import cause_of
from pglife._errors import StageError, UsageError
from pglife._scopes import opening, options
from pglife._scopes.handle import Stage
from pglife._scopes.options import Duration, WorldOptions
from pglife._scopes.runtime import Runtime
from pglife._scopes.uncaught import Reporter
from pglife._text import shown
from pglife._torch.shutdown import before_exit

P = ParamSpec("P")
R = TypeVar("R")


class Process:
    """The process-wide state, all of it."""

    def __init__(self) -> None:
        self._runtime: Runtime | None = None
        self._reporter: Reporter | None = None
        self._opening = threading.RLock()
        self._hooked_in: int | None = None
        self.worlds = 0
        self.assigned: opening.Assignment | None = None

    @property
    def runtime(self) -> Runtime | None:
        return self._runtime if self._runtime and self._runtime.is_open else None

    @contextlib.contextmanager
    def entering(self) -> Iterator[None]:
        if not self._opening.acquire(blocking=False):
            raise UsageError(
                "another thread is opening a stage. There is one default group for the process, "
                "so open stages from one thread at a time."
            )
        try:
            if self.runtime:
                self.runtime.require_own_thread()
            yield
        finally:
            self._opening.release()

    def open(self, chosen: WorldOptions, *, implicit: bool) -> Runtime:
        runtime, adopted, trace = opening.prepare(
            chosen, self.assigned, self.worlds, implicit=implicit
        )
        self._runtime, self.worlds = runtime, runtime.ordinal
        self._reporter = Reporter(runtime.job)
        if implicit:
            # The user's group is the user's to end, and its store may be about to go.
            runtime.on_adopted_destroy = self.shut_down
        self._hook_exit_and_fork()
        runtime.open(adopted=adopted, trace=trace)
        return runtime

    def close(self, error: BaseException | None) -> None:
        """Raises if this rank should raise anything but ``error``."""
        if runtime := self.runtime:
            runtime.root.close(error)
            # After an error the hook stays, for that error is still on its way to the top.
            if self._reporter and blame.is_success(error) and runtime.pid == os.getpid():
                self._reporter.remove()
                self._runtime = self._reporter = None

    def shut_down(self) -> None:
        """Close a world that no block owns. A failure that the user has seen is not raised."""
        told = self.runtime.job.told if self.runtime else ""
        try:
            self.close(None)
        except StageError as error:
            if (cause := cause_of(error)) is None or cause.token != told:
                raise

    def _hook_exit_and_fork(self) -> None:
        if self._hooked_in is None:
            os.register_at_fork(after_in_child=self._after_fork)
        if self._hooked_in != os.getpid():
            atexit.register(self.close_at_exit)
            if multiprocessing.parent_process():  # a forked child of multiprocessing skips atexit
                multiprocessing.util.Finalize(None, self.close_at_exit, exitpriority=100)
        self._hooked_in = os.getpid()

    def _after_fork(self) -> None:
        self._opening = threading.RLock()
        if (runtime := self.runtime) and runtime.pid == os.getppid():
            runtime.disown()

    def close_at_exit(self) -> None:
        self._close_what_is_open()
        before_exit()
        if self._reporter:
            self._reporter.let_the_culprit_exit_first()

    def _close_what_is_open(self) -> None:
        runtime, reporter = self.runtime, self._reporter
        if runtime is None or reporter is None or runtime.pid != os.getpid():
            return
        fatal = reporter.fatal or sys.exc_info()[1]
        if isinstance(fatal, SystemExit) and fatal.code and fatal.__context__:
            fatal = fatal.__context__  # as torch.multiprocessing.spawn exits after an exception
        if blame.is_success(fatal) and len(runtime.frames) > 1:
            name = runtime.innermost_stage().stage.name
            fatal = UsageError(f"the process exited with stage {shown(name)} open. Leave it first.")
        told, failing = runtime.job.told, not blame.is_success(reporter.fatal or sys.exc_info()[1])
        try:
            self.close(fatal)
        except StageError as error:
            cause = cause_of(error)
            if cause and cause.token != told:  # else the user has seen it, and chose how to exit
                reporter(type(error), error, None)
                if not failing:
                    _exit_failed()


def _exit_failed() -> None:
    """An exit handler has no other way to change the exit code."""
    logging.shutdown()
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    os._exit(1)


process = Process()


class World:
    """What ``pglife.world(...)`` returns: a context manager and a decorator."""

    def __init__(self, chosen: WorldOptions) -> None:
        self._options = chosen
        self._owned: list[bool] = []

    def __enter__(self) -> Stage:
        with process.entering():
            runtime = process.runtime
            # The world that spawn() opened on a guess gives way to the one that is asked for.
            guessed = process.assigned and runtime and runtime.implicit and len(runtime.frames) == 1
            if guessed and runtime and opening.conflicts(self._options, runtime.settings):
                process.close(None)
                runtime = None
            if runtime:
                opening.require_no_conflict(self._options, runtime.settings)
            stage = (runtime or process.open(self._options, implicit=False)).root.stage
            self._owned.append(runtime is None)
            return stage

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if self._owned.pop():
            process.close(error)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        options.plain_function(function, "pglife.world")

        @functools.wraps(function)
        def in_world(*args: P.args, **kwargs: P.kwargs) -> R:
            with World(self._options):
                return function(*args, **kwargs)

        return in_world


class _Default(float):
    """A default that can be told from the same value given, which may conflict."""


class _One(int):
    pass


def world(
    *,
    backend: str | None = None,
    timeout: Duration | None = None,
    rendezvous_timeout: Duration | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    init_method: str | None = None,
    devices_per_rank: int = _One(1),
    grace: Duration = _Default(opening.GRACE),  # noqa: B008
) -> World:
    """The job's default group, as a context manager or a decorator. Gives the root ``Stage``.

    Optional: the first stage opens a world with the defaults, which lasts until ``shutdown()``
    or exit. A default group that exists is adopted and left as found. Inside another world this
    reuses that one, and options that conflict with it are a ``UsageError``.

    Entry blocks until every rank has come, for ``rendezvous_timeout`` at most. ``timeout`` bounds
    each collective and each wait for a member, and stages inherit it. After a failure, ranks wait
    up to ``grace`` for one that is still at work.
    """
    return World(
        WorldOptions(
            backend=options.optional_backend(backend),
            timeout=options.optional_seconds(timeout, "timeout"),
            rendezvous_timeout=options.optional_seconds(rendezvous_timeout, "rendezvous_timeout"),
            rank=None if rank is None else options.whole(rank, "rank", 0),
            world_size=None if world_size is None else options.whole(world_size, "world_size", 1),
            init_method=None if init_method is None else options.text(init_method, "init_method"),
            devices_per_rank=None
            if isinstance(devices_per_rank, _One)
            else options.whole(devices_per_rank, "devices_per_rank", 1),
            grace=None if isinstance(grace, _Default) else options.seconds(grace, "grace"),
        )
    )


def current() -> Stage:
    """The innermost open stage."""
    if process.runtime is None:
        raise UsageError(
            "pglife.current() was called with no world open. Call it inside pglife.stage() or "
            "pglife.world()."
        )
    return process.runtime.innermost_stage().stage


def shutdown() -> None:
    """Close the implicit world, if there is one, once every rank has called this or exited."""
    runtime = process.runtime
    if runtime is None or not runtime.implicit or runtime.pid != os.getpid():
        return
    if len(runtime.frames) > 1:
        raise UsageError(
            f"pglife.shutdown() was called inside {runtime.frames[-1].request.describe()}. "
            "Call it after the last stage has ended."
        )
    process.shut_down()
