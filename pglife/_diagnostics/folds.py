"""Many ranks' answers as a few, each of which speaks for the ranks that are alike. Pure."""

import collections
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from pglife._diagnostics.rank_snapshot import FOR_GOOD, Head
from pglife._text import from_json, pack_ranks, to_json, unpack_ranks


def encode(heads: Mapping[int, Head], host_of: Callable[[int], int]) -> bytes:
    alike: dict[Hashable, list[int]] = collections.defaultdict(list)
    for rank, head in sorted(heads.items()):
        pace = head.pace and (head.pace.space, head.pace.is_telling)
        alike[head.body, head.mark, head.is_idle, head.answers == FOR_GOOD, pace].append(rank)
    return to_json(
        {
            pack_ranks(sorted(some)): _for_all([heads[rank] for rank in some], heads)
            for ranks in alike.values()
            for some in _by_pace(ranks, heads, host_of)
        }
    )


def decode(data: bytes) -> dict[int, Head]:
    def build(fields: dict[str, Any]) -> dict[int, Head]:
        found = ((unpack_ranks(ranks), Head.of(each)) for ranks, each in fields.items())
        return {rank: head for ranks, head in found for rank in ranks}

    return from_json(data, build, "the answers of a page of ranks")


def _by_pace(
    ranks: list[int], heads: Mapping[int, Head], host_of: Callable[[int], int]
) -> Iterator[list[int]]:
    """Those that ``find_slow`` could name stay apart. The rest follow the least patient of them."""
    paces = {rank: pace for rank in ranks if (pace := heads[rank].pace) and pace.is_telling}
    order = sorted(paces, key=lambda rank: paces[rank].share)
    apart = next((n for n, r in enumerate(order) if host_of(r) != host_of(order[0])), len(order))
    yield from ([rank] for rank in order[:apart])
    if rest := order[apart:] if paces else ranks:
        yield rest


def _for_all(some: Sequence[Head], heads: Mapping[int, Head]) -> Head:
    states = {rank: state for each in some for rank, state in each.neighbours.items()}
    return attrs.evolve(
        some[0],
        answers=tuple(map(min, zip(*(each.answers for each in some), strict=True))),
        still=max(each.still for each in some),
        neighbours={rank: state for rank, state in states.items() if int(rank) not in heads},
    )
