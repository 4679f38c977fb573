"""Connects a new group in a way that a failure can end, though the backend's own wait cannot."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from pglife._core import blame, keys, ops
from pglife._core.barrier import Barrier
from pglife._core.job import BRIEFLY, Job
from pglife._core.ports import StoreLost
from pglife._core.scope import Scope, Success
from pglife._core.survey import expire
from pglife._diagnostics.failure import Failure
from pglife._errors import StageError
from pglife._text import duration
from pglife._timing import timing

T = TypeVar("T")


class Connecting(Generic[T]):
    """One rank's part in connecting a group of ``size`` ranks that have just met.

    Each rank makes the backend's call on a thread. The ranks finish even after a failure, and hold
    their exceptions until then, unless one of them cannot.
    """

    def __init__(self, job: Job, scope: Scope, group: str, size: int) -> None:
        self._job = job
        self._scope = scope
        self._size = size
        self._count = Barrier(keys.barrier(group, "connected"), ()).count
        self._done = job.threads.event()
        self._given_up: list[Failure] = []  # This holds the reason once the rank stops waiting.
        self._results: list[T] = []
        self._errors: list[Exception] = []
        self._noticed = math.inf  # when this rank heard of a failure
        if size > 1:
            scope.written_keys.add(self._count)

    def run(self, make: Callable[[], T], timeout: float = math.inf) -> T:
        """Return what ``make`` gives.

        Give no ``timeout`` where the backend has its own, and a call that is left behind does no
        harm.
        """
        with self._job.waiting("connecting"):
            return self._run([make], timeout)

    def _run(self, tasks: list[Callable[[], T]], timeout: float) -> T:
        """Start the thread and wait for it.

        The task is in a list, so that only one thread takes it.
        """
        job = self._job
        scope = self._scope
        began = job.clock.monotonic()
        let_go: Callable[[bool], None] | None = None
        has_ended: bool | None = None
        while has_ended is None:
            try:
                let_go = let_go or job.threads.start("connect", lambda: self._connect(tasks))
                while not (self._given_up or self._done.wait(timing.poll)):
                    self._consider_giving_up(job.clock.monotonic() > began + timeout, timeout)
                if self._given_up:
                    job.store.wake()
                is_done = self._done.is_set() or self._done.wait(timing.lost_connecting_peer / 2)
                let_go(is_done)
                has_ended = is_done
            except BaseException as error:
                if blame.is_new_error(job, error):
                    if scope.held is not None:
                        self._given_up.append(blame.describe(job, scope, error))
                        raise  # This is a second exception, so the user insists.
                    scope.held = error
                    blame.interrupt(job, scope, error)
        if self._results:
            return self._results.pop()
        if not has_ended and timeout < math.inf:
            job.fail(job.scopes[0], self._given_up[0])  # The thread still holds the device.
        scope.raise_held()
        if self._given_up:
            self._errors.clear()
            job.check()
        raise self._errors.pop()

    def _connect(self, tasks: list[Callable[[], T]]) -> None:
        """Make the group, and count this rank as connected. This runs on the new thread."""
        job = self._job
        thread = job.threads.current()
        try:
            make = tasks.pop()
        except IndexError:
            return  # The thread was started twice, because the first start was interrupted.
        job.connecting[thread] = self._given_up
        try:
            if (failure := job.failure) and _is_hopeless(failure):
                self._given_up.append(failure)  # Peers that are gone may have left addresses.
            else:
                self._results.append(make())
        except Exception as error:
            self._errors.append(error)
        del job.connecting[thread], make
        if self._size > 1 and not self._given_up:
            with contextlib.suppress(StageError):
                job.call(ops.add(self._count), within=max(self._scope.plan.timeout, BRIEFLY))
        self._done.set()

    def _consider_giving_up(self, is_late: bool, timeout: float) -> None:
        """Fail the stage if this rank is late, and stop waiting some time after any failure."""
        job = self._job
        if is_late and not job.failure:
            expire(job, job.scopes[-1], f"rank {job.rank} did not connect in {duration(timeout)}")
        if failure := job.failure:
            now = job.clock.monotonic()
            self._noticed = min(self._noticed, now)
            patience = timing.lost_connecting_peer if _is_hopeless(failure) else job.grace
            if is_late or now - self._noticed > patience:
                self._given_up.append(failure)

    def await_all(self) -> None:
        """Wait for every rank to have connected, before the group is aborted.

        A rank that is cut off while it connects would leave its other peers waiting.
        """
        job = self._job
        pause = 0.001
        deadline = job.clock.monotonic() + min(timing.connecting_peers, job.grace / 2)
        with contextlib.suppress(StoreLost):
            while self._size > 1 and not isinstance(self._scope.verdict, Success):
                (count,) = job.store.call(ops.peek(self._count), within=timing.lost_connecting_peer)
                is_vain = job.failure and _is_hopeless(job.failure)
                if int(count or 0) >= self._size or is_vain or job.clock.monotonic() > deadline:
                    return
                pause = min(2 * pause, timing.poll)
                job.clock.sleep(pause)


def _is_hopeless(failure: Failure) -> bool:
    """Return whether some rank will probably never connect, or the user does not want to wait."""
    return failure.kind == "lost" or failure.strands or failure.is_a(KeyboardInterrupt)


def require_wanted(job: Job) -> None:
    """Raise on a thread that connects a group for which its rank has stopped waiting."""
    for failure in job.connecting.get(job.threads.current(), ()):
        raise failure.error()


def await_key(job: Job, key: str, seconds: float) -> bytes | None:
    """Wait for a key on behalf of a backend, and return its value, or None after ``seconds``."""
    given_up = job.connecting.get(job.threads.current())
    stop: Callable[[], Any] = (lambda: job.failure) if given_up is None else (lambda: given_up)
    with job.reaching_store(seconds):
        value = job.store.wait(key, seconds, stop, max(seconds, BRIEFLY))
    if value is None and given_up is None:
        job.check()
    elif value is None:
        require_wanted(job)
    return value
