"""The life of the process: the one world that it can have open, its forks and its exit.

The public API opens every world and scope through ``process``, the one instance of ``Process``.
"""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import TracebackType

from pglife._core import blame, life
from pglife._core.job import Job
from pglife._core.ports import Groups
from pglife._core.scope import Plan, Scope
from pglife._diagnostics.failure import Failure, cause_of
from pglife._errors import ResumeError, StageError, Stopped, UsageError
from pglife._groups.services import Services
from pglife._history.job_history import JobHistory
from pglife._monitor import sigterm
from pglife._options.options import Request, WorldOptions
from pglife._os import handlers
from pglife._os.signals import in_forked_child
from pglife._resume.body import Body
from pglife._resume.disk import usage
from pglife._resume.history import History
from pglife._resume.resuming import Resuming
from pglife._resume.script_end import ScriptEnd
from pglife._storage.location import Location
from pglife._text import shown
from pglife._torch import frames
from pglife._torch.patching import handling
from pglife._torch.shutdown import before_exit
from pglife._world import exits, opening
from pglife._world.local_zero import check as local_zero
from pglife._world.runtime import Runtime

# Given the services, a request and the number of the attempt, this plans a scope.
Planner = Callable[[Services, Request, int], tuple[Plan, Groups]]
Note = Callable[[tuple[Runtime, Scope]], None]


class _Reporter:
    """Decides how a rank shows an uncaught exception, once the program has opened a world."""

    def __init__(self, job: Job, history: JobHistory) -> None:
        self._job = job
        self._history = history
        self._has_pointed = False
        self._pid = os.getpid()
        self.fatal: BaseException | None = None  # the exception that is ending the process
        self.hook = exits.ExceptionHook(self._decide)

    def failed_exit(self) -> exits.FailedExit | None:
        """Return the failure that is ending this process, if any. A forked child has none."""
        if os.getpid() != self._pid or not self.fatal:
            return None
        cause = cause_of(self.fatal)
        return exits.FailedExit(self._job, cause) if cause else None

    def _decide(self, error: BaseException, trace: TracebackType | None) -> exits.Uncaught | None:
        if os.getpid() != self._pid:
            return None
        job = self._job
        is_victim = frames.is_transport_error(error)
        if is_victim and job.failure:
            job.raised_token = job.failure.token
            error = job.failure.error().with_traceback(trace)
        self.fatal = error
        cause = cause_of(error)
        is_culprit = job.rank in cause.ranks if cause else not is_victim
        summary = ""
        if cause and cause.reporter != job.rank:
            if isinstance(error, StageError):
                name = type(error).__name__
                summary = f"pglife.{name}: {cause.headline} (rank {cause.reporter} has the report)"
            elif isinstance(error, ResumeError):
                summary = f"pglife.ResumeError: {error}"
        is_own = cause and is_culprit and not isinstance(error, StageError)
        return exits.Uncaught(
            job=job,
            error=error,
            summary=summary,
            remedy=cause.remedy if cause and is_own else "",
            root_cause=error if is_culprit else None,
            afterwards=lambda: self.point_to(cause),
        )

    def point_to(self, cause: Failure | None) -> None:
        """Say once, on the rank that has shown the failure in full, where its report is."""
        is_ours = cause and cause.reporter == self._job.rank and os.getpid() == self._pid
        if cause and is_ours and not self._has_pointed and (line := self._history.pointer(cause)):
            self._has_pointed = True
            with contextlib.suppress(OSError, ValueError, AttributeError):
                sys.stderr.write(f"{line}\n")


class Process:
    """All the state that outlives a world, and the world that is open now."""

    def __init__(self) -> None:
        self._runtime: Runtime | None = None
        self._reporter: _Reporter | None = None
        self._opening = threading.RLock()
        self._hooked_in: int | None = None  # the pid for which the exit handler is registered
        self._hand_over: Callable[[], None] | None = None  # set while the last world is protected
        self._closed_well: JobHistory | None = None  # the history of the last world that has
        self.worlds = 0  # how many the job's processes have been in
        self.history = History()
        self._usage_lists: dict[Location, Location] = {}  # the latest in each `resume` folder
        self.script_end = ScriptEnd()
        self.assigned: opening.Assignment | None = None

    @property
    def runtime(self) -> Runtime | None:
        """This is the open world, if there is one."""
        return self._runtime if self._runtime and self._runtime.is_open else None

    @contextlib.contextmanager
    def entering(self) -> Iterator[None]:
        """Hold the right to open a scope, which one thread has at a time.

        A protected world is first handed over, so that pglife's own API can adopt its group.
        """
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
        code: local_zero.Code | None = None,
    ) -> Scope | None:
        """Open a scope, and first the implicit world if there is none.

        Return None if the entry has failed and should be tried again. ``note`` is told of the scope
        before it opens, since a signal can prevent this from returning.
        """
        with self.entering():
            runtime = self.runtime or self.open(WorldOptions(), implicit=True)
            runtime.prepare_for(request)
            self.history.run = self.history.run or runtime.job.key
            if request.resume:
                self.script_end.note_stage()

            def planned() -> Scope:
                scope = life.new_scope(runtime.job, *planner(runtime.services, request, attempt))
                if body and request.resume and scope.plan.ranks and request.items is None:
                    scope.record_store = Resuming(
                        runtime.job, scope, request, body, runtime.folders, self.history
                    )
                if code:  # The entry raises a held error, so the other ranks learn of it.
                    scope.held = local_zero.refusal(runtime.job, scope.plan, request, code)
                note((runtime, scope))
                return scope

            return life.open_scope(runtime.job, planned)

    @handling.following()
    @handlers.deferring
    def open(self, chosen: WorldOptions, *, implicit: bool) -> Runtime:
        """Meet the other ranks and open a world. An ``implicit`` one has no block of its own."""
        runtime = opening.prepare(
            chosen,
            self.assigned,
            self.worlds,
            implicit=implicit,
            # The user's group is the user's to end, and its store may be about to go.
            on_adopted_destroy=self.shut_down if implicit else None,
        )
        self._runtime = runtime
        self.worlds = runtime.services.ordinal
        self._hand_over = None
        self._remove_reporter()
        self._reporter = _Reporter(runtime.job, runtime.history)
        self._reporter.hook.install()
        self._hook_exit_and_fork()
        runtime.open()
        return runtime

    def protect(self, runtime: Runtime, hand_over: Callable[[], None]) -> None:
        """Make a protected world the open one. The caller handles its exit and its forks.

        ``hand_over`` ends that world, and leaves its groups in torch.
        """
        self._runtime = runtime
        self.worlds = runtime.services.ordinal
        self._remove_reporter()
        self._hand_over = hand_over

    def close(self, error: BaseException | None) -> None:
        """Leave the open world. This raises if the rank should raise anything but ``error``."""
        if runtime := self.runtime:
            self._usage_lists |= runtime.folders.usage.lists()
            runtime.leave(runtime.job.stack[0], error)
            # After an error the hook stays, for that error is still on its way to the top.
            if self._reporter and blame.is_success(error) and runtime.pid == os.getpid():
                self._remove_reporter()
                self._runtime = None
                self._closed_well = runtime.history

    def _remove_reporter(self) -> None:
        if self._reporter:
            self._reporter.hook.remove()
        self._reporter = None

    def shut_down(self) -> None:
        """Close a world that no block owns. A failure that the user has seen is not raised."""
        told = self.runtime.job.raised_token if self.runtime else ""
        try:
            self.close(None)
        except StageError as error:
            cause = cause_of(error)
            if cause is None or cause.token != told:
                raise

    def _hook_exit_and_fork(self) -> None:
        if self._hooked_in is None:
            in_forked_child(self._after_fork)
        if self._hooked_in != os.getpid():
            atexit.register(self.close_at_exit)
            exits.at_childs_exit(self.close_at_exit)
        self._hooked_in = os.getpid()

    def _after_fork(self) -> None:
        """Let go of the parent's world. This runs in a forked child."""
        self._opening = threading.RLock()
        self._usage_lists = {}
        self.script_end = ScriptEnd()
        runtime = self.runtime
        if runtime and runtime.pid == os.getppid() and not self._hand_over:
            runtime.disown()

    def close_at_exit(self) -> None:
        """Close the world as the process exits, and see that the exit code is right."""
        runtime = self.runtime
        uncaught = exits.uncaught_error()
        if uncaught and self._closed_well and not self._runtime:
            self._closed_well.raised_afterwards(uncaught)
        if self.script_end.is_early() or uncaught:  # The job may have had more stages to come.
            usage.note_early_end(self._usage_lists.values())
            if runtime:
                runtime.folders.usage.ends_early = True
        self._close_what_is_open()
        before_exit()
        reporter = self._reporter  # This is None once the world has closed well.
        if reporter and reporter.fatal:  # One from outside any stage has only now been declared.
            reporter.point_to(cause_of(reporter.fatal))
        is_own = runtime and runtime.pid == os.getpid() and not self._hand_over
        has_ended_well = not (reporter and reporter.fatal)
        code = 0
        if runtime and is_own and has_ended_well and runtime.liveness.sigterm.decides_the_exit:
            code = sigterm.EXIT_CODE
        exits.finish_exit(reporter.failed_exit() if reporter else None, code)

    def _close_what_is_open(self) -> None:
        """Leave every open scope with the exception, if any, that is ending the process."""
        runtime = self.runtime
        reporter = self._reporter
        if runtime is None or reporter is None or runtime.pid != os.getpid():
            return
        fatal = reporter.fatal or sys.exc_info()[1]
        if isinstance(fatal, SystemExit) and fatal.code and fatal.__context__:
            fatal = fatal.__context__  # This is how a rank of `mp.spawn` exits after an exception.
        if blame.is_success(fatal) and (scope := runtime.open_stage):
            name = scope.plan.name
            fatal = UsageError(f"the process exited with stage {shown(name)} open. Leave it first.")
        told = runtime.job.raised_token
        is_failing = not blame.is_success(reporter.fatal or sys.exc_info()[1])
        try:
            self.close(fatal)
        except Stopped:
            pass  # This rank had already finished.
        except BaseException as error:  # This is another rank's error, or that of a save.
            cause = cause_of(error)
            if not cause:
                raise
            if cause.token != told:  # Otherwise the user has seen it, and chose how to exit.
                reporter.hook.show(error)
                if not is_failing:
                    exits.exit_now(1)


process = Process()
