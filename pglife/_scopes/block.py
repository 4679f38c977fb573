"""The ``with`` statement's side of a scope."""

from collections.abc import Callable
from types import TracebackType
from typing import Generic, TypeVar

from pglife._errors import UsageError
from pglife._scopes.frame import Frame
from pglife._scopes.options import Request, WorldOptions
from pglife._scopes.runtime import Runtime
from pglife._scopes.world import process

F = TypeVar("F", bound=Frame)


def enter(make: Callable[[Runtime], F], retry: bool = False) -> F | None:
    """Open a frame, and the implicit world if there is none. None: it failed, so try again."""
    with process.entering():
        frame = make(process.runtime or process.open(WorldOptions(), implicit=True))
        return frame if frame.open(retry) else None


class Block(Generic[F]):
    """Can be entered again once it has been left."""

    def __init__(self, request: Request, make: Callable[[Runtime, Request], F]) -> None:
        self._request, self._make = request, make
        self._frame: F | None = None

    def _enter(self) -> F:
        if self._frame is not None and self._frame in self._frame.runtime.frames:
            raise UsageError(
                f"{self._request.describe()} is already open, and cannot be entered inside "
                f"itself. Call pglife.{self._request.kind}() again for a nested one."
            )
        self._frame = enter(lambda runtime: self._make(runtime, self._request))
        assert self._frame is not None
        return self._frame

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if self._frame is None:
            raise UsageError(f"{self._request.describe()} was never entered. Use it with `with`.")
        self._frame.close(error)
