"""The ways out of a protected process. Python tells an exit handler nothing of which it was."""

import contextlib
import functools
import multiprocessing
import operator
import sys
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import attrs

from pglife._core.job import Job
from pglife._core.scope import Phase
from pglife._diagnostics import places
from pglife._diagnostics.failure import Failure, cause_of
from pglife._errors import StageError
from pglife._os.processes import ancestors
from pglife._os.threads import is_main_thread
from pglife._protect.lingering import Lingering
from pglife._protect.protected_world import Exit, ProtectedWorld
from pglife._rendezvous.directory import directory_of
from pglife._timing import timing
from pglife._torch import frames
from pglife._torch.following import traffic
from pglife._torch.patching.installing import Patches
from pglife._torch.shutdown import before_exit
from pglife._world import uncaught
from pglife._world.process import process

_FORKERS = ("multiprocessing.popen_fork", "multiprocessing.forkserver")


class Exits:
    def __init__(self, worlds: Callable[[], Sequence[ProtectedWorld]]) -> None:
        self._worlds = worlds
        self._exit = Exit()  # as the last `sys.exit` would have it
        self._is_failing = self._is_spoilt = self.has_exited = False
        self._hook = Patches()
        self._patches = Patches()
        self._is_spawned = False  # known once it fails

    @property
    def open(self) -> ProtectedWorld | None:
        """Not while it opens or closes, in the midst of which a signal's handler may ask."""
        running = (w for w in self._worlds() if w.is_open and w.job.stack)
        return next((each for each in running if each.root.phase is Phase.RUNNING), None)

    def watch(self) -> None:
        """As a world opens."""
        self._exit, self._is_failing = Exit(), False
        self._hook.remove()  # The script may have set a hook of its own since the last init.
        self._hook.wrap("sys:excepthook", self._except)
        self._patches.wrap("sys:exit", self._exit_softly)
        self._patches.wrap("os:_exit", self._exit_hard)
        self._patches.wrap("os:execv", self._exec)
        self._patches.wrap("os:execve", self._exec)
        uncaught.at_childs_exit(self._note_fatal)

    def _uncaught(self, error: BaseException, show: Callable[[], object]) -> None:
        is_ours = self._worlds() and process.runtime in (None, self.open)
        if not is_ours or uncaught.is_interactive():
            show()
            return
        job = self._worlds()[-1].job
        if not _is_victim(error):
            uncaught.tell_torchrun(error)
            uncaught.show_with_rank(job, show)
            self._declare(error)
            return
        if failure := self._declare(error):
            name = type(failure.error()).__name__
            show = uncaught.saying(f"pglife: this rank ends with the {name} that was reported.")
            if job.rank in failure.ranks:
                uncaught.tell_torchrun(failure.error())
        uncaught.show_with_rank(job, show)

    def _declare(self, error: BaseException) -> Failure | None:
        self._is_failing = True
        return self._worlds()[-1].declare(error) if self._worlds() else None

    def _except(
        self, hook: Callable[..., object], kind: type, error: BaseException, trace: object
    ) -> None:
        self._uncaught(error, functools.partial(hook, kind, error, trace))

    def _exit_softly(self, exit: Callable[..., None], code: object = None, /) -> None:
        """The script may yet catch it, unless ``mp.spawn`` calls it for the script's exception."""
        if is_main_thread() and (caller := _caller()):
            self._is_failing = code is not None and not (isinstance(code, int) and code == 0)
            error = sys.exc_info()[1] if self._is_failing else None
            if error and frames.is_spawns(caller.f_code):
                self._is_spawned = True
                self._declare(error)
            elif (world := self.open) and places.is_users(caller.f_code):
                self._exit = world.exit_from(error, None)
            del error, caller  # They would make a cycle with the traceback of the exit.
        exit(code)

    def _exit_hard(self, exit: Callable[[int], None], /, status: int) -> None:
        """With 0 the rank has finished, and has not died."""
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
        self._part_at_once()
        replace(*args, **kwargs)

    def _part_at_once(self) -> None:
        if (world := self.open) and (failure := world.job.failure):
            world.announce(failure)
        elif world:
            with contextlib.suppress(StageError):
                world.part(Exit(is_final=True, place=places.here()))

    def _note_fatal(self) -> None:
        if not self._is_failing and (error := _fatal()):
            self._declare(error)

    def at_exit(self) -> None:
        """The groups stay as they are, since some of the script's exit handlers may come later."""
        if self.has_exited:
            return
        self.has_exited = True
        self._note_fatal()
        if world := self.open:
            try:
                world.part(attrs.evolve(self._exit, is_final=True))
            except StageError:
                self._is_spoilt = not self._is_failing
        for lingering in self._lingering():
            has_daemons = _started_here(lingering.job)[1]  # which multiprocessing is about to end
            lingering.before_exit(0 if has_daemons else timing.proof_of_leaving)

    def at_last(self) -> None:
        for lingering in self._lingering():
            lingering.finish(is_last=not (self._is_failing or _started_here(lingering.job)[0]))
        before_exit()
        traffic.unhook_all()
        for world in self._worlds()[-1:]:
            if self._is_failing and world.root.failure:
                uncaught.let_the_culprit_exit_first(
                    world.job, world.root.failure, is_spawned=self._is_spawned
                )
        if self._is_spoilt:
            uncaught.exit_failed()

    def _lingering(self) -> list[Lingering]:
        return [each.lingering for each in reversed(self._worlds()) if each.lingering]


def _fatal() -> BaseException | None:
    """The exception that ends the process, where the script has replaced our excepthook."""
    error = sys.exc_info()[1]  # in a child of multiprocessing
    last = None if uncaught.is_interactive() else getattr(sys, "last_value", None)
    if last is not None and last.__traceback__ and not last.__traceback__.tb_frame.f_back:
        error = last  # and is not one that pytest has caught
    return None if isinstance(error, SystemExit) else error


def _started_here(job: Job) -> tuple[bool, bool]:
    """Whether other ranks descend from this one, and are daemons. They may end only when it has."""
    me = job.members[job.rank]
    pids = {each.pid for each in directory_of(job).here}
    daemons = {each.pid for each in multiprocessing.active_children() if each.daemon}
    return any(me.pid in ancestors(pid) for pid in pids), bool(pids & daemons)


def _is_victim(error: BaseException) -> bool:
    """Whether it follows from a failure, and so says nothing that the report does not."""
    is_reported = isinstance(error, StageError) and cause_of(error) is not None
    return is_reported or (frames.is_transport_error(error) and not frames.is_timeout(error))


def _caller() -> FrameType | None:
    """Return the frame that called a patched function. An exit handler has none."""
    outwards = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((f for f in outwards if not f.f_code.co_filename.startswith(places.PGLIFE)), None)
