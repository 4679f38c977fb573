"""``world``, ``current`` and ``shutdown``."""

import functools
import os
from collections.abc import Callable
from types import TracebackType
from typing import ParamSpec, TypeVar

from pglife._api import missed_exit
from pglife._api.handle import Stage, handle_of
from pglife._errors import UsageError
from pglife._groups.owned import innermost_stage
from pglife._options import options
from pglife._options.options import Duration, WorldOptions
from pglife._torch.backends import checked_backend
from pglife._world import opening
from pglife._world.process import process

P = ParamSpec("P")
R = TypeVar("R")


class World:
    """What ``pglife.world(...)`` returns: a context manager and a decorator."""

    def __init__(self, chosen: WorldOptions) -> None:
        self._options = chosen
        self._leaves: list[Callable[[BaseException], None] | None] = []  # None: not its world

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
        *self._leaves, leave = self._leaves  # no call, after which a handler could run
        if leave:
            try:
                process.close(error)
            except BaseException as raised:
                leave(raised)
                raise
            missed_exit.has_run(self)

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
    warn_after: Duration | None = None,
    strict: bool | None = None,
) -> World:
    """The job's default group, as a context manager or a decorator. Gives the root ``Stage``.

    Optional: the first stage opens a world with the defaults, which lasts until ``shutdown()``
    or exit. A default group that exists is adopted and left as found. Inside another world this
    reuses that one, and options that conflict with it are a ``UsageError``.

    Entry blocks until every rank has come, for ``rendezvous_timeout`` at most. ``timeout`` bounds
    each collective and each wait for a member, and stages inherit it. After a failure, ranks wait
    up to ``grace`` for one that is still at work. After ``warn_after``, 30 s by default, the job
    logs whom it waits for. With ``strict``, ranks compare each collective before it starts, and
    their DDP replicas at a stage's end.
    """
    return World(
        WorldOptions.of(
            backend=None if backend is None else checked_backend(backend),
            timeout=timeout,
            rendezvous_timeout=rendezvous_timeout,
            rank=rank,
            world_size=world_size,
            init_method=init_method,
            devices_per_rank=None
            if isinstance(devices_per_rank, _One)
            else options.whole(devices_per_rank, "devices_per_rank", 1),
            grace=None if isinstance(grace, _Default) else options.seconds(grace, "grace"),
            warn_after=warn_after,
            strict=strict,
        )
    )


def current() -> Stage:
    """The innermost open stage."""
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
