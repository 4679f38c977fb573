"""The thread that follows the store: reads verdicts, answers questions and looks for deadlock."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence

import attrs

from pglife._core import blame, keys, ops, pages, survey
from pglife._core.folding import Folder
from pglife._core.inbox import Inbox
from pglife._core.job import Job
from pglife._core.ports import Fault, StoreLost
from pglife._core.scope import Scope
from pglife._diagnostics import report
from pglife._diagnostics.diagnosis import Deadlock, diagnose, suspect
from pglife._diagnostics.failure import Failure
from pglife._diagnostics.rank_snapshot import Activity, Detail, Snapshot, Snapshots
from pglife._errors import StageError
from pglife._monitor.glance import Glance
from pglife._monitor.guard import Guard
from pglife._monitor.launcher import Launcher
from pglife._monitor.sampler import Sampler
from pglife._os.threads import Thread
from pglife._rendezvous.directory import directory_of
from pglife._store.client import Store
from pglife._timing import timing
from pglife._torch.adapters import base
from pglife._torch.following.traffic import Traffic, Wait
from pglife._torch.group_set import groups_of

_IDLE = 0.25  # of one core


class Watcher:
    def __init__(
        self,
        job: Job,
        store: Store,
        sampler: Sampler,
        launcher: Launcher,
        on_desertion: Callable[[Failure], None],
    ) -> None:
        """``on_desertion`` is given the report of a wait for a rank that has left."""
        self._on_desertion = on_desertion
        self._deserted_at = math.inf  # when this rank found that, during its present wait
        self._job, self._store, self._sampler, self._launcher = job, store, sampler, launcher
        self._stopping = False
        self._guard = Guard(job, "watcher thread")
        self._declaring: Thread | None = None
        self._inbox = Inbox(store, job.key, job.rank, job.size, lambda: self._stopping)
        page, hosts = pages.led_by(job.rank, job.size), directory_of(job).summary.machines
        self._folder = Folder(job, page, hosts.host_of) if page else None
        self._told = "", ""  # the sampler's last mark, and the one that answers have for it
        self._used: list[tuple[float, float]] = []  # the clock and the CPU time at recent answers
        self._answered = (0,) * len(Detail)
        self._slack = job.size * timing.probe_gap_per_rank
        self._mark: object = None
        self._since = time.monotonic()  # when the user's thread last moved
        self._next_probe = math.inf  # in seconds of standing still
        self._thread = Thread("watcher", self._run, is_listed=False)

    def stop(self) -> None:
        self._stopping = True
        self._job.store.wake()
        for thread in filter(None, (self._thread, self._declaring)):
            thread.join(self._job.grace)

    def _run(self) -> None:
        try:
            with self._job.reaching_store():
                try:
                    self._take_turns()
                except StoreLost:
                    self._launcher.before_losing_store(lambda: self._stopping or self._job.failure)
                    raise
        except (StageError, _Stopped):
            pass  # the store is gone, and the job has failed with that
        finally:
            self._inbox.close()

    def _take_turns(self) -> None:
        while not self._stopping:
            with self._guard.turn(StageError, StoreLost, _Stopped):
                self._serve(timing.watcher_tick)
                self._look()
                continue
            time.sleep(timing.watcher_tick)

    def _serve(self, seconds: float) -> None:
        """Read the inbox for this long."""
        deadline, folder = time.monotonic() + seconds, self._folder
        while not self._stopping:
            until = min(deadline, folder.due) if folder else deadline
            if self._inbox.is_notified(max(0, until - time.monotonic())):
                self._catch_up()
                if folder:
                    folder.listen()
            if folder and time.monotonic() >= folder.due:
                folder.work()
            if time.monotonic() >= deadline:
                return
        raise _Stopped

    def _catch_up(self) -> None:
        job = self._job
        asked, scopes = survey.read_inbox(job, math.inf), job.scopes
        fresh = [detail for detail in Detail if asked[detail] > self._answered[detail]]
        if fresh and scopes:
            self._answered = asked
            still = self._track(self._sampler.glance())
            snapshot = self._sampler.snapshot(max(fresh), asked, still)
            old = fresh == [Detail.PLACE] and still > timing.longest_probe_gap
            if snapshot.blocked and (Detail.PROOF in fresh or old):
                # A probe has this wait in it, and any rank that blocks later starts another.
                gap = max(timing.first_probe, min(still, timing.longest_probe_gap))
                self._next_probe = still + self._slack + gap
            if snapshot.mark != self._told[0]:  # so it is the same on ranks that stand still alike
                self._told = snapshot.mark, "-".join(map(str, asked))
            snapshot = attrs.evolve(snapshot, mark=self._told[1], is_idle=self._is_idle())
            job.store.call(*survey.answer(job, snapshot))

    def _is_idle(self) -> bool:
        """The process without this thread, since its last answer that can be a round ago."""
        now, cpu = time.monotonic(), time.process_time() - time.thread_time()
        old = [each for each in self._used if now - each[0] >= timing.between_probe_rounds]
        self._used = [*old[-1:], *self._used[len(old) :], (now, cpu)]
        return bool(old) and cpu - old[-1][1] < _IDLE * (now - old[-1][0])

    def _track(self, glance: Glance) -> float:
        """For how long the user's thread has stood still."""
        now = time.monotonic()
        if glance.mark != self._mark:
            wait = glance.wait or glance.waiting
            self._mark = glance.mark
            self._deserted_at = math.inf
            self._since = max(wait.began, now - timing.watcher_tick) if wait else now
            self._next_probe = timing.first_probe + self._slack / 4
        return now - self._since

    def _look(self) -> None:
        glance = self._sampler.glance()
        still = self._track(glance)
        self._sampler.tidy(glance)
        if self._job.failure or not glance.scopes:
            return
        self._declare_faults(glance)
        if still < timing.first_probe:
            return
        stalled = self._sampler.stalls.look(glance, still)
        waits = glance.in_torch or bool(glance.waiting and glance.waiting.need)
        waits = waits or glance.delegated is not None
        if (waits or stalled) and still >= self._next_probe:
            self._probe(still)

    def _declare_faults(self, glance: Glance) -> None:
        """On a thread, because this one must answer the survey."""

        def declare() -> None:
            with contextlib.suppress(StageError), self._guard.turn(StageError):
                assert found
                blame.declare_fault(self._job, *found)

        is_busy = self._declaring and self._declaring.is_alive()
        if not is_busy and (found := _find_fault(glance, self._sampler.traffic)):
            self._declaring = Thread("fault", declare)

    def _probe(self, still: float) -> None:
        """Of all the ranks that stand still, one at a time asks the job what it waits for."""
        job = self._job
        key, mine = keys.prober(job.key), b"%d" % job.rank
        holder = self._store.ask(ops.claim(key, mine))
        # The holder may have asked before this rank was blocked, so try again soon.
        gap = max(timing.watcher_tick, min(still / 4, timing.longest_probe_gap))
        self._next_probe = still + self._slack + gap
        is_overdue = still > 3 * (timing.longest_probe_gap + self._slack)
        if holder != mine and is_overdue:  # it may have been stopped
            holder = self._store.ask(ops.swap(key, holder, mine))
        if holder != mine:
            return
        suspected = []
        try:
            snapshots = self._survey(range(job.size), Detail.PLACE, timing.probe_answers)
            blocked = [rank for rank, each in snapshots.items() if each.blocked]
            found = self._prove(blocked, snapshots) if len(blocked) > 1 else None
            if found and (scopes := job.scopes):
                scopes[0].garbage.add(keys.suspicion(job.key))
                suspected = [ops.put(keys.suspicion(job.key), found.encode())]
            # A cycle is over only if a rank runs again. One that has timed out in it does not.
            elif any(each.activity is Activity.RUNNING for each in snapshots.values()):
                suspected = [ops.delete(keys.suspicion(job.key))]
        finally:
            job.store.call(*suspected, ops.delete(key))

    def _survey(self, ranks: Sequence[int], detail: Detail, within: float) -> dict[int, Snapshot]:
        return survey.ask(self._job, ranks, detail, within, patience=math.inf, pause=self._serve)

    def _prove(self, ranks: list[int], others: Snapshots) -> Failure | None:
        """Gives what would be a deadlock, but for a thread that may yet end it."""
        job = self._job
        before = self._survey(ranks, Detail.PROOF, timing.proof_answers)
        self._serve(timing.between_probe_rounds)
        after = self._survey(ranks, Detail.PROOF, timing.proof_answers)
        if not job.failure and (proof := diagnose(before, after)):
            # A rank that was slow to answer, or to block, may be in the same place by now.
            rest = [rank for rank in range(job.size) if rank not in after]
            latest = self._survey(rest, Detail.STATUS, timing.report_answers) if rest else {}
            found = {**others, **latest, **after}
            failure = report.deadlock(proof, found, job.policy)
            if self._may_end_by_itself(proof, after):
                self._on_desertion(failure)
                return None
            # This rank need not be in that stage, whose ranks are stuck and so still have it open.
            verdict = ops.claim(keys.verdict(proof.stage.key), failure.encode())
            job.store.call(verdict, *job.notify(range(job.size)))
        elif not job.failure and (proof := suspect(before, after)):
            return report.suspicion(proof, {**others, **after}, job.policy)
        return None

    def _may_end_by_itself(self, proof: Deadlock, snapshots: Snapshots) -> bool:
        """Whether ranks wait for one that has left, and whose connections are about to close.

        They then get torch's own error, as they would without pglife, and the script may go on.
        """
        stuck = [snapshots[rank] for rank in proof.ranks]
        has_left = any(each.activity is Activity.FINISHED for each in stuck)
        on_a_device = any(each.needs_all or each.queued for each in stuck)
        if self._job.policy.leaves_together or proof.term or on_a_device or not has_left:
            return False
        now = time.monotonic()
        self._deserted_at = min(self._deserted_at, now)
        return now < self._deserted_at + 2 * timing.proof_of_leaving


def _find_fault(glance: Glance, traffic: Traffic) -> tuple[Scope, Fault] | None:
    launch = traffic.launches.get(glance.thread)
    if launch and launch.caller and glance.stack[-1:] != [launch.caller]:
        launch = None  # it has raised
    for scope in glance.scopes:
        if fault := scope.groups.fault() or _late_launch(scope, launch):
            scope.groups.is_spoilt = True
            return scope, fault
    return None


def _late_launch(scope: Scope, wait: Wait | None) -> Fault | None:
    """No watchdog times a launch, and NCCL may connect in any that needs a new algorithm."""
    if not (wait and wait.is_launch and (operation := wait.operation)):
        return None
    for lane in groups_of(scope).lanes:
        if lane is operation.ledger and time.monotonic() - wait.began > lane.timeout:
            op = "connecting" if wait.connecting else operation.op
            return lane.describe(base.BackendFault(timed_out=True, op=op))
    return None


class _Stopped(Exception):
    pass
