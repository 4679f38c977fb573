"""The words that ranks bring to a barrier, and that all then read in its result."""

from collections.abc import Collection

News = frozenset[str]

SAVE = "save"  # a periodic save is due
WAIT = "wait"  # but not at this step
END = "end"  # a member of a loop that keeps has run out
CUT_SHORT = "cut-short"  # a body did not complete, so the stage has not finished
_STOP = "stop-"


def split(result: bytes) -> tuple[bytes, News]:
    first, _, words = result.partition(b"\n")
    return first, frozenset(words.decode().split())


def stop(signal: int) -> list[str]:
    return [f"{_STOP}{signal}"] if signal else []


def signal_in(news: Collection[str]) -> int:
    """That of the stop which the news asks for, or 0."""
    numbers = (int(word.removeprefix(_STOP)) for word in news if word.startswith(_STOP))
    return min(numbers, default=0)
