"""Looks at this rank from another thread, and builds its snapshots.

A snapshot is this rank's answer to a survey. The cheapest needs only a glance. One for a proof of
deadlock also reads the flight recorder, and asks the thread's wait what it needs.
"""

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from pglife._core import ops
from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._diagnostics import failure, places
from pglife._diagnostics.rank_snapshot import Activity, Detail, OpenStage, Snapshot
from pglife._monitor import activity, companions, condition, evidence, needs
from pglife._monitor.ddp_advice import DdpAdvice
from pglife._monitor.dormancy import Dormancy
from pglife._monitor.glance import Glance, Mark, glance_at
from pglife._monitor.meter import Meter
from pglife._monitor.stalls import Stalls
from pglife._monitor.waits import Outstanding
from pglife._os import stacks
from pglife._timing import timing
from pglife._torch import frames
from pglife._torch.following.lanes import Lane
from pglife._torch.following.ledger import Backlog, Ledger, Operation
from pglife._torch.following.recorder import Reading
from pglife._torch.following.traffic import Traffic
from pglife._torch.frames import TrainingPhase
from pglife._torch.group_set import groups_of


class Sampler:
    """Takes the glances and snapshots of this rank, for all the threads that watch it."""

    def __init__(
        self, job: Job, traffic: Traffic, advice: Callable[[], str], clues: evidence.CluesOf
    ) -> None:
        """``advice`` returns a remedy that this rank already knows for its wait, or ""."""
        self._job = job
        self._clues = clues
        self.traffic = traffic
        self._advice = DdpAdvice(advice)
        # The latest backlogs, with the mark of the glance for which they were read.
        self._read: tuple[Mark | None, dict[Ledger, Backlog]] = None, {}
        self.stalls = Stalls()
        self.meter = Meter(job)
        self.dormancy = Dormancy()

    def glance(self, thread: int | None = None) -> Glance:
        """Look at this thread, or by default at the one that opened the innermost scope."""
        return glance_at(self._job, self.traffic, thread)

    def tidy(self, glance: Glance) -> None:
        """Let go of work that has ended, and of launches that have raised."""
        for lane in glance.lanes:
            lane.tidy()
        for thread, call in [*self.traffic.waits.items(), *self.traffic.launches.items()]:
            if call.caller and call.caller not in stacks.stack(thread):
                self.traffic.end_launch(thread, call)

    def backlogs(self, glance: Glance) -> Mapping[Ledger, Backlog]:
        """Return the backlog of each lane.

        The flight recorder is slow to read, so it is read again only if it can have changed.
        """
        mark, found = self._read
        if mark != glance.mark or any(each.unfinished for each in found.values()):
            reading = Reading()
            found = {lane: lane.backlog(reading) for lane in glance.lanes}
            self._read = glance.mark, found
        return found

    def unfinished(self, glance: Glance) -> list[Operation]:
        """Return the unfinished operations of all lanes, oldest first."""
        found = (each for backlog in self.backlogs(glance).values() for each in backlog.unfinished)
        return sorted(found, key=lambda each: each.began)

    def posted(self) -> dict[int, Snapshot]:
        """Return this rank's snapshot, with any operation that it is in or has just failed in.

        Any thread may call this. The report of a lost rank uses it.
        """
        glance = self.glance()
        snapshot = activity.as_seen(Snapshot(rank=self._job.rank), glance)
        snapshot = activity.with_latest(attrs.evolve(snapshot, activity=Activity.WAITING), glance)
        return {self._job.rank: evidence.of_libraries(snapshot, glance, self._clues)}

    def handled_exception(self, glance: Glance) -> BaseException | None:
        """Return the exception that the thread is handling, unless a scope began within that."""
        found = stacks.handled_exception(glance.thread)
        return None if any(scope.ambient == id(found) for scope in glance.scopes) else found

    def snapshot(self, detail: Detail, answers: tuple[int, ...], still: float) -> Snapshot:
        """Describe this rank in as much detail as is asked for.

        ``answers`` are the numbers of the questions that it answers. ``still`` is for how long the
        thread has stood still, and is used unless its wait says when it began.
        """
        job = self._job
        glance = self.glance()
        now = time.monotonic()
        wait = glance.wait
        stall = self.stalls.at(glance)
        is_blocked = wait.is_blocked or bool(stall and stall.oldest)
        snapshot = Snapshot(
            rank=job.rank,
            answers=answers,
            detail=detail,
            stages=tuple(_open_stage(scope, now) for scope in glance.scopes),
            still=still if wait.began is None else now - wait.began,
            mark=hashlib.sha256(repr(glance.mark).encode()).hexdigest()[:16],
            blocked=not job.failure and is_blocked,
            inferred=wait.is_inferred,
            progress=_counters(glance, {}),
            pace=self.meter.pace(glance),
            is_dormant=self.dormancy.holds_at(glance),
        )
        snapshot = activity.with_latest(activity.as_seen(snapshot, glance), glance)
        if snapshot.activity is Activity.RUNNING and (holding := self.stalls.holding(glance)):
            snapshot = activity.in_operation(snapshot, holding, activity.context_of(glance.stack))
        if not job.failure and (_has_just_waited(glance) or self._unwinds_a_timeout(glance)):
            snapshot = self._where_it_waited(snapshot, glance)
        snapshot = evidence.of_libraries(snapshot, glance, self._clues)
        if detail >= Detail.STATUS:
            snapshot = attrs.evolve(snapshot, stack=places.format_stack(glance.stack))
        if detail >= Detail.STATUS or (detail is Detail.PROOF and snapshot.blocked):
            snapshot = self._with_proof(snapshot, glance)
        if detail is Detail.CONDITION:
            found = condition.of(job, glance) if snapshot.activity is Activity.RUNNING else ""
            snapshot = attrs.evolve(
                snapshot, condition=found, neighbours=condition.of_neighbours(job)
            )
        return snapshot

    def _unwinds_a_timeout(self, glance: Glance) -> bool:
        """Return whether the thread's wait has timed out, and it now runs a ``finally`` block."""
        handled = self.handled_exception(glance)
        symptom = handled and self._job.symptom_of(handled)
        return bool(symptom and symptom.timed_out)

    def _where_it_waited(self, snapshot: Snapshot, glance: Glance) -> Snapshot:
        """Return the snapshot of a rank at the wait that an error has just ended.

        A backend's watchdog lets the thread go on, but it was among those that waited.
        """
        for stall in filter(None, map(self.stalls.before_fault, glance.lanes)):
            assert stall.holding
            place, source = stall.place
            snapshot = attrs.evolve(snapshot, place=place, source=source)
            return activity.in_operation(snapshot, stall.holding, TrainingPhase.NONE)
        if snapshot.activity is Activity.RUNNING:
            return attrs.evolve(snapshot, activity=Activity.WAITING, doing="a collective")
        return snapshot

    def _with_proof(self, snapshot: Snapshot, glance: Glance) -> Snapshot:
        """Add what a proof of deadlock needs, and the evidence from which a remedy is picked."""
        wait = glance.wait
        backlogs = dict(self.backlogs(glance))
        launched = None
        if wait.launching and (ledger := wait.launching.ledger) in backlogs:
            launched, backlogs[ledger] = needs.as_if_launched(wait.launching, backlogs[ledger])
        left_to_timeout = [lane for lane in glance.lanes if lane.is_left_to_timeout(glance.stack)]
        unfinished = [each for backlog in backlogs.values() for each in backlog.unfinished]
        unfinished = [each for each in unfinished if each.ledger not in left_to_timeout]
        latest = [each for backlog in backlogs.values() for each in backlog.latest]
        latest = [each for each in latest if each.ledger not in left_to_timeout]
        numbered = sorted((each for each in unfinished if each.number), key=lambda each: each.began)
        work = Outstanding(
            operations=numbered,
            launched=launched,
            left_to_timeout=left_to_timeout,
            is_set=self._is_set,
        )
        awaited = wait.awaited(work)
        snapshot = _in_awaited_operation(snapshot, glance, awaited.operations, work.queued)
        handling = self._failure_being_handled(glance)
        queued = _long_queued(glance, work)
        companion = self._companion(glance, backlogs)
        shown = [each for each in unfinished if each.number or each.is_p2p]
        proof = attrs.evolve(
            evidence.of_source(snapshot, glance, unfinished),
            calls=evidence.calls(glance, latest, shown),
            needs=tuple(awaited.needs),
            needs_all=awaited.needs_all,
            pending=tuple(needs.of(each) for each in numbered if needs.is_comparable(each)),
            queued=tuple(needs.of(each) for each in queued),
            progress=_counters(glance, backlogs),
            alone=not companion,
            companion=companion,
            handling=handling,
            advice=self._advice.at(glance),
            last=_last_collective(backlogs),
        )
        # Reading took time. If the thread moved meanwhile, the parts do not belong together.
        if self.glance().mark != glance.mark:
            return attrs.evolve(proof, blocked=False, pending=(), queued=())
        return proof

    def _is_set(self, key: str) -> bool:
        (value,) = self._job.store.call(ops.peek(key))
        return bool(value)

    def _failure_being_handled(self, glance: Glance) -> failure.Failure | None:
        """Describe the rank's own exception, if the thread is cleaning up after one."""
        job = self._job
        handled = self.handled_exception(glance)
        is_own = isinstance(handled, Exception) and not frames.is_transport_error(handled)
        if handled and is_own and not failure.cause_of(handled):
            return failure.raised(handled, job.stage_of(job.rank), job.rank, job.who)
        return None

    def _companion(self, glance: Glance, backlogs: Mapping[Ledger, Backlog]) -> str:
        """Name another thread of this rank that may yet communicate, or return ""."""
        known = set(self._job.waits).union(*(each.threads for each in backlogs.values()))
        return companions.find(glance.thread, known, self.traffic.communicators)


def _in_awaited_operation(
    snapshot: Snapshot, glance: Glance, awaited: Sequence[Operation], queued: Sequence[Operation]
) -> Snapshot:
    """Show the rank in the operation that holds it up, now that its unfinished work is known."""
    context = activity.context_of(glance.stack)
    if awaited:
        # On a device, autograd's own thread launches for the one that called backward.
        own_threads = 0, glance.thread
        own = (each for each in awaited if each.thread in own_threads or each.in_backward)
        return activity.in_operation(snapshot, next(own, awaited[0]), context)
    if queued and not glance.wait.is_announced:
        # The thread may block in a call that pglife does not know, or not yet at all.
        return activity.in_operation(snapshot, queued[0], context)
    if glance.wait.is_inferred:
        return attrs.evolve(snapshot, activity=Activity.RUNNING, op="", doing="")
    return snapshot


def _long_queued(glance: Glance, work: Outstanding) -> list[Operation]:
    """Return the innermost scope's queued work, if it is too old to be merely unreported."""
    own_lanes = groups_of(glance.scopes[-1]).lanes
    long_ago = time.monotonic() - timing.device_reporting
    return [each for each in work.queued if each.ledger in own_lanes and each.began < long_ago]


def _last_collective(backlogs: Mapping[Ledger, Backlog]) -> str:
    lasts = [each.last for each in backlogs.values() if each.last]
    last = max(lasts, key=lambda each: each.stamp, default=None)
    return f"{last.op} #{last.number}" if last else ""


def _has_just_waited(glance: Glance) -> bool:
    """Return whether an error has ended the thread's wait, so that it only seems to run."""
    is_broken = any(lane.is_broken and not lane.cut_by for lane in _lanes_in_use(glance))
    return is_broken or any(lane.fault() for lane in glance.lanes)


def _lanes_in_use(glance: Glance) -> Iterator[Lane]:
    """Yield the innermost scope's lanes, and the outer ones that were used since it began."""
    marks: Any = glance.scopes[-1].marks if glance.scopes else ()
    for scope, (_, before) in zip(glance.scopes, marks, strict=False):
        for group in groups_of(scope).all:
            if scope is glance.scopes[-1] or group.operations() != before.get(group.key):
                yield from group.lanes.values()


def _open_stage(scope: Scope, now: float) -> OpenStage:
    plan = scope.plan
    return OpenStage(
        key=plan.key,
        name=plan.name,
        attempt=plan.attempt,
        age=now - scope.began,
        part=plan.part_name,
        is_stage=plan.is_stage,
        is_member=bool(plan.members),
        items=plan.items,
    )


def _counters(glance: Glance, backlogs: Mapping[Ledger, Backlog]) -> dict[str, dict[str, int]]:
    """Return how far this rank has come, by the key of each lane and scope, and by counter."""
    counters = {lane.key: needs.launched(lane) for lane in glance.lanes}
    for scope in glance.scopes:
        counters[scope.plan.space] = counters[scope.key] = dict(scope.counts)
    for ledger, backlog in backlogs.items():
        counters[ledger.key] = needs.counters_of(ledger, backlog)
    return counters
