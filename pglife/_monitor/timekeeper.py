"""The thread that only warns: of a job that stands still, and of a rank that slows it down.

It also takes the meter's samples. It never fails a stage, so an error here only ends the warnings.
"""

import contextlib
import functools
import logging
import random
import threading
import time
from collections.abc import Sequence

import attrs

from pglife._core import keys, ops, survey
from pglife._core.job import BRIEFLY, Job
from pglife._core.ports import StoreLost, StoreSilent
from pglife._core.scope import Scope
from pglife._diagnostics import delays, pace
from pglife._diagnostics.rank_snapshot import Detail, Snapshot
from pglife._monitor import condition
from pglife._monitor.glance import Glance, Stillness
from pglife._monitor.guard import ThreadStopped
from pglife._monitor.sampler import Sampler
from pglife._os.threads import Thread, stay_unlisted
from pglife._rendezvous.directory import directory_of
from pglife._text import duration, shown
from pglife._timing import timing

logger = logging.getLogger("pglife")


class Timekeeper:
    """Runs the timekeeper's thread, from its construction until ``stop``."""

    def __init__(self, job: Job, sampler: Sampler, warn_after: float, *, is_traced: bool) -> None:
        """``is_traced`` says that a timeline is being written, which needs denser samples."""
        self._job = job
        self._sampler = sampler
        self._warn_after = warn_after
        self._is_traced = is_traced
        self._stopping = threading.Event()
        self._stillness = Stillness(time.monotonic())
        self._next_warning = warn_after  # in seconds of standing still
        self._claimed_key = ""  # the store key that makes this rank the one to warn
        # The key of a stage, and its age when it was last searched for a slow rank.
        self._last_search: tuple[str, float] = "", 0.0
        self._named_as_slow: set[int] = set()
        self._thread = Thread("timekeeper", self._run, is_listed=False)

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(self._job.grace)

    def _run(self) -> None:
        jitter = random.Random()  # Regular samples could fall into step with the user's loop.
        try:
            while True:
                pause = self._period() * jitter.uniform(0.5, 1.5)
                due = time.monotonic() + pause
                if self._stopping.wait(pause):
                    return
                with contextlib.suppress(StoreLost):
                    self._turn(due)
                stay_unlisted()
        except ThreadStopped:
            pass
        except Exception:
            logger.exception("pglife: rank %d gives no more warnings of delays.", self._job.rank)
        finally:
            self._release_claim()

    def _period(self) -> float:
        """Return the mean number of seconds until the next sample."""
        if self._is_traced:
            return timing.traced_sample
        now = time.monotonic()
        is_young = any(now - each.began < timing.young_stage for each in self._job.scopes[-1:])
        # Long steps need fewer samples.
        at_rest = min(self._stillness.seconds(now) / 4, 2 * timing.later_sample)
        return max(timing.early_sample if is_young else timing.later_sample, at_rest)

    def _turn(self, due: float) -> None:
        """Take a sample that was meant for the moment ``due``, and give any warning that is due."""
        glance = self._sampler.glance()
        self._sampler.meter.sample(glance, due)
        if self._stillness.update(glance, time.monotonic()):
            timeouts = (scope.plan.timeout for scope in glance.scopes if not scope.plan.members)
            self._next_warning = min([self._warn_after, *timeouts])
            self._release_claim()
        if self._job.failure or not (scope := glance.stage):
            return
        still = self._stillness.seconds(time.monotonic())
        if still >= self._next_warning and self._should_be_moving(glance):
            after = self._next_warning
            self._next_warning = 2 * still
            # A timeout's report says as much, and must not wait for these slower answers.
            if abs(still - scope.plan.patience) > timing.slow_rank_answers + BRIEFLY:
                self._warn_of_stall(glance.scopes[-1], after)
        self._look_for_slow_if_due(scope)

    def _look_for_slow_if_due(self, scope: Scope) -> None:
        """Search each time that the stage has doubled its age, within bounds."""
        age = time.monotonic() - scope.began
        last_key, last_age = self._last_search
        if last_key != scope.key:
            last_age = 0.0
        gap = min(max(last_age, self._warn_after), timing.longest_slow_rank_gap)
        if age > last_age + gap:
            self._last_search = scope.key, age
            self.look_for_slow(scope)

    def _should_be_moving(self, glance: Glance) -> bool:
        """Return whether the thread is blocked, has a stuck device, or is in a lockstep loop."""
        stall = self._sampler.stalls.at(glance)
        in_a_loop = any(not each.left for scope in glance.scopes for each in list(scope.loops))
        return glance.wait.is_blocked or bool(stall and stall.is_stuck) or in_a_loop

    def _warn_of_stall(self, scope: Scope, after: float) -> None:
        """Warn that the job stands still.

        The first rank to notice does so, while its wait lasts.
        """
        job = self._job
        mine = b"%d" % self._job.rank
        plan = scope.plan
        if job.size == 1 and not scope.loops:
            return
        try:
            self._claimed_key = keys.warner(job.key, plan.space)
            if job.store.call(ops.claim(self._claimed_key, mine), within=BRIEFLY) != [mine]:
                self._claimed_key = ""
                return
            found = survey.conditions(
                functools.partial(self._survey, within=timing.slow_rank_answers), range(job.size)
            )
        except StoreSilent:
            # Without the store no rank can claim the warning, so a fixed one gives it.
            warner = next(iter(set(plan.ranks) - {0}), 0)
            if job.rank == warner:
                self._warn_of_store(plan.name)
            return
        text = delays.warning(job.rank, job.size, plan.members or plan.ranks, found, after)
        if text and not job.failure and not self._stillness.has_moved(self._sampler.glance()):
            logger.warning("pglife: %s", text)

    def _warn_of_store(self, stage: str) -> None:
        """Warn that the store does not answer, so that no survey can say more."""
        job = self._job
        seen = {job.rank: Snapshot(rank=job.rank, neighbours=condition.of_neighbours(job))}
        who = f"the launcher's store at {job.launchers_store} does not answer"
        if not job.launchers_store:
            state = "stopped" if delays.silence_of(0, seen) == "stopped" else "stopped or cut off"
            who = f"rank 0 ({job.members[0]}), which hosts the job's store, is {state}"
        waited = duration(self._stillness.seconds(time.monotonic()))
        logger.warning(
            "pglife: rank %d has waited %s in stage %s: %s.", job.rank, waited, shown(stage), who
        )

    def _release_claim(self) -> None:
        """Let another rank give the next warning of a stall."""
        key, self._claimed_key = self._claimed_key, ""
        if key:
            with contextlib.suppress(StoreLost):
                self._job.store.call(ops.delete(key), within=BRIEFLY)

    def look_for_slow(self, scope: Scope) -> None:
        """Compare the members' paces, and warn of a rank that keeps the others waiting.

        Only the first member does anything. The user's thread also calls this, before that rank
        leaves the stage.
        """
        job = self._job
        members = scope.plan.members
        if members[:1] != (job.rank,) or scope.plan.items is not None or job.failure:
            return  # Between a map's items, none of the user's code runs.
        own = self._sampler.meter.pace(self._sampler.glance())
        if not (own and own.is_telling):
            return
        with contextlib.suppress(StoreLost, ThreadStopped):
            found = self._survey(members, Detail.PLACE, timing.report_answers)
            paces = {r: s.pace for r, s in found.items() if s.pace and s.pace.space == own.space}
            hosts = list(directory_of(job).summary.machines)
            slow = pace.find_slow(paces, {rank: str(hosts[rank]) for rank in members})
            if not slow:
                return
            slow = attrs.evolve(slow, host=job.members[slow.ranks[0]].host)
            for each in job.scopes:
                each.slow = slow.ranks
            if not self._named_as_slow.issuperset(slow.ranks):
                self._named_as_slow.update(slow.ranks)
                logger.warning("pglife: in stage %s, %s", shown(scope.plan.name), slow)

    def _survey(self, ranks: Sequence[int], detail: Detail, within: float) -> dict[int, Snapshot]:
        """Ask these ranks for their snapshots, in a way that ``stop`` can cut short."""

        def pause(seconds: float) -> None:
            if self._stopping.wait(seconds):
                raise ThreadStopped

        return survey.ask(self._job, ranks, detail, within, pause=pause)
