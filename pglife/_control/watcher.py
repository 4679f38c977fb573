"""The thread that follows the store: reads verdicts, answers questions and looks for deadlock."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Sequence

from pglife._control import faults, report, survey
from pglife._control.diagnosis import diagnose
from pglife._control.glance import Glance
from pglife._control.guard import Guard
from pglife._control.job import Job, Scope
from pglife._control.observer import Observer
from pglife._control.snapshot import Detail, Snapshot, Snapshots
from pglife._errors import StageError
from pglife._launch.roster import to_json
from pglife._store import wire
from pglife._store.client import Watch
from pglife._store.connection import StoreLost
from pglife._text import duration, shown

logger = logging.getLogger("pglife")

_TICK = 0.2
_FIRST_PROBE = 0.3  # seconds of standing still; the gaps then grow
_LONGEST_GAP = 10.0
_BETWEEN_ROUNDS = 0.2
_FIRST_LOG = 30.0


class Watcher:
    def __init__(self, job: Job, observer: Observer) -> None:
        self._job, self._observer = job, observer
        self._stopping = False
        self._guard = Guard(job, "watcher thread")
        self._declaring: threading.Thread | None = None
        self._bell: Watch | None = None
        self._answered = (0,) * len(Detail)
        self._mark: object = None
        self._since = time.monotonic()  # when the user's thread last moved
        self._next_probe = self._next_log = math.inf  # in seconds of standing still
        self._thread = threading.Thread(target=self._run, name="pglife-watcher", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._job.store.wake()
        for thread in filter(None, (self._thread, self._declaring)):
            thread.join(self._job.grace)

    def _run(self) -> None:
        try:
            with self._job.reaching_store():
                while not self._stopping:
                    with self._guard.turn(StageError, StoreLost, _Stopped):
                        self._serve(_TICK)
                        self._look()
                        continue
                    time.sleep(_TICK)
        except (StageError, _Stopped):
            pass  # the store is gone, and the job has failed with that
        finally:
            if self._bell:
                self._bell.close()

    def _serve(self, seconds: float) -> None:
        """Answer the bell for this long."""
        job, deadline = self._job, time.monotonic() + seconds
        key = survey.bell(job.key, job.rank)
        while not self._stopping:
            self._bell = self._bell or job.store.watch(key, lambda: self._stopping)
            if self._bell.arrived(max(0, deadline - time.monotonic())):
                self._bell.close()
                self._bell = None
                self._catch_up(key)
            if time.monotonic() >= deadline:
                return
        raise _Stopped

    def _catch_up(self, bell: str) -> None:
        job = self._job
        job.store.call(wire.delete(bell))  # first, so that news from now on rings again
        scopes = job.scopes
        keys = [scope.verdict for scope in scopes] + [survey.question(job.key, d) for d in Detail]
        values = job.store.call(*map(wire.peek, keys))
        for scope, verdict in zip(scopes, values, strict=False):
            job.learn(scope, verdict)
        asked = tuple(int(value or 0) for value in values[len(scopes) :])
        fresh = [detail for detail in Detail if asked[detail] > self._answered[detail]]
        if fresh and scopes:
            self._answered = asked
            still = self._track(self._observer.glance())
            snapshot = self._observer.snapshot(max(fresh), asked, still)
            old = fresh == [Detail.PLACE] and still > _LONGEST_GAP
            if snapshot.blocked and (Detail.PROOF in fresh or old):
                # A probe has this wait in it, and any rank that blocks later starts another.
                self._next_probe = still + max(_FIRST_PROBE, min(still, _LONGEST_GAP))
            job.store.call(wire.put(survey.answer(job.key, job.rank), to_json(snapshot)))

    def _track(self, glance: Glance) -> float:
        """For how long the user's thread has stood still."""
        now = time.monotonic()
        if glance.mark != self._mark:
            wait = glance.wait or glance.waiting
            self._mark, self._since = glance.mark, max(wait.began, now - _TICK) if wait else now
            self._next_probe = _FIRST_PROBE
            self._next_log = min(_FIRST_LOG, *(scope.timeout for scope in glance.scopes), math.inf)
        return now - self._since

    def _look(self) -> None:
        glance = self._observer.glance()
        still = self._track(glance)
        self._observer.tidy(glance)
        if self._job.failure or not glance.scopes:
            return
        self._declare_faults(glance)
        if still < _FIRST_PROBE:
            return
        stalled = self._observer.stalls.look(glance, still)
        waits = glance.in_torch or (glance.waiting and glance.waiting.need)
        if (waits or stalled) and still >= self._next_log:
            self._log(glance.scopes[-1])
            self._next_log = still + min(still, 600)
        if (waits or stalled) and still >= self._next_probe:
            self._probe(still)

    def _declare_faults(self, glance: Glance) -> None:
        """On a thread, because this one must answer the survey."""

        def declare() -> None:
            with contextlib.suppress(StageError), self._guard.turn(StageError):
                assert found
                faults.declare(self._job, *found)

        is_busy = self._declaring and self._declaring.is_alive()
        if not is_busy and (found := faults.find(self._job, glance.wait)):
            self._declaring = threading.Thread(target=declare, name="pglife-fault", daemon=True)
            self._declaring.start()

    def _probe(self, still: float) -> None:
        """Of all the ranks that stand still, one at a time asks the job what it waits for."""
        job = self._job
        key, mine = f"{job.key}/prober", b"%d" % job.rank
        holder = job.store.ask(wire.claim(key, mine))
        # The holder may have asked before this rank was blocked, so try again soon.
        self._next_probe = still + max(_TICK, min(still / 4, _LONGEST_GAP))
        if holder != mine and still > 3 * _LONGEST_GAP:  # it may have been stopped
            holder = job.store.ask(wire.swap(key, holder, mine))
        if holder != mine:
            return
        try:
            snapshots = self._survey(range(job.size), Detail.PLACE, 0.3)
            blocked = [rank for rank, each in snapshots.items() if each.blocked]
            if len(blocked) > 1:
                self._prove(blocked, snapshots)
        finally:
            job.store.call(wire.delete(key))

    def _survey(self, ranks: Sequence[int], detail: Detail, within: float) -> dict[int, Snapshot]:
        job, allowed = self._job, within + len(ranks) / 500
        return survey.survey(
            job.store, job.key, ranks, detail, allowed, patience=math.inf, pause=self._serve
        )

    def _prove(self, ranks: list[int], others: Snapshots) -> None:
        job = self._job
        before = self._survey(ranks, Detail.PROOF, 3)
        self._serve(_BETWEEN_ROUNDS)
        after = self._survey(ranks, Detail.PROOF, 3)
        if not job.failure and (proof := diagnose(before, after)):
            # This rank need not be in that stage, whose ranks are stuck and so still have it open.
            failure = report.deadlock(proof, {**others, **after})
            verdict = wire.claim(f"{proof.stage.key}/exit/result", failure.encode())
            job.store.call(verdict, survey.ring(job.key, range(job.size)))

    def _log(self, scope: Scope) -> None:
        """Say whom this rank waits for, unless another waiting rank has just done so."""
        job = self._job
        key = f"{scope.key}/logged/{int(time.time() / self._next_log)}"
        scope.litter.add(key)
        if job.store.ask(wire.add(key)) > 1:
            return
        ranks = scope.ranks
        snapshots = self._survey(ranks, Detail.PLACE, 0.3)
        mine = snapshots.get(job.rank)
        if job.failure or not mine or not mine.doing:
            return
        others = [r for r in ranks if r not in snapshots or snapshots[r].doing != mine.doing]
        logger.warning(
            "pglife: rank %d has waited %s in stage %s (%s) for:\n%s",
            job.rank,
            duration(mine.still),
            shown(job.stage_name),
            report.activity(mine),
            report.whereabouts(others or ranks, snapshots),
        )


class _Stopped(Exception):
    pass
