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
from pglife._core.life import stuck_too_long
from pglife._core.scope import Phase, Scope
from pglife._diagnostics import failure, places
from pglife._errors import StageError, signal_name
from pglife._monitor.glance import Glance
from pglife._monitor.guard import Guard
from pglife._monitor.last_resort import LastResort
from pglife._monitor.launcher import Launcher, is_saving
from pglife._monitor.lifelines import Lifelines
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
from pglife._torch.following.ledger import Ledger
from pglife._torch.group_set import groups_of


class Liveness:
    def __init__(
        self,
        job: Job,
        session: Session,
        sampler: Sampler,
        stops: StopSignals,
        release: Release,
        last_resort: LastResort,
        on_failure: Callable[[failure.Failure], None],
    ) -> None:
        self._job, self._sampler, self._stops = job, sampler, stops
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
        self._doomed_at = math.inf
        self._unreported: list[tuple[list[int], str]] = []  # while the store is silent
        self._stopping = False
        self._interrupted: places.Stack | None = None  # where Ctrl-C found the main thread
        self._insists = False  # it has come again meanwhile
        self._stuck: tuple[object, float] = None, 0.0
        self._failed_at = math.inf
        self._last_seen: places.Stack = []
        self.on_failure = on_failure
        job.alert, job.killer_of = self.wakeup.poke, self._killers.of
        job.interruptions = lambda: stops.interruptions(self.wakeup.counts())
        self.wakeup.install()
        self._thread = Thread("liveness", self._run, is_listed=False)

    def stop(self) -> None:
        self._stopping = True
        self.wakeup.poke()
        self._thread.join(self._job.grace)
        self._give_reason()

    def close(self) -> None:
        self.lifelines.close()
        self._killers.close()
        self.wakeup.close()

    def _run(self) -> None:
        ready: list[object] = []
        guard = Guard(self._job, "liveness thread")
        while not self._stopping:
            with guard.turn():
                with contextlib.suppress(StageError):  # the store is gone, and the job has failed
                    self._handle(ready)
                ready = [key.fileobj for key, _ in self._selector.select(self._sleep())]
                continue
            ready = []
            time.sleep(timing.blocked_after)

    def _sleep(self) -> float:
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
        job = self._job
        signals = self.wakeup.read()
        self.launcher.heard.update(signals)
        self._stops.hear(signals)
        self.sigterm.look(signals)  # This comes first, since a peer that obeys it is no loss.
        self._release.threads.hear(signals)
        losses, self._unreported = [*self._unreported, *self.lifelines.losses(ready)], []
        self._unreported = [each for each in losses if not self._report_loss(*each)]
        self.launcher.look()
        if signal.SIGINT in signals:
            self._insists = self._interrupted is not None or signals.count(signal.SIGINT) > 1
        if signal.SIGINT in signals or self._interrupted:
            # A thread that is computing in C++ may go on to block there, so look until it returns.
            stack = self._sampler.glance(threading.main_thread().ident).stack
            is_pending = signal.SIGINT in signals or stack == self._interrupted
            self._interrupted = stack if is_pending and not job.failure else None
            if self._interrupted:
                self._interrupt()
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

    def _obey_signal(self, cause: failure.Failure) -> None:
        """With a rank lost no stop can be agreed, so a signal does what it would have done."""
        job, number = self._job, self._stops.fatal(self.launcher.heard)
        is_at_work = job.scopes and job.scopes[-1].phase is Phase.RUNNING and not job.has_stopped
        if not (number and cause.kind == "lost" and cause.ranks and is_at_work) or is_saving():
            self._doomed_at = math.inf
        elif time.monotonic() > self._doomed_at:
            job.threads.end_process(
                f"pglife.PeerLostError: {cause.error()}\n"
                f"pglife: rank {job.rank} exits, because it got {signal_name(number)}."
            )
        else:
            self._doomed_at = min(self._doomed_at, time.monotonic() + BRIEFLY)

    def _give_reason(self) -> None:
        if reason := self._job.abandoned:
            self.lifelines.give_reason(reason)

    def _report_loss(self, ranks: list[int], why: str) -> bool:
        member = self._job.members[ranks[0]]
        who = f"{name_ranks(ranks)} ({one_line(member.host) if ranks[1:] else member})"
        return supervision.report_loss(
            self._job, ranks, who, why, self.lifelines.reason_of(ranks[0])
        )

    def _interrupt(self) -> None:
        """Python raises KeyboardInterrupt only once the main thread's collective has ended."""
        if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            self._interrupted = None
            return
        job, main = self._job, threading.main_thread().ident
        first = self._sampler.glance(main)
        if not (first.in_torch or first.has_queues or first.may_await_a_future):
            self._interrupted = None
            return
        is_the_scripts = job.policy.leaves_ctrl_c_to_the_script and not self._insists
        if is_the_scripts and places.expects_ctrl_c(first.stack):
            return
        self._let_it_finish(first, main)
        second = self._sampler.glance(main)
        handled = self._sampler.handled_exception(second)
        if second.mark != first.mark or second.stack != first.stack or not second.scopes:
            return
        if isinstance(handled, KeyboardInterrupt) or not self._blocking(second):
            return
        cause = failure.raised(KeyboardInterrupt(), job.stage_of(job.rank), job.rank, job.who)
        place = "  ".join(places.user_place(second.stack))
        cause = attrs.evolve(cause, origin=0, report=f"{cause.headline} at {place}")
        job.fail(second.scopes[-1], cause, BRIEFLY / 2)

    def _let_it_finish(self, first: Glance, thread: int | None) -> None:
        for _ in range(self._job.policy.patience_after_ctrl_c):
            time.sleep(timing.blocked_after)
            if self._sampler.glance(thread).mark != first.mark:
                return

    def _blocking(self, glance: Glance, *, queued: bool = True) -> list[Ledger]:
        """The lanes on which the thread may be blocked; if ``queued``, by a device too."""
        awaited = glance.wait and glance.wait.operation
        if awaited and (glance.is_launching or not awaited.ledger.queued):
            return [awaited.ledger]
        on_host = glance.in_torch or glance.may_await_a_future
        if not (on_host or (queued and glance.has_queues)):
            return []
        return [
            each.ledger
            for each in self._sampler.unfinished(glance)
            if (queued if each.ledger.queued else on_host and not each.is_p2p)
        ]

    def _free_blocked_thread(self) -> None:
        """After a failure, abort whatever else the thread is blocked on; in the end, exit."""
        job, glance, now = self._job, self._sampler.glance(), time.monotonic()
        cause = job.failure
        if glance.stack != self._last_seen:
            self._last_seen = glance.stack
            for scope in glance.scopes:
                groups_of(scope).reprieve()
        if glance.wait and glance.wait.connecting:
            glance.wait.connecting.restart()  # this thread has a better report to end it with
        if glance.mark != self._stuck[0]:
            self._stuck = glance.mark, now
        blocked_for = now - self._stuck[1]
        if not (cause and glance.scopes and glance.scopes[-1].phase < Phase.DECIDED):
            return
        blocking = []
        if blocked_for >= timing.blocked_after:
            # Work that has finished on a device may not have been reported yet.
            blocking = self._blocking(glance, queued=blocked_for > timing.device_reporting)
        for scope, group in _owners(glance, blocking + self._blocking_others(glance, now)):
            cuts.cut(job, scope, group, cause)
        if now - self._release.aborted_at <= job.grace:
            return  # `grace` counts from the abort, however long the thread had waited before
        is_held = blocking or self._release.is_busy
        if is_held and glance.has_queues and glance.sync(job.grace):
            stuck_too_long(job, cause, "a wait for its device")
        if blocking and glance.in_torch and blocked_for > job.grace:
            stuck_too_long(job, cause, "an aborted collective")

    def _blocking_others(self, glance: Glance, now: float) -> list[Ledger]:
        """The lanes on which other threads have waited for a while, since the failure."""
        self._failed_at = min(self._failed_at, now)
        spared = {glance.thread, *saves.savers}
        waits = [w for t, w in list(self._sampler.traffic.waits.items()) if t not in spared]
        return [
            wait.operation.ledger
            for wait in waits
            if wait.operation
            and now - max(wait.began, self._failed_at) > timing.other_thread_blocked_after
        ]


def _owners(glance: Glance, ledgers: list[Ledger]) -> list[tuple[Scope, str]]:
    """The keys of the groups with these lanes, each with its scope."""
    return [
        (scope, group.key)
        for scope in glance.scopes
        for group in groups_of(scope).all
        if any(lane in ledgers for lane in group.lanes.values())
    ]
