"""The ways out of a protected process. Python tells an exit handler nothing of which it was."""

import contextlib
import functools
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

import attrs

from pglife._core.job import Job
from pglife._diagnostics import places
from pglife._diagnostics.failure import Failure, cause_of
from pglife._errors import StageError
from pglife._monitor.signals import is_main_thread
from pglife._rendezvous.process import ancestors
from pglife._runtime import uncaught
from pglife._runtime.process import process
from pglife._runtime.protected_world import Exit, ProtectedWorld
from pglife._torch import frames
from pglife._torch.shutdown import before_exit

_FOR_A_PROOF = 1.5  # seconds for which an exit waits, in case others are blocked on this rank


class Exits:
    def __init__(self, worlds: Callable[[], Sequence[ProtectedWorld]]) -> None:
        self._worlds = worlds
        self._exit = Exit()  # as the last `sys.exit` would have it
        self._is_failing = self._is_watching = self.has_exited = False

    @property
    def open(self) -> ProtectedWorld | None:
        return next((each for each in self._worlds() if each.is_open), None)

    def watch(self) -> None:
        """As a world opens."""
        self._exit, self._is_failing = Exit(), False
        if not isinstance(sys.excepthook, _Hook):
            sys.excepthook = _Hook(self._uncaught, sys.excepthook)
        if not self._is_watching:
            self._is_watching = True
            sys.exit = _preceded(sys.exit, self._before_exit)
            os._exit = _preceded(os._exit, self._before_hard_exit)
        uncaught.at_childs_exit(self.at_exit)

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

    def _before_exit(self, code: object = None, /) -> None:
        """The script may yet catch it, unless ``mp.spawn`` calls it for the script's exception."""
        if not is_main_thread():
            return
        self._is_failing = code is not None and not (isinstance(code, int) and code == 0)
        error = sys.exc_info()[1] if self._is_failing else None
        if error and frames.is_spawns(sys._getframe(2).f_code):
            self._declare(error)
        elif world := self.open:
            self._exit = world.exit_from(error, None)

    def _before_hard_exit(self, status: int) -> None:
        """With 0 the rank has finished, and has not died."""
        if world := self.open:
            with contextlib.suppress(StageError):
                if failure := world.job.failure:
                    world.announce(failure)
                elif status == 0:
                    world.part(Exit(destroy=lambda: None, place=places.here()))

    def at_exit(self) -> None:
        if self.has_exited or not (worlds := self._worlds()):
            return
        self.has_exited, is_spoilt = True, False
        if not self._is_failing and (error := _fatal()):
            self._declare(error)
        if world := self.open:
            try:
                world.part(attrs.evolve(self._exit, destroy=world.groups.destroy_all))
            except StageError:
                is_spoilt = not self._is_failing
        for lingering in filter(None, (each.lingering for each in reversed(worlds))):
            children, daemons = _started_here(lingering.job)
            lingering.finish(
                _FOR_A_PROOF * (not daemons), is_last=not (self._is_failing or children)
            )
        before_exit()
        if self._is_failing and (failure := worlds[-1].root.failure):
            uncaught.let_the_culprit_exit_first(worlds[-1].job, failure)
        if is_spoilt:
            uncaught.exit_failed()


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
    pids = {each.pid for each in job.members if each.machine == me.machine}
    daemons = {each.pid for each in multiprocessing.active_children() if each.daemon}
    return any(me.pid in ancestors(pid) for pid in pids), bool(pids & daemons)


def _is_victim(error: BaseException) -> bool:
    """Whether it follows from a failure, and so says nothing that the report does not."""
    is_reported = isinstance(error, StageError) and cause_of(error) is not None
    return is_reported or (frames.is_transport_error(error) and not frames.is_timeout(error))


@attrs.frozen
class _Hook:
    _handle: Callable[..., None]
    _previous: Callable[..., object]

    def __call__(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        self._handle(error, functools.partial(self._previous, kind, error, trace))


def _preceded(function: Callable[..., Any], first: Callable[..., None]) -> Any:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        first(*args, **kwargs)
        return function(*args, **kwargs)

    return call
