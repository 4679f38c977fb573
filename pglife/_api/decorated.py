"""How a decorated function runs as a stage: its attempts, and its result.

``block.py`` does the same for a ``with`` statement, which can be neither retried nor skipped.
"""

import collections
import contextlib
import functools
import inspect
from typing import Any

from pglife._core import life
from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._core.share import Share
from pglife._groups.stage_groups import plan_stage
from pglife._options import validation
from pglife._options.options import Request
from pglife._resume.body import Invocation, ItemKey, Shared
from pglife._resume.resuming import commits_of, resuming_of
from pglife._teams.delivery import Delivery, packed
from pglife._text import shown
from pglife._world.process import Planner, process
from pglife._world.runtime import Runtime


class DecoratedCall:
    """One call of a decorated function. The core calls its three steps once for each attempt.

    ``item`` and ``shared`` are given only for an item of a map. ``users_code`` is the user's
    function, if ``function`` is pglife's own.
    """

    def __init__(
        self,
        request: Request,
        function: "functools.partial[Any]",
        planner: Planner = plan_stage,
        item: ItemKey | None = None,
        shared: Shared | None = None,
        users_code: "functools.partial[Any] | None" = None,
    ) -> None:
        self._request = request
        self._function = function
        self._users_code = users_code or function
        self._planner = planner
        self._value: Any = None
        self._delivery: Delivery | None = None
        self._invocation = Invocation(function, item, shared)
        self._chain_before = process.history.chain
        self._savepoint = process.history.savepoint()
        # This holds the scope of the latest attempt, from before that opens.
        self._planned: collections.deque[tuple[Runtime, Scope]] = collections.deque(maxlen=1)

    def run(self) -> Any:
        """Run the stage, with its retries, and return this rank's result or the shared one."""
        try:
            with process.history.retrying() if self._request.retries else contextlib.nullcontext():
                life.run(self._enter, self._body, self._leave)
            return self._shared_result(self._delivery) if self._delivery else self._value
        except BaseException as error:
            for runtime, scope in self._planned:
                runtime.leave_if_open(scope, error)
            raise
        finally:
            self._value = self._delivery = None
            self._planned.clear()

    def _enter(self, attempt: int) -> Scope | None:
        self._value = self._delivery = None
        # Each attempt starts from the same history, and so finds the same records.
        process.history.chain = self._chain_before
        process.history.rewind(self._savepoint)
        note = self._planned.append
        return process.enter(
            self._planner, self._request, note, attempt, self._invocation, self._users_code
        )

    def _body(self, scope: Scope) -> None:
        if not scope.plan.members:
            return
        resuming = resuming_of(scope)
        self._value = resuming.run() if resuming else self._function()
        if inspect.iscoroutine(self._value):
            self._value.close()
            raise validation.deferred_body(self._function.func, f"pglife.{self._request.kind}")

    def _leave(self, scope: Scope, error: BaseException | None) -> bool:
        """Leave the attempt's scope, and return whether the ranks have agreed to retry."""
        runtime = self._planned[0][0]
        try:
            commits = [*commits_of(scope), *self._sharing(runtime.job, error)]
            return runtime.leave(scope, error, commits)
        finally:
            # Otherwise the exception that replaces this one would hold its frames and groups.
            del error

    def _sharing(self, job: Job, error: BaseException | None) -> list[life.Commit]:
        """Return the commit that sends the result to every rank, in a list, if it is shared."""
        request = self._request
        if not request.share and request.items is None:
            return []
        what = f"stage {shown(request.name)} has share=True"
        self._delivery = Delivery(job, self._value, functools.partial(packed, what=what))
        return [Share(self._delivery, error is not None)]

    def _shared_result(self, delivery: Delivery) -> Any:
        """Return the first member's value.

        A split gives a dict with that of each part, and a map a list with that of each team.
        """
        request = self._request
        _, scope = self._planned[0]
        values = [delivery.values[rank] for rank in scope.plan.firsts]
        if not values:
            return None  # This rank is no member of the enclosing stage.
        if request.parts:
            found = dict(zip(sorted(request.parts), values, strict=True))
            return {name: found[name] for name in request.parts}
        return values[0] if request.items is None else values
