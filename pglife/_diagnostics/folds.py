"""Folds the answers of a page of ranks into a few, each of which speaks for ranks that are alike.

The rank that leads a page does this, so that a survey of a large job reads little.
"""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from pglife._diagnostics.rank_snapshot import FOR_GOOD, Head
from pglife._text import from_json, pack_ranks, to_json, unpack_ranks


def encode(heads: Mapping[int, Head], host_of: Callable[[int], int]) -> bytes:
    """Return the ranks' answers in folded form. ``host_of`` gives the host of a rank."""
    alike: dict[Hashable, list[int]] = collections.defaultdict(list)
    for rank, head in sorted(heads.items()):
        pace = head.pace and (head.pace.space, head.pace.is_telling)
        is_farewell = head.answers == FOR_GOOD
        alike[head.body, head.mark, head.is_idle, is_farewell, pace].append(rank)
    return to_json(
        {
            pack_ranks(sorted(some)): _one_for_all([heads[rank] for rank in some], heads)
            for ranks in alike.values()
            for some in _by_pace(ranks, heads, host_of)
        }
    )


def decode(data: bytes) -> dict[int, Head]:
    """Return an answer for each rank of a fold. Ranks that were folded together share one."""

    def build(fields: dict[str, Any]) -> dict[int, Head]:
        found = ((unpack_ranks(ranks), Head.of(each)) for ranks, each in fields.items())
        return {rank: head for ranks, head in found for rank in ranks}

    return from_json(data, build, "the answers of a page of ranks")


def _by_pace(
    ranks: list[int], heads: Mapping[int, Head], host_of: Callable[[int], int]
) -> Iterator[list[int]]:
    """Split ranks that are otherwise alike, so that those which could be slow stay apart.

    ``find_slow`` could name those that wait least, up to the first of another host. The rest are
    yielded together, led by the one of them that waits least.
    """
    paces = {rank: pace for rank in ranks if (pace := heads[rank].pace) and pace.is_telling}
    if not paces:
        yield ranks
        return
    order = sorted(paces, key=lambda rank: paces[rank].share)
    first_host = host_of(order[0])
    apart = list(itertools.takewhile(lambda rank: host_of(rank) == first_host, order))
    for rank in apart:
        yield [rank]
    if rest := order[len(apart) :]:
        yield rest


def _one_for_all(some: Sequence[Head], heads: Mapping[int, Head]) -> Head:
    """Return one answer for ``some``, with the states of only the neighbours that gave none."""
    states = {rank: state for each in some for rank, state in each.neighbours.items()}
    return attrs.evolve(
        some[0],
        answers=tuple(map(min, zip(*(each.answers for each in some), strict=True))),
        still=max(each.still for each in some),
        neighbours={rank: state for rank, state in states.items() if int(rank) not in heads},
    )
