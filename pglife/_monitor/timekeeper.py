"""The thread that only warns: of a job that stands still, and of a rank that slows it down."""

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
from pglife._monitor.glance import Glance
from pglife._monitor.sampler import Sampler
from pglife._os.threads import Thread, stay_unlisted
from pglife._rendezvous.directory import directory_of
from pglife._text import duration, shown
from pglife._timing import timing

logger = logging.getLogger("pglife")


class Timekeeper:
    def __init__(self, job: Job, sampler: Sampler, warn_after: float, *, is_traced: bool) -> None:
        self._job, self._sampler, self._warn_after = job, sampler, warn_after
        self._is_traced = is_traced
        self._stopping = threading.Event()
        self._mark: object = None
        self._since, self._next_warning = time.monotonic(), warn_after
        self._held = ""  # the key that makes this rank the one to report its stall
        self._looked: tuple[str, float] = "", 0.0  # a stage, and its age at the last look
        self._named: set[int] = set()
        self._thread = Thread("timekeeper", self._run, is_listed=False)

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(self._job.grace)

    def _run(self) -> None:
        draws = random.Random()  # so that the samples keep step with no loop
        try:
            while True:
                due = time.monotonic() + (pause := self._period() * draws.uniform(0.5, 1.5))
                if self._stopping.wait(pause):
                    return
                with contextlib.suppress(StoreLost):
                    self._turn(due)
                stay_unlisted()
        except _Stopped:
            pass
        except Exception:
            logger.exception("pglife: rank %d gives no more warnings of delays.", self._job.rank)
        finally:
            self._let_go()

    def _period(self) -> float:
        if self._is_traced:
            return timing.traced_sample
        now = time.monotonic()
        is_young = any(now - each.began < timing.young_stage for each in self._job.scopes[-1:])
        at_rest = min((now - self._since) / 4, 2 * timing.later_sample)  # long steps need fewer
        return max(timing.early_sample if is_young else timing.later_sample, at_rest)

    def _turn(self, due: float) -> None:
        glance = self._sampler.glance()
        self._sampler.meter.sample(glance, due)
        if glance.mark != self._mark:
            self._mark, self._since = glance.mark, time.monotonic()
            timeouts = (scope.plan.timeout for scope in glance.scopes if not scope.plan.members)
            self._next_warning = min([self._warn_after, *timeouts])
            self._let_go()
        if self._job.failure or not (scope := glance.stage):
            return
        if (still := time.monotonic() - self._since) >= self._next_warning and self._is_held(
            glance
        ):
            after, self._next_warning = self._next_warning, 2 * still
            # A timeout's report says as much, and must not wait for these slower answers.
            if abs(still - scope.plan.patience) > timing.slow_rank_answers + BRIEFLY:
                self._warn_of_stall(glance.scopes[-1], after)
        age, last = time.monotonic() - scope.began, self._looked[1] * (self._looked[0] == scope.key)
        if age > last + min(max(last, self._warn_after), timing.longest_slow_rank_gap):
            self._looked = scope.key, age
            self.look_for_slow(scope)

    def _is_held(self, glance: Glance) -> bool:
        stall = self._sampler.stalls.at(glance)
        is_waiting = glance.wait or glance.delegated or (glance.waiting and glance.waiting.need)
        in_a_loop = any(not each.left for scope in glance.scopes for each in list(scope.loops))
        return bool(is_waiting or glance.inferred or (stall and stall.is_stuck) or in_a_loop)

    def _warn_of_stall(self, scope: Scope, after: float) -> None:
        """The first rank to notice reports for as long as its own wait lasts."""
        job, mine, plan = self._job, b"%d" % self._job.rank, scope.plan
        if job.size == 1 and not scope.loops:
            return
        try:
            self._held = keys.warner(job.key, plan.space)
            if job.store.call(ops.claim(self._held, mine), within=BRIEFLY) != [mine]:
                self._held = ""
                return
            found = survey.conditions(
                functools.partial(self._survey, within=timing.slow_rank_answers), range(job.size)
            )
        except StoreSilent:
            if job.rank == next(iter(set(plan.ranks) - {0}), 0):
                self._warn_of_store(plan.name)
            return
        text = delays.warning(job.rank, job.size, plan.members or plan.ranks, found, after)
        if text and not job.failure and self._sampler.glance().mark == self._mark:
            logger.warning("pglife: %s", text)

    def _warn_of_store(self, stage: str) -> None:
        job = self._job
        seen = {job.rank: Snapshot(rank=job.rank, neighbours=condition.of_neighbours(job))}
        who = f"the launcher's store at {job.launchers_store} does not answer"
        if not job.launchers_store:
            state = "stopped" if delays.silence_of(0, seen) == "stopped" else "stopped or cut off"
            who = f"rank 0 ({job.members[0]}), which hosts the job's store, is {state}"
        waited = duration(time.monotonic() - self._since)
        logger.warning(
            "pglife: rank %d has waited %s in stage %s: %s.", job.rank, waited, shown(stage), who
        )

    def _let_go(self) -> None:
        held, self._held = self._held, ""
        if held:
            with contextlib.suppress(StoreLost):
                self._job.store.call(ops.delete(held), within=BRIEFLY)

    def look_for_slow(self, scope: Scope) -> None:
        """On the first member. Also on the user's thread, before that rank leaves the stage."""
        job, members = self._job, scope.plan.members
        if members[:1] != (job.rank,) or scope.plan.items is not None or job.failure:
            return  # between a map's items, none of the user's code runs
        if not ((own := self._sampler.meter.pace(self._sampler.glance())) and own.is_telling):
            return
        with contextlib.suppress(StoreLost, _Stopped):
            found = self._survey(members, Detail.PLACE, timing.report_answers)
            paces = {r: s.pace for r, s in found.items() if s.pace and s.pace.space == own.space}
            hosts = list(directory_of(job).summary.machines)
            if not (slow := pace.find_slow(paces, {rank: str(hosts[rank]) for rank in members})):
                return
            slow = attrs.evolve(slow, host=job.members[slow.ranks[0]].host)
            for each in job.scopes:
                each.slow = slow.ranks
            if not self._named.issuperset(slow.ranks):
                self._named.update(slow.ranks)
                logger.warning("pglife: in stage %s, %s", shown(scope.plan.name), slow)

    def _survey(self, ranks: Sequence[int], detail: Detail, within: float) -> dict[int, Snapshot]:
        def pause(seconds: float) -> None:
            if self._stopping.wait(seconds):
                raise _Stopped

        return survey.ask(self._job, ranks, detail, within, pause=pause)


class _Stopped(Exception):
    pass
