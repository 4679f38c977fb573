"""How members meet at each step of a loop, or in ``any``: up a tree of links, and down again.

That takes no request of the store, and no process group, so it can pair with no collective.
"""

import math
from collections.abc import Callable, Collection

import attrs

from pglife._core import keys
from pglife._core.job import BRIEFLY, Job
from pglife._core.scope import Scope
from pglife._core.survey import expire
from pglife._core.voting import Votes
from pglife._diagnostics.rank_snapshot import Activity, Need
from pglife._text import duration, name_ranks
from pglife._timing import timing

# Votes go up the tree, and the result comes down. A nudge tells a child that its parent waits.
_UP = "up"
_DOWN = "down"
_NUDGE = "nudge"


@attrs.frozen(kw_only=True)
class Step:
    """One meeting of a scope's members, which is the nth of its series."""

    job: Job
    scope: Scope
    series: str
    number: int
    activity: Activity
    doing: str
    stop: str = ""  # the key at which a member can call the step off
    # This returns whether a member has done so. Given True, it asks the store first.
    is_off: Callable[[bool], bool] = lambda asks: False

    def meet(self, votes: Collection[str]) -> Votes | None:
        """Return the votes of all the members, or None if the step was called off."""
        job = self.job
        scope = self.scope
        found = frozenset(votes)
        parent, children, ranks = scope.tree(job.rank)
        need = Need(owner=scope.plan.space, counter=self.series, number=self.number, ranks=ranks)
        began = job.clock.monotonic()
        with job.waiting(self.doing, activity=self.activity, key=self.stop, need=need):
            for child in children:
                theirs = self._await(child, _UP, need, began)
                if theirs is None:
                    return None
                found |= theirs
            if parent is not None:
                self._send(parent, _UP, found)
                result = self._await(parent, _DOWN, need, began)
                if result is None:
                    return None
                found = result
            for child in children:
                self._send(child, _DOWN, found)
        return found

    def has_begun_elsewhere(self) -> bool:
        """Return whether a neighbour in the tree waits in this step.

        If any member waits in it, then some member that has not come has such a neighbour.
        """
        parent, children, _ = self.scope.tree(self.job.rank)
        self.job.links.wait(0)
        hints = [(child, _UP) for child in children] + [(parent, _NUDGE)]
        return any(rank is not None and self._from(rank, way) is not None for rank, way in hints)

    def _topic(self, way: str) -> str:
        """Return the topic of this step's messages.

        Only a sender's latest on a topic still matters.
        """
        return f"{way} {self.doing} {self.scope.key.count('/')}"

    def _name(self) -> str:
        return keys.step(self.scope.plan.space, self.series, self.number)

    def _send(self, rank: int, way: str, votes: Collection[str] = ()) -> None:
        """Send votes to a neighbour. If it has gone, that is found out in another way."""
        job = self.job
        message = " ".join([self._name(), *votes])
        job.links.send(rank, self._topic(way), message, lambda: job.failure)

    def _from(self, rank: int, way: str) -> Votes | None:
        """Return the votes that a neighbour has sent for this step, or None if it has sent none."""
        name, *votes = self.job.links.latest(rank, self._topic(way)).split(" ")
        return frozenset(votes) if name == self._name() else None

    def _await(self, rank: int, way: str, need: Need, began: float) -> Votes | None:
        """Wait for a neighbour's votes, and return None if the step is called off meanwhile."""
        job = self.job
        scope = self.scope
        limit = began + scope.plan.timeout
        look = began + timing.tree_nudge
        has_overslept = False
        nudged: set[int] = set()
        while (found := self._from(rank, way)) is None:
            job.check()
            if self.is_off(False):
                return None
            now = job.clock.monotonic()
            if now > limit + BRIEFLY and not has_overslept:
                limit = now + BRIEFLY  # This rank was stopped, and perhaps the whole job with it.
                has_overslept = True
            elif now >= limit and not self.is_off(True):
                cause = f"waited {duration(scope.plan.timeout)} for {name_ranks([rank])}"
                expire(job, scope, f"{cause} ({self.doing})", [rank], need=need)
                limit = math.inf
            elif now >= look:
                look = self._look(rank, way, nudged)
            else:
                job.links.wait(min(look, limit) - now)
        return found

    def _look(self, rank: int, way: str, nudged: set[int]) -> float:
        """Nudge the children, and stop this rank's other loops in which the members have gone on.

        The user has left such a loop, but holds its iterator. This returns when to look again.
        """
        job = self.job
        scope = self.scope
        children = scope.tree(job.rank).children if self.stop else ()
        for child in children:
            if self._from(child, _UP) is None and child not in nudged:
                self._send(child, _NUDGE)
                nudged.add(child)
        others = [loop for loop in scope.loops if loop.stop_key != self.stop]
        for loop in others:
            if loop.others_have_gone_on(
                lambda: self._from(rank, way) is not None or self.is_off(True)
            ):
                loop.stop("left the loop")
        return job.clock.monotonic() + timing.tree_nudge if others else math.inf
