"""The decorator's side of a stage: its attempts, and its result."""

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
from pglife._options import options
from pglife._options.options import Request
from pglife._resume.body import Invocation, ItemKey, Shared
from pglife._resume.resuming import commits_of, resuming_of
from pglife._teams.delivery import Delivery, packed
from pglife._text import shown
from pglife._world.process import Planner, process
from pglife._world.runtime import Runtime


class DecoratedCall:
    def __init__(
        self,
        request: Request,
        function: "functools.partial[Any]",
        planner: Planner = plan_stage,
        item: ItemKey | None = None,
        shared: Shared | None = None,
    ) -> None:
        self._request, self._function, self._planner = request, function, planner
        self._value: Any = None
        self._delivery: Delivery | None = None
        self._invocation = Invocation(function, item, shared)
        self._before = process.history.chain, process.history.savepoint()
        self._planned: collections.deque[tuple[Runtime, Scope]] = collections.deque(maxlen=1)

    def run(self) -> Any:
        try:
            with process.history.retrying() if self._request.retries else contextlib.nullcontext():
                life.run(self._enter, self._body, self._leave)
            return self._shared(self._delivery) if self._delivery else self._value
        except BaseException as error:
            for runtime, scope in self._planned:
                runtime.leave_if_open(scope, error)
            raise
        finally:
            self._value = self._delivery = None
            self._planned.clear()

    def _enter(self, attempt: int) -> Scope | None:
        self._value = self._delivery = None
        process.history.chain, mark = self._before  # each attempt has the same records
        process.history.rewind(mark)
        note, call = self._planned.append, self._invocation
        return process.enter(self._planner, self._request, note, attempt, call)

    def _body(self, scope: Scope) -> None:
        if not scope.plan.members:
            return
        resuming = resuming_of(scope)
        self._value = resuming.run() if resuming else self._function()
        if inspect.iscoroutine(self._value):
            self._value.close()
            raise options.deferred_body(self._function.func, f"pglife.{self._request.kind}")

    def _leave(self, scope: Scope, error: BaseException | None) -> bool:
        runtime = self._planned[0][0]
        try:
            commits = [*commits_of(scope), *self._sharing(runtime.job, error)]
            return runtime.leave(scope, error, commits)
        finally:
            del error  # or the exception that replaces it would keep its frames and groups

    def _sharing(self, job: Job, error: BaseException | None) -> list[life.Commit]:
        request = self._request
        if not request.share and request.items is None:
            return []
        what = f"stage {shown(request.name)} has share=True"
        self._delivery = Delivery(job, self._value, functools.partial(packed, what=what))
        return [Share(self._delivery, error is not None)]

    def _shared(self, delivery: Delivery) -> Any:
        """The first member's value; of a split, each part's by name; of a map, each team's."""
        request, plan = self._request, self._planned[0][1].plan
        if not (values := [delivery.values[rank] for rank in plan.firsts]):
            return None  # the rank is no member of the enclosing stage
        if request.parts:
            found = dict(zip(sorted(request.parts), values, strict=True))
            return {name: found[name] for name in request.parts}
        return values[0] if request.items is None else values
