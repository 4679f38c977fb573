"""Keeps Dynamo out of pglife's wrappers and hooks. ``torch.compiler.disable`` would import it."""

from collections.abc import Callable
from typing import Any, TypeVar

from pglife._torch import names

_F = TypeVar("_F", bound=Callable[..., Any])


def untraced(function: _F) -> _F:
    """Make each call of the function a graph break, so that nothing in it is compiled."""
    if not names.missing(names.NEEDS[names.Feature.COMPILER]):
        frames = names.find("torch._C:_dynamo.eval_frame")
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        vars(function)["_torchdynamo_disable"] = True
    return function
