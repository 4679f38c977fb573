"""A rank's helper processes live through a signal that their rank lives through.

torch's loader worker dies of SIGTERM, which makes its rank raise. Nor may it ignore the signal,
since that is how its rank ends it. So it blocks the signal, and a thread looks at who sent it.
"""

import functools
import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
import threading
from collections.abc import Callable, Collection
from typing import Any

_TARGETS = {
    ("torch.utils.data._utils.worker", "_worker_loop"),
    ("torchdata.stateful_dataloader.worker", "_worker_loop"),
    ("torch.distributed.checkpoint._async_process_executor", "_checkpointing_subprocess"),
}


def start(survived: Callable[[], Collection[int]], original: Any, process: Any) -> None:
    """In place of ``multiprocessing.Process.start``."""
    target = getattr(process, "_target", None)
    name = getattr(target, "__module__", None), getattr(target, "__name__", None)
    if name not in _TARGETS or not (numbers := survived()) or not hasattr(signal, "sigwaitinfo"):
        return original(process)  # type: ignore[no-any-return]
    method = process._start_method or multiprocessing.get_start_method()
    if method == "forkserver":  # the server would die, and its workers then leave by themselves
        return original(process)  # type: ignore[no-any-return]
    if method == "spawn":
        multiprocessing.resource_tracker.ensure_running()  # which unblocks SIGTERM
    process._target = functools.partial(_run, numbers, os.getpid(), target)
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
