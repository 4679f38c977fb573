"""A fork server for ``multiprocessing`` that lives through the signals which ask a job to stop.

A scheduler signals every process of a job, and a loader's workers leave once their server has gone.
The server loads this module as it starts. It still ends with its last client, and its children get
signals as usual.
"""

import multiprocessing.forkserver
import os
import signal
import sys
from typing import Any

_SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2

_usual: Any = vars(multiprocessing.forkserver)["_forkserver"]
_second: Any = multiprocessing.forkserver.ForkServer()
_surviving_pids: set[int] = set()


def ensure_running() -> multiprocessing.forkserver.ForkServer | None:
    """Have such a server running.

    If the usual server has already started as an ordinary one, start a second one and return it.
    """
    is_ordinary = _usual._forkserver_pid not in (None, *_surviving_pids)
    server = _second if is_ordinary else _usual
    modules = list(_usual._preload_modules)  # There is no public way to read these.
    server.set_forkserver_preload([__name__, *modules])
    try:
        server.ensure_running()
    finally:
        server.set_forkserver_preload(modules)
    _surviving_pids.add(server._forkserver_pid)
    return _second if is_ordinary else None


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
