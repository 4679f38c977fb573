"""Looks at this rank from another thread, and takes its snapshots."""

import hashlib
import time
from collections.abc import Callable, Mapping
from typing import Any, cast

import attrs

from pglife._core import ops
from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._diagnostics import failure, places
from pglife._diagnostics.rank_snapshot import Activity, Detail, Need, OpenStage, Snapshot
from pglife._monitor import activity, companions, condition, evidence, needs
from pglife._monitor.glance import Glance, glance_at
from pglife._monitor.meter import Meter
from pglife._monitor.stalls import Stalls
from pglife._os import stacks
from pglife._timing import timing
from pglife._torch import frames
from pglife._torch.following.lanes import Lane
from pglife._torch.following.ledger import MONITORED, Backlog, Ledger, Operation
from pglife._torch.following.recorder import Reading
from pglife._torch.following.traffic import Traffic
from pglife._torch.frames import Context, Sync
from pglife._torch.group_set import groups_of


class Sampler:
    def __init__(self, job: Job, traffic: Traffic, advice: Callable[[], str]) -> None:
        self._job, self.traffic, self._advice = job, traffic, advice
        self._read: tuple[object, dict[Ledger, Backlog]] = None, {}
        self.stalls, self.meter = Stalls(), Meter(job)

    def glance(self, thread: int | None = None) -> Glance:
        return glance_at(self._job, self.traffic, thread)

    def tidy(self, glance: Glance) -> None:
        """Let go of work that has ended, and of launches that have raised."""
        for lane in glance.lanes:
            lane.tidy()
        for thread, wait in [*self.traffic.waits.items(), *self.traffic.launches.items()]:
            if wait.caller and wait.caller not in stacks.stack(thread):
                self.traffic.end_launch(thread, wait)

    def backlogs(self, glance: Glance) -> Mapping[Ledger, Backlog]:
        """The flight recorder is slow to read, so it is read again only if it can have changed."""
        mark, found = self._read
        if mark != glance.mark or any(each.unfinished for each in found.values()):
            reading = Reading()
            found = {lane: lane.backlog(reading) for lane in glance.lanes}
            self._read = glance.mark, found
        return found

    def unfinished(self, glance: Glance) -> list[Operation]:
        found = (each for backlog in self.backlogs(glance).values() for each in backlog.unfinished)
        return sorted(found, key=lambda each: each.began)

    def posted(self) -> dict[int, Snapshot]:
        """This rank, if it is in an operation or has just failed in one. On any thread."""
        glance = self.glance()
        snapshot = activity.as_seen(Snapshot(rank=self._job.rank), glance)
        snapshot = activity.with_latest(attrs.evolve(snapshot, activity=Activity.WAITING), glance)
        return {self._job.rank: snapshot} if snapshot.calls else {}

    def handled_exception(self, glance: Glance) -> BaseException | None:
        found = stacks.handled_exception(glance.thread)
        return None if any(scope.ambient == id(found) for scope in glance.scopes) else found

    def snapshot(self, detail: Detail, answers: tuple[int, ...], still: float) -> Snapshot:
        job, glance, now = self._job, self.glance(), time.monotonic()
        began = glance.wait or glance.waiting
        blocked = bool(glance.in_torch or (glance.waiting and glance.waiting.need))
        blocked = blocked or glance.delegated is not None  # enough for a mismatch
        stall = self.stalls.at(glance)
        snapshot = Snapshot(
            rank=job.rank,
            answers=answers,
            detail=detail,
            stages=tuple(_open_stage(scope, now) for scope in glance.scopes),
            still=now - began.began if began else still,
            mark=hashlib.sha256(repr(glance.mark).encode()).hexdigest()[:16],
            blocked=not job.failure and (blocked or bool(stall and stall.oldest)),
            inferred=glance.inferred,
            progress=_progress(glance, {}),
            pace=self.meter.pace(glance),
        )
        snapshot = activity.with_latest(activity.as_seen(snapshot, glance), glance)
        if snapshot.activity is Activity.RUNNING and (holding := self.stalls.holding(glance)):
            snapshot = activity.in_operation(snapshot, holding, activity.context_of(glance.stack))
        if not job.failure and (_has_just_waited(glance) or self._unwinds_a_timeout(glance)):
            snapshot = self._where_it_waited(snapshot, glance)
        if detail >= Detail.STATUS:
            snapshot = attrs.evolve(snapshot, stack=places.format_stack(glance.stack))
        if detail >= Detail.STATUS or (detail is Detail.PROOF and snapshot.blocked):
            snapshot = self._with_proof(snapshot, glance)
        if detail is Detail.CONDITION:
            found = condition.of(glance) if snapshot.activity is Activity.RUNNING else ""
            snapshot = attrs.evolve(
                snapshot, condition=found, neighbours=condition.of_neighbours(job)
            )
        return snapshot

    def _unwinds_a_timeout(self, glance: Glance) -> bool:
        """Whether its own wait has timed out, and it runs a ``finally`` on its way to say so."""
        handled = self.handled_exception(glance)
        symptom = handled and self._job.symptom_of(handled)
        return bool(symptom and symptom.timed_out)

    def _where_it_waited(self, snapshot: Snapshot, glance: Glance) -> Snapshot:
        """A backend's watchdog lets the thread go on, but it was among those that waited."""
        for stall in filter(None, map(self.stalls.before_fault, glance.lanes)):
            assert stall.holding
            place, source = stall.place
            snapshot = attrs.evolve(snapshot, place=place, source=source)
            return activity.in_operation(snapshot, stall.holding, Context.NONE)
        if snapshot.activity is Activity.RUNNING:
            return attrs.evolve(snapshot, activity=Activity.WAITING, doing="a collective")
        return snapshot

    def _with_proof(self, snapshot: Snapshot, glance: Glance) -> Snapshot:
        job, wait = self._job, glance.wait
        backlogs = dict(self.backlogs(glance))
        launched = None
        if wait and wait.is_launch and wait.operation and wait.operation.ledger in backlogs:
            ledger = wait.operation.ledger
            launched, backlogs[ledger] = needs.as_if_launched(wait.operation, backlogs[ledger])
        unfinished = [each for backlog in backlogs.values() for each in backlog.unfinished]
        bounded = [lane for lane in glance.lanes if lane.is_left_to_timeout(glance.stack)]
        unfinished = [each for each in unfinished if each.ledger not in bounded]
        numbered = sorted((e for e in unfinished if e.number), key=lambda each: each.began)
        awaited, wanted, needs_all = self._awaited(glance, launched, numbered, bounded)
        if awaited:
            # On a device, autograd's own thread launches for the one that called backward.
            own_threads = 0, glance.thread
            mine = [e for e in awaited if e.thread in own_threads or e.in_backward] or awaited
            snapshot = activity.in_operation(snapshot, mine[0], activity.context_of(glance.stack))
        elif queued := [each for each in numbered if each.ledger.queued]:
            # It may block in a call that pglife does not know, or not yet at all.
            snapshot = (
                activity.in_operation(snapshot, queued[0], activity.context_of(glance.stack))
                if not (wait or glance.waiting)
                else snapshot
            )
        elif glance.inferred:
            snapshot = attrs.evolve(snapshot, activity=Activity.RUNNING, op="", doing="")
        handled = self.handled_exception(glance)
        handling = None
        is_own = isinstance(handled, Exception) and not frames.is_transport_error(handled)
        if handled and is_own and not failure.cause_of(handled):
            handling = failure.raised(handled, job.stage_of(job.rank), job.rank, job.who)
        lasts = [each.last for each in backlogs.values() if each.last]
        last = max(lasts, key=lambda each: each.stamp, default=None)
        own = groups_of(glance.scopes[-1]).lanes
        long_ago = time.monotonic() - timing.device_reporting
        finished = (e for b in backlogs.values() for e in b.latest if e.ledger not in bounded)
        recorded = (each.threads for each in backlogs.values())
        known = set(job.waits).union(*recorded)
        companion = companions.find(glance.thread, known, self.traffic.communicators)
        proof = attrs.evolve(
            evidence.of_loops(snapshot, glance),
            calls=evidence.calls(glance, finished, [e for e in unfinished if e.number or e.is_p2p]),
            needs=tuple(wanted),
            needs_all=needs_all,
            pending=tuple(needs.of(each) for each in numbered if needs.is_comparable(each)),
            queued=tuple(
                needs.of(each)
                for each in numbered
                if each.ledger.queued and each.ledger in own and each.began < long_ago
            ),
            progress=_progress(glance, backlogs),
            alone=not companion,
            companion=companion,
            handling=handling,
            advice=self._advice() if wait or glance.waiting else "",
            last=f"{last.op} #{last.number}" if last else "",
        )
        # Reading took time. If the thread moved meanwhile, the parts do not belong together.
        moved = self.glance().mark != glance.mark
        return attrs.evolve(proof, blocked=False, pending=(), queued=()) if moved else proof

    def _awaited(
        self,
        glance: Glance,
        launched: Operation | None,
        unfinished: list[Operation],
        bounded: list[Lane],
    ) -> tuple[list[Operation], list[Need], bool]:
        """The operations that block the thread, its needs, and whether it needs them all."""
        wait, waiting = glance.wait, glance.waiting
        on_host = [each for each in unfinished if not (each.ledger.queued or each.is_p2p)]
        queued = [each for each in unfinished if each.ledger.queued]
        operation, found = wait and wait.operation, list[Operation]()
        lane = cast(Lane, operation.ledger) if operation else None
        if operation and lane and (lane in bounded or lane.has_own_timeout(operation)):
            return [], [], False
        if glance.is_launching and not (wait and wait.is_bounded):
            if launched and launched.number:
                # A barrier that blocks in its launch waits for the group's earlier collectives.
                is_barrier = launched.op == "barrier"
                earlier = [e for e in queued if e.ledger is launched.ledger and not e.is_p2p]
                found = earlier if is_barrier and earlier else [launched]
        elif wait and wait.is_for_any:
            is_sure = not any(each.launches for each in bounded)
            return on_host, list(map(needs.of, on_host)) * is_sure, False
        elif wait and (wait.is_bounded or operation is None):
            pass  # it ends by itself, or is work that pglife did not see launched
        elif operation and not operation.ledger.queued:
            if operation.is_p2p:
                return [], needs.of_host_p2p(operation), False
            if operation.op == MONITORED:
                return [], [needs.of(operation)], False
            return on_host, list(map(needs.of, on_host)), False
        elif waiting and not waiting.drains:
            answered = waiting.key and self._job.store.call(ops.peek(waiting.key))[0]
            return [], [waiting.need] if waiting.need and not answered else [], False
        elif glance.inferred and on_host:
            return on_host, list(map(needs.of, on_host)), False
        elif queued:
            is_barrier = operation is not None and operation.op == "barrier"
            sync = Sync.STREAM if is_barrier else glance.sync(timing.device_step)
            found = needs.of_sync(sync, queued)
        return found, list(map(needs.of, found)), bool(found)


def _has_just_waited(glance: Glance) -> bool:
    """Whether an error has ended its wait, so that it only seems to be running."""
    marks: Any = glance.scopes[-1].marks if glance.scopes else ()
    used = (  # since the innermost scope began
        lane
        for scope, (_, before) in zip(glance.scopes, marks, strict=False)
        for group in groups_of(scope).all
        if scope is glance.scopes[-1] or group.operations() != before.get(group.key)
        for lane in group.lanes.values()
    )
    is_broken = any(lane.is_broken and not lane.cut_by for lane in used)
    return is_broken or any(lane.fault() for lane in glance.lanes)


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


def _progress(glance: Glance, backlogs: Mapping[Ledger, Backlog]) -> dict[str, dict[str, int]]:
    progress = {lane.key: needs.launched(lane) for lane in glance.lanes}
    for scope in glance.scopes:
        progress[scope.plan.space] = progress[scope.key] = dict(scope.counts)
    for ledger, backlog in backlogs.items():
        progress[ledger.key] = needs.progress(ledger, backlog)
    return progress
