"""``protect()``: a world for each ``init_process_group``, until its destroy or the exit."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any

import torch.distributed as dist

from pglife._core import blame
from pglife._diagnostics import places
from pglife._diagnostics.failure import Failure, cause_of
from pglife._errors import StageError
from pglife._monitor.signals import is_main_thread
from pglife._runtime import protected_opening, uncaught
from pglife._runtime.process import process
from pglife._runtime.protected_world import Exit, ProtectedWorld
from pglife._store.server import Server
from pglife._torch import creation, frames
from pglife._torch.shutdown import before_exit


class Protection:
    """The process-wide state of that. Only the thread that calls torch writes it."""

    def __init__(self) -> None:
        self._worlds: list[ProtectedWorld] = []  # those that linger, and last any open one
        self._inherited: list[
            ProtectedWorld
        ] = []  # to free a group joins threads that a fork lacks
        self._servers: list[Server] = []  # of a default group that pglife's own API has adopted
        self._exit = Exit()  # as the last `sys.exit` would have it
        self._is_failing = self._has_exited = False
        self._is_hooked = False
        os.register_at_fork(after_in_child=self._after_fork)

    @property
    def _open(self) -> ProtectedWorld | None:
        return next((each for each in self._worlds if each.is_open), None)

    def init(
        self, launched: dict[str, str], torchs: Callable[..., Any], given: dict[str, Any]
    ) -> None:
        """``launched`` is the environment before the script could change MASTER_PORT."""
        if (world := self._open) and not creation.has_default():  # it was aborted, not destroyed
            world.part(Exit(destroy=world.groups.destroy_all))
        self._worlds = [
            w for w in self._worlds if w.is_open or (w.lingering and not w.lingering.free())
        ]
        is_free = not (process.runtime or creation.has_default() or self._has_exited)
        found = is_free and protected_opening.prepare(given, launched, process.worlds)
        if not found:
            return torchs(**given)  # type: ignore[no-any-return]
        world, trace = found
        self._worlds.append(world)
        self._exit, self._is_failing = Exit(), False
        self._hook()
        process.protect(world, self._hand_over)
        world.open(adopted=False, trace=trace)

    def destroy(self, torchs: Callable[..., Any], given: dict[str, Any]) -> None:
        world, group = self._open, given.get("group")
        if group is not None and group is not dist.group.WORLD:
            torchs(**given)
        elif world and creation.has_default():
            error = sys.exc_info()[1]
            world.part(self._exit_from(world, error, functools.partial(torchs, **given)))
        elif creation.has_default() or not self._has_exited:
            torchs(**given)
            self._servers.clear()

    def _exit_from(
        self, world: ProtectedWorld, error: BaseException | None, destroy: Callable[[], None] | None
    ) -> Exit:
        """``error`` is being handled, and may yet be caught."""
        handling = None
        if error is not None and not (isinstance(error, SystemExit) or world.job.failure):
            handling = blame.in_case(world.job, world.root, error)
        return Exit(destroy=destroy, handling=handling, place=places.here())

    def _hand_over(self) -> None:
        """The script uses pglife itself, which adopts its group as it would without protection."""
        if world := self._open:
            self._servers += [world.session.server.share()] if world.session.server else []
            world.part(Exit())

    # The ways out of the process

    def _hook(self) -> None:
        if not isinstance(sys.excepthook, _Hook):
            sys.excepthook = _Hook(self._uncaught, sys.excepthook)
        if not self._is_hooked:
            self._is_hooked = True
            sys.exit = _preceded(sys.exit, self._before_exit)
            os._exit = _preceded(os._exit, self._before_hard_exit)
        uncaught.at_childs_exit(self.at_exit)

    def _uncaught(self, error: BaseException, show: Callable[[], object]) -> None:
        if (
            not self._worlds
            or process.runtime not in (None, self._open)
            or uncaught.is_interactive()
        ):
            show()
            return
        world, is_victim = self._worlds[-1], _is_victim(error)
        if not is_victim:
            uncaught.show_with_rank(world.job, show)
        failure = self._declare(error)
        if not is_victim or (failure and world.job.rank in failure.ranks):
            uncaught.tell_torchrun(failure.error() if is_victim and failure else error)
        if is_victim and failure:
            name = type(failure.error()).__name__
            show = uncaught.saying(f"pglife: this rank ends with the {name} that was reported.")
        if is_victim:
            uncaught.show_with_rank(world.job, show)

    def _declare(self, error: BaseException) -> Failure | None:
        self._is_failing = True
        return self._worlds[-1].declare(error) if self._worlds else None

    def _before_exit(self, code: object = None, /) -> None:
        """The script may yet catch it, unless ``mp.spawn`` calls it for the script's exception."""
        if not is_main_thread():
            return
        error = sys.exc_info()[1]
        self._is_failing = code not in (None, 0)
        if error and self._is_failing and frames.is_spawns(sys._getframe(2).f_code):
            self._declare(error)
        elif world := self._open:
            self._exit = self._exit_from(world, error if self._is_failing else None, None)

    def _before_hard_exit(self, status: int) -> None:
        """With 0 the rank has finished, and has not died."""
        if world := self._open:
            with contextlib.suppress(StageError):
                if failure := world.job.failure:
                    world.announce(failure)
                elif status == 0:
                    world.part(Exit(destroy=lambda: None, place=places.here()))

    def at_exit(self) -> None:
        if self._has_exited or not self._worlds:
            return
        self._has_exited = True
        # A script's own excepthook may have replaced ours.
        error = None if uncaught.is_interactive() else getattr(sys, "last_value", None)
        error = error or sys.exc_info()[1]
        if error and not isinstance(error, SystemExit) and not self._is_failing:
            self._declare(error)
        is_spoilt = False
        if world := self._open:
            how = Exit(
                destroy=world.groups.destroy_all,
                handling=self._exit.handling,
                place=self._exit.place,
            )
            try:
                world.part(how)
            except StageError:
                is_spoilt = not self._is_failing
        last = self._worlds[-1]
        for each in filter(None, (each.lingering for each in reversed(self._worlds))):
            each.finish(is_failing=self._is_failing)
        before_exit()
        if self._is_failing and last.root.failure:
            uncaught.let_the_culprit_exit_first(last.job, last.root.failure)
        if is_spoilt:
            uncaught.exit_failed()

    def _after_fork(self) -> None:
        for world in self._worlds:
            world.disown()
        for server in self._servers:
            server.disown()
        self._inherited += self._worlds
        self._worlds, self._has_exited = [], False


def _is_victim(error: BaseException) -> bool:
    """Whether it follows from a failure, and so says nothing that the report does not."""
    is_reported = isinstance(error, StageError) and cause_of(error) is not None
    return is_reported or (frames.is_transport_error(error) and not frames.is_timeout(error))


class _Hook:
    def __init__(self, handle: Callable[..., None], previous: Callable[..., object]) -> None:
        self._handle, self._previous = handle, previous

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


protection = Protection()
