"""Votes are the words that ranks bring to a barrier or a step, and that all then read in its
result.

That is how ranks agree to save or to stop. It costs nothing while no rank has a vote.
"""

from collections.abc import Collection

Votes = frozenset[str]

SAVE = "save"  # A periodic save is due.
WAIT = "wait"  # A save or a stop has to wait for a later step.
NO_SAVE = "no-save"  # A member has left out work, so no record may hold what comes after that.
END = "end"  # A member of a `keep` loop has run out of items.
CUT_SHORT = "cut-short"  # A body did not complete, so the stage has not finished.
ANY = "any"  # Some member has votes, or a flag that is true.
_STOP = "stop-"
_SHORT = "short-"


def split(result: bytes) -> tuple[bytes, Votes]:
    """Return a barrier's own result, and the votes that came with it."""
    first, _, votes = result.partition(b"\n")
    return first, frozenset(votes.decode().split())


def stop(signal: int) -> list[str]:
    """Return the vote to stop for this signal, or no vote for 0."""
    return [f"{_STOP}{signal}"] if signal else []


def signal_in(votes: Collection[str]) -> int:
    """Return the signal for which these votes ask to stop, or 0."""
    numbers = (int(vote.removeprefix(_STOP)) for vote in votes if vote.startswith(_STOP))
    return min(numbers, default=0)


def shortage(rank: int, what: str) -> list[str]:
    """Return the vote that a rank has too few descriptors or threads for a group, if it has."""
    return [f"{_SHORT}{what}-{rank}"] if what else []


def shortages_in(votes: Collection[str]) -> dict[int, str]:
    """Return what each rank has voted that it has too few of."""
    found = (vote.split("-") for vote in votes if vote.startswith(_SHORT))
    return {int(rank): what for _, what, rank in found}
