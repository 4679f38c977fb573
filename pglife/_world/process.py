"""The life of the process: the one world that it can have open, its forks and its exit."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator

from pglife._core import blame, life
from pglife._core.ports import Groups
from pglife._core.scope import Plan, Scope
from pglife._diagnostics.failure import cause_of
from pglife._errors import StageError, Stopped, UsageError
from pglife._groups.stage_groups import Services
from pglife._monitor import sigterm
from pglife._options.options import Request, WorldOptions
from pglife._os import handlers
from pglife._os.signals import in_forked_child
from pglife._resume.body import Body
from pglife._resume.history import History
from pglife._resume.resuming import Resuming
from pglife._text import shown
from pglife._torch.patching import handling
from pglife._torch.shutdown import before_exit
from pglife._world import opening, uncaught
from pglife._world.runtime import Runtime
from pglife._world.uncaught import Reporter

Planner = Callable[[Services, Request, int], tuple[Plan, Groups]]
Note = Callable[[tuple[Runtime, Scope]], None]


class Process:
    """The process-wide state, all of it."""

    def __init__(self) -> None:
        self._runtime: Runtime | None = None
        self._reporter: Reporter | None = None
        self._opening = threading.RLock()
        self._hooked_in: int | None = None
        self._hand_over: Callable[[], None] | None = None  # while the last world is protected
        self.worlds = 0
        self.history = History()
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
            if self._hand_over:
                self._hand_over()
            if self.runtime:
                self.runtime.require_own_thread()
            yield
        finally:
            self._opening.release()

    @handlers.deferring
    def enter(
        self,
        planner: Planner,
        request: Request,
        note: Note,
        attempt: int = 1,
        body: Body | None = None,
    ) -> Scope | None:
        """Open a scope, and the implicit world if there is none. None: it failed, so try again.

        ``note`` is told of the scope before it opens, since a signal can keep this from returning.
        """
        with self.entering():
            runtime = self.runtime or self.open(WorldOptions(), implicit=True)
            runtime.prepare_for(request)

            def planned() -> Scope:
                scope = life.new_scope(runtime.job, *planner(runtime.services, request, attempt))
                if body and request.resume and scope.plan.ranks and request.items is None:
                    shared = runtime.locks, self.history
                    scope.record_store = Resuming(runtime.job, scope, request, body, *shared)
                note((runtime, scope))
                return scope

            return life.open_scope(runtime.job, planned)

    @handling.following()
    @handlers.deferring
    def open(self, chosen: WorldOptions, *, implicit: bool) -> Runtime:
        runtime, adopted, trace = opening.prepare(
            chosen, self.assigned, self.worlds, implicit=implicit
        )
        self._runtime, self.worlds = runtime, runtime.services.ordinal
        self._hand_over = None
        self._remove_reporter()
        self._reporter = Reporter(runtime.job)
        if implicit:
            # The user's group is the user's to end, and its store may be about to go.
            runtime.on_adopted_destroy = self.shut_down
        self._hook_exit_and_fork()
        runtime.open(adopted=adopted, trace=trace)
        return runtime

    def protect(self, runtime: Runtime, hand_over: Callable[[], None]) -> None:
        """Its exit and its forks are the caller's. ``hand_over`` ends it, and leaves its groups."""
        self._runtime, self.worlds = runtime, runtime.services.ordinal
        self._remove_reporter()
        self._hand_over = hand_over

    def close(self, error: BaseException | None) -> None:
        """Raises if this rank should raise anything but ``error``."""
        if runtime := self.runtime:
            runtime.leave(runtime.job.stack[0], error)
            # After an error the hook stays, for that error is still on its way to the top.
            if self._reporter and blame.is_success(error) and runtime.pid == os.getpid():
                self._remove_reporter()
                self._runtime = None

    def _remove_reporter(self) -> None:
        if self._reporter:
            self._reporter.remove()
        self._reporter = None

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
            in_forked_child(self._after_fork)
        if self._hooked_in != os.getpid():
            atexit.register(self.close_at_exit)
            uncaught.at_childs_exit(self.close_at_exit)
        self._hooked_in = os.getpid()

    def _after_fork(self) -> None:
        self._opening = threading.RLock()
        runtime = self.runtime
        if runtime and runtime.pid == os.getppid() and not self._hand_over:
            runtime.disown()

    def close_at_exit(self) -> None:
        runtime = self.runtime
        self._close_what_is_open()
        before_exit()
        is_own = runtime and runtime.pid == os.getpid() and not self._hand_over
        has_ended_well = not (self._reporter and self._reporter.fatal)
        if runtime and is_own and has_ended_well and runtime.liveness.sigterm.decides_the_exit:
            uncaught.exit_failed(sigterm.EXIT_CODE)
        if self._reporter:
            self._reporter.before_exit()

    def _close_what_is_open(self) -> None:
        runtime, reporter = self.runtime, self._reporter
        if runtime is None or reporter is None or runtime.pid != os.getpid():
            return
        fatal = reporter.fatal or sys.exc_info()[1]
        if isinstance(fatal, SystemExit) and fatal.code and fatal.__context__:
            fatal = fatal.__context__  # as torch.multiprocessing.spawn exits after an exception
        if blame.is_success(fatal) and (scope := runtime.open_stage):
            name = scope.plan.name
            fatal = UsageError(f"the process exited with stage {shown(name)} open. Leave it first.")
        told, failing = runtime.job.told, not blame.is_success(reporter.fatal or sys.exc_info()[1])
        try:
            self.close(fatal)
        except Stopped:
            pass  # this rank had already finished
        except BaseException as error:  # another rank's, or that of a save
            if not (cause := cause_of(error)):
                raise
            if cause.token != told:  # else the user has seen it, and chose how to exit
                reporter.show(error)
                if not failing:
                    uncaught.exit_failed()


process = Process()
