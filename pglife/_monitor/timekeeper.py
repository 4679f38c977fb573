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
from pglife._diagnostics import delays, pace, places
from pglife._diagnostics.rank_snapshot import Detail, Snapshot
from pglife._monitor import condition
from pglife._monitor.alerts import Alerts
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

    def __init__(
        self, job: Job, sampler: Sampler, alerts: Alerts, warn_after: float, *, is_traced: bool
    ) -> None:
        """``is_traced`` says that a timeline is being written, which needs denser samples."""
        self._job = job
        self._sampler = sampler
        self._alerts = alerts
        self._warn_after = warn_after
        self._is_traced = is_traced
        self._stopping = threading.Event()
        self._stillness = Stillness(time.monotonic())
        self._next_warning = warn_after  # in seconds of standing still
        self._next_idle_look = warn_after  # in seconds of being idle
        self._claimed_keys: set[str] = set()  # the store keys that make this rank the one to warn
        sampler.dormancy.start(warn_after, condition.pids_of_neighbours(job))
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
            self._forget_stall()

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
        has_moved = self._stillness.update(glance, time.monotonic())
        if has_moved:
            timeouts = (scope.plan.timeout for scope in glance.scopes if not scope.plan.members)
            self._next_warning = min([self._warn_after, *timeouts])
            self._forget_stall()
        idle = self._sampler.dormancy.look(glance, has_moved=has_moved)
        if not idle and self._next_idle_look > self._warn_after:
            self._next_idle_look = self._warn_after
            self._release_claim(keys.idle_warner(self._job.key))
            if not self._is_waiting(glance):
                self._alerts.moved()
        if self._job.failure or not (scope := glance.stage):
            return
        still = self._stillness.seconds(time.monotonic())
        if still >= self._next_warning and self._is_waiting(glance):
            after = self._next_warning
            self._next_warning = 2 * still
            # A timeout's report says as much, and must not wait for these slower answers.
            if abs(still - scope.plan.patience) > timing.slow_rank_answers + BRIEFLY:
                self._warn_of_stall(glance.scopes[-1], after)
        elif idle >= self._next_idle_look and self._may_be_stuck_alone(glance):
            self._next_idle_look = idle + self._warn_after
            if self._warn_of_standstill(glance, idle):
                self._next_idle_look = 2 * idle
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

    def _is_waiting(self, glance: Glance) -> bool:
        """Return whether the thread is blocked on other ranks, or has a stuck device."""
        stall = self._sampler.stalls.at(glance)
        return glance.wait.is_blocked or bool(stall and stall.is_stuck)

    def _may_be_stuck_alone(self, glance: Glance) -> bool:
        """Return whether an idle thread may be stuck in something other than a wait for a rank."""
        if self._job.size == 1 and not glance.scopes[-1].plan.times_exit:
            return False  # A single process has left its last stage, and is no longer a job.
        return glance.wait.is_inferred or not glance.wait.is_blocked

    def _warn_of_stall(self, scope: Scope, after: float) -> None:
        """Warn that this rank waits for others.

        The first rank to notice does so, while its wait lasts.
        """
        job = self._job
        plan = scope.plan
        if job.size == 1 and not scope.loops:
            return
        try:
            if not self._claim(keys.warner(job.key, plan.space)):
                return
            found = self._conditions()
        except StoreSilent:
            # Without the store no rank can claim the warning, so a fixed one gives it.
            warner = next(iter(set(plan.ranks) - {0}), 0)
            if job.rank == warner:
                self._warn_of_store(plan.name)
            return
        self._give(delays.warning(job.rank, job.size, plan.members or plan.ranks, found, after))

    def _warn_of_standstill(self, glance: Glance, idle: float) -> bool:
        """Warn if every rank is as idle as this one, and return whether that was so."""
        job = self._job
        try:
            if not self._claim(keys.idle_warner(job.key)):
                return False
            found = self._survey(range(job.size), Detail.PLACE, timing.slow_rank_answers)
            if not delays.are_all_dormant(found):
                self._alerts.moved()
                return False
            found = self._conditions()
        except StoreSilent:
            if job.rank == min(1, job.size - 1):
                self._warn_of_store(glance.scopes[-1].plan.name)
            return True
        except StoreLost:  # A protected script goes on without its store.
            place = "  ".join(places.user_place(glance.stack))
            text = f"rank {job.rank} has stood still for {duration(idle)}"
            doing = condition.of(job, glance) or "waiting"
            return self._give(delays.Delay(f"{text}, {doing} at {place}", [job.rank]))
        in_a_loop = any(not each.left for scope in glance.scopes for each in list(scope.loops))
        return self._give(
            delays.standstill(job.rank, job.size, found, idle, is_in_lockstep=in_a_loop)
        )

    def _conditions(self) -> dict[int, Snapshot]:
        asking = functools.partial(self._survey, within=timing.slow_rank_answers)
        return survey.conditions(asking, range(self._job.size))

    def _give(self, delay: delays.Delay | None) -> bool:
        """Give the warning unless it has ceased to be true, and return whether it was given."""
        if not delay or self._job.failure or self._stillness.has_moved(self._sampler.glance()):
            return False
        self._alerts.stalled(delay.text, delay.ranks)
        return True

    def _warn_of_store(self, stage: str) -> None:
        """Warn that the store does not answer, so that no survey can say more."""
        job = self._job
        seen = {job.rank: Snapshot(rank=job.rank, neighbours=condition.of_neighbours(job))}
        who = f"the launcher's store at {job.launchers_store} does not answer"
        if not job.launchers_store:
            state = "stopped" if delays.silence_of(0, seen) == "stopped" else "stopped or cut off"
            who = f"rank 0 ({job.members[0]}), which hosts the job's store, is {state}"
        waited = duration(self._stillness.seconds(time.monotonic()))
        text = f"rank {job.rank} has waited {waited} in stage {shown(stage)}: {who}."
        self._alerts.stalled(text, [] if job.launchers_store else [0])

    def _claim(self, key: str) -> bool:
        """Return whether this rank is the one to give the warning that the key stands for."""
        mine = b"%d" % self._job.rank
        self._claimed_keys.add(key)  # A silent store may yet grant it.
        if self._job.store.call(ops.claim(key, mine), within=BRIEFLY) != [mine]:
            self._claimed_keys.discard(key)
        return key in self._claimed_keys

    def _release_claim(self, key: str) -> None:
        """Let another rank give the next warning."""
        if key in self._claimed_keys:
            self._claimed_keys.discard(key)
            with contextlib.suppress(StoreLost):
                self._job.store.call(ops.delete(key), within=BRIEFLY)

    def _forget_stall(self) -> None:
        self._alerts.moved()
        for key in list(self._claimed_keys):
            self._release_claim(key)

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
                self._alerts.give("slow", f"in stage {shown(scope.plan.name)}, {slow}", slow.ranks)

    def _survey(self, ranks: Sequence[int], detail: Detail, within: float) -> dict[int, Snapshot]:
        """Ask these ranks for their snapshots, in a way that ``stop`` can cut short."""

        def pause(seconds: float) -> None:
            if self._stopping.wait(seconds):
                raise ThreadStopped

        return survey.ask(self._job, ranks, detail, within, pause=pause)
