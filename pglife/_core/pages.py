"""A large job's ranks in pages, so that no rank reads or writes a key for each of the others."""

RANKS = 512  # on a page


def of(size: int) -> list[range]:
    """None for a job that fits on one."""
    starts = range(0, size, RANKS) if size > RANKS else ()
    return [range(start, min(start + RANKS, size)) for start in starts]


def first(rank: int) -> int:
    """That of its page."""
    return rank - rank % RANKS


def led_by(rank: int, size: int) -> range | None:
    """The page for which this rank speaks."""
    is_first = size > RANKS and rank == first(rank)
    return range(rank, min(rank + RANKS, size)) if is_first else None


def is_most(count: int, size: int) -> bool:
    """Whether it is cheaper to address the whole job than so many of its ranks."""
    return count > RANKS and count <= size <= 4 * count
