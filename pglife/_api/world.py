"""``pglife.world``, ``pglife.current`` and ``pglife.shutdown``.

A process has at most one open world, which ``_world/process.py`` opens and closes.
"""

import functools
import os
from collections.abc import Callable
from types import TracebackType
from typing import ParamSpec, TypeVar

from pglife._api import missed_exit
from pglife._api.handle import Stage, handle_of
from pglife._errors import UsageError
from pglife._groups.owned import innermost_stage
from pglife._options import validation
from pglife._options.options import WorldOptions
from pglife._options.validation import Duration, Folder
from pglife._resume.folders import Folders
from pglife._storage.location import Location
from pglife._torch.backends import checked_backend
from pglife._world import opening
from pglife._world.process import process

P = ParamSpec("P")
R = TypeVar("R")


class World:
    """What ``pglife.world(...)`` returns: a context manager and a decorator."""

    def __init__(self, chosen: WorldOptions) -> None:
        self._options = chosen
        # For each open entry, this has the function that leaves the world after an error. It has
        # None for an entry that found the world open, and so must not close it.
        self._leaves: list[Callable[[BaseException], None] | None] = []
        self._outer_folders: list[tuple[Folders, Location | None]] = []

    def __enter__(self) -> Stage:
        with process.entering():
            runtime = process.runtime
            # The world that spawn() opened on a guess gives way to the one that is asked for.
            guessed = process.assigned and runtime and runtime.implicit and not runtime.open_stage
            if guessed and runtime and opening.conflicts(self._options, runtime.settings):
                process.close(None)
                runtime = None
            if runtime:
                opening.require_no_conflict(self._options, runtime.settings)
            opened = runtime or process.open(self._options, implicit=False)
            root = opened.job.stack[0]
            leave = None if runtime else functools.partial(opened.leave_if_open, root)
            if self._options.folder:
                self._outer_folders.append((opened.folders, opened.folders.default))
                opened.folders.default = self._options.folder.anchored()
                opened.history.choose(opened.folders.default)
            self._leaves.append(leave)
            if leave:
                missed_exit.unless_it_runs(self, leave)
            return handle_of(opened, root)

    @missed_exit.watched
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        # This avoids `pop()`, since a signal handler could run after any call.
        *self._leaves, leave = self._leaves
        if self._outer_folders:
            *self._outer_folders, (folders, outer) = self._outer_folders
            folders.default = outer
        if leave:
            try:
                process.close(error)
            except BaseException as raised:
                leave(raised)
                raise
            missed_exit.has_run(self)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        validation.plain_function(function, "pglife.world")

        @functools.wraps(function)
        def in_world(*args: P.args, **kwargs: P.kwargs) -> R:
            with World(self._options):
                return function(*args, **kwargs)

        return in_world


class _DefaultFloat(float):
    """A default value that can be told from the same number given by the user.

    Only a value that was given can conflict with a world that is already open.
    """


class _DefaultInt(int):
    """The same as ``_DefaultFloat``, for an integer."""


def world(
    *,
    backend: str | None = None,
    timeout: Duration | None = None,
    rendezvous_timeout: Duration | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    init_method: str | None = None,
    devices_per_rank: int = _DefaultInt(1),
    grace: Duration = _DefaultFloat(opening.GRACE),  # noqa: B008
    warn_after: Duration | None = None,
    strict: bool | None = None,
    folder: Folder | None = None,
) -> World:
    """Open the job's default group, as a context manager or a decorator.

    Entering it gives the root ``Stage``. It is optional: the first stage opens a world with the
    defaults, which lasts until ``shutdown()`` or exit. A default group that exists is adopted and
    left as found. Inside another world this reuses that one, and options that conflict with it are
    a ``UsageError``.

    Entry blocks until every rank has come, for ``rendezvous_timeout`` at most. ``timeout`` bounds
    each collective and each wait for a member, and stages inherit it. After a failure, ranks wait
    up to ``grace`` for one that is still at work. After ``warn_after``, 30 s by default, the job
    logs whom it waits for. With ``strict``, ranks compare each collective before it starts, and
    their DDP replicas at a stage's end. ``folder``, by default ``PGLIFE_FOLDER``, is the run's
    folder, in which stages with ``resume=True`` have their records.
    """
    if backend is not None:
        backend = checked_backend(backend)
    given_devices = None
    if not isinstance(devices_per_rank, _DefaultInt):
        given_devices = validation.positive(devices_per_rank, "devices_per_rank")
    given_grace = None
    if not isinstance(grace, _DefaultFloat):
        given_grace = validation.seconds(grace, "grace")
    return World(
        WorldOptions.of(
            backend=backend,
            timeout=timeout,
            rendezvous_timeout=rendezvous_timeout,
            rank=rank,
            world_size=world_size,
            init_method=init_method,
            devices_per_rank=given_devices,
            grace=given_grace,
            warn_after=warn_after,
            strict=strict,
            folder=folder,
        )
    )


def current() -> Stage:
    """Return the innermost open stage."""
    if process.runtime is None:
        raise UsageError(
            "pglife.current() was called with no world open. Call it inside pglife.stage() or "
            "pglife.world()."
        )
    return handle_of(process.runtime, innermost_stage(process.runtime.job)[0])


def shutdown() -> None:
    """Close the implicit world, if there is one, once every rank has called this or exited."""
    runtime = process.runtime
    if runtime is None or not runtime.implicit or runtime.pid != os.getpid():
        return
    if scope := runtime.open_stage:
        raise UsageError(
            f"pglife.shutdown() was called inside {scope.plan.request}. "
            "Call it after the last stage has ended."
        )
    process.shut_down()
