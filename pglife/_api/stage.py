"""``pglife.stage`` and ``pglife.split``.

Both check their arguments and return a ``StageBlock``. Nothing is opened until that is entered
(``block.py``) or its decorated function is called (``decorated.py``). The options are declared in
``_options/options.py``. The overloads differ only in what a decorated function returns.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Protocol, TypeVar, overload

from pglife._api import keywords
from pglife._api.block import Block
from pglife._api.decorated import DecoratedCall
from pglife._api.handle import Stage, handle_of
from pglife._errors import UsageError
from pglife._groups.stage_groups import plan_stage
from pglife._options import validation
from pglife._options.options import SplitKeywords, StageKeywords
from pglife._options.validation import Ranks
from pglife._resume.body import BlockBody

if TYPE_CHECKING:
    from typing_extensions import Unpack

P = ParamSpec("P")
R = TypeVar("R")


class StageBlock(Block):
    """A stage or split that has yet to be entered, as a context manager or a decorator.

    A decorated function returns None on a non-member, unless its result is shared.
    """

    def __enter__(self) -> Stage:
        request = self._request
        if request.retries or request.share or request.retry_on != (Exception,):
            raise UsageError(
                f"{request.describe()} was used with `with`, but retries, retry_on and share need "
                f"a function to call again or a result to send. Use pglife.{request.kind} as a "
                "decorator."
            )
        frame = sys._getframe(1)
        return self._enter(handle_of, BlockBody(frame) if request.resume else None, frame)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R | None]:
        validation.plain_function(function, f"pglife.{self._request.kind}")

        @functools.wraps(function)
        def in_stage(*args: P.args, **kwargs: P.kwargs) -> Any:
            return DecoratedCall(self._request, functools.partial(function, *args, **kwargs)).run()

        # A resumable stage that calls this function counts the version among its own inputs.
        vars(in_stage)["_pglife_version"] = self._request.version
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
    share: bool = False,
    **options: "Unpack[StageKeywords]",
) -> _WithResult: ...
@overload
def stage(  # type: ignore[overload-overlap]
    name: str,
    *,
    ranks: Ranks | None,
    share: Literal[True],
    **options: "Unpack[StageKeywords]",
) -> _WithResult: ...
@overload
def stage(
    name: str,
    *,
    ranks: Ranks | None,
    share: bool = False,
    **options: "Unpack[StageKeywords]",
) -> StageBlock: ...
@keywords.in_signature(StageKeywords)
def stage(
    name: str | Callable[..., Any],
    *,
    ranks: Ranks | None = None,
    share: bool = False,
    **options: Any,
) -> Any:
    """Return a named block whose own process group is torch's default.

    Use it as a context manager or a decorator. Every rank of the enclosing stage enters it, with
    the same name and options. Entry and exit block until all have come. The stage ends the same way
    on every rank: all succeed, or the rank at fault raises its own exception and the rest raise a
    ``StageError``.

    ``ranks`` chooses the members, in the enclosing stage's numbering; its order gives their new
    ranks. A non-member runs a ``with`` body and should test ``member``; the decorator skips it.
    ``timeout`` bounds each collective and each wait for a member, ``deadline`` the whole stage.
    With ``reuse``, a healthy group is cached for the next such stage.

    As a decorator only: the stage runs again up to ``retries`` times after a cause in ``retry_on``,
    and with ``share`` every rank gets the first member's result, with its tensors on the CPU.

    ``resume`` names a folder that every rank can reach. A later run skips a decorated stage that
    has finished there with the same inputs, and a ``lockstep(keep=...)`` loop goes on where it was.
    With a ``version`` its code is no input. ``ignore`` names variables, such as "args.run_name",
    that are neither compared nor kept.

    A signal in ``stop_on`` makes every rank raise ``Stopped`` after the same step. With ``resume``
    those are SIGTERM, and SIGUSR1 and SIGUSR2 unless the script handles them.
    """
    keywords.refuse_unknown(stage, options)
    # As a bare decorator, this is given the function in place of a name.
    function = name if callable(name) and not isinstance(name, (str, type)) else None
    request = keywords.request_for(
        "stage",
        name=getattr(function, "__name__", "stage") if function else name,
        ranks=ranks,
        share=share,
        **options,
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
    share: Literal[True],
    **options: "Unpack[SplitKeywords]",
) -> _WithResults: ...
@overload
def split(
    name: str,
    parts: Mapping[str, Ranks],
    *,
    share: bool = False,
    **options: "Unpack[SplitKeywords]",
) -> StageBlock: ...
@keywords.in_signature(SplitKeywords)
def split(
    name: str,
    parts: Mapping[str, Ranks],
    *,
    share: bool = False,
    **options: Any,
) -> Any:
    """Return a stage whose disjoint ``parts`` run side by side, each with its own default group.

    ``Stage.part`` names this rank's part; a rank in none is a non-member. The parts end together,
    and a failure in one fails them all. ``Stage.transfer`` copies weights between them, and
    ``Stage.parent.group`` carries any other traffic.

    As a decorator with ``share``, every rank gets a dict of the result of each part's first member.
    """
    keywords.refuse_unknown(split, options)
    request = keywords.request_for(
        "split",
        name=name,
        parts=validation.disjoint_parts(parts),
        share=share,
        **options,
    )
    return StageBlock(request, plan_stage)
