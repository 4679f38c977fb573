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

_UP, _DOWN, _NUDGE = "up", "down", "nudge"


@attrs.frozen(kw_only=True)
class Step:
    """The nth meeting of a series."""

    job: Job
    scope: Scope
    series: str
    number: int
    activity: Activity
    doing: str
    stop: str = ""  # the key at which a member can call it off
    # Whether one has. Given True, it asks the store.
    is_off: Callable[[bool], bool] = lambda asks: False

    def meet(self, votes: Collection[str]) -> Votes | None:
        """Gives the votes of all the members, or None if it was called off."""
        job, scope, found = self.job, self.scope, frozenset(votes)
        parent, children, ranks = scope.tree(job.rank)
        need = Need(owner=scope.plan.space, counter=self.series, number=self.number, ranks=ranks)
        began = job.clock.monotonic()
        with job.waiting(self.doing, activity=self.activity, key=self.stop, need=need):
            for child in children:
                if (theirs := self._await(child, _UP, need, began)) is None:
                    return None
                found |= theirs
            if parent is not None:
                self._send(parent, _UP, found)
                if (result := self._await(parent, _DOWN, need, began)) is None:
                    return None
                found = result
            for child in children:
                self._send(child, _DOWN, found)
        return found

    def has_begun_elsewhere(self) -> bool:
        """If any member waits in it, then one beside it that has not come sees that here."""
        parent, children, _ = self.scope.tree(self.job.rank)
        self.job.links.wait(0)
        hints = [(child, _UP) for child in children] + [(parent, _NUDGE)]
        return any(rank is not None and self._from(rank, way) is not None for rank, way in hints)

    def _topic(self, way: str) -> str:
        """A sender has one message at most on each that still matters."""
        return f"{way} {self.doing} {self.scope.key.count('/')}"

    def _name(self) -> str:
        return keys.step(self.scope.plan.space, self.series, self.number)

    def _send(self, rank: int, way: str, votes: Collection[str] = ()) -> None:
        """One that cannot be reached has gone, which is found out in another way."""
        job, message = self.job, " ".join([self._name(), *votes])
        job.links.send(rank, self._topic(way), message, lambda: job.failure)

    def _from(self, rank: int, way: str) -> Votes | None:
        name, *votes = self.job.links.latest(rank, self._topic(way)).split(" ")
        return frozenset(votes) if name == self._name() else None

    def _await(self, rank: int, way: str, need: Need, began: float) -> Votes | None:
        job, scope, clock = self.job, self.scope, self.job.clock
        limit, look, was_stopped = began + scope.plan.timeout, began + timing.tree_nudge, False
        nudged: set[int] = set()
        while (found := self._from(rank, way)) is None:
            job.check()
            if self.is_off(False):
                return None
            if (now := clock.monotonic()) > limit + BRIEFLY and not was_stopped:
                limit, was_stopped = now + BRIEFLY, True  # perhaps the whole job has overslept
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
        """A loop whose iterator was kept has been left, if others go on in it. Gives the next."""
        job, scope = self.job, self.scope
        for child in scope.tree(job.rank)[1] if self.stop else ():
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
