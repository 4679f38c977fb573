"""Packs the parts of tensors that a transfer's senders hold into buckets, one for each broadcast.

A box is a rectangular part of a tensor: its offsets and its sizes. This module does no I/O.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs

from pglife._torch.weights import Box

BUCKET = 2**24  # bytes
_ALONE = 2**19  # bytes from which a piece is its own broadcast, and so may need no copy
_ALIGNMENT = 16


@attrs.frozen
class Piece:
    """One box of one tensor."""

    names: tuple[str, ...]  # several if the tensors are tied
    dtype: str
    itemsize: int
    box: Box

    @property
    def size(self) -> int:
        """This is the size in bytes."""
        return math.prod(self.box[1]) * self.itemsize


@attrs.define
class Bucket:
    """The pieces that one broadcast carries from the job rank ``source``. ``size`` is in bytes."""

    source: int
    pieces: list[tuple[int, Piece]] = attrs.field(factory=list)  # each with its byte offset
    size: int = 0


def once_each(held: Mapping[int, Sequence[Piece]]) -> dict[int, list[Piece]]:
    """Return the pieces that each rank sends. Of several that hold a box, the first sends it."""
    seen: set[tuple[str, Box]] = set()
    found: dict[int, list[Piece]] = {rank: [] for rank in held}
    for rank, pieces in held.items():
        for piece in pieces:
            names = tuple(name for name in piece.names if (name, piece.box) not in seen)
            if names:
                seen.update((name, piece.box) for name in names)
                found[rank].append(attrs.evolve(piece, names=names))
    return found


def fill(held: Mapping[int, Sequence[Piece]], limit: int) -> list[Bucket]:
    """Pack each sender's pieces into buckets of at most ``limit`` bytes."""
    buckets = []
    for source, pieces in held.items():
        small = Bucket(source)
        for piece in (each for whole in pieces for each in _divide(whole, limit)):
            if piece.size >= min(_ALONE, limit):
                buckets.append(Bucket(source, [(0, piece)], piece.size))
                continue
            offset = (small.size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
            if offset + piece.size > limit:
                buckets.append(small)
                small = Bucket(source)
                offset = 0
            small.pieces.append((offset, piece))
            small.size = offset + piece.size
        if small.pieces:
            buckets.append(small)
    return buckets


def _divide(piece: Piece, limit: int) -> Iterator[Piece]:
    """Divide a piece into pieces of at most ``limit`` bytes.

    It is divided along its outermost dimensions, so the parts of a contiguous tensor are
    contiguous.
    """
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
        yield from _divide(attrs.evolve(piece, box=box), limit)


def overlap(a: Box, b: Box) -> Box | None:
    """Return the box that two boxes have in common, if any."""
    starts = tuple(map(max, a[0], b[0]))
    ends = map(min, _ends(a), _ends(b))
    sizes = tuple(end - start for start, end in zip(starts, ends, strict=True))
    return (starts, sizes) if all(size > 0 for size in sizes) else None


def _ends(box: Box) -> Iterable[int]:
    offsets, sizes = box
    return [offset + size for offset, size in zip(offsets, sizes, strict=True)]


def within(outer: Box, inner: Box) -> tuple[slice, ...]:
    """Return the index of ``inner`` in a tensor that holds ``outer``, or () if they are equal."""
    if inner == outer:
        return ()
    edges = zip(outer[0], *inner, strict=True)
    return tuple(slice(start - origin, start - origin + size) for origin, start, size in edges)
