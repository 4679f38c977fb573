"""Finds the rank that slows a job down, from how long each rank waits.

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

_TOO_MUCH = 0.2  # A delay is reported only above this share of the job's time.
_FEWEST_STEPS = 8
_CHANCE = 3.3  # It must also exceed this many standard errors.


@attrs.frozen(kw_only=True)
class Pace:
    """One member's samples of one stage."""

    space: str  # the stage's key space, so that only samples of one stage are compared
    seconds: float  # the time that was sampled
    waited: float  # without its longest wait, which may have been for work that is done once
    steps: int  # the samples at which it had moved, which are therefore independent
    lines: Mapping[str, float] = attrs.field(factory=dict)  # its seconds outside waits, by line

    @property
    def share(self) -> float:
        """Return the share of its time that the rank has waited."""
        return self.waited / self.seconds

    @property
    def is_telling(self) -> bool:
        """Return whether there are enough samples to draw a conclusion from."""
        return self.steps >= _FEWEST_STEPS and self.seconds >= timing.shortest_pace_window

    @property
    def variance(self) -> float:
        """Return the variance of ``share``, as that of a proportion with Laplace's correction."""
        share = (self.share * self.steps + 1) / (self.steps + 2)
        return share * (1 - share) / max(self.steps, 1)


@attrs.frozen
class Slow:
    """The ranks that keep the others waiting. As a string, it is the warning."""

    ranks: tuple[int, ...]
    host: str
    cost: float  # the share of the job's time that they cost
    line: str  # where they spend that time, if that is known

    def __str__(self) -> str:
        are_several = len(self.ranks) > 1
        keeps = "keep" if are_several else "keeps"
        spends = "They spend" if are_several else "It spends"
        where = f" {spends} that at {one_line(self.line)}" if self.line else ""
        return (
            f"{name_ranks(self.ranks)} ({one_line(self.host)}) {keeps} the others waiting for "
            f"{self.cost:.0%} of the time.{where}"
        )


def find_slow(paces: Mapping[int, Pace], hosts: Mapping[int, str]) -> Slow | None:
    """Find one slow rank, or in a job of several hosts, some slow ranks of one host.

    ``hosts`` has the host of every member.
    """
    if len(paces) < max(2, len(hosts)) or not all(each.is_telling for each in paces.values()):
        return None
    order = sorted(paces, key=lambda rank: paces[rank].share)
    has_several_hosts = len(set(hosts.values())) > 1
    most_slow_ranks = len(order) - 1 if has_several_hosts else 1
    for count in range(1, most_slow_ranks + 1):
        if hosts[order[count - 1]] != hosts[order[0]]:
            break
        slow = paces[order[count - 1]]
        next_one = paces[order[count]]
        cost = next_one.share - slow.share
        if cost > max(_TOO_MUCH, _CHANCE * math.sqrt(slow.variance + next_one.variance)):
            line = _line(paces[order[0]], [paces[rank] for rank in order[count:]])
            return Slow(tuple(sorted(order[:count])), hosts[order[0]], cost, line)
    return None


def _line(slow: Pace, others: list[Pace]) -> str:
    """Return the source line at which the slow rank spends the most extra time over the others."""

    def excess(line: str) -> float:
        usual = statistics.fmean(each.lines.get(line, 0) / each.seconds for each in others)
        return slow.lines[line] / slow.seconds - usual

    return max(slow.lines, key=excess, default="")


def shares(paces: Mapping[int, Pace]) -> str:
    """Say how long the ranks wait, in steps of 5%, as in ``rank 2 0%; ranks 0-1 95%``."""
    alike = collections.defaultdict(list)
    for rank, each in paces.items():
        alike[round(each.share * 20) * 5].append(rank)
    return "; ".join(f"{name_ranks(ranks)} {share}%" for share, ranks in sorted(alike.items()))
