"""Lets the ranks of a distributed checkpoint tell each other of an error.

DCP pickles a summary of the error's traceback. In Python after 3.13.0, such a summary can hold
code objects, which cannot be pickled. torch 2.11 leaves them in, so the rank that failed raises a
TypeError, and the others wait for it until their timeout.
"""

from collections.abc import Callable
from typing import Any

from pglife._torch import names
from pglife._torch.patching.installing import Patches

SUMMARISE = "torch.distributed.checkpoint.utils:_wrap_exception"
HELPER = "torch.distributed.checkpoint._async_process_executor:_AsyncCheckpointProcess"
SERVE = "_checkpointing_subprocess"


def summarise(original: Callable[..., Any], error: BaseException) -> Any:
    """Replace the function that pairs an error with its traceback's summary, and drop the code."""
    wrapped = original(error)
    for frame in wrapped[1]:
        if hasattr(frame, "_code"):
            frame._code = None
    return wrapped


def is_needed() -> bool:
    """Return whether this torch leaves code objects in the summary."""
    original = names.find(SUMMARISE)
    if original is None:
        return False
    try:
        raise ValueError
    except ValueError as error:
        return any(getattr(frame, "_code", None) for frame in original(error)[1])


def start_helper(start: Callable[..., None], helper: Any, /, *args: Any, **kwargs: Any) -> None:
    """Replace the constructor of the process-based checkpointer, so that its child is patched."""
    vars(helper)[SERVE] = _serve
    start(helper, *args, **kwargs)


def _serve(*args: Any, **kwargs: Any) -> None:
    """Patch the summary in the helper process, and then run torch's own body of that process."""
    serve = names.find(f"{HELPER}.{SERVE}")
    Patches().wrap(SUMMARISE, summarise)
    serve(*args, **kwargs)
