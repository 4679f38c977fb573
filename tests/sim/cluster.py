"""One run of a scenario under a schedule, and the promises that it must keep."""

import collections
import contextlib

from greenlet import GreenletExit

from pglife._diagnostics.failure import chain
from pglife._errors import StageError, Stopped, UsageError
from tests.sim.disk import Disk
from tests.sim.groups import TransportError, Wires
from tests.sim.rank import GRACE, Boom, Rank
from tests.sim.scheduler import Scheduler, Violation
from tests.sim.schedules import SIGNALS
from tests.sim.store import Server

FROZEN = 300.0  # seconds, by when every bounded wait has ended


class FromAHandler(Exception):
    pass


CAUGHT = StageError, Boom, FromAHandler, KeyboardInterrupt, Stopped, UsageError
RAISED = {
    "raise": Boom,
    "ctrl-c": KeyboardInterrupt,
    "handler-raises": FromAHandler,
    "handler-exits": lambda: SystemExit(0),
}


class Cluster:
    def __init__(self, scenario, size, schedule):
        self.scenario, self.size, self.has_launcher = scenario, size, schedule.has_launcher
        self.scheduler, self.server = Scheduler(schedule, self._inject), Server()
        self.disk = Disk(self.scheduler, size)
        self.wires = collections.defaultdict(Wires)
        self.sizes = collections.defaultdict(set)  # of each call that `strict` has let through
        self.has_had_enough = False  # the scenario has brought a fault of its own
        self.raisers = set()  # which the schedule decides
        self.parcels = {}  # by the rank that shares each
        self.ranks = [Rank(self, rank) for rank in range(size)]
        self.fault, self.faulty, self.error = None, None, None
        self.results, self.surfaced, self._finished = {}, [], 0

    def run(self):
        for rank in self.ranks:
            rank.main = self.scheduler.spawn(rank, "main", lambda rank=rank: self._main(rank))
        self.scheduler.is_exposed = self.scenario.exposes_world
        self.scheduler.run()
        self._check()

    def _main(self, rank):
        def program(world):
            self.scheduler.is_exposed |= not self._finished
            with self._catching():
                self.results[rank.rank] = self.scenario.program(rank, world)
            self._finished += 1
            if self._finished == self.size and not self.scenario.exposes_world:
                self.scheduler.is_exposed = False
            with self._catching():
                rank.stage("next", lambda scope: scope.groups.group.all_reduce())

        def alone(world):
            self.results[rank.rank] = self.scenario.program(rank, world)

        with contextlib.suppress(SystemExit), self._catching():
            rank.world(alone if self.scenario.is_protected else program)
        if self.scenario.is_protected:
            rank.linger()
        others = [t.name for t in self.scheduler.tasks if t.process is rank and t is not rank.main]
        if others and self.fault != "freeze":
            self.scheduler.violate(f"rank {rank.rank} has left threads: {others}")
        self._end(rank)

    @contextlib.contextmanager
    def _catching(self):
        try:
            yield
        except GreenletExit:
            raise
        except BaseException as error:
            self.surfaced.append(error)
            is_torchs = self.scenario.is_protected and isinstance(error, TransportError)
            if not (isinstance(error, CAUGHT) or is_torchs):
                raise

    def _end(self, rank):
        rank.is_dead = True
        self.server.is_lost |= rank.rank == 0 and not self.has_launcher
        for other in self.ranks:
            other.losses.append(rank)

    def _inject(self, kind, target):
        rank, scheduler = self.ranks[target], self.scheduler
        if self.has_had_enough or (rank.is_dead and kind != "lose-store"):
            return
        if kind in RAISED and self.scenario.has_signals:
            return
        self.fault, self.faulty = kind, None if kind == "lose-store" else target
        if kind == "kill":
            self._end(rank)
        elif kind == "lose-store":
            self.server.is_lost = True
        elif kind == "freeze":
            rank.frozen_until = scheduler.now + FROZEN
            self.server.is_frozen = target == 0 and not self.has_launcher
            scheduler.timers.append((rank.frozen_until, self._thaw))
        else:
            rank.signal = self.error = RAISED[kind]()
            rank.alert()

    def _thaw(self):
        for rank in self.ranks:
            # Between a member and a rank that is none, a wait has no limit by design.
            scopes = rank.job.scopes
            may_wait = any(self.faulty not in each.plan.members for each in scopes)
            if not (rank.is_dead or rank.rank == self.faulty or may_wait):
                raise Violation(f"rank {rank.rank} waits for a frozen rank without a bound")
        self.server.thaw()

    # The promises

    def _check(self):
        if self.scheduler.left:
            waiting = [f"{task.process.rank} {task.name}" for task in self.scheduler.left]
            raise Violation(f"these wait without a bound: {waiting}")
        is_whole = self.fault not in ("kill", "freeze", "lose-store")
        survivors = [each for each in self.ranks if is_whole or each.rank != self.faulty]
        calls = collections.defaultdict(dict)
        for rank in survivors:
            _require(not rank.groups, f"rank {rank.rank} has left a group")
            for call, outcome in rank.outcomes.items():
                calls[call][rank.rank] = outcome
        for (_, name), outcomes in calls.items():
            if not self._is_deadlock():
                self._check_blame(name, outcomes)
            # Without a store, ranks cannot agree. Each then says that it is gone.
            if self.scenario.is_protected:
                self._check_protected(outcomes)
            elif not any(self._lost_the_store(rank) for rank in survivors):
                _check_agreement(name, outcomes)
        if is_whole:
            self._check_whole_job(calls)
        if self.fault is None:
            self.scenario.check(self)

    def _check_protected(self, outcomes):
        """Ranks that left before a failure have succeeded."""
        failed = {rank: each for rank, each in outcomes.items() if each.scopes[-1].failure}
        if not any(self._lost_the_store(self.ranks[rank]) for rank in outcomes):
            if failed:
                _check_agreement("world", failed)
        elif self.fault == "lose-store" and all(each.began for each in outcomes.values()):
            is_healthy = not self.scenario.last_is_guilty
            _require(not (is_healthy and failed), "the loss of the store has failed the script")

    def _is_deadlock(self):
        """A rank has exited from its body, and others wait for it. Nothing here proves that."""
        outcomes = (
            self.ranks[self.faulty].outcomes.values() if self.fault == "handler-exits" else ()
        )
        finished = (each.began for each in outcomes if each.began and each.began.counts["exit"])
        return any(each.failure and each.failure.kind == "timeout" for each in finished)

    def _lost_the_store(self, rank):
        is_at_stake = self.fault == "lose-store" or (self.faulty == 0 and not self.has_launcher)
        return is_at_stake and (rank.job.abandoned or self.server.is_lost)

    def _check_blame(self, name, outcomes):
        guilty = {self.faulty, *self.raisers, *self.scenario.culprits(self.size)}
        for rank, outcome in outcomes.items():
            if cause := outcome.cause:
                _require(set(cause.ranks) <= guilty, f"in {name}, {rank} says: {cause.headline}")
                if cause.kind == "lost" and cause.ranks:
                    plans = (o.scopes[0].plan for r in self.ranks for o in r.outcomes.values())
                    its = {plan.name for plan in plans if cause.ranks[0] in plan.ranks}
                    _require(cause.stage in its, f"it is not in that stage: {cause.headline}")

    def _check_whole_job(self, calls):
        _require(
            self.scheduler.now < self.scenario.seconds + GRACE / 2 or self._is_deadlock(),
            f"with every rank alive, it took {self.scheduler.now:.1f} s",
        )
        is_delivered = self.fault in SIGNALS and not self.ranks[self.faulty].signal
        if is_delivered:
            _require(self.error in self.surfaced, f"{self.error!r} was swallowed")
        if self.scenario.is_protected or (self.scenario.exposes_world and is_delivered):
            return
        _require(not self.server.data, f"keys are left: {list(self.server.data)}")
        if self.fault != "handler-exits" and not self._was_struck_outside_the_scenario():
            nexts = [each for (_, name), each in calls.items() if name == "next"]
            errors = [outcome.error for each in nexts for outcome in each.values()]
            expected = Stopped if self.ranks[0].job.has_stopped else type(None)
            is_right = list(map(type, errors)) == [expected] * self.size
            _require(is_right, f"the next stage does not work: {errors}")

    def _was_struck_outside_the_scenario(self):
        outcomes = self.ranks[self.faulty].outcomes.items() if self.error else ()
        struck = (o.error for (_, name), o in outcomes if name in ("next", "world") and o.error)
        return any(self.error in chain(error) for error in struck)


def _check_agreement(name, outcomes):
    def summary(outcome):
        scope, cause = outcome.scopes[-1], outcome.cause
        if scope.failure:
            _require(cause, f"{name} failed, and a rank raised {outcome.error!r}")
            return len(outcome.scopes), cause.token, cause.headline
        _require(not isinstance(outcome.error, CAUGHT[:2]), f"{name} succeeded, and one raised")
        is_stopped = isinstance(outcome.error, Stopped) or scope.verdict.signal
        return len(outcome.scopes), "was stopped" if is_stopped else "succeeded"

    found = {rank: summary(outcome) for rank, outcome in outcomes.items()}
    _require(len(set(found.values())) == 1, f"the ranks disagree on {name}: {found}")


def _require(condition, text):
    if not condition:
        raise Violation(text)
