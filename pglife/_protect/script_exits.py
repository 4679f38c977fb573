"""Follows the ways out of a protected process, since Python does not tell an exit handler which.

The hook for uncaught exceptions and the last step of the exit are those of ``_world/exits.py``.
"""

import contextlib
import functools
import multiprocessing
import operator
import sys
import traceback
from collections.abc import Callable, Sequence
from types import FrameType, TracebackType
from typing import Any

import attrs

from pglife._core.job import Job
from pglife._core.scope import Phase
from pglife._diagnostics import places
from pglife._diagnostics.failure import Failure, cause_of
from pglife._errors import StageError
from pglife._os.processes import ancestors
from pglife._os.threads import is_main_thread
from pglife._protect import hard_exits
from pglife._protect.lingering import Lingering
from pglife._protect.protected_setup import Exit
from pglife._protect.protected_world import ProtectedWorld
from pglife._rendezvous.directory import directory_of
from pglife._timing import timing
from pglife._torch import frames
from pglife._torch.following import hooks
from pglife._torch.patching.installing import Patches
from pglife._torch.shutdown import before_exit
from pglife._world import exits, root_cause
from pglife._world.process import process

_FORKERS = ("multiprocessing.popen_fork", "multiprocessing.forkserver")


class ScriptExits:
    """Follows each way out of the process, and takes the rank out of its world accordingly.

    ``worlds`` returns the worlds that linger, and last any open one.
    """

    def __init__(self, worlds: Callable[[], Sequence[ProtectedWorld]]) -> None:
        self._worlds = worlds
        self._exit = Exit()  # how the rank leaves if its last `sys.exit` is not caught
        self._is_failing = False  # The process is on its way to an exit code other than 0.
        self._is_own_error = False  # That exit is over an exception which no other rank has caused.
        self._must_fail = False  # The script would exit with 0, but its results may be wrong.
        self._is_spawned = False  # `mp.spawn` started the rank, which is known once it fails.
        self.has_exited = False
        self._hook = exits.ExceptionHook(self._decide)
        self._patches = Patches()

    @property
    def open(self) -> ProtectedWorld | None:
        """This is the running world, if there is one.

        A world does not count while it opens or closes, when a signal's handler may ask.
        """
        for world in self._worlds():
            if world.is_open and world.job.stack and world.root.phase is Phase.RUNNING:
                return world
        return None

    def watch(self) -> None:
        """Patch the ways out, and forget any earlier exit. This runs as each world opens."""
        self._exit = Exit()
        self._is_failing = False
        self._hook.install()  # The script may have set a hook of its own since the last init.
        self._patches.wrap("sys:exit", self._sys_exit)
        hard_exits.stand_ins.update(_exit=self._os_exit, execv=self._exec, execve=self._exec)
        hard_exits.watch()
        exits.at_childs_exit(self._note_fatal)

    def _decide(self, error: BaseException, trace: TracebackType | None) -> exits.Uncaught | None:
        """Decide how the rank shows an uncaught exception, and fail the world with it."""
        is_ours = self._worlds() and process.runtime in (None, self.open)
        if not is_ours:
            return None
        job = self._worlds()[-1].job
        if frames.is_transport_error(error) and frames.is_timeout(error) and self.open:
            blame = functools.partial(self._declare_timeout, job, error)
            return exits.Uncaught(job=job, error=error, afterwards=blame)
        if not _is_victim(error):
            declare = functools.partial(self._declare, error)
            return exits.Uncaught(job=job, error=error, root_cause=error, afterwards=declare)
        failure = self._declare(error)
        if failure is None or (failure.ranks == (job.rank,) and failure.is_about(error)):
            # Nothing has explained the error, so it is shown as it would be without pglife.
            return exits.Uncaught(job=job, error=error)
        name = type(failure.error()).__name__
        return exits.Uncaught(
            job=job,
            error=error,
            summary=f"pglife: this rank ends with the {name} that was reported.",
            root_cause=failure.error() if job.rank in failure.ranks else None,
        )

    def _declare(self, error: BaseException) -> Failure | None:
        """Note that ``error`` is ending the process, and return the world's failure."""
        self._is_failing = True
        return self._worlds()[-1].declare(error) if self._worlds() else None

    def _declare_timeout(self, job: Job, error: BaseException) -> None:
        """Fail the world over a timeout. This rank is the root cause only if it was late itself."""
        failure = self._declare(error)
        if failure is None or job.rank in failure.ranks:
            root_cause.tell_torchrun(failure.error() if failure else error)

    def _sys_exit(self, exit: Callable[..., None], code: object = None, /) -> None:
        """Stand in for ``sys.exit``.

        The script may yet catch the exit, so it is only noted, unless ``mp.spawn`` calls it for the
        script's exception.
        """
        caller = _caller() if is_main_thread() else None
        if caller:
            is_success = code is None or (isinstance(code, int) and code == 0)
            self._is_failing = not is_success
            error = sys.exc_info()[1] if self._is_failing else None
            if error and frames.is_spawns(caller.f_code):
                self._is_spawned = True
                self._declare(error)
            elif (world := self.open) and places.is_users(caller.f_code):
                self._exit = world.exit_from(error, None)
                self._is_own_error = isinstance(error, Exception) and not _is_victim(error)
            del error, caller  # They would make a cycle with the traceback of the exit.
        exit(code)

    def _os_exit(self, exit: Callable[[int], None], /, status: int) -> None:
        """Stand in for ``os._exit``. With status 0 the rank has finished, and has not died."""
        status = operator.index(status)
        try:
            caller = _caller()
            if caller and caller.f_globals.get("__name__") in _FORKERS:  # This is a usual exit.
                self._is_failing |= status != 0
                self.at_exit()
                self.at_last()
            elif status == 0 or (self.open and self.open.job.failure):
                self._part_at_once()
        finally:
            exit(status)

    def _exec(self, replace: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """Stand in for ``os.execv`` and ``os.execve``, after which the rank is gone."""
        self._part_at_once()
        replace(*args, **kwargs)

    def _part_at_once(self) -> None:
        """Print the report or say farewell now, since no exit handler will run."""
        world = self.open
        if world is None:
            return
        if failure := world.job.failure:
            world.announce(failure)
            world.history.close()
        else:
            with contextlib.suppress(StageError):
                world.part(Exit(is_final=True, place=places.here()))

    def _note_fatal(self) -> None:
        """Declare an uncaught exception that the hook has not seen."""
        if not self._is_failing and (error := _fatal()):
            self._declare(error)

    def at_exit(self) -> None:
        """Leave the world as the process exits.

        The groups stay as they are, since some of the script's exit handlers may come later.
        """
        if self.has_exited:
            return
        self.has_exited = True
        self._note_fatal()
        if world := self.open:
            try:
                world.part(attrs.evolve(self._exit, is_final=True))
            except StageError:
                self._must_fail = not self._is_failing
        for lingering in self._lingering():
            # multiprocessing is about to end ranks that are daemons, so there is no use in waiting.
            seconds = 0 if _has_daemon_ranks(lingering.job) else timing.proof_of_leaving
            lingering.before_exit(seconds)
        cause = self._exit.handling
        if world and cause and self._is_own_error and not world.root.failure:
            world.note_failed_exit(cause)

    def at_last(self) -> None:
        """End what lingers, after the script's own exit handlers and finalisers."""
        for lingering in self._lingering():
            lingering.finish(is_last=not (self._is_failing or _has_started_ranks(lingering.job)))
        before_exit()
        hooks.unhook_all()
        exits.finish_exit(self._failed_exit(), code=1 if self._must_fail else 0)

    def _failed_exit(self) -> exits.FailedExit | None:
        """Return the failure of the last world, if it is ending the process."""
        worlds = self._worlds()
        if not (worlds and self._is_failing):
            return None
        failure = worlds[-1].root.failure
        return exits.FailedExit(worlds[-1].job, failure, self._is_spawned) if failure else None

    def _lingering(self) -> list[Lingering]:
        return [each.lingering for each in reversed(self._worlds()) if each.lingering]


def _fatal() -> BaseException | None:
    """Return the exception that ends the process, even if the script has replaced our hook."""
    error = exits.uncaught_error()
    if error is None:
        error = sys.exc_info()[1]  # A child of multiprocessing is still handling it.
    return None if isinstance(error, SystemExit) else error


def _has_started_ranks(job: Job) -> bool:
    """Return whether other ranks descend from this one. They may end only when it has."""
    me = job.members[job.rank]
    return any(me.pid in ancestors(each.pid) for each in directory_of(job).here)


def _has_daemon_ranks(job: Job) -> bool:
    """Return whether other ranks are daemon children of this one."""
    daemons = {each.pid for each in multiprocessing.active_children() if each.daemon}
    return any(each.pid in daemons for each in directory_of(job).here)


def _is_victim(error: BaseException) -> bool:
    """Return whether the error follows from a failure, and so adds nothing to the report."""
    is_reported = isinstance(error, StageError) and cause_of(error) is not None
    return is_reported or (frames.is_transport_error(error) and not frames.is_timeout(error))


def _caller() -> FrameType | None:
    """Return the frame that called a patched function. An exit handler has none."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if not frame.f_code.co_filename.startswith(places.PGLIFE):
            return frame
    return None
