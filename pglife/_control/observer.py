"""Looks at this rank from another thread, and takes its snapshots."""

import contextlib
import hashlib
import sys
import threading
import time
from collections.abc import Mapping, Set

import attrs

from pglife._control import failure, places, threads
from pglife._control.job import Job, Scope, Waiting
from pglife._control.snapshot import COLLECTIVE, Detail, Need, OpenStage, Snapshot
from pglife._store import wire
from pglife._torch import frames, recorder
from pglife._torch.groups import Tracked, Transfer
from pglife._torch.patches import Wait
from pglife._torch.recorder import Collective


@attrs.frozen
class Glance:
    """The user's thread, seen in microseconds."""

    scopes: list[Scope]
    thread: int
    stack: places.Stack
    wait: Wait | None  # inside Work.wait
    waiting: Waiting | None  # inside pglife
    inferred: bool  # in a part of torch that waits from C++
    mark: tuple[object, ...]

    @property
    def in_torch(self) -> bool:
        return self.wait is not None or self.inferred

    @property
    def groups(self) -> list[Tracked]:
        return [each for scope in self.scopes for each in scope.groups.all]


class Observer:
    def __init__(self, job: Job, waits: Mapping[int, Wait], communicators: Set[int]) -> None:
        self._job, self._waits, self._communicators = job, waits, communicators
        self._recorded: tuple[object, list[Collective]] = None, []

    def glance(self, thread: int | None = None) -> Glance:
        scopes = self._job.scopes
        thread = thread or (scopes[-1].thread if scopes else 0)
        stack = threads.stack(thread)
        wait, waiting = self._waits.get(thread), self._job.waits.get(thread)
        if places.has_left_pglife(stack):
            wait = waiting = None  # a signal handler is running on top of the wait
        inferred = not (wait or waiting) and frames.may_be_waiting([code for code, _ in stack[-2:]])
        mark = (
            [(each.key, [group.operations() for group in each.groups.all]) for each in scopes],
            wait and wait.began,
            waiting and waiting.began,
            inferred and _thread_time(thread),
        )
        return Glance(scopes, thread, stack, wait, None if wait else waiting, inferred, mark)

    def collectives(self, glance: Glance) -> list[Collective]:
        """The flight recorder is slow to read, so it is read again only if it can have changed."""
        mark, recorded = self._recorded
        if mark != glance.mark or not all(each.finished for each in recorded):
            used = [each for each in glance.groups if each.operations()]
            recorded = _latest(recorder.collectives(used)) if used else []
            self._recorded = glance.mark, recorded
        return recorded

    def handled_exception(self, glance: Glance) -> BaseException | None:
        found = threads.handled_exception(glance.thread)
        return None if any(scope.ambient == id(found) for scope in glance.scopes) else found

    def snapshot(self, detail: Detail, answers: tuple[int, ...], still: float) -> Snapshot:
        """Call on the watcher's thread, whose own CPU time is left out."""
        job, glance, now = self._job, self.glance(), time.monotonic()
        codes = [code for code, _ in glance.stack]
        place, source = (glance.waiting and glance.waiting.place) or places.user_place(glance.stack)
        began = glance.wait or glance.waiting
        blocked = bool(glance.in_torch or (glance.waiting and glance.waiting.need))
        snapshot = Snapshot(
            rank=job.rank,
            answers=answers,
            stages=tuple(_open_stage(scope, now) for scope in glance.scopes),
            doing=_doing(glance),
            context=frames.context(codes),
            place=place,
            source=source,
            still=now - began.began if began else still,
            mark=hashlib.sha256(repr(glance.mark).encode()).hexdigest()[:16],
            blocked=not job.failure and (blocked or any(each.nccl for each in glance.groups)),
            inferred=glance.inferred,
        )
        if detail is Detail.STATUS:
            snapshot = attrs.evolve(snapshot, stack=places.format_stack(glance.stack))
        if detail is Detail.STATUS or (detail is Detail.PROOF and snapshot.blocked):
            snapshot = self._with_proof(snapshot, glance)
        cpu = time.process_time() - time.thread_time()
        return attrs.evolve(snapshot, clock=time.monotonic(), cpu=cpu)

    def _with_proof(self, snapshot: Snapshot, glance: Glance) -> Snapshot:
        job, recorded = self._job, self.collectives(glance)
        pending = [_need_of(each) for each in recorded if not each.finished and each.number]
        needs, doing = pending if glance.in_torch else [], snapshot.doing
        if glance.wait and glance.wait.group and glance.wait.transfer:
            needs = _transfer_needs(glance.wait.group, glance.wait.transfer)
        elif glance.waiting:
            answered = not glance.waiting.key or job.store.ask(wire.peek(glance.waiting.key))
            needs = [glance.waiting.need] if glance.waiting.need and not answered else []
        elif glance.wait and not (glance.wait.group and pending):
            needs = []  # work that pglife did not see launched
        elif pending and (glance.in_torch or recorded[-1].group.nccl):
            doing = pending[0].op
        elif glance.inferred:
            doing = ""
        handled = self.handled_exception(glance)
        handling = None
        if isinstance(handled, Exception) and not failure.cause_of(handled):
            who = str(job.members[job.rank])
            handling = failure.raised(handled, job.stage_name, job.rank, who)
        proof = attrs.evolve(
            snapshot,
            doing=doing,
            needs=tuple(needs),
            pending=tuple(need for need in pending if "coalesced" not in need.op),
            progress=_progress(glance, recorded),
            alone=self._is_alone(glance, recorded),
            handling=handling,
            advice=_advice(glance.scopes[-1]) if glance.wait or glance.waiting else "",
            last=f"{recorded[-1].op} #{recorded[-1].number}" if recorded else "",
        )
        # Reading took time. If the thread moved meanwhile, the parts do not belong together.
        moved = self.glance().mark != glance.mark
        return attrs.evolve(proof, blocked=False, pending=()) if moved else proof

    def _is_alone(self, glance: Glance, recorded: list[Collective]) -> bool:
        """A thread may communicate if it has, or unless it is a daemon or an idle pool worker."""
        known = self._communicators | {each.thread for each in recorded} | set(self._job.waits)
        by_ident = {thread.ident: thread for thread in threading.enumerate()}
        for ident, code in threads.innermost_codes().items():
            thread = by_ident.get(ident)
            if ident == glance.thread or (thread and thread.name.startswith("pglife-")):
                continue
            idle = code.co_name in ("_worker", "_shutdown") and (
                code.co_filename.endswith(("futures/thread.py", "threading.py"))
            )
            if not idle and (thread is None or not thread.daemon or ident in known):
                return False
        return True


def _advice(scope: Scope) -> str:
    return scope.advice() or scope.last_advice


def _thread_time(thread: int) -> float:
    with contextlib.suppress(AttributeError, OSError):
        return time.clock_gettime(time.pthread_getcpuclockid(thread))
    return 1.0


def _latest(recorded: list[Collective]) -> list[Collective]:
    """The unfinished ones, and the last of each group and thread."""
    last = {(each.group.key, each.thread, not each.number): each for each in recorded}
    kept = set(map(id, last.values()))
    return [each for each in recorded if not each.finished or id(each) in kept]


def _open_stage(scope: Scope, now: float) -> OpenStage:
    return OpenStage(
        key=scope.key,
        name=scope.name,
        attempt=scope.attempt,
        age=now - scope.began,
        part=scope.part_name,
        is_stage=scope.is_stage,
    )


def _doing(glance: Glance) -> str:
    codes = [code for code, _ in glance.stack]
    if glance.waiting:
        return glance.waiting.doing
    if glance.wait and glance.wait.group and (transfer := glance.wait.transfer):
        if transfer.peer is None:
            return "recv from any rank"
        peer = glance.wait.group.ranks[transfer.peer]
        return f"send to rank {peer}" if transfer.op == "send" else f"recv from rank {peer}"
    if glance.in_torch:
        return frames.public_call(codes) or frames.context(codes) or "a collective"
    return ""


def _need_of(collective: Collective) -> Need:
    group = collective.group
    return Need(
        owner=group.key,
        counter=COLLECTIVE,
        number=collective.number,
        ranks=group.packed_ranks,
        op=collective.op,
    )


def _transfer_needs(group: Tracked, transfer: Transfer) -> list[Need]:
    """A transfer needs one more of its opposite than have been used up. Tags are not compared."""
    opposite = "recv" if transfer.op == "send" else "send"
    peers = range(len(group.ranks)) if transfer.peer is None else [transfer.peer]
    return [
        Need(
            owner=group.key,
            counter=f"{opposite} {group.rank}",
            number=group.completed[f"{transfer.op} {peer}"] + 1,
            ranks=str(group.ranks[peer]),
            op=transfer.op,
        )
        for peer in peers
        if peer != group.rank
    ]


def _progress(glance: Glance, recorded: list[Collective]) -> dict[str, dict[str, int]]:
    progress = {}
    for scope in glance.scopes:
        progress[scope.space] = dict(scope.counts)
        progress[scope.key] = {"exit": scope.counts["exit"]}
    for group in glance.groups:
        posted = dict(group.posted)
        numbers = [each.number for each in recorded if each.group is group]
        # With collectives that the recorder has forgotten, this rank's count is unknown.
        forgotten = not numbers and group.operations() > sum(posted.values())
        counters = {**posted, COLLECTIVE: sys.maxsize if forgotten else max(numbers, default=0)}
        if anyone := posted.get("recv None"):
            for peer in range(len(group.ranks)):
                counters[f"recv {peer}"] = posted.get(f"recv {peer}", 0) + anyone
        progress[group.key] = counters
    return progress
