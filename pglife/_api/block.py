"""The ``with`` statement's side of a scope."""

import functools
from collections.abc import Callable
from types import TracebackType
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
    """Can be entered again once it has been left."""

    def __init__(self, request: Request, planner: Planner) -> None:
        self._request, self._planner = request, planner
        self._open: tuple[Runtime, Scope] | None = None

    def _enter(self, give: Callable[[Runtime, Scope], T], body: Body | None = None) -> T:
        if self._open and self._open[1] in self._open[0].job.stack:
            raise UsageError(
                f"{self._request.describe()} is already open, and cannot be entered inside "
                f"itself. Call pglife.{self._request.kind}() again for a nested one."
            )
        missed_exit.unless_it_runs(self, self._leave_if_open)
        try:
            note = functools.partial(setattr, self, "_open")
            process.enter(self._planner, self._request, note, body=body)
            assert self._open is not None
            if resuming := resuming_of(self._open[1]):
                resuming.begin_body()
            return give(*self._open)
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
