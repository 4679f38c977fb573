"""How a ``with`` statement enters and leaves a scope. ``decorated.py`` does so for a decorator."""

import functools
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import TypeVar

from pglife._api import missed_exit
from pglife._core.scope import Scope
from pglife._errors import UsageError
from pglife._options.options import Request
from pglife._resume.body import Body
from pglife._resume.resuming import commits_of, resuming_of
from pglife._world.process import Planner, process
from pglife._world.runtime import Runtime

T = TypeVar("T")


class Block:
    """The base of the context managers that ``stage``, ``split`` and ``group`` return.

    A block can be entered again once it has been left.
    """

    def __init__(self, request: Request, planner: Planner) -> None:
        self._request = request
        self._planner = planner
        # This is the latest scope that was planned. It stays here after the scope has ended.
        self._open: tuple[Runtime, Scope] | None = None

    def _enter(
        self,
        make_target: Callable[[Runtime, Scope], T],
        body: Body | None = None,
        frame: FrameType | None = None,
    ) -> T:
        """Enter the scope, and return what ``make_target`` makes of it for the ``as`` clause."""
        if self._open and self._open[1] in self._open[0].job.stack:
            raise UsageError(
                f"{self._request.describe()} is already open, and cannot be entered inside "
                f"itself. Call pglife.{self._request.kind}() again for a nested one."
            )
        missed_exit.unless_it_runs(self, self._leave_if_open)
        try:
            # The scope is noted before it opens, so that it is left even if the entry is cut short.
            note = functools.partial(setattr, self, "_open")
            process.enter(self._planner, self._request, note, body=body, code=frame)
            assert self._open is not None
            if resuming := resuming_of(self._open[1]):
                resuming.begin_body()
            return make_target(*self._open)
        except BaseException as error:
            self._leave_if_open(error)
            raise

    def _leave_if_open(self, error: BaseException) -> None:
        if self._open:
            self._open[0].leave_if_open(self._open[1], error)

    @missed_exit.watched
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if self._open is None:
            raise UsageError(f"{self._request.describe()} was never entered. Use it with `with`.")
        runtime, scope = self._open
        try:
            runtime.leave(scope, error, commits_of(scope))
        except BaseException as raised:
            self._leave_if_open(raised)
            raise
        missed_exit.has_run(self)
