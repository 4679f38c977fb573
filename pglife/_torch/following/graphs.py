"""Device graphs, such as CUDA's: a capture forbids queries, and a live graph holds its groups."""

import ctypes
import gc
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")

_lock = threading.RLock()
_capturing: weakref.WeakSet[Any] = weakref.WeakSet()


def graph_classes(device_type: str) -> list[type]:
    """Each device module has its own: CUDAGraph, XPUGraph, NPUGraph."""
    modules = getattr(torch, device_type, torch.accelerator), torch.accelerator
    found = {each for module in modules for each in vars(module).values() if isinstance(each, type)}
    return [kind for kind in found if "capture_begin" in vars(kind)]


def begin_capture(begin: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _lock:
        _capturing.add(graph)
    try:
        return begin(graph, *args, **kwargs)
    except BaseException:
        _capturing.discard(graph)
        raise


def end_capture(end: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return end(graph, *args, **kwargs)
    finally:
        _capturing.discard(graph)


def is_capturing() -> bool:
    return bool(_capturing)


def unless_capturing(query: Callable[[], _T], otherwise: _T) -> _T:
    """A query of the device, from any thread, would spoil a capture that is under way."""
    with _lock:
        return otherwise if _capturing else query()


def keep_for_ever(device_type: str) -> None:
    kinds = tuple(graph_classes(device_type))
    for each in gc.get_objects():
        if issubclass(type(each), kinds):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))
