"""One simulated process: the real core, with stand-ins for the threads of ``_monitor``."""

import contextlib
import math

import attrs

from pglife._core import (
    cuts,
    keys,
    leaving,
    life,
    pacing,
    pages,
    parting,
    steps,
    stopping,
    supervision,
    survey,
)
from pglife._core.folding import Folder
from pglife._core.inbox import Inbox
from pglife._core.job import BRIEFLY, Job
from pglife._core.loop import Loop
from pglife._core.scope import Phase, Plan
from pglife._core.share import Share
from pglife._diagnostics import failure
from pglife._diagnostics.rank_snapshot import COLLECTIVE, Activity, OpenStage, Snapshot
from pglife._errors import StageError
from pglife._policy import STAGES
from pglife._protect.policy import PROTECTED
from tests.sim.disk import RecordStore
from tests.sim.groups import Groups, symptom_of
from tests.sim.links import Links
from tests.sim.scheduler import Event, Lock, Process
from tests.sim.store import Client

TIMEOUT, GRACE = 20.0, 6.0
OF_THE_PLAN = "deadline", "group_limit", "items", "retry_on"


class Boom(Exception):
    """The user's own mistake."""


@attrs.define
class Outcome:
    """Of one call of a stage, on one rank."""

    scopes: list = attrs.field(factory=list)  # its attempts
    began: object = None  # the last whose body began
    value: object = None
    error: BaseException | None = None
    cause: failure.Failure | None = None  # as the error came out of this stage


class Rank(Process):
    def __init__(self, cluster, rank):
        self.cluster, self.rank, self.scheduler = cluster, rank, cluster.scheduler
        self.job = Job(
            key="job",
            rank=rank,
            members=range(cluster.size),
            launchers_store="there" if cluster.has_launcher else "",
            grace=GRACE,
            policy=PROTECTED if cluster.scenario.is_protected else STAGES,
            store=Client(self.scheduler, cluster.server, GRACE),
            links=Links(self),
            clock=self.scheduler,
            threads=self,
            symptom_of=symptom_of,
            alert=self.alert,
            killer_of=lambda lost: cluster.scenario.killer,
        )
        self.groups, self.kept, self.blocked_on = set(), {}, None
        self.outcomes, self.losses, self.lingering = {}, [], []
        self.shortage = ""
        self.is_alerted = self.has_left = False
        self._threads, self._stopping = {}, set()

    # Threads, as the core takes them

    def current(self):
        return id(self.scheduler.current)

    def event(self):
        return Event(self.scheduler)

    def lock(self):
        return Lock(self.scheduler)

    def start(self, name, task):
        self.scheduler.step()
        thread = self.scheduler.spawn(self, name, task)
        self.scheduler.step()
        return lambda has_ended: has_ended and self._join(thread)

    def undisturbed(self, call):
        return call()

    def end_process(self, message):
        self.scheduler.violate(f"the last resort ended a rank: {message}")

    def _join(self, thread):
        self.scheduler.block(
            lambda: thread not in self.scheduler.tasks, GRACE, is_interruptible=False
        )

    # The world

    def world(self, body):
        ranks = tuple(range(self.job.size))
        for name, run in (("watcher", self._watch), ("liveness", self._supervise)):
            self._threads[name] = self.scheduler.spawn(self, name, run)
        plan = Plan(
            key=keys.world("job"),
            name="world",
            request="world()",
            ranks=ranks,
            members=ranks,
            timeout=TIMEOUT,
        )
        self._run(lambda attempt: plan, body)

    def close_world(self, settled):
        job, root = self.job, self.job.scopes[0]
        if not job.policy.leaves_together:
            return self._part(root)
        self.groups -= set(self.kept.values())
        stops = {f"stop_{name}": lambda name=name: self._stop(name) for name in self._threads}
        try:
            if leaving.leave_job(job, root, settled=settled, **stops):
                leaving.sweep(job, root, [])
        finally:
            self._stop("watcher")
            job.store.close()
            self.has_left = True

    def _part(self, root):
        """Only the store's host says goodbye on its lifelines here, so the farewells must do."""
        job, last = self.job, self._snapshot(())
        self._stop("watcher")
        try:
            activity = Activity.RUNNING if root.failure else Activity.FINISHED
            parting.part(job, root, attrs.evolve(last, activity=activity, doing=activity.name))
        finally:
            self._stop("liveness")
            job.store.close()
            self.has_left = True
            for group in self.lingering:
                group.close()

    def linger(self):
        others = [each for each in self.cluster.ranks if each is not self]
        if self.rank == 0 and not self.job.launchers_store:
            is_over = lambda: all(each.has_left or each.is_dead for each in others)  # noqa: E731
            self.scheduler.block(is_over, 2 * TIMEOUT, is_interruptible=False)

    def _stop(self, name):
        self._stopping.add(name)
        self.job.store.wake()
        self._join(self._threads[name])

    def _watch(self):
        job, answered = self.job, 0
        inbox = Inbox(job.store, job.key, job.rank, job.size, lambda: "watcher" in self._stopping)
        page = pages.led_by(job.rank, job.size)
        folder = page and Folder(job, page, int)
        with contextlib.suppress(StageError), job.reaching_store():
            while "watcher" not in self._stopping:
                within = max(folder.due - self.scheduler.now, 1e-6) if folder else math.inf
                if inbox.is_notified(within) and "watcher" not in self._stopping:
                    asked = survey.read_inbox(job, math.inf)
                    if sum(asked) > answered:
                        answered, snapshot = sum(asked), self._snapshot(asked)
                        job.store.call(*survey.answer(job, snapshot))
                    if folder:
                        folder.listen()
                if folder and self.scheduler.now >= folder.due:
                    folder.work()

    def _snapshot(self, asked):
        waiting = self.job.waits.get(id(self.main))
        groups = filter(
            None, (g for e in self.job.scopes for g in (e.groups.group, e.groups.bridge))
        )
        is_waiting = self.blocked_on or any(each.is_broken and not each.cut_by for each in groups)
        activity = Activity.WAITING if is_waiting else Activity.RUNNING
        activity = waiting.activity if waiting else activity
        snapshot = Snapshot(rank=self.rank, answers=asked, activity=activity, doing=activity.name)
        if self.job.policy.leaves_together:
            counts = {each.plan.space: dict(each.counts) for each in self.job.scopes}
            return attrs.evolve(snapshot, progress=counts)
        wires = self.cluster.wires.items()
        progress = {key: {COLLECTIVE: each.launched[self.rank]} for key, each in wires}
        world = OpenStage(key=keys.world("job"), name="world")
        return attrs.evolve(snapshot, progress=progress, stages=(world,))

    def alert(self):
        self.is_alerted = True

    def _supervise(self):
        job, scheduler = self.job, self.scheduler
        while "liveness" not in self._stopping:
            self.is_alerted = False
            with contextlib.suppress(StageError):
                while self.losses:
                    lost = self.losses.pop(0)
                    if lost.has_left and not job.policy.leaves_together and not lost.rank:
                        continue
                    who, reason = f"rank {lost.rank}", lost.job.abandoned
                    if not supervision.report_loss(job, [lost.rank], who, "it ended", reason):
                        self.losses.append(lost)
                supervision.tend(job)
                self._release_main()
            scopes = supervision.timed(job)
            is_busy = any(loop.left for each in scopes for loop in each.loops) or (
                self.blocked_on and (job.failure or self.signal)
            )
            soonest = min((each.expires for each in scopes), default=math.inf) - scheduler.now
            scheduler.block(
                lambda: self.is_alerted or self.losses or "liveness" in self._stopping,
                max(0.01, min(soonest, 0.1 if is_busy else math.inf)),
            )

    def _release_main(self):
        job, group = self.job, self.blocked_on
        if not group or not (job.failure or isinstance(self.signal, KeyboardInterrupt)):
            return
        self.scheduler.sleep(0.05)
        if group is not self.blocked_on or job.scopes[-1].phase >= Phase.DECIDED:
            return
        if not job.failure:
            cause = failure.raised(KeyboardInterrupt(), job.scopes[-1].plan.name, self.rank, "")
            job.fail(job.scopes[-1], cause, BRIEFLY / 2)
        for scope in job.scopes:
            if scope.groups.group is group and job.failure:
                cuts.cut(job, scope, group.key, job.failure)

    # What scenarios call

    def stage(self, name, body, *, ranks=None, parts=None, retries=0, timeout=TIMEOUT, **options):
        """``ranks`` and ``parts`` are job ranks, and ``body`` gets the scope."""
        parent = self.job.stack[-1]
        lists = [tuple(each) for each in parts or [ranks or parent.plan.members]]
        part = next((index for index, each in enumerate(lists) if self.rank in each), -1)
        more = {name: options.pop(name) for name in OF_THE_PLAN if name in options}

        def plan(attempt):
            return Plan(
                key=parent.next_key(),
                name=name,
                request=f"stage({name})",
                ranks=parent.plan.members,
                members=lists[part] if part >= 0 else (),
                timeout=timeout,
                part=part,
                firsts=[each[0] for each in lists],
                attempt=attempt,
                attempts=retries + 1,
                **{"retry_on": (Boom,), **more},
            )

        return self._run(plan, body, **options)

    def _run(self, plan, body, *, reuse=False, unpack=None, resume=False, slow_plan=False):
        """With ``unpack``, the stage shares its result. With ``resume`` it uses the disk."""
        job, outcome = self.job, Outcome()

        def planned(attempt):
            chosen = plan(attempt)
            if slow_plan:
                self.scheduler.step()
            if outcome.scopes and (last := outcome.scopes[-1]).is_passed_over:
                self.outcomes.pop((last.key, last.plan.name), None)
                outcome.scopes.pop()
            if attempt == 1:
                self.outcomes[chosen.key, chosen.name] = outcome
            outcome.scopes.append(life.new_scope(job, chosen, Groups(self, chosen, reuse=reuse)))
            if resume:
                outcome.scopes[-1].record_store = RecordStore(self, outcome.scopes[-1])
            return outcome.scopes[-1]

        def run(scope):
            outcome.began = scope
            outcome.value = body(scope) if scope.plan.members and not scope.is_skipped else None

        def leave(scope, error):
            share = unpack and Share(Delivery(self, outcome, unpack), error is not None)
            return life.leave(job, scope, error, list(filter(None, [scope.record_store, share])))

        try:
            life.run(lambda attempt: life.open_scope(job, lambda: planned(attempt)), run, leave)
        except BaseException as error:
            outcome.error, outcome.cause = error, failure.cause_of(error)
            raise
        return outcome.value

    def work(self, seconds=0):
        """The user's own code, which may raise."""
        self.scheduler.step(is_users=True)
        self.scheduler.sleep(seconds)

    def barrier(self, scope):
        steps.barrier(self.job, scope, None, scope.plan.timeout)

    def lockstep(self, scope, items, body, stop_at=None, source=None):
        """Returns the number of steps. At ``stop_at`` this rank leaves by a ``break``."""
        steps.shortest(self.job, scope, items)
        loop, source = Loop(self.job, scope), source or Items(self, items)
        while pacing.step(self.job, loop, source):
            source.done += 1
            body()
            if source.done == stop_at:
                loop.leave()
                break
        return source.done

    def hear_sigterm(self):
        self.job.ask_to_stop(15)
        self.alert()


@attrs.frozen
class Delivery:
    """The core's. The outcome's value becomes what ``unpack`` makes of every part's."""

    rank: Rank
    outcome: Outcome
    unpack: object

    def pack(self):
        self.rank.cluster.parcels[self.rank.rank] = self.outcome.value

    def deliver(self, scope, *, is_wanted):
        scope.groups.make_bridge(scope, scope.plan.ranks).all_reduce()
        if is_wanted:
            self.rank.work()
            self.outcome.value = self.unpack(*map(self.rank.cluster.parcels.get, scope.plan.firsts))


class Items:
    """The core's ``Source``, over so many items."""

    can_put_back, ends_together = True, False

    def __init__(self, rank, count):
        self.rank, self.count, self.fetched, self.done = rank, count, 0, 0

    def fetch(self):
        self.fetched += 1
        return self.fetched <= self.count

    def own_votes(self):
        return stopping.votes(self.rank.job)

    def act(self, votes, *, now):
        pass
