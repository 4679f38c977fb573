"""The ``with`` statement's side of a scope."""

import functools
from types import TracebackType

from pglife._api import exits
from pglife._core.scope import Scope
from pglife._errors import UsageError
from pglife._runtime.options import Request
from pglife._runtime.process import Planner, process
from pglife._runtime.runtime import Runtime


class Block:
    """Can be entered again once it has been left."""

    def __init__(self, request: Request, planner: Planner) -> None:
        self._request, self._planner = request, planner
        self._open: tuple[Runtime, Scope] | None = None

    def _enter(self) -> tuple[Runtime, Scope]:
        if self._open and self._open[1] in self._open[0].job.stack:
            raise UsageError(
                f"{self._request.describe()} is already open, and cannot be entered inside "
                f"itself. Call pglife.{self._request.kind}() again for a nested one."
            )
        runtime, scope = process.enter(self._planner, self._request)
        assert scope is not None  # only a decorator retries
        self._open = runtime, scope
        exits.after_the_statement(self, functools.partial(runtime.leave_if_open, scope))
        return self._open

    @exits.watched
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if self._open is None:
            raise UsageError(f"{self._request.describe()} was never entered. Use it with `with`.")
        runtime, scope = self._open
        runtime.leave(scope, error)
