"""A fork server for ``multiprocessing`` that lives through the signals which ask a job to stop.

A scheduler signals every process of a job, and a loader's workers leave once their server has gone.
The server loads this module as it starts. It still ends with its last client, and its children get
signals as usual.
"""

import multiprocessing.forkserver
import os
import signal
import sys

_SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2


def ensure_running() -> None:
    """Start such a server, unless the process already has one."""
    server = vars(multiprocessing.forkserver)["_forkserver"]
    modules = list(vars(server)["_preload_modules"])  # There is no public way to read these.
    multiprocessing.forkserver.set_forkserver_preload([__name__, *modules])
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        multiprocessing.forkserver.set_forkserver_preload(modules)


def _do_nothing(number: int, frame: object) -> None:
    pass


def _give_signals_back() -> None:
    for number in _SIGNALS:
        if signal.getsignal(number) is _do_nothing:
            signal.signal(number, signal.SIG_DFL)


def _is_starting_server() -> bool:
    """Return whether a fork server loads this module, which its command line then names."""
    command = " ".join(sys.orig_argv)
    return "from multiprocessing.forkserver import main" in command and repr(__name__) in command


if _is_starting_server():
    for _number in _SIGNALS:
        if signal.getsignal(_number) == signal.SIG_DFL:
            signal.signal(_number, _do_nothing)
    os.register_at_fork(after_in_child=_give_signals_back)
