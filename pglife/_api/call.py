"""The decorator's side of a stage: its attempts, and its result."""

import collections
import functools
import inspect
import io
import pickle
from typing import Any

import torch

from pglife._core import life
from pglife._core.scope import Scope
from pglife._core.share import Share
from pglife._errors import UsageError
from pglife._resume.call import Invocation
from pglife._runtime import options
from pglife._runtime.options import Request
from pglife._runtime.process import process
from pglife._runtime.resuming import commits_of, resuming_of
from pglife._runtime.runtime import Runtime
from pglife._runtime.stage_groups import plan_stage
from pglife._text import one_line, shown


class Call:
    def __init__(self, request: Request, function: "functools.partial[Any]") -> None:
        self._request, self._function = request, function
        self._value: Any = None
        self._invocation = Invocation(function)
        self._history = process.history.digest
        self._planned: collections.deque[tuple[Runtime, Scope]] = collections.deque(maxlen=1)

    def run(self) -> Any:
        try:
            life.run(self._enter, self._body, self._leave)
            return self._value
        except BaseException as error:
            for runtime, scope in self._planned:
                runtime.leave_if_open(scope, error)
            raise
        finally:
            self._value = None
            self._planned.clear()

    def _enter(self, attempt: int) -> Scope | None:
        self._value = None
        process.history.digest = self._history  # each attempt has the same records
        note, call = self._planned.append, self._invocation
        return process.enter(plan_stage, self._request, note, attempt, call)

    def _body(self, scope: Scope) -> None:
        if not scope.plan.members:
            return
        resuming = resuming_of(scope)
        self._value = resuming.run() if resuming else self._function()
        if inspect.iscoroutine(self._value):
            self._value.close()
            raise options.deferred_body(self._function.func, f"pglife.{self._request.kind}")

    def _leave(self, scope: Scope, error: BaseException | None) -> bool:
        share = [Share(self._pack, self._unpack, error is not None)] * self._request.share
        try:
            return self._planned[0][0].leave(scope, error, [*commits_of(scope), *share])
        finally:
            del error  # or the exception that replaces it would keep its frames and groups

    def _pack(self) -> memoryview:
        buffer = io.BytesIO()
        try:
            torch.save(self._value, buffer, pickle_protocol=pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            raise UsageError(
                f"stage {shown(self._request.name)} has share=True, but its result, a "
                f"{type(self._value).__name__}, cannot be pickled: {one_line(str(error))}. Return "
                "plain data, such as a state dict."
            ) from error
        return buffer.getbuffer()

    def _unpack(self, data: bytes) -> None:
        self._value = torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
