"""The votes that ranks bring to a barrier, and that all then read in its result."""

from collections.abc import Collection

Votes = frozenset[str]

SAVE = "save"  # a periodic save is due
WAIT = "wait"  # but not at this step
END = "end"  # a member of a loop that keeps has run out
CUT_SHORT = "cut-short"  # a body did not complete, so the stage has not finished
ANY = "any"  # some member has votes, or a flag that is true
_STOP, _SHORT = "stop-", "short-"


def split(result: bytes) -> tuple[bytes, Votes]:
    first, _, votes = result.partition(b"\n")
    return first, frozenset(votes.decode().split())


def stop(signal: int) -> list[str]:
    return [f"{_STOP}{signal}"] if signal else []


def signal_in(votes: Collection[str]) -> int:
    """That of the stop which the votes asks for, or 0."""
    numbers = (int(word.removeprefix(_STOP)) for word in votes if word.startswith(_STOP))
    return min(numbers, default=0)


def shortage(rank: int, what: str) -> list[str]:
    """The rank has too few descriptors or threads for another group."""
    return [f"{_SHORT}{what}-{rank}"] if what else []


def shortages_in(votes: Collection[str]) -> dict[int, str]:
    found = (word.split("-") for word in votes if word.startswith(_SHORT))
    return {int(rank): what for _, what, rank in found}
