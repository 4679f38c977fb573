"""From how long each rank waits to the one that keeps the others waiting. Pure.

What all ranks wait alike is the cost of communicating. A rank that waits less than all the others
is the one that they wait for, and the difference is what the job would gain without its delay.
"""

import collections
import math
import statistics
from collections.abc import Mapping

import attrs

from pglife._text import name_ranks, one_line
from pglife._timing import timing

_TOO_MUCH = 0.2  # of the job's time
_FEWEST_STEPS = 8
_CHANCE = 3.3  # standard errors


@attrs.frozen(kw_only=True)
class Pace:
    """One member's samples of one stage."""

    space: str
    seconds: float
    waited: float  # without its longest wait, which may have been for work that is done once
    steps: int  # samples at which it had moved, and which so are independent
    lines: Mapping[str, float] = attrs.field(factory=dict)  # its seconds outside waits

    @property
    def share(self) -> float:
        return self.waited / self.seconds

    @property
    def is_telling(self) -> bool:
        return self.steps >= _FEWEST_STEPS and self.seconds >= timing.shortest_pace_window

    @property
    def variance(self) -> float:
        share = (self.share * self.steps + 1) / (self.steps + 2)
        return share * (1 - share) / max(self.steps, 1)


@attrs.frozen
class Slow:
    ranks: tuple[int, ...]
    host: str
    cost: float
    line: str

    def __str__(self) -> str:
        keeps, spends = ("keep", "They spend") if self.ranks[1:] else ("keeps", "It spends")
        where = f" {spends} that at {one_line(self.line)}" if self.line else ""
        return (
            f"{name_ranks(self.ranks)} ({one_line(self.host)}) {keeps} the others waiting for "
            f"{self.cost:.0%} of the time.{where}"
        )


def find_slow(paces: Mapping[int, Pace], hosts: Mapping[int, str]) -> Slow | None:
    """One rank, or some of one host among several. ``hosts`` has every member's."""
    if len(paces) < max(2, len(hosts)) or not all(each.is_telling for each in paces.values()):
        return None
    order = sorted(paces, key=lambda rank: paces[rank].share)
    has_others = len(set(hosts.values())) > 1
    for count in range(1, len(order) if has_others else 2):
        if hosts[order[count - 1]] != hosts[order[0]]:
            break
        slow, next_one = paces[order[count - 1]], paces[order[count]]
        cost = next_one.share - slow.share
        if cost > max(_TOO_MUCH, _CHANCE * math.sqrt(slow.variance + next_one.variance)):
            line = _line(paces[order[0]], [paces[rank] for rank in order[count:]])
            return Slow(tuple(sorted(order[:count])), hosts[order[0]], cost, line)
    return None


def _line(slow: Pace, others: list[Pace]) -> str:
    """Where it spends most beyond what the others do."""

    def excess(line: str) -> float:
        usual = statistics.fmean(each.lines.get(line, 0) / each.seconds for each in others)
        return slow.lines[line] / slow.seconds - usual

    return max(slow.lines, key=excess, default="")


def shares(paces: Mapping[int, Pace]) -> str:
    """Such as ``rank 2 0%; ranks 0-1 95%``, in steps of 5%."""
    alike = collections.defaultdict(list)
    for rank, each in paces.items():
        alike[round(each.share * 20) * 5].append(rank)
    return "; ".join(f"{name_ranks(ranks)} {share}%" for share, ranks in sorted(alike.items()))
