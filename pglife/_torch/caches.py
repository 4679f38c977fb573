"""Resets the state that torch derives from the default group, which is wrong once it is stale."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable

from torch.distributed.device_mesh import DeviceMesh

from pglife._os import instances
from pglife._torch.names import Feature, find, is_known_release, need

_CLEAR = "torch.distributed.tensor.debug:_clear_sharding_prop_cache"
TRACED = "torch._dynamo.convert_frame:input_codes.seen"


def find_clearers() -> None:
    """Look up the functions that clear DTensor's caches.

    On a torch that the tests have not seen, this imports DTensor. That is slow, but better than a
    warning halfway through the job.
    """
    if not is_known_release():
        with contextlib.suppress(ImportError):
            importlib.import_module("torch.distributed.tensor")
    _clearers.cache_clear()
    dtensor_clearers()


def dtensor_clearers() -> list[Callable[[], None]]:
    """Return the functions that clear DTensor's caches, or none until it has been imported.

    That import takes too long to do for every job.
    """
    return _clearers() if "torch.distributed.tensor" in sys.modules else []


@functools.cache
def _clearers() -> list[Callable[[], None]]:
    if not is_known_release() and (clear := find(_CLEAR)):
        return [clear]
    # Older releases lack that function, and its module warns on a CUDA build without Triton.
    path = "DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear"
    if not (clear := find(f"torch.distributed.tensor:{path}")):
        need(Feature.DTENSOR, _CLEAR)
        return []
    native = find("torch._C:_clear_DTensor_sharding_propagator_cache")
    return [clear, native] if native else [clear]


def compiled_graphs() -> int:
    """Return a count that grows whenever Dynamo compiles."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", None)
    return int(counters["stats"]["unique_graphs"]) if counters else 0


def reset_torch(*, renumbered: bool, compiled: int | None = None) -> None:
    """Clear what torch has cached for another stage's ranks. Call it at each entry and exit.

    ``renumbered`` says that this rank's number or the size has changed. ``compiled`` is given only
    at the exit, and is what ``compiled_graphs()`` returned at the entry.
    """
    # Code that was compiled for a mesh names its groups, and Dynamo does not guard on those.
    names_groups = compiled not in (None, compiled_graphs()) and _has_meshes()
    # DTensor compares meshes by their layout, so a cached plan can name another stage's ranks.
    for clear in dtensor_clearers():
        clear()
    # Compiled code has the rank and the size baked in.
    if (renumbered or names_groups) and _has_traced():
        sys.modules["torch._dynamo"].reset()


def _has_traced() -> bool:
    """Return whether Dynamo holds any code. Its reset imports Inductor, which takes seconds."""
    if "torch._dynamo" not in sys.modules:
        return False
    return bool(find(TRACED, default=True))


def _has_meshes() -> bool:
    return bool(instances.of(DeviceMesh))
