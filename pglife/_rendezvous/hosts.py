"""Which ranks share a host, in a few numbers for a job of any size. Pure."""

import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import attrs


def _as_runs(runs: Iterable[Any]) -> tuple[tuple[int, int, int], ...]:
    return tuple((int(first), int(hosts), int(each)) for first, hosts, each in runs)


@attrs.frozen
class Hosts:
    """Hosts count from 0 as they first appear. A launcher's layout takes one run, or a few."""

    # Ranks in a row: the first host, the number of hosts from it on, and the ranks on each.
    runs: tuple[tuple[int, int, int], ...] = attrs.field(converter=_as_runs)

    @staticmethod
    def of(labels: Iterable[Hashable]) -> "Hosts":
        numbers: dict[Hashable, int] = {}
        runs: list[list[int]] = []
        for label, alike in itertools.groupby(labels):
            host, count = numbers.setdefault(label, len(numbers)), len(list(alike))
            if runs and (runs[-1][0] + runs[-1][1], runs[-1][2]) == (host, count):
                runs[-1][1] += 1
            else:
                runs.append([host, 1, count])
        return Hosts(runs)

    @property
    def count(self) -> int:
        return max(first + hosts for first, hosts, _ in self.runs)

    def __iter__(self) -> Iterator[int]:
        """The host of each rank."""
        for first, hosts, each in self.runs:
            for host in range(first, first + hosts):
                yield from itertools.repeat(host, each)

    def host_of(self, rank: int) -> int:
        for first, hosts, each in self.runs:
            if rank < hosts * each:
                return first + rank // each
            rank -= hosts * each
        raise IndexError(rank)

    def beside(self, rank: int) -> list[int]:
        """The ranks on its host, with itself."""
        host, found, start = self.host_of(rank), list[int](), 0
        for first, hosts, each in self.runs:
            if first <= host < first + hosts:
                found += range(at := start + (host - first) * each, at + each)
            start += hosts * each
        return found
