"""A large job's ranks are cut into pages, so that no rank reads or writes a key for each other
rank.

The first rank of a page reads that page's keys, and writes one summary of them.
"""

RANKS = 512  # the number of ranks on a page


def of(size: int) -> list[range]:
    """Return the pages of a job of this size. A job that fits on one page has none."""
    starts = range(0, size, RANKS) if size > RANKS else ()
    return [range(start, min(start + RANKS, size)) for start in starts]


def first(rank: int) -> int:
    """Return the first rank of this rank's page."""
    return rank - rank % RANKS


def led_by(rank: int, size: int) -> range | None:
    """Return the page that this rank is the first of, or None if it leads none."""
    is_first = size > RANKS and rank == first(rank)
    return range(rank, min(rank + RANKS, size)) if is_first else None


def is_most(count: int, size: int) -> bool:
    """Return whether it is cheaper to address the whole job than ``count`` of its ranks."""
    return count > RANKS and count <= size <= 4 * count
