"""``pglife.stage`` and ``pglife.split``."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal, ParamSpec, Protocol, TypeVar, overload

from pglife._api.block import Block
from pglife._api.decorated import DecoratedCall
from pglife._api.handle import Stage, handle_of
from pglife._errors import UsageError
from pglife._groups.stage_groups import plan_stage
from pglife._options import options
from pglife._options.options import Duration, Folder, Names, Ranks, Request, Signals
from pglife._resume.body import BlockBody

P = ParamSpec("P")
R = TypeVar("R")
ExceptionTypes = type[BaseException] | tuple[type[BaseException], ...]


class StageBlock(Block):
    """A context manager and a decorator. A decorated function returns None on a non-member."""

    def __enter__(self) -> Stage:
        request = self._request
        if request.retries or request.share or request.retry_on != (Exception,):
            raise UsageError(
                f"{request.describe()} was used with `with`, but retries, retry_on and share need "
                f"a function to call again or a result to send. Use pglife.{request.kind} as a "
                "decorator."
            )
        return self._enter(handle_of, BlockBody(sys._getframe(1)) if request.resume else None)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R | None]:
        options.plain_function(function, f"pglife.{self._request.kind}")

        @functools.wraps(function)
        def in_stage(*args: P.args, **kwargs: P.kwargs) -> Any:
            return DecoratedCall(self._request, functools.partial(function, *args, **kwargs)).run()

        vars(in_stage)["_pglife_version"] = self._request.version  # A stage around it counts this.
        return in_stage


class _WithResult(Protocol):
    """A stage whose decorated function gives a result on every rank."""

    def __enter__(self) -> Stage: ...
    def __exit__(self, kind: Any, error: Any, trace: Any, /) -> None: ...
    def __call__(self, function: Callable[P, R]) -> Callable[P, R]: ...


@overload
def stage(name: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def stage(  # type: ignore[overload-overlap]
    name: str,
    *,
    ranks: None = None,
    backend: str | None = None,
    timeout: Duration | None = None,
    deadline: Duration | None = None,
    reuse: bool = False,
    retries: int = 0,
    retry_on: ExceptionTypes = Exception,
    share: bool = False,
    resume: Folder | None = None,
    version: object = None,
    ignore: Names = (),
    stop_on: Signals | None = None,
) -> _WithResult: ...
@overload
def stage(  # type: ignore[overload-overlap]
    name: str,
    *,
    ranks: Ranks | None,
    backend: str | None = None,
    timeout: Duration | None = None,
    deadline: Duration | None = None,
    reuse: bool = False,
    retries: int = 0,
    retry_on: ExceptionTypes = Exception,
    share: Literal[True],
    resume: Folder | None = None,
    version: object = None,
    ignore: Names = (),
    stop_on: Signals | None = None,
) -> _WithResult: ...
@overload
def stage(
    name: str,
    *,
    ranks: Ranks | None,
    backend: str | None = None,
    timeout: Duration | None = None,
    deadline: Duration | None = None,
    reuse: bool = False,
    retries: int = 0,
    retry_on: ExceptionTypes = Exception,
    share: bool = False,
    resume: Folder | None = None,
    version: object = None,
    ignore: Names = (),
    stop_on: Signals | None = None,
) -> StageBlock: ...
def stage(
    name: str | Callable[..., Any],
    *,
    ranks: Ranks | None = None,
    backend: str | None = None,
    timeout: Duration | None = None,
    deadline: Duration | None = None,
    reuse: bool = False,
    retries: int = 0,
    retry_on: ExceptionTypes = Exception,
    share: bool = False,
    resume: Folder | None = None,
    version: object = None,
    ignore: Names = (),
    stop_on: Signals | None = None,
) -> Any:
    """A named block whose own process group is torch's default. A context manager or a decorator.

    Every rank of the enclosing stage enters it, with the same name and options. Entry and exit
    block until all have come. The stage ends the same way on every rank: all succeed, or the rank
    at fault raises its own exception and the rest raise a ``StageError``.

    ``ranks`` chooses the members, in the enclosing stage's numbering; its order gives their new
    ranks. A non-member runs a ``with`` body and should test ``member``; the decorator skips it.
    ``timeout`` bounds each collective and each wait for a member, ``deadline`` the whole stage.
    With ``reuse``, a healthy group is kept for the next such stage.

    As a decorator only: the stage runs again up to ``retries`` times after a cause in ``retry_on``,
    and with ``share`` every rank gets the first member's result, with its tensors on the CPU.

    ``resume`` names a folder that every rank can reach. A later run skips a decorated stage that
    has finished there with the same inputs, and a ``lockstep(keep=...)`` loop goes on where it was.
    With a ``version`` its code is no input. ``ignore`` names variables, such as "args.run_name",
    that are neither compared nor kept.

    A signal in ``stop_on`` makes every rank raise ``Stopped`` after the same step. With ``resume``
    those are SIGTERM, and SIGUSR1 and SIGUSR2 unless the script handles them.
    """
    function = name if callable(name) and not isinstance(name, (str, type)) else None
    request = Request.of(
        "stage",
        name=getattr(function, "__name__", "stage") if function else name,
        ranks=ranks,
        backend=backend,
        timeout=timeout,
        deadline=deadline,
        reuse=reuse,
        retries=retries,
        retry_on=retry_on,
        share=share,
        resume=resume,
        version=version,
        ignore=ignore,
        stop_on=stop_on,
    )
    block = StageBlock(request, plan_stage)
    return block(function) if function else block


class _WithResults(Protocol):
    """A split whose decorated function gives each part's result, by name."""

    def __call__(self, function: Callable[P, R]) -> Callable[P, dict[str, R]]: ...


@overload
def split(  # type: ignore[overload-overlap]
    name: str,
    parts: Mapping[str, Ranks],
    *,
    backend: str | None = None,
    timeout: Duration | None = None,
    deadline: Duration | None = None,
    share: Literal[True],
) -> _WithResults: ...
@overload
def split(
    name: str,
    parts: Mapping[str, Ranks],
    *,
    backend: str | None = None,
    timeout: Duration | None = None,
    deadline: Duration | None = None,
    share: bool = False,
) -> StageBlock: ...
def split(
    name: str,
    parts: Mapping[str, Ranks],
    *,
    backend: str | None = None,
    timeout: Duration | None = None,
    deadline: Duration | None = None,
    share: bool = False,
) -> Any:
    """A stage whose disjoint ``parts`` run side by side, each with its own default group.

    ``Stage.part`` names this rank's part; a rank in none is a non-member. The parts end together,
    and a failure in one fails them all. ``Stage.transfer`` copies weights between them, and
    ``Stage.parent.group`` carries any other traffic.

    As a decorator with ``share``, every rank gets a dict of the result of each part's first member.
    """
    request = Request.of(
        "split",
        name=name,
        parts=options.disjoint_parts(parts),
        backend=backend,
        timeout=timeout,
        deadline=deadline,
        share=share,
    )
    return StageBlock(request, plan_stage)
