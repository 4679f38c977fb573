"""The real threads, and the meaning of torch's errors, in the form of the core's ports."""

import contextlib
import functools
import os
import posix
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from pglife._core.ports import Symptom
from pglife._diagnostics import places
from pglife._diagnostics.failure import Failure
from pglife._os import handlers, threads
from pglife._os.threads import is_main_thread
from pglife._timing import timing
from pglife._torch import frames
from pglife._torch.following.ledger import is_p2p


class _Event(threading.Event):
    """An event whose wait first raises any exception that a signal handler has left held."""

    def wait(self, timeout: float | None = None) -> bool:
        handlers.checkpoint()
        return super().wait(timeout)


class RealThreads:
    """This is the core's ``Threads`` port."""

    current = staticmethod(threading.get_ident)
    event = _Event
    lock = staticmethod(threading.RLock)

    def __init__(self, before_exit: Callable[[int], None] = lambda code: None) -> None:
        """``before_exit`` is given the code with which ``end_process`` is about to exit."""
        self._before_exit = before_exit

    def start(self, name: str, task: Callable[[], None], /) -> Callable[[bool], None]:
        return functools.partial(threads.let_go, threads.in_background(name, task))

    def undisturbed(self, call: Callable[[], Failure], /) -> Failure:
        """Run ``call`` off the main thread, which is the only one on which signal handlers run.

        If that gives no result in time, it is run here after all.
        """
        if not is_main_thread():
            return call()
        describing = threads.ThreadCall("describe", call, forwards_errors=False)
        describing.start_or_run()
        try:
            describing.join(timing.held_lock)
        finally:
            describing.let_go()
        return describing.result() if describing.is_done() else call()

    def end_process(self, message: str, code: int = 1, /) -> NoReturn:
        with contextlib.suppress(Exception):
            os.write(2, f"{message}\n".encode())
            sys.stdout.flush()
        with contextlib.suppress(Exception):
            self._before_exit(code)
        posix._exit(code)  # A protected script's `os._exit` would first tell the others.


def symptom_of(error: BaseException) -> Symptom | None:
    """Describe an error of a connection, or return None for any other error."""
    if not frames.is_transport_error(error):
        return None
    stack = places.stack_of_traceback(error.__traceback__)
    codes = [code for code, _ in stack]
    call = frames.public_call(codes)
    return Symptom(
        doing=call or frames.training_phase(codes).value or "a collective",
        is_p2p=is_p2p(call),
        stack=stack,
        timed_out=frames.is_timeout(error),
        seconds=frames.timeout_in(error),
    )
