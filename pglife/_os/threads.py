"""pglife's own threads: those that watch a job, and those for calls that nothing can end.

Scripts join or count every thread that ``threading`` lists. A thread that ends by itself does them
no harm. One that lasts as long as a world would keep them waiting for ever, so it is not listed.
"""

import _thread
import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_T = TypeVar("_T")
_running: dict[int, "Thread"] = {}  # by ident
_left_behind: list["Thread"] = []


class Thread:
    """Runs ``task`` on a new daemon thread, which starts at once.

    From Python 3.12 no thread starts in an exit handler, and that raises a ``RuntimeError``.
    """

    def __init__(self, name: str, task: Callable[[], object], *, is_listed: bool = True) -> None:
        self.name = f"pglife-{name}"
        self.is_listed = is_listed
        self.native_id: int | None = None
        self._pid = os.getpid()
        self._has_ended = threading.Event()
        self._listed: threading.Thread | None = None
        # The task is handed over in a list, so that nothing else keeps what it refers to.
        if is_listed:
            self._listed = threading.Thread(None, self._run, self.name, ([task],), daemon=True)
            self._listed.start()
        else:
            _thread.start_new_thread(self._run, ([task],))

    def _run(self, tasks: list[Callable[[], object]]) -> None:
        ident = threading.get_ident()
        self.native_id = threading.get_native_id()
        _running[ident] = self
        try:
            tasks.pop()()
        finally:
            stay_unlisted()
            del _running[ident]
            self._has_ended.set()

    def is_alive(self) -> bool:
        return self._pid == os.getpid() and not self._has_ended.is_set()

    def join(self, seconds: float | None = None) -> None:
        if self.is_alive():
            self._has_ended.wait(seconds)
        # Joining through `threading` would list the calling thread.
        if self._listed and self._has_ended.is_set() and not _is_unlisted():
            self._listed.join()


def running() -> dict[int, Thread]:
    """Return pglife's threads in this process, by ident."""
    return {ident: each for ident, each in list(_running.items()) if each.is_alive()}


def is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _is_unlisted() -> bool:
    thread = _running.get(threading.get_ident())
    return thread is not None and thread.is_alive() and not thread.is_listed


def stay_unlisted() -> None:
    """Take an unlisted thread off the list again, where ``threading.current_thread`` has put it.

    Logging makes that call, and so may a finaliser that happens to run on the thread.
    """
    if _is_unlisted():
        vars(threading)["_active"].pop(threading.get_ident(), None)


def _name_the_thread(record: logging.LogRecord) -> bool:
    if _is_unlisted():
        record.threadName = _running[threading.get_ident()].name
        stay_unlisted()
    return True


logging.getLogger("pglife").addFilter(_name_the_thread)


def in_background(name: str, task: Callable[[], object]) -> Thread | None:
    """Start ``task`` on a thread. If none can start, run it here and return None."""
    try:
        return Thread(name, task)
    except RuntimeError:
        pass
    task()
    return None


def on_a_thread(name: str, call: Callable[[], _T], give_up: Callable[[], None]) -> _T:
    """Wait for ``call``. If ``give_up`` raises meanwhile, it is left behind until it times out."""
    results: list[_T] = []
    errors: list[Exception] = []

    def run() -> None:
        try:
            results.append(call())
        except Exception as error:
            errors.append(error)

    thread = in_background(name, run)
    try:
        while thread and thread.is_alive():
            thread.join(0.05)
            if thread.is_alive():
                give_up()
    except BaseException:
        let_go(thread, False)
        raise
    let_go(thread, True)
    if errors:
        raise errors.pop()
    return results.pop()


def let_go(thread: Thread | None, has_ended: bool) -> None:
    """Join a thread whose work has ended, or else leave it for ``await_left_behind``."""
    if thread and has_ended:
        thread.join()
    elif thread:
        _left_behind.append(thread)


def await_left_behind() -> None:
    """Let threads end that are about to. One that leaves torch during Python's exit crashes it."""
    deadline = time.monotonic() + 0.5
    while _left_behind:
        _left_behind.pop().join(max(0, deadline - time.monotonic()))


def can_start(count: int) -> bool:
    """Whether so many more threads can run at once. Only trying covers every kind of limit."""
    tried = threading.Event()
    started: list[Thread] = []
    try:
        for _ in range(count):
            started.append(Thread("spare", tried.wait, is_listed=False))
    except RuntimeError as error:
        return "interpreter shutdown" in str(error)  # That is no shortage.
    finally:
        tried.set()
        for each in started:
            each.join()
    return True


class Worker:
    """Makes calls for other threads, all on one thread that lasts until ``close``."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._calls: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self._thread: Thread | None = None

    def call(self, function: Callable[[], None]) -> None:
        """Wait for it without a bound, so the caller must be a thread that can be left behind."""
        outcome: Future[None] = Future()

        def run() -> None:
            try:
                function()
            except Exception as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

        if self._thread is None:
            self._thread = Thread(self._name, self._serve, is_listed=False)
        self._calls.put(run)
        outcome.result()

    def _serve(self) -> None:
        while call := self._calls.get():
            call()
            del call  # It holds a backend.
            stay_unlisted()

    def close(self) -> None:
        if thread := self._thread:
            self._thread = None
            self._calls.put(None)
            let_go(thread, False)
