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
from typing import Generic, TypeVar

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
        # The task is handed over in a list, so that nothing else holds what it refers to.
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
        """Wait for the thread to end, for at most ``seconds``."""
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
    """Give a log record the name of its unlisted thread. As a filter, this passes every record."""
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


class ThreadCall(Generic[_T]):
    """One call that runs on another thread, with its result or its error.

    The caller can stop waiting for a call that nothing can interrupt. With ``forwards_errors``, an
    ``Exception`` is raised by ``result``. Without it, the exception ends the thread and is printed,
    and the call is never done.
    """

    def __init__(
        self, name: str, function: Callable[[], _T], *, forwards_errors: bool = True
    ) -> None:
        self.thread: Thread | None = None
        self._name = name
        self._forwarded = (Exception,) if forwards_errors else ()
        # Each list has at most one item. It is popped, so that the call does not hold it longer.
        self._functions = [function]
        self._results: list[_T] = []
        self._errors: list[Exception] = []
        self._done = threading.Event()

    def start(self) -> None:
        """Make the call on a new thread. Raise a ``RuntimeError`` if none can start."""
        self.thread = Thread(self._name, self.run)

    def start_or_run(self) -> None:
        """Make the call on a new thread, or on this one if none can start."""
        self.thread = in_background(self._name, self.run)

    def run(self) -> None:
        """Make the call on this thread."""
        try:
            self._results.append(self._functions.pop()())
        except self._forwarded as error:
            self._errors.append(error)
        self._done.set()

    def is_done(self) -> bool:
        """Return whether the call has a result or a forwarded error."""
        return self._done.is_set()

    def is_running(self) -> bool:
        """Return whether the call has a thread of its own that is still alive."""
        return self.thread is not None and self.thread.is_alive()

    def wait(self, seconds: float | None = None) -> bool:
        """Wait at most ``seconds`` for the call to be done, and return whether it is."""
        return self._done.wait(seconds)

    def join(self, seconds: float) -> None:
        """Wait at most ``seconds`` for the call's own thread to end, if it has one."""
        if self.thread is not None:
            self.thread.join(seconds)

    def result(self) -> _T:
        """Return the result of a call that is done, or raise its error. This works only once."""
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()

    def let_go(self) -> None:
        """Join the thread if the call is done, or else leave it for ``await_left_behind``."""
        let_go(self.thread, self.is_done())


def on_a_thread(name: str, function: Callable[[], _T], give_up: Callable[[], None]) -> _T:
    """Call ``function`` on a thread, and call ``give_up`` regularly while waiting for it.

    If ``give_up`` raises, the thread is left behind until its call times out.
    """
    call = ThreadCall(name, function)
    call.start_or_run()
    try:
        while call.is_running():
            call.join(0.05)
            if call.is_running():
                give_up()
    finally:
        call.let_go()
    return call.result()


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
    """Return whether so many more threads can run at once.

    Only trying covers every kind of limit.
    """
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


class DedicatedThread:
    """One thread that makes calls for other threads.

    It lasts from the first call until ``close``.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._calls: queue.SimpleQueue[ThreadCall[None] | None] = queue.SimpleQueue()
        self._thread: Thread | None = None

    def call(self, function: Callable[[], None]) -> None:
        """Call ``function`` on the thread, and raise what it raises.

        The wait has no bound, so the caller must be a thread that can be left behind.
        """
        call = ThreadCall(self._name, function)
        if self._thread is None:
            self._thread = Thread(self._name, self._serve, is_listed=False)
        self._calls.put(call)
        call.wait()
        call.result()

    def _serve(self) -> None:
        while call := self._calls.get():
            call.run()
            del call  # Through its error, it may hold a backend.
            stay_unlisted()

    def close(self) -> None:
        """Have the thread end after its present call, without waiting for that."""
        if thread := self._thread:
            self._thread = None
            self._calls.put(None)
            let_go(thread, False)
