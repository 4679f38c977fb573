"""From the boxes that a transfer's senders hold to the broadcasts that carry them. Pure."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs

from pglife._torch.weights import Box

BUCKET = 2**24  # bytes
_ALONE = 2**19  # bytes from which a piece is its own broadcast, and so may need no copy
_ALIGNMENT = 16


@attrs.frozen
class Piece:
    names: tuple[str, ...]  # several if they are tied
    dtype: str
    itemsize: int
    box: Box

    @property
    def size(self) -> int:
        return math.prod(self.box[1]) * self.itemsize


@attrs.define
class Bucket:
    source: int
    pieces: list[tuple[int, Piece]] = attrs.field(factory=list)  # each after its offset
    size: int = 0


def once_each(held: Mapping[int, Sequence[Piece]]) -> dict[int, list[Piece]]:
    """Where several ranks hold the same box, the first of them sends it."""
    seen: set[tuple[str, Box]] = set()
    found: dict[int, list[Piece]] = {rank: [] for rank in held}
    for rank, pieces in held.items():
        for piece in pieces:
            if names := tuple(name for name in piece.names if (name, piece.box) not in seen):
                seen.update((name, piece.box) for name in names)
                found[rank].append(attrs.evolve(piece, names=names))
    return found


def fill(held: Mapping[int, Sequence[Piece]], limit: int) -> list[Bucket]:
    buckets = []
    for source, pieces in held.items():
        small = Bucket(source)
        for piece in (each for whole in pieces for each in _cut(whole, limit)):
            if piece.size >= min(_ALONE, limit):
                buckets.append(Bucket(source, [(0, piece)], piece.size))
                continue
            if (offset := -(-small.size // _ALIGNMENT) * _ALIGNMENT) + piece.size > limit:
                buckets.append(small)
                small, offset = Bucket(source), 0
            small.pieces.append((offset, piece))
            small.size = offset + piece.size
        buckets += [small] * bool(small.pieces)
    return buckets


def _cut(piece: Piece, limit: int) -> Iterator[Piece]:
    """Along its outermost dimensions, so that the cuts of a contiguous tensor are contiguous."""
    offsets, sizes = piece.box
    dim = next((dim for dim, size in enumerate(sizes) if size > 1), None)
    if piece.size <= limit or dim is None:
        yield piece
        return
    rows = max(1, limit // (piece.size // sizes[dim]))
    for start in range(0, sizes[dim], rows):
        box = (
            (*offsets[:dim], offsets[dim] + start, *offsets[dim + 1 :]),
            (*sizes[:dim], min(rows, sizes[dim] - start), *sizes[dim + 1 :]),
        )
        yield from _cut(attrs.evolve(piece, box=box), limit)


def overlap(a: Box, b: Box) -> Box | None:
    starts = tuple(map(max, a[0], b[0]))
    ends = map(min, _ends(a), _ends(b))
    sizes = tuple(end - start for start, end in zip(starts, ends, strict=True))
    return (starts, sizes) if all(size > 0 for size in sizes) else None


def _ends(box: Box) -> Iterable[int]:
    return map(sum, zip(*box, strict=True))


def within(outer: Box, inner: Box) -> tuple[slice, ...]:
    """The index of ``inner`` in a tensor that holds ``outer``. Empty if they are the same."""
    edges = zip(outer[0], *inner, strict=True) if inner != outer else ()
    return tuple(slice(start - origin, start - origin + size) for origin, start, size in edges)
