"""Knows whether a device graph, such as CUDA's, is being captured.

A capture forbids any query of the device, and a live graph holds the groups that it captured.
"""

import ctypes
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from pglife._os import instances

_T = TypeVar("_T")

_lock = threading.RLock()
_capturing: weakref.WeakSet[Any] = weakref.WeakSet()


def graph_classes(device_type: str) -> list[type]:
    """Return this device's graph classes, such as CUDAGraph, XPUGraph or NPUGraph."""
    modules = getattr(torch, device_type, torch.accelerator), torch.accelerator
    found = {each for module in modules for each in vars(module).values() if isinstance(each, type)}
    return [kind for kind in found if "capture_begin" in vars(kind)]


def begin_capture(begin: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a graph's ``capture_begin``, once no query of the device is under way."""
    with _lock:
        _capturing.add(graph)
    try:
        return begin(graph, *args, **kwargs)
    except BaseException:
        _capturing.discard(graph)
        raise


def end_capture(end: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a graph's ``capture_end``, and allow queries again."""
    try:
        return end(graph, *args, **kwargs)
    finally:
        _capturing.discard(graph)


def is_capturing() -> bool:
    return bool(_capturing)


def unless_capturing(query: Callable[[], _T], otherwise: _T) -> _T:
    """Return the result of ``query``, or ``otherwise`` if a capture is under way.

    A query of the device, from any thread, would spoil the capture.
    """
    with _lock:
        return otherwise if _capturing else query()


def reset_all(captured: weakref.WeakSet[Any]) -> None:
    """Reset the graphs that captured a group which is ending, and empty the set.

    They can never run again, and the group's abort or shutdown waits for them.
    """
    while captured:
        if reset := getattr(captured.pop(), "reset", None):
            reset()


def leak_all(device_type: str) -> None:
    """Make sure that no live graph is ever freed, since that would hang at the exit."""
    for kind in graph_classes(device_type):
        graphs: list[object] = instances.of(kind)
        for graph in graphs:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(graph))
