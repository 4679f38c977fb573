"""The thread that follows the kernel and the clock: deaths, Ctrl-C, deadlines, and stuck waits.

It is apart from the watcher because it must go on working while the store is frozen, so its store
calls are brief. Only a cut may wait for ``grace``, since giving up on one would fail the whole job.
"""

import contextlib
import math
import selectors
import signal
import threading
import time
from collections.abc import Callable

import attrs

from pglife._core import cuts, supervision
from pglife._core.job import BRIEFLY, Job
from pglife._core.life import exit_with_report, stuck_too_long
from pglife._core.scope import Phase, Scope
from pglife._diagnostics import failure, places
from pglife._errors import StageError, signal_name
from pglife._monitor.alerts import Alerts
from pglife._monitor.glance import Glance, Stillness
from pglife._monitor.guard import Guard
from pglife._monitor.last_resort import LastResort
from pglife._monitor.launcher import Launcher, is_saving
from pglife._monitor.lifelines import Lifelines
from pglife._monitor.loss_report import LossReport
from pglife._monitor.release.control import Release
from pglife._monitor.sampler import Sampler
from pglife._monitor.sigterm import Sigterm
from pglife._monitor.stop_signals import StopSignals
from pglife._os.killers import Killers
from pglife._os.threads import Thread
from pglife._os.wakeup import Wakeup
from pglife._rendezvous.rendezvous import Session
from pglife._text import name_ranks, one_line
from pglife._timing import timing
from pglife._torch.checkpoints import saves
from pglife._torch.following.ledger import Ledger, Operation
from pglife._torch.group_set import groups_of


class Liveness:
    """Runs the liveness thread, from its construction until ``stop``."""

    def __init__(
        self,
        job: Job,
        session: Session,
        sampler: Sampler,
        stops: StopSignals,
        release: Release,
        last_resort: LastResort,
        on_failure: Callable[[failure.Failure], None],
        alerts: Alerts,
    ) -> None:
        self._job = job
        self._alerts = alerts
        self._sampler = sampler
        self._stops = stops
        self._release = release
        self._last_resort = last_resort
        self._selector = selectors.PollSelector()
        self.wakeup = Wakeup()
        self._selector.register(self.wakeup.reader, selectors.EVENT_READ)
        self.lifelines = Lifelines(session.members, job.rank, session.listener, self._selector)
        self.launcher = Launcher(job, session.placement.source)
        pids = {each.rank: each.pid for each in session.members.here if each.rank != job.rank}
        self._killers = Killers(pids, {0, (job.rank + 1) % job.size, (job.rank - 1) % job.size})
        self.sigterm = Sigterm(job)
        self._loss_report = LossReport(job)
        self._obey_signal_at = math.inf
        # These are the losses that a silent store did not take.
        self._unreported: list[tuple[list[int], str]] = []
        self._stopping = False
        self._interrupted: places.Stack | None = None  # where Ctrl-C found the main thread
        self._is_ctrl_c_repeated = False  # True if it came again before Python raised it
        self._stillness = Stillness(time.monotonic())  # updated only after a failure
        self._failed_at = math.inf
        self._last_stack: places.Stack = []
        self.on_failure = on_failure
        job.alert = self.wakeup.poke
        job.killer_of = self._killers.of
        job.interruptions = lambda: stops.interruptions(self.wakeup.counts())
        self.wakeup.install()
        self._thread = Thread("liveness", self._run, is_listed=False)

    def stop(self) -> None:
        self._stopping = True
        self.wakeup.poke()
        self._thread.join(self._job.grace)
        self._give_reason()

    def close(self) -> None:
        """Close the sockets and descriptors. A forked child does this too."""
        self.lifelines.close()
        self._loss_report.disown()
        self._killers.close()
        self.wakeup.close()

    def _run(self) -> None:
        ready: list[object] = []
        guard = Guard(self._job, "liveness thread")
        while not self._stopping:
            with guard.turn():
                with contextlib.suppress(StageError):  # The store is gone, and the job has failed.
                    self._handle(ready)
                self._loss_report.look()
                ready = [key.fileobj for key, _ in self._selector.select(self._seconds_to_sleep())]
                continue
            ready = []
            time.sleep(timing.blocked_after)
        self._loss_report.end()

    def _seconds_to_sleep(self) -> float:
        if (
            self._job.failure
            or self._interrupted
            or self.launcher.has_died
            or self._release.is_busy
        ):
            return timing.blocked_after / 2
        soonest = min((scope.expires for scope in supervision.timed(self._job)), default=math.inf)
        tick = timing.overdue_look if self.sigterm.is_pending else timing.liveness_tick
        return max(0, min(tick, soonest - time.monotonic()))

    def _handle(self, ready: list[object]) -> None:
        """Take one turn. ``ready`` are the sockets that have something to read."""
        job = self._job
        signals = self.wakeup.read()
        self.launcher.heard.update(signals)
        self._stops.hear(signals)
        self._alerts.hear(signals)
        self.sigterm.look(signals)  # This comes first, since a peer that obeys it is no loss.
        self._release.threads.hear(signals)
        losses = [*self._unreported, *self.lifelines.losses(ready)]
        if losses:
            self._loss_report.begin()
        self._unreported = []
        self._unreported = [each for each in losses if not self._report_loss(*each)]
        self.launcher.look()
        self._follow_ctrl_c(signals.count(signal.SIGINT))
        supervision.tend(job)
        self._last_resort.feed()
        self._release.tend()
        if cause := job.failure:
            self.on_failure(cause)
            self._give_reason()
            self._free_blocked_thread()
            self._obey_signal(cause)
        else:
            self._failed_at = math.inf

    def _follow_ctrl_c(self, count: int) -> None:
        """Follow a Ctrl-C until the main thread has moved. ``count`` of them have just come."""
        if count:
            self._is_ctrl_c_repeated = self._interrupted is not None or count > 1
        if count or self._interrupted:
            # A thread that is computing in C++ may go on to block there, so look until it returns.
            stack = self._sampler.glance(threading.main_thread().ident).stack
            is_pending = count > 0 or stack == self._interrupted
            self._interrupted = stack if is_pending and not self._job.failure else None
            if self._interrupted:
                self._interrupt()

    def _obey_signal(self, cause: failure.Failure) -> None:
        """End the process for a signal that ``stop_on`` has caught, if a rank is lost.

        No stop can be agreed without that rank, so the signal does what it would have done.
        """
        job = self._job
        number = self._stops.fatal(self.launcher.heard)
        is_at_work = job.scopes and job.scopes[-1].phase is Phase.RUNNING and not job.has_stopped
        if not (number and cause.kind == "lost" and cause.ranks and is_at_work) or is_saving():
            self._obey_signal_at = math.inf
        elif time.monotonic() > self._obey_signal_at:
            exit_with_report(job, cause, f"it got {signal_name(number)}")
        else:
            self._obey_signal_at = min(self._obey_signal_at, time.monotonic() + BRIEFLY)

    def _give_reason(self) -> None:
        """Tell the neighbours why this rank has given up on the store, if it has."""
        if reason := self._job.abandoned:
            self.lifelines.give_reason(reason)

    def _report_loss(self, ranks: list[int], why: str) -> bool:
        """Fail the job for the loss of these ranks. Return False if that must be tried again."""
        member = self._job.members[ranks[0]]
        who = f"{name_ranks(ranks)} ({one_line(member.host) if len(ranks) > 1 else member})"
        return supervision.report_loss(
            self._job, ranks, who, why, self.lifelines.reason_of(ranks[0])
        )

    def _interrupt(self) -> None:
        """Fail the stage for a Ctrl-C, if the main thread is blocked on the other ranks.

        Python raises KeyboardInterrupt only once the main thread's collective has ended.
        """
        if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            self._interrupted = None
            return
        job = self._job
        main = threading.main_thread().ident
        first = self._sampler.glance(main)
        if not (first.wait.in_torch or first.has_queues or first.may_await_a_future):
            self._interrupted = None
            return
        is_the_scripts = job.policy.leaves_ctrl_c_to_the_script and not self._is_ctrl_c_repeated
        if is_the_scripts and places.expects_ctrl_c(first.stack):
            return
        self._let_it_finish(first, main)
        second = self._sampler.glance(main)
        handled = self._sampler.handled_exception(second)
        if second.mark != first.mark or second.stack != first.stack or not second.scopes:
            return
        if isinstance(handled, KeyboardInterrupt) or not self._blocking_lanes(second):
            return
        cause = failure.raised(KeyboardInterrupt(), job.stage_of(job.rank), job.rank, job.who)
        place = "  ".join(places.user_place(second.stack))
        cause = attrs.evolve(cause, origin=0, report=f"{cause.headline} at {place}")
        job.fail(second.scopes[-1], cause, BRIEFLY / 2)

    def _let_it_finish(self, first: Glance, thread: int | None) -> None:
        """Wait a moment for the thread to move, as it does if its collective is healthy."""
        for _ in range(self._job.policy.patience_after_ctrl_c):
            time.sleep(timing.blocked_after)
            if self._sampler.glance(thread).mark != first.mark:
                return

    def _blocking_lanes(self, glance: Glance, *, queued: bool = True) -> list[Ledger]:
        """Return the lanes that may block the thread. Those on a device count if ``queued``."""
        if glance.wait.sole_ledger:
            return [glance.wait.sole_ledger]
        on_host = glance.wait.in_torch or glance.may_await_a_future
        if not (on_host or (queued and glance.has_queues)):
            return []

        def may_block(operation: Operation) -> bool:
            if operation.ledger.queued:
                return queued
            return on_host and not operation.is_p2p

        return [each.ledger for each in self._sampler.unfinished(glance) if may_block(each)]

    def _free_blocked_thread(self) -> None:
        """After a failure, abort whatever else the thread is blocked on. If that fails, exit."""
        job = self._job
        glance = self._sampler.glance()
        now = time.monotonic()
        cause = job.failure
        if glance.stack != self._last_stack:
            self._last_stack = glance.stack
            for scope in glance.scopes:
                groups_of(scope).reprieve()
        if glance.wait.connecting:
            glance.wait.connecting.restart()  # This thread has a better report to end it with.
        self._stillness.update(glance, now)
        blocked_for = self._stillness.seconds(now)
        if not (cause and glance.scopes and glance.scopes[-1].phase < Phase.DECIDED):
            return
        blocking = []
        if blocked_for >= timing.blocked_after:
            # Work that has finished on a device may not have been reported yet.
            blocking = self._blocking_lanes(glance, queued=blocked_for > timing.device_reporting)
        for scope, group in _owners(glance, blocking + self._lanes_blocking_others(glance, now)):
            cuts.cut(job, scope, group, cause)
        if now - self._release.aborted_at <= job.grace:
            return  # `grace` counts from the abort, however long the thread had waited before.
        is_held = blocking or self._release.is_busy
        if is_held and glance.has_queues and glance.wait.sync(job.grace):
            stuck_too_long(job, cause, "a wait for its device")
        if blocking and glance.wait.in_torch and blocked_for > job.grace:
            stuck_too_long(job, cause, "an aborted collective")

    def _lanes_blocking_others(self, glance: Glance, now: float) -> list[Ledger]:
        """Return the lanes on which other threads have waited for a while since the failure."""
        self._failed_at = min(self._failed_at, now)
        spared = {glance.thread, *saves.savers}
        lanes = []
        for thread, call in list(self._sampler.traffic.waits.items()):
            waited = now - max(call.began, self._failed_at)
            if (
                thread not in spared
                and call.operation
                and waited > timing.other_thread_blocked_after
            ):
                lanes.append(call.operation.ledger)
        return lanes


def _owners(glance: Glance, ledgers: list[Ledger]) -> list[tuple[Scope, str]]:
    """Return the keys of the groups that have these lanes, each with its scope."""
    return [
        (scope, group.key)
        for scope in glance.scopes
        for group in groups_of(scope).all
        if any(lane in ledgers for lane in group.lanes.values())
    ]
