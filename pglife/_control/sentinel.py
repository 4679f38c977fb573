"""The thread that follows the kernel and the clock: deaths, Ctrl-C, deadlines, and stuck waits.

It is apart from the watcher because it must go on working while the store is frozen, so each of
its store calls is brief.
"""

import contextlib
import math
import os
import selectors
import signal
import sys
import threading
import time
from typing import NoReturn

import attrs

from pglife._control import failure, places, report, verdict
from pglife._control.glance import Glance
from pglife._control.guard import Guard
from pglife._control.job import BRIEFLY, Job, Scope
from pglife._control.lifelines import Lifelines
from pglife._control.meeting import expire
from pglife._control.observer import Observer
from pglife._control.signals import Wakeup
from pglife._errors import StageError
from pglife._launch.process import die_with_parent
from pglife._text import duration, name_ranks, one_line
from pglife._torch.groups import REPORTING

_SETTLE = 0.05  # seconds for which a wait must last before it counts as blocked
_LAUNCHERS = ("torchrun", "Open MPI", "MPICH")


class Sentinel:
    def __init__(self, job: Job, observer: Observer) -> None:
        self._job, self._observer = job, observer
        self._selector = selectors.PollSelector()
        self.wakeup = Wakeup()
        self._selector.register(self.wakeup.reader, selectors.EVENT_READ)
        self._lifelines = Lifelines(job.members, job.rank, job.session.listener, self._selector)
        self._parent = os.getppid() if job.session.placement.source in _LAUNCHERS else None
        self._stopping = False
        self._interrupted: places.Stack | None = None  # where Ctrl-C found the main thread
        self._stuck: tuple[object, float] = None, 0.0
        self._last_seen: places.Stack = []
        job.alert = self.wakeup.poke
        self.wakeup.install()
        self._thread = threading.Thread(target=self._run, name="pglife-sentinel", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self.wakeup.poke()
        self._thread.join(self._job.grace)
        self._give_reason()

    def close(self) -> None:
        self._lifelines.close()
        self.wakeup.close()

    def _run(self) -> None:
        # mpirun may fork from a thread that ends early, which the kernel would take for its death.
        if self._job.session.placement.source == "torchrun":
            die_with_parent()
        ready: list[object] = []
        guard = Guard(self._job, "sentinel thread")
        while not self._stopping:
            with guard.turn():
                with contextlib.suppress(StageError):  # the store is gone, and the job has failed
                    self._handle(ready)
                ready = [key.fileobj for key, _ in self._selector.select(self._sleep())]
                continue
            ready = []
            time.sleep(_SETTLE)

    def _sleep(self) -> float:
        if self._job.failure or self._interrupted:
            return _SETTLE / 2
        soonest = min((scope.expires for scope in self._job.scopes), default=math.inf)
        return max(0, min(1, soonest - time.monotonic()))

    def _handle(self, ready: list[object]) -> None:
        job = self._job
        signals = self.wakeup.read()
        for ranks, why in self._lifelines.losses(ready):
            self._report_loss(ranks, why)
        if self._parent is not None and os.getppid() != self._parent:
            last_resort(f"pglife: rank {job.rank} exits, because its launcher has died.")
        if signal.SIGINT in signals or self._interrupted:
            # A thread that is computing in C++ may go on to block there, so look until it returns.
            stack = self._observer.glance(threading.main_thread().ident).stack
            is_pending = signal.SIGINT in signals or stack == self._interrupted
            self._interrupted = stack if is_pending and not job.failure else None
            if self._interrupted:
                self._interrupt()
        for scope in job.scopes:
            if time.monotonic() >= scope.expires:
                scope.expires = math.inf
                if not scope.failed.is_set():
                    expire(job, scope, f"its deadline of {duration(scope.deadline or 0)} passed")
            for loop in [loop for loop in scope.loops if loop.left]:
                loop.stop("left the loop", scope.timeout)
        if job.failure:
            self._give_reason()
            self._free_blocked_thread()

    def _give_reason(self) -> None:
        if reason := self._job.abandoned:
            self._lifelines.give_reason(reason)

    def _report_loss(self, ranks: list[int], why: str) -> None:
        job = self._job
        if not (scopes := job.scopes):
            return
        reporter = next(rank for rank in range(job.size) if rank not in ranks)
        member = job.members[ranks[0]]
        who = f"{name_ranks(ranks)} ({one_line(member.host) if ranks[1:] else member})"
        reason = self._lifelines.reason_of(ranks[0])
        lost = reason or report.lost(job.stage_name, ranks, who, why, reporter)
        if 0 in ranks and job.session.placement.server != "launcher":
            job.abandon(lost)  # the store's sockets may live on in that rank's forked workers
            return
        job.fail(scopes[0], lost, 2 * BRIEFLY)
        with contextlib.suppress(StageError):
            for rank in ranks:
                verdict.sign_for_lost(job, scopes[0], rank)

    def _interrupt(self) -> None:
        """Python raises KeyboardInterrupt only once the main thread's collective has ended."""
        if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            self._interrupted = None
            return
        job, main = self._job, threading.main_thread().ident
        first = self._observer.glance(main)
        if not first.in_torch and not first.has_queues:
            self._interrupted = None
            return
        time.sleep(_SETTLE)
        second = self._observer.glance(main)
        handled = self._observer.handled_exception(second)
        if second.mark != first.mark or second.stack != first.stack or not second.scopes:
            return
        if isinstance(handled, KeyboardInterrupt) or not self._blocking_scopes(second):
            return
        who = str(job.members[job.rank])
        cause = failure.raised(KeyboardInterrupt(), job.stage_name, job.rank, who)
        place = "  ".join(places.user_place(second.stack))
        cause = attrs.evolve(cause, origin=0, report=f"{cause.headline} at {place}")
        job.fail(second.scopes[-1], cause, BRIEFLY / 2)

    def _blocking_scopes(self, glance: Glance, *, queued: bool = True) -> list[Scope]:
        """The scopes on whose groups the thread may be blocked; if ``queued``, by a device too."""
        awaited = glance.wait and glance.wait.operation
        if awaited and (glance.is_launching or not awaited.ledger.queued):
            ledgers = [awaited.ledger]
        elif glance.in_torch or (queued and glance.has_queues):
            ledgers = [
                each.ledger
                for each in self._observer.unfinished(glance)
                if (queued if each.ledger.queued else glance.in_torch and not each.is_transfer)
            ]
        else:
            ledgers = []
        return [s for s in glance.scopes if any(lane in ledgers for lane in s.groups.lanes)]

    def _free_blocked_thread(self) -> None:
        """After a failure, abort whatever else the thread is blocked on; in the end, exit."""
        job, glance, now = self._job, self._observer.glance(), time.monotonic()
        cause = job.failure
        if glance.stack != self._last_seen:
            self._last_seen = glance.stack
            for groups in (job.kept, *(scope.groups for scope in glance.scopes)):
                groups.reprieve()
        if glance.wait and glance.wait.connecting:
            glance.wait.connecting.restart()  # this thread has a better report to end it with
        if glance.mark != self._stuck[0]:
            self._stuck = glance.mark, now
        blocked_for = now - self._stuck[1]
        if (
            cause is None
            or blocked_for < _SETTLE
            or not (glance.scopes and glance.scopes[-1].in_body)
        ):
            return
        # Work that has finished on a device may not have been reported yet.
        scopes = self._blocking_scopes(glance, queued=blocked_for > REPORTING)
        for scope in scopes:
            job.fail(scope, cause)
            job.abort(scope.groups)
        is_held = scopes or any(scope.groups.is_aborting for scope in glance.scopes)
        if is_held and glance.has_queues and glance.sync(job.grace):
            stuck_too_long(job, cause, "a wait for its device")
        if scopes and glance.in_torch and blocked_for > job.grace:
            stuck_too_long(job, cause, "an aborted collective")


def stuck_too_long(job: Job, cause: failure.Failure, where: str) -> NoReturn:
    error = cause.error()
    last_resort(
        f"pglife.{type(error).__name__}: {error}\n"
        f"pglife: rank {job.rank} exits, because it is still inside {where} after "
        f"{duration(job.grace)}."
    )


def last_resort(message: str) -> NoReturn:
    with contextlib.suppress(Exception):
        os.write(2, f"{message}\n".encode())
        sys.stdout.flush()
    os._exit(1)
