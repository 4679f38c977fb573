"""Helpers for messages: text that is safe to print, JSON, sets of ranks, tables and durations.

Text that comes from a user or from another process passes through here before it is printed.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import attrs

# This matches the C0 and C1 controls except tab and newline, the bidirectional overrides, the line
# separators, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MOST_RUNS = 8  # `name_ranks` lists no more runs of ranks than this.
_SHORTEST_STRIDE = 9  # `pack_ranks` writes no fewer ranks than this as a run with a stride.

# These match the credentials in a URL: a user with a password, a token in place of a user, and the
# query. Azure's drivers have a container's name before the @.
_CREDENTIALS = re.compile(
    r"(?:(?<=://)|(?<=:/)(?!/))[^/@:\s]{0,200}:\S{0,2000}(?=@)"
    r"|(?<=://)(?<!abfs://)(?<!abfss://)(?<!az://)[^/@:\s]{1,2000}(?=@)"
    r"|(?<=\?)[\w%.-]{1,200}=\S*"
)

T = TypeVar("T")


def printable(text: str, limit: int = 16_000) -> str:
    """Escape control characters, and cut the middle out of text longer than ``limit``."""
    if len(text) > limit + 30:  # In a shorter text, the note would add more than the cut saves.
        half = limit // 2
        text = f"{text[:half]} [... {len(text) - 2 * half:,} characters cut ...] {text[-half:]}"
    return _UNSAFE.sub(lambda match: ascii(match.group())[1:-1], text)


def one_line(text: str, limit: int = 200) -> str:
    """Return ``printable`` text whose newlines and tabs are escaped too."""
    return printable(text, limit).replace("\n", "\\n").replace("\t", "\\t")


def shown(value: object) -> str:
    """Return a user's value or name, quoted for a message."""
    return one_line(repr(value))


def without_credentials(url: str) -> str:
    """Return a URL with stars in place of its credentials. Other text stays as it is."""
    return _CREDENTIALS.sub("***", url) if ":/" in url else url


def secrets_in(url: str) -> list[str]:
    """Return the texts that ``without_credentials`` hides, and their parts, the longest first."""
    found = set(_CREDENTIALS.findall(url)) if ":/" in url else set()
    passwords = {each.partition(":")[2] for each in found}
    values = {pair.partition("=")[2] for each in found for pair in each.split("&")}
    parts = {part for each in passwords for part in each.split("/")}
    found |= {each for each in passwords | values | parts if len(each) >= 4}
    return sorted(found, key=len, reverse=True)


def to_json(value: object) -> bytes:
    """Return a value as compact JSON. It may be or hold instances of attrs classes."""
    return json.dumps(value, default=attrs.asdict, separators=(",", ":")).encode()


def as_strings(values: Iterable[str]) -> tuple[str, ...]:
    """Return the strings as a tuple. This is a converter for attrs whose types mypy can read."""
    return tuple(values)


def from_json(data: bytes | str, build: Callable[[Any], T], what: str) -> T:
    """Parse a message between ranks, and return what ``build`` makes of it.

    Whatever is wrong with the message becomes one ``ValueError``, which says that it is not
    ``what``.
    """
    try:
        return build(json.loads(data))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{shown(data[:60])} is not {what} ({one_line(str(error), 80)}). Another program may "
            "be writing to the job's store: give the job a port of its own."
        ) from None


def pack_ranks(ranks: Iterable[int]) -> str:
    """Write ranks in the order given, with ``[0, 1, 2, 5]`` as ``0-2,5``.

    A long run with another stride is written as ``0-800/8``.
    """
    if isinstance(ranks, range) and ranks.step == 1 and len(ranks) > 1:
        return f"{ranks[0]}-{ranks[-1]}"
    listed = list(ranks)
    runs = []
    start = 0
    while start < len(listed):
        end = start + 1
        step = listed[end] - listed[start] if end < len(listed) else 0
        while end < len(listed) and step and listed[end] - listed[end - 1] == step:
            end += 1
        if step == 1:
            runs.append(f"{listed[start]}-{listed[end - 1]}")
        elif end - start >= _SHORTEST_STRIDE:
            runs.append(f"{listed[start]}-{listed[end - 1]}/{step}")
        else:
            runs.append(f"{listed[start]}")
            end = start + 1
        start = end
    return ",".join(runs)


def unpack_ranks(text: str) -> list[int]:
    """Return the ranks that ``pack_ranks`` has written. Other text raises a ``ValueError``."""
    found: list[int] = []
    for run in filter(None, text.split(",")):
        numbers = re.fullmatch(r"(\d{1,7})(?:-(\d{1,7})(?:/(-?[1-9]\d*))?)?", run)
        if not numbers:
            raise ValueError(f"{shown(run)} is no run of ranks")
        first = int(numbers[1])
        last = int(numbers[2] or first)
        step = int(numbers[3] or 1)
        found += range(first, last + 1 if step > 0 else last - 1, step)
    return found


def name_ranks(ranks: Iterable[int]) -> str:
    """Return ``rank 2`` or ``ranks 0-2, 5``, for a message. A long list ends with its count."""
    ordered = sorted(set(ranks))
    # Consecutive ranks all differ from their positions by the same amount.
    rows = itertools.groupby(enumerate(ordered), lambda each: each[1] - each[0])
    runs = [
        pack_ranks(rank for _, rank in run) for _, run in itertools.islice(rows, _MOST_RUNS + 1)
    ]
    if len(runs) > _MOST_RUNS:
        runs[_MOST_RUNS:] = [f"... ({len(ordered)} in all)"]
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {', '.join(runs)}"


def table(rows: Sequence[Sequence[str]], indent: str = "  ") -> str:
    """Return the rows as lines whose columns are aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(indent + line for line in lines)


def duration(seconds: float) -> str:
    """Return a number of seconds in round figures and a fitting unit, such as ``5 min``."""
    if 0 < seconds < 0.01:
        return f"{seconds:.1g} s"
    if seconds < 120:
        return f"{round(seconds, 2 if seconds < 10 else None):g} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
