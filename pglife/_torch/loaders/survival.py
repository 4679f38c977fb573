"""Has a rank's workers live through a signal that the rank lives through.

A scheduler signals every process of a job. torch's loader worker dies of SIGTERM, which makes its
rank raise before it can save. So the worker gets a handler that does nothing. Blocking or ignoring
the signal would do too, but the programs that the worker starts would inherit that.

SIGTERM is also how a rank ends its worker. So the worker moves torch's handler, which exits without
the GIL, to a spare signal, and its rank sends that one along with each SIGTERM.
"""

import functools
import multiprocessing.resource_tracker
import os
import signal
import weakref
from collections.abc import Callable, Collection
from typing import Any

from pglife._os.signals import Action, in_forked_child
from pglife._os.threads import Thread
from pglife._torch import names
from pglife._torch.patching.installing import Patches
from pglife._torch.patching.table import DATA

SET_HANDLERS = f"{DATA}._utils.signal_handling:_set_worker_signal_handlers"
_patches = Patches()
_workers: dict[int, weakref.ref[Any]] = {}  # by the id of the process object


def _spare_signal() -> int:
    return signal.SIGRTMAX - 2


def start(
    process: Any, original: Callable[[Any], None], numbers: Collection[int], *, is_loader: bool
) -> None:
    """Start a worker that survives these signals, by forking or spawning it."""
    if (process._start_method or multiprocessing.get_start_method()) == "spawn":
        multiprocessing.resource_tracker.ensure_running()  # Its own start unblocks SIGTERM.
    if signal.SIGTERM in numbers:
        _workers[id(process)] = weakref.ref(process, functools.partial(_forget, id(process)))
        _patches.wrap("os:kill", _kill)
    # The worker inherits this mask, and so is safe until it has its handlers.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    blocked = set(numbers) - before
    process._target = functools.partial(run, numbers, blocked, is_loader, process._target)
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        original(process)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _forget(key: int, _: object) -> None:
    """Forget a worker that has been freed, and unpatch ``os.kill`` after the last."""
    _workers.pop(key, None)
    if not _workers:
        _patches.remove()


def _kill(kill: Callable[[int, int], None], pid: int, number: int, /) -> None:
    """Replace ``os.kill``, and send the spare signal ahead of a SIGTERM to such a worker."""
    if number == signal.SIGTERM and any(
        _is_live_child(held(), pid) for held in list(_workers.values())
    ):
        kill(pid, _spare_signal())
    kill(pid, number)


def _is_live_child(process: Any, pid: int) -> bool:
    """Return whether the process is a child of this one with that pid, and is not reaped."""
    child = process and process._popen
    if not child:
        return False
    return bool(
        child.pid == pid and child.returncode is None and process._parent_pid == os.getpid()
    )


def run(
    numbers: Collection[int],
    blocked: Collection[int],
    is_loader: bool,
    target: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> None:
    """This is the body of such a worker."""
    if is_loader and (set_handlers := names.find(SET_HANDLERS)):
        set_handlers()
        Patches().wrap(SET_HANDLERS, lambda original: None)
    for number in numbers:
        has_none = signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)
        if has_none or (is_loader and number == signal.SIGTERM):
            _survive(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)
    rank = multiprocessing.parent_process()
    # A fork server's worker is the child of that server, and not of the rank that asked for it.
    if is_loader and rank and rank.pid != os.getppid():
        Thread("orphan", functools.partial(_exit_after, rank), is_listed=False)
    target(*args, **kwargs)


def _exit_after(rank: multiprocessing.process.BaseProcess) -> None:
    """End a fork server's worker with its rank.

    torch's worker only watches its parent, which is the server, and that waits for its workers.
    """
    rank.join()
    os._exit(0)


def _survive(number: int) -> None:
    """Give a signal a handler that does nothing. A forked child gets the old one back."""
    action = Action.of(number)

    def do_nothing(number: int, frame: object) -> None:
        pass

    previous = signal.signal(number, do_nothing)
    signal.siginterrupt(number, False)
    held = weakref.ref(do_nothing)

    def give_back() -> None:
        if signal.getsignal(number) is held():
            signal.signal(number, previous or signal.SIG_DFL)
            action.apply_to(number)

    in_forked_child(give_back)
    if number == signal.SIGTERM:
        action.apply_to(_spare_signal())
        # If the worker's own code installs a handler, then that one decides what SIGTERM does.
        weakref.finalize(do_nothing, signal.signal, _spare_signal(), signal.SIG_IGN).atexit = False
