"""The protocol of a ``lockstep`` loop: the members meet before each step.

A member that has no item, or has left the loop, writes the loop's stop key. The others then end the
loop at the same step.
"""

import contextlib
import json
from collections.abc import Callable, Collection, Sequence

from pglife._core import keys, ops, stopping, voting
from pglife._core.barrier import Barrier, sign
from pglife._core.job import BRIEFLY, Job
from pglife._core.ports import StoreLost
from pglife._core.scope import Scope
from pglife._core.steps import all_or_nothing, numbered
from pglife._core.tree import Step
from pglife._diagnostics import places
from pglife._diagnostics.rank_snapshot import Activity

# These are the reasons for which a member stops a loop.
RAN_OUT = "ran out"
LEFT = "left the loop"


class Loop:
    """One member's side of one pass through a ``lockstep`` loop."""

    def __init__(self, job: Job, scope: Scope) -> None:
        for each in [each for each in scope.loops if each.left]:
            each.stop(LEFT)
        self._job = job
        self._scope = scope
        self._timeout = scope.plan.timeout
        self._series = f"loop{scope.count('loop')}"
        self.stop_key = keys.step(scope.plan.space, self._series, "stop")
        self._lock = job.threads.lock()  # It keeps a stop from being written after the loop's end.
        self._is_told = False  # The others have been told that this rank has stopped.
        self._is_over = False
        # Any thread may set this to the step at which the loop stops, the rank at fault, and why.
        self._stop: tuple[int, int, str] | None = None
        self.steps = 0  # This counts meetings, of which a step with votes takes two.
        self.index = -1  # This is the step that the user's code is in, as a report gives it.
        self.is_kept = False  # With `keep`, that index goes on from an earlier run's.
        self.left = False  # The user has dropped the loop's iterator.
        self.has_run_out = False  # Some member has voted that it has no more items.
        self.stopped_by: tuple[int, str] | None = None  # the rank that has stopped it, and why
        self._begun_at = list(places.outwards())[::-1]
        scope.loops.append(self)

    def _next(self) -> Step:
        return Step(
            job=self._job,
            scope=self._scope,
            series=self._series,
            number=self.steps + 1,
            activity=Activity.STEP,
            doing="lockstep",
            stop=self.stop_key,
            is_off=self._is_off,
        )

    def _ending(self) -> Barrier:
        return numbered(self._scope, self._series, "end")

    def keys(self) -> list[str]:
        """Return the loop's keys that may exist while this rank has not ended it."""
        return [self.stop_key, *self._ending().keys()]

    def advance(self, votes: Collection[str] = (), aside: str = "") -> voting.Votes | None:
        """Meet the members, and return their votes, or None if one of them has stopped the loop.

        ``aside`` is an extra vote, which is returned only if some member has given ``votes``.
        """
        job = self._job
        scope = self._scope
        if self._is_over:
            return None
        with all_or_nothing(job, scope):
            scope.counts[self._series] = self.steps + 1
            # The watcher may have been notified before this rank had begun the loop.
            if not self._is_off(not self.steps):
                mine = [*votes, voting.ANY] if votes else []
                found = self._next().meet([*mine, *aside.split()])
                if found is not None:
                    self.steps += 1
                    return found - {voting.ANY} if voting.ANY in found else frozenset()
            assert self._stop
            self.stopped_by = self._stop[1:]
            self._end()
        return None

    def _is_off(self, asks: bool) -> bool:
        """Return whether the next step has been called off.

        With ``asks``, look in the store first.
        """
        if asks and not self._stop and len(self._scope.plan.members) > 1:
            self.learn(self._job.call(ops.peek(self.stop_key), within=self._timeout)[0])
        return self._stop is not None and self._stop[0] == self.steps + 1

    def learn(self, stop: bytes | None) -> None:
        """Take note of the value of the stop key, on any thread.

        The stop may be for the step after the one that this rank waits in.
        """
        if stop and not self._stop:
            number, rank, why = json.loads(stop)
            self._stop = number, rank, why
            self._job.links.wake()

    def stop(self, why: str) -> None:
        """End the loop on this rank, and call its next step off for the others."""
        if not self._is_over:
            with all_or_nothing(self._job, self._scope):
                self._tell(why, lambda *each: self._job.call(*each, within=self._timeout))
                self._end()

    def _tell(self, why: str, call: Callable[..., list[bytes]]) -> None:
        """Write the stop through ``call``. The first member to do so notifies the others."""
        job = self._job
        members = self._scope.plan.members
        if not (self._is_told or self._stop or len(members) == 1):
            (first,) = call(
                ops.claim(self.stop_key, json.dumps([self.steps + 1, job.rank, why]).encode())
            )
            if json.loads(first)[1] == job.rank:
                call(*job.notify(members))
        self._is_told = True

    def _end(self) -> None:
        """End the loop on this rank. The last member to do so deletes its keys."""
        self.close()
        sign(self._job, self._ending(), self._timeout, discard=self.keys())
        if not self.steps:  # Some member may never begin the loop, and so never sign.
            self._scope.written_keys.update(self.keys())
        self._scope.loops.remove(self)
        self._scope.counts.pop(self._series, None)

    def close(self) -> None:
        """Keep other threads from writing the loop's keys, so that those can be deleted."""
        with self._lock:
            self._is_over = True

    def leave(self) -> None:
        """Note that the user has left the loop, which the liveness thread tells the others.

        A finaliser calls this, so it never blocks.
        """
        self.left = True
        stopping.note_early_exit(self._job)
        self._job.alert()

    def tell_others(self) -> None:
        """Write the stop of a loop that was left. This runs on the liveness thread.

        A frozen store must not hold that thread up, so it tries again at its next turn.
        """
        with self._lock, contextlib.suppress(StoreLost):
            if not self._is_over:
                self._scope.written_keys.add(self.stop_key)  # It may arrive after the loop's end.
                self._tell(LEFT, lambda *each: self._job.store.call(*each, within=BRIEFLY / 2))
                self._scope.written_keys.discard(self.stop_key)

    def others_have_gone_on(self, has_ended: Callable[[], object]) -> bool:
        """Return whether others are at this loop's next step, while this rank waits after the loop.

        If this rank's wait ``has_ended`` meanwhile, they have gone on rightly, and this is False.
        """
        if not self._next().has_begun_elsewhere() or has_ended():
            return False
        # From the loop's own body, this is a call that the others have skipped.
        return not set(self.sources()).intersection(places.loops(list(places.outwards())[::-1]))

    def sources(self) -> Sequence[str]:
        """Return the loops in the user's code that take their items from this one."""
        return places.loops(self._begun_at, fetching=True)
