"""A rank's workers have the stage's numbers, and live through a signal that it lives through.

torch's loader worker dies of SIGTERM, which makes its rank raise. Nor may it ignore the signal,
since that is how its rank ends it. So it blocks the signal, and a thread looks at who sent it.
"""

import functools
import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
import threading
import traceback
from collections.abc import Callable, Collection
from typing import Any

import torch.distributed as dist

from pglife._torch import loading
from pglife._torch.environment import environment

_TARGETS = {
    ("torch.utils.data._utils.worker", "_worker_loop"),
    ("torchdata.stateful_dataloader.worker", "_worker_loop"),
    ("torch.distributed.checkpoint._async_process_executor", "_checkpointing_subprocess"),
}
ITERATOR = "torch.utils.data.dataloader:_BaseDataLoaderIter"
_NUMBERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def iterate(original: Any, loader: Any) -> Any:
    """In place of a loader's ``__iter__``. Persistent workers have the numbers of their start."""
    started = vars(loader).get("_iterator")
    if hasattr(started, "_workers") and loader.persistent_workers and dist.is_initialized():
        is_stale = (started._rank, started._world_size) != (dist.get_rank(), dist.get_world_size())
        if is_stale and not vars(loader).get("_initial_iter_for_state_dict"):
            loader._iterator = None  # its workers end with the last loop that holds it
    del started
    return original(loader)


def start_in_stage(original: Any, process: Any) -> None:
    """In place of ``Process.start``. A fork server has the variables of its own start."""
    if _is_worker(process) and _method_of(process) == "forkserver":
        variables = {name: os.environ.get(name) for name in _NUMBERS}
        process._target = functools.partial(_run_with, variables, process._target)
    if _is_worker(process) and _target_of(process).__name__ == "_worker_loop":
        with loading.answering(process):
            return original(process)  # type: ignore[no-any-return]
    return original(process)  # type: ignore[no-any-return]


def _run_with(variables: dict[str, str | None], target: Any, /, *args: Any, **kwargs: Any) -> None:
    with environment(variables):
        target(*args, **kwargs)


def is_in_one() -> bool:
    """Whether this process is such a worker. The checkpointer's has a default group of its own."""
    outwards = (frame for frame, _ in traceback.walk_stack(None))
    return any((f.f_globals.get("__name__"), f.f_code.co_name) in _TARGETS for f in outwards)


def _target_of(process: Any) -> Any:
    """Without what pglife has put around it."""
    target = getattr(process, "_target", None)
    while isinstance(target, functools.partial) and target.func in (_run_with, loading.run):
        target = target.args[-1]
    return target


def _is_worker(process: Any) -> bool:
    target = _target_of(process)
    return (getattr(target, "__module__", None), getattr(target, "__name__", None)) in _TARGETS


def _method_of(process: Any) -> str | None:
    return process._start_method or multiprocessing.get_start_method()


def start(survived: Callable[[], Collection[int]], original: Any, process: Any) -> None:
    """In place of ``multiprocessing.Process.start``."""
    if not _is_worker(process) or not (numbers := survived()) or not hasattr(signal, "sigwaitinfo"):
        return original(process)  # type: ignore[no-any-return]
    method = _method_of(process)
    if method == "forkserver":  # the server would die, and its workers then leave by themselves
        return original(process)  # type: ignore[no-any-return]
    if method == "spawn":
        multiprocessing.resource_tracker.ensure_running()  # which unblocks SIGTERM
    process._target = functools.partial(_run, numbers, os.getpid(), process._target)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)  # the child inherits that
    try:
        original(process)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _run(numbers: Collection[int], rank: int, target: Any, /, *args: Any, **kwargs: Any) -> None:
    def listen() -> None:
        while signal.sigwaitinfo(numbers).si_pid != rank and os.getppid() == rank:
            pass
        os._exit(0)

    threading.Thread(target=listen, name="pglife-signals", daemon=True).start()
    target(*args, **kwargs)
