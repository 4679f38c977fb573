"""Threads for the calls into a backend that can block, and that nothing can end."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from pglife._diagnostics.handlers import raise_if_a_handlers

_left_behind: list[threading.Thread] = []


def in_background(
    name: str, task: Callable[[Any], None], argument: object
) -> threading.Thread | None:
    thread = threading.Thread(target=task, args=(argument,), name=f"pglife-{name}", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:  # Python 3.12 starts no thread in an exit handler
        raise_if_a_handlers(error)
        task(argument)
        return None
    return thread


def on_a_thread(name: str, call: Callable[[], Any], give_up: Callable[[], None]) -> Any:
    """Wait for ``call``. If ``give_up`` raises meanwhile, it is left behind until it times out."""
    results: list[Any] = []
    errors: list[Exception] = []
    running = threading.Lock()
    running.acquire()

    def run(_: object) -> None:
        try:
            results.append(call())
        except Exception as error:
            errors.append(error)
        running.release()

    thread = in_background(name, run, None)
    try:
        while not running.acquire(timeout=0.05):
            give_up()
    except BaseException:
        let_go(thread, False)
        raise
    let_go(thread, True)
    if errors:
        raise errors.pop()
    return results.pop()


def let_go(thread: threading.Thread | None, has_ended: bool) -> None:
    if thread:
        thread.join() if has_ended else _left_behind.append(thread)


def await_left_behind() -> None:
    """Those that are about to end must do so now: one that ends during Python's exit crashes it."""
    deadline = time.monotonic() + 0.5
    while _left_behind:
        _left_behind.pop().join(max(0, deadline - time.monotonic()))


class Worker:
    """Makes calls for other threads, all on one thread that lasts until ``close``."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def call(self, function: Callable[[], None]) -> None:
        """Waits for it without a bound, so the caller must be a thread that can be left behind."""
        outcome: Future[None] = Future()

        def run() -> None:
            try:
                function()
            except Exception as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

        if self._thread is None:
            name = f"pglife-{self._name}"
            self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
            self._thread.start()
        self._calls.put(run)
        outcome.result()

    def _serve(self) -> None:
        while call := self._calls.get():
            call()
            del call  # which holds a backend

    def close(self) -> None:
        if thread := self._thread:
            self._thread = None
            self._calls.put(None)
            let_go(thread, False)
