"""A lockstep loop: before each step the members meet. One that has no item writes the stop."""

import itertools
import json
from collections.abc import Collection, Sequence

from pglife._core import news, ops, stopping
from pglife._core.barrier import GO, Barrier, sign, wait
from pglife._core.job import BRIEFLY, Job
from pglife._core.ops import Op
from pglife._core.ports import StoreLost
from pglife._core.scope import Scope
from pglife._core.steps import all_or_nothing, numbered
from pglife._diagnostics import places
from pglife._diagnostics.snapshot import Stance

RAN_OUT, LEFT = "ran out", "left the loop"


class Loop:
    def __init__(self, job: Job, scope: Scope) -> None:
        for each in [each for each in scope.loops if each.left]:
            each.stop(LEFT)
        self._job, self._scope, self._timeout = job, scope, scope.plan.timeout
        self._series = f"loop{scope.count('loop')}"
        self._lock = job.threads.lock()  # so that no stop is written once this rank has ended it
        self._is_told = self._is_over = False
        self.steps = 0  # meetings, of which a step with news takes two
        self.left = self.has_run_out = False
        self.stopped_by: tuple[int, str] | None = None  # a rank, and why
        self._begun_at = list(places.outwards())[::-1]
        scope.loops.append(self)

    def _step(self, offset: int = 1) -> Barrier:
        return numbered(self._scope, self._series, self.steps + offset)

    def _ending(self) -> Barrier:
        return numbered(self._scope, self._series, "end")

    def keys(self) -> list[str]:
        """Those that may exist while this rank has not ended the loop."""
        barriers = *map(self._step, range(3)), self._ending()
        return list(itertools.chain.from_iterable(map(Barrier.keys, barriers)))

    def advance(self, words: Collection[str] = (), aside: str = "") -> news.News | None:
        """Meet the members, and give their news. None if one of them has ended the loop.

        ``aside`` is a word that matters only if some member has news.
        """
        job, scope, step = self._job, self._scope, self._step()
        if self._is_over:
            return None
        with all_or_nothing(job, scope):
            number = scope.counts[self._series] = self.steps + 1
            spent = self._step(0).keys()
            if not (result := sign(job, step, self._timeout, aside, news=words, discard=spent)):
                need = step.need(scope.plan.space, self._series, number)
                limits = [(self._timeout, step.ranks)]
                result = wait(job, scope, step, "lockstep", need, limits, stance=Stance.STEP)
            if result.startswith(GO):
                self.steps += 1
                return news.split(result)[1]
            rank, why = json.loads(result)
            self.stopped_by = rank, why
            self._end()
        return None

    def stop(self, why: str) -> None:
        if not self._is_over:
            with all_or_nothing(self._job, self._scope):
                self._end(self._stop(why))

    def _stop(self, why: str) -> Op:
        return ops.claim(self._step().result, json.dumps([self._job.rank, why]).encode())

    def _end(self, *before: Op) -> None:
        """The last member to end the loop deletes its keys."""
        self.close()
        sign(self._job, self._ending(), self._timeout, before=before, discard=self.keys())
        if not self.steps:  # then some member may never begin it
            self._scope.garbage.update(self.keys())
        self._scope.loops.remove(self)
        self._scope.counts.pop(self._series, None)

    def close(self) -> None:
        """From here on no other thread writes its keys, so they can be deleted."""
        with self._lock:
            self._is_over = True

    def leave(self) -> None:
        """For a finaliser: never blocks, and the liveness thread tells the others."""
        self.left = True
        stopping.suspect(self._job)
        self._job.alert()

    def tell_others(self) -> None:
        """On that thread, which a frozen store must not hold. It tries again at its next turn."""
        with self._lock:
            if self._is_told or self._is_over:
                return
            try:
                self._job.store.call(self._stop(LEFT), within=BRIEFLY / 2)
                self._is_told = True
            except StoreLost:
                self._scope.garbage.add(self._step().result)  # it may yet arrive

    def others_have_gone_on(self, result: str) -> bool:
        peeks = ops.peek(self._step().count), ops.peek(result)
        stepping, finished = self._job.call(*peeks, within=self._timeout)
        if not stepping or finished:
            return False
        # From the loop's own body, this is a call that the others have skipped.
        return not set(self.sources()).intersection(places.loops(list(places.outwards())[::-1]))

    def sources(self) -> Sequence[str]:
        """The loops in the user's code that take their items from this one."""
        return places.loops(self._begun_at, fetching=True)
