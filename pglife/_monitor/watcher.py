"""The thread that follows the store: it reads verdicts, answers surveys and looks for deadlock.

Once the user's thread has been blocked for a while, the watcher probes: it asks all ranks where
they are. If several are blocked, it asks those twice more what they need, and gives the two rounds
to ``diagnosis``. A proof becomes the verdict of the stage.
"""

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
from pglife._diagnostics.diagnosis import Deadlock, awaited_by, diagnose, suspect
from pglife._diagnostics.failure import Failure
from pglife._diagnostics.rank_snapshot import Activity, Detail, Snapshot, Snapshots
from pglife._errors import StageError
from pglife._monitor.console import Console
from pglife._monitor.glance import Glance, Stillness
from pglife._monitor.guard import Guard, ThreadStopped
from pglife._monitor.launcher import Launcher
from pglife._monitor.sampler import Sampler
from pglife._os.threads import Thread
from pglife._rendezvous.directory import directory_of
from pglife._store.client import Store
from pglife._timing import timing
from pglife._torch.adapters import base
from pglife._torch.following.traffic import Launch, Traffic
from pglife._torch.group_set import groups_of

_IDLE = 0.25  # A process that uses less than this share of one core is idle.


class Watcher:
    """Runs the watcher's thread, from its construction until ``stop``."""

    def __init__(
        self,
        job: Job,
        store: Store,
        sampler: Sampler,
        launcher: Launcher,
        on_desertion: Callable[[Failure], None],
        console: Console,
    ) -> None:
        """``on_desertion`` is given the report of a wait for a rank that has left."""
        self._on_desertion = on_desertion
        self._console = console
        self._deserted_at = math.inf  # when this rank first found such a wait, since it last moved
        self._job = job
        self._store = store
        self._sampler = sampler
        self._launcher = launcher
        self._stopping = False
        self._guard = Guard(job, "watcher thread")
        self._declaring: Thread | None = None
        self._inbox = Inbox(store, job.key, job.rank, job.size, lambda: self._stopping)
        page = pages.led_by(job.rank, job.size)
        hosts = directory_of(job).summary.machines
        self._folder = Folder(job, page, hosts.host_of) if page else None
        self._sampled_mark = ""  # the mark of the latest snapshot
        self._answered_mark = ""  # the mark that answers carry in its place
        self._cpu_samples: list[tuple[float, float]] = []  # (clock, CPU time) at recent answers
        self._answered = (0,) * len(Detail)  # the latest question at each level of detail
        self._slack = job.size * timing.probe_gap_per_rank  # A larger job probes less often.
        self._stillness = Stillness(time.monotonic())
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
        except (StageError, ThreadStopped):
            pass  # The thread was told to stop, or the store is gone and the job has failed.
        finally:
            self._inbox.close()

    def _take_turns(self) -> None:
        while not self._stopping:
            with self._guard.turn(StageError, StoreLost, ThreadStopped):
                self._serve(timing.watcher_tick)
                self._look()
                continue
            time.sleep(timing.watcher_tick)

    def _serve(self, seconds: float) -> None:
        """Read the inbox for this long. If this rank leads a page, also fold its answers."""
        deadline = time.monotonic() + seconds
        folder = self._folder
        while not self._stopping:
            until = min(deadline, folder.due) if folder else deadline
            if self._inbox.is_notified(max(0, until - time.monotonic())):
                self._catch_up()
                self._console.log_relayed()
                if folder:
                    folder.listen()
            if folder and time.monotonic() >= folder.due:
                folder.work()
            if time.monotonic() >= deadline:
                return
        raise ThreadStopped

    def _catch_up(self) -> None:
        """Take in the verdicts that have come, and answer the questions that are new."""
        job = self._job
        asked = survey.read_inbox(job, math.inf)
        scopes = job.scopes
        fresh = [detail for detail in Detail if asked[detail] > self._answered[detail]]
        if not (fresh and scopes):
            return
        self._answered = asked
        still = self._track(self._sampler.glance())
        snapshot = self._sampler.snapshot(max(fresh), asked, still)
        is_old_wait = fresh == [Detail.PLACE] and still > timing.longest_probe_gap
        if snapshot.blocked and (Detail.PROOF in fresh or is_old_wait):
            # A probe has this wait in it, and any rank that blocks later starts another.
            gap = max(timing.first_probe, min(still, timing.longest_probe_gap))
            self._next_probe = still + self._slack + gap
        # The mark that is sent names the question at which the rank was first found here. So it
        # is the same on ranks that stand still alike, and their answers can be folded.
        if snapshot.mark != self._sampled_mark:
            self._sampled_mark = snapshot.mark
            self._answered_mark = "-".join(map(str, asked))
        snapshot = attrs.evolve(snapshot, mark=self._answered_mark, is_idle=self._is_idle())
        job.store.call(*survey.answer(job, snapshot))

    def _is_idle(self) -> bool:
        """Return whether the process, apart from this thread, has lately used little CPU.

        This is measured from the latest answer that is at least a round of probing old.
        """
        now = time.monotonic()
        cpu = time.process_time() - time.thread_time()
        old = [each for each in self._cpu_samples if now - each[0] >= timing.between_probe_rounds]
        self._cpu_samples = [*old[-1:], *self._cpu_samples[len(old) :], (now, cpu)]
        if not old:
            return False
        then, cpu_then = old[-1]
        return cpu - cpu_then < _IDLE * (now - then)

    def _track(self, glance: Glance) -> float:
        """Note whether the user's thread has moved, and return for how long it has stood still."""
        now = time.monotonic()
        began = glance.wait.began
        moved_at = now if began is None else max(began, now - timing.watcher_tick)
        if self._stillness.update(glance, moved_at):
            self._deserted_at = math.inf
            self._next_probe = timing.first_probe + self._slack / 4
        return self._stillness.seconds(now)

    def _look(self) -> None:
        """Look at the user's thread and its groups, and probe the job if that is due."""
        glance = self._sampler.glance()
        still = self._track(glance)
        self._sampler.tidy(glance)
        if self._job.failure or not glance.scopes:
            return
        self._declare_faults(glance)
        if still < timing.first_probe:
            return
        is_device_stuck = self._sampler.stalls.look(glance, still)
        if (glance.wait.is_blocked or is_device_stuck) and still >= self._next_probe:
            self._probe(still)

    def _declare_faults(self, glance: Glance) -> None:
        """Report a backend's timeout or error, if there is one.

        That surveys the ranks, so it runs on a thread of its own: this one must answer the survey.
        """

        def declare() -> None:
            with contextlib.suppress(StageError), self._guard.turn(StageError):
                assert found
                blame.declare_fault(self._job, *found)

        is_busy = self._declaring and self._declaring.is_alive()
        found = None if is_busy else _find_fault(glance, self._sampler.traffic)
        if found:
            self._declaring = Thread("fault", declare)

    def _probe(self, still: float) -> None:
        """Ask the job what it waits for. Of the ranks that stand still, one at a time does so."""
        job = self._job
        key = keys.prober(job.key)
        mine = b"%d" % job.rank
        holder = self._store.ask(ops.claim(key, mine))
        # The holder may have asked before this rank was blocked, so try again soon.
        gap = max(timing.watcher_tick, min(still / 4, timing.longest_probe_gap))
        self._next_probe = still + self._slack + gap
        is_overdue = still > 3 * (timing.longest_probe_gap + self._slack)
        if holder != mine and is_overdue:  # The holder's process may have been stopped.
            holder = self._store.ask(ops.swap(key, holder, mine))
        if holder != mine:
            return
        suspected = []
        try:
            snapshots = self._survey(range(job.size), Detail.PLACE, timing.probe_answers)
            blocked = [rank for rank, each in snapshots.items() if each.blocked]
            found = self._prove(blocked, snapshots) if len(blocked) > 1 else None
            if found and (scopes := job.scopes):
                scopes[0].written_keys.add(keys.suspicion(job.key))
                suspected = [ops.put(keys.suspicion(job.key), found.encode())]
            # A cycle is over only if a rank runs again. One that has timed out in it does not.
            elif any(each.activity is Activity.RUNNING for each in snapshots.values()):
                suspected = [ops.delete(keys.suspicion(job.key))]
        finally:
            job.store.call(*suspected, ops.delete(key))

    def _survey(self, ranks: Sequence[int], detail: Detail, within: float) -> dict[int, Snapshot]:
        """Ask these ranks for their snapshots, and go on answering questions meanwhile."""
        return survey.ask(self._job, ranks, detail, within, patience=math.inf, pause=self._serve)

    def _prove(self, ranks: list[int], others: Snapshots) -> Failure | None:
        """Survey these ranks twice, and fail the stage if that proves a deadlock.

        If only another thread of some rank stands in the way of a proof, return the report of that
        suspicion. ``others`` are the snapshots of the whole job, for the report.
        """
        job = self._job
        before = self._survey(ranks, Detail.PROOF, timing.proof_answers)
        self._serve(timing.between_probe_rounds)
        after = self._survey(ranks, Detail.PROOF, timing.proof_answers)
        if job.failure:
            return None
        if proof := diagnose(before, after):
            self._declare_deadlock(proof, after, others)
        elif not job.failure and (proof := suspect(before, after)):
            return report.suspicion(proof, {**others, **after}, job.policy)
        return None

    def _declare_deadlock(self, proof: Deadlock, after: Snapshots, others: Snapshots) -> None:
        """Make the proof the verdict of its stage, unless torch's own error is about to end it."""
        job = self._job
        failure = report.deadlock(proof, self._with_latecomers(proof, after, others), job.policy)
        if self._may_end_by_itself(proof, after):
            self._on_desertion(failure)
            return
        # This rank need not be in that stage, whose ranks are stuck and so still have it open.
        verdict = ops.claim(keys.verdict(proof.stage.key), failure.encode())
        job.store.call(verdict, *job.notify(range(job.size)))

    def _with_latecomers(self, proof: Deadlock, after: Snapshots, others: Snapshots) -> Snapshots:
        """Return the snapshots of the whole job, with new ones of the ranks outside the proof.

        The blame goes by the majority, so a rank that is awaited gets a moment to take a side.
        """
        found = {**others, **after}
        late = [rank for rank in range(self._job.size) if rank not in after]
        deadline = time.monotonic() + timing.taking_sides
        while late:
            found |= self._survey(late, Detail.STATUS, timing.report_answers)
            awaited = awaited_by(proof.ranks, found).intersection(late)
            late = sorted(rank for rank in awaited if found[rank].activity is Activity.RUNNING)
            if not late or self._job.failure or time.monotonic() > deadline:
                break
            self._serve(timing.poll)
        return found

    def _may_end_by_itself(self, proof: Deadlock, snapshots: Snapshots) -> bool:
        """Return whether ranks wait for one that has left, whose connections are about to close.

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
    """Return the outermost scope whose groups have a fault, with that. Mark them as spoilt."""
    launch = traffic.launches.get(glance.thread)
    if launch and launch.caller and glance.stack[-1:] != [launch.caller]:
        launch = None  # The launch has raised.
    for scope in glance.scopes:
        if fault := scope.groups.fault() or _late_launch(scope, launch):
            scope.groups.is_spoilt = True
            return scope, fault
    return None


def _late_launch(scope: Scope, launch: Launch | None) -> Fault | None:
    """Return a fault if this launch is on a lane of the scope, and has outlasted its timeout.

    No watchdog times a launch, and NCCL may connect in any that needs a new algorithm.
    """
    if not (launch and launch.is_launch and (operation := launch.operation)):
        return None
    for lane in groups_of(scope).lanes:
        if lane is operation.ledger and time.monotonic() - launch.began > lane.timeout:
            op = "connecting" if launch.connecting else operation.op
            return lane.describe(base.BackendFault(timed_out=True, op=op))
    return None
