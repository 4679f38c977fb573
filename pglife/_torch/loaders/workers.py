"""Gives a loader's workers the stage's numbers, and knows which processes are workers."""

import functools
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Collection
from typing import Any

import torch.distributed as dist

from pglife._os import fork_server
from pglife._os.environment import environment
from pglife._torch.loaders import loading, survival
from pglife._torch.patching.installing import Patches

_TARGETS = {
    ("torch.utils.data._utils.worker", "_worker_loop"),
    ("torchdata.stateful_dataloader.worker", "_worker_loop"),
    ("torch.distributed.checkpoint._async_process_executor", "_checkpointing_subprocess"),
}
_CONNECT = "multiprocessing.forkserver:connect_to_new_process"
_NUMBERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def may_have_persistent_ones() -> bool:
    """Return whether a loader may have persistent workers from before the world."""
    return any(each.daemon for each in list(vars(multiprocessing.process)["_children"]))


def iterate(original: Any, loader: Any) -> Any:
    """Replace a loader's ``__iter__``, and restart workers that have another stage's numbers.

    Persistent workers keep the rank and the size that they started with.
    """
    started = vars(loader).get("_iterator")
    if hasattr(started, "_workers") and loader.persistent_workers and dist.is_initialized():
        is_stale = (started._rank, started._world_size) != (dist.get_rank(), dist.get_world_size())
        if is_stale and not vars(loader).get("_initial_iter_for_state_dict"):
            loader._iterator = None  # Its workers end with the last loop that holds it.
    del started
    return original(loader)


def start_in_stage(original: Any, process: Any) -> None:
    """Replace ``Process.start``, to give a worker the stage's variables and let it answer.

    A fork server would pass on the variables of its own start.
    """
    if _is_worker(process) and _start_method_of(process) == "forkserver":
        variables = {name: os.environ.get(name) for name in _NUMBERS}
        process._target = functools.partial(_run_with, variables, process._target)
    if _is_loader_worker(process):
        with loading.answering(process):
            original(process)
    else:
        original(process)


def _run_with(variables: dict[str, str | None], target: Any, /, *args: Any, **kwargs: Any) -> None:
    with environment(variables):
        target(*args, **kwargs)


def is_in_one() -> bool:
    """Return whether this process is a loader's worker or the checkpointer's helper.

    The helper has a default group of its own.
    """
    outwards = (frame for frame, _ in traceback.walk_stack(None))
    return any((f.f_globals.get("__name__"), f.f_code.co_name) in _TARGETS for f in outwards)


_OURS = _run_with, loading.run, survival.run


def _target_of(process: Any) -> Any:
    """Return the process's target, without the wrappers that pglife has put around it."""
    target = getattr(process, "_target", None)
    while isinstance(target, functools.partial) and target.func in _OURS:
        target = target.args[-1]
    return target


def _is_worker(process: Any) -> bool:
    """Return whether the process is a loader's worker or the checkpointer's helper."""
    target = _target_of(process)
    return (getattr(target, "__module__", None), getattr(target, "__name__", None)) in _TARGETS


def _start_method_of(process: Any) -> str | None:
    return process._start_method or multiprocessing.get_start_method()


def _is_loader_worker(process: Any) -> bool:
    return _is_worker(process) and _target_of(process).__name__ == "_worker_loop"


def start(survived: Callable[[], Collection[int]], original: Any, process: Any) -> None:
    """Replace ``Process.start``, so that a worker survives the signals that ``survived`` gives."""
    if _is_worker(process) and hasattr(signal, "SIGRTMAX") and (numbers := survived()):
        with Patches() as patches:
            if _start_method_of(process) == "forkserver":
                _use_surviving_server(patches)
            survival.start(process, original, numbers, is_loader=_is_loader_worker(process))
    else:
        original(process)


def _use_surviving_server(patches: Patches) -> None:
    """While ``patches`` last, have new processes come from a fork server that survives signals."""
    if second := fork_server.ensure_running():
        patches.wrap(_CONNECT, lambda _, descriptors: second.connect_to_new_process(descriptors))
