"""Records which ranks share a host, in a few numbers for a job of any size."""

import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import attrs


def _as_runs(runs: Iterable[Any]) -> tuple[tuple[int, int, int], ...]:
    return tuple((int(first), int(hosts), int(each)) for first, hosts, each in runs)


@attrs.frozen
class Hosts:
    """The host of each rank, as runs of ranks. A launcher's layout takes one run, or a few.

    Hosts are numbered from 0 in the order in which they first appear.
    """

    # Each run has its first host, the number of consecutive hosts, and the ranks on each of them.
    runs: tuple[tuple[int, int, int], ...] = attrs.field(converter=_as_runs)

    @staticmethod
    def of(labels: Iterable[Hashable]) -> "Hosts":
        """Encode one label for each rank. Ranks with equal labels share a host."""
        numbers: dict[Hashable, int] = {}
        runs: list[list[int]] = []
        for label, alike in itertools.groupby(labels):
            host = numbers.setdefault(label, len(numbers))
            count = len(list(alike))
            if runs and (runs[-1][0] + runs[-1][1], runs[-1][2]) == (host, count):
                runs[-1][1] += 1
            else:
                runs.append([host, 1, count])
        return Hosts(runs)

    @property
    def count(self) -> int:
        return max(first + hosts for first, hosts, _ in self.runs)

    def __iter__(self) -> Iterator[int]:
        """Yield the host of each rank."""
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
        """Return the ranks on this rank's host, including itself."""
        host = self.host_of(rank)
        found: list[int] = []
        start = 0
        for first, hosts, each in self.runs:
            if first <= host < first + hosts:
                lowest = start + (host - first) * each
                found += range(lowest, lowest + each)
            start += hosts * each
        return found
