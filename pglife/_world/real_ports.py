"""The real threads, and what torch's errors mean, as the core takes them."""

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
    def wait(self, timeout: float | None = None) -> bool:
        handlers.checkpoint()
        return super().wait(timeout)


class RealThreads:
    current = staticmethod(threading.get_ident)
    event = _Event
    lock = staticmethod(threading.RLock)

    def start(self, name: str, task: Callable[[], None], /) -> Callable[[bool], None]:
        return functools.partial(threads.let_go, threads.in_background(name, task))

    def undisturbed(self, call: Callable[[], Failure], /) -> Failure:
        """Handlers run on the main thread alone."""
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
        posix._exit(code)  # a protected script's `os._exit` first tells the others


def symptom_of(error: BaseException) -> Symptom | None:
    if not frames.is_transport_error(error):
        return None
    stack = places.stack_of_traceback(error.__traceback__)
    codes = [code for code, _ in stack]
    call = frames.public_call(codes)
    return Symptom(
        doing=call or frames.context(codes).value or "a collective",
        is_p2p=is_p2p(call),
        place=places.user_place(stack),
        timed_out=frames.is_timeout(error),
        seconds=frames.timeout_in(error),
    )
