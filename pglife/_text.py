"""Text that is safe to print, and sets of ranks in few characters."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import attrs

# C0 and C1 controls but tab and newline, bidirectional overrides, line separators, lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MOST_RUNS = 8

T = TypeVar("T")


def printable(text: str, limit: int = 16_000) -> str:
    """Escape control characters, and cut the middle out of text longer than ``limit``."""
    if len(text) > limit + 30:  # or the note of the cut would make it longer
        half = limit // 2
        text = f"{text[:half]} [... {len(text) - 2 * half:,} characters cut ...] {text[-half:]}"
    return _UNSAFE.sub(lambda match: ascii(match.group())[1:-1], text)


def one_line(text: str, limit: int = 200) -> str:
    return printable(text, limit).replace("\n", "\\n").replace("\t", "\\t")


def shown(value: object) -> str:
    """A user's value or name, quoted for a message."""
    return one_line(repr(value))


def to_json(value: object) -> bytes:
    return json.dumps(value, default=attrs.asdict, separators=(",", ":")).encode()


def as_strings(values: Iterable[str]) -> tuple[str, ...]:
    return tuple(values)


def from_json(data: bytes | str, build: Callable[[Any], T], what: str) -> T:
    """For a message between ranks. Whatever is wrong with it is one clear error."""
    try:
        return build(json.loads(data))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{shown(data[:60])} is not {what} ({one_line(str(error), 80)}). Another program may "
            "be writing to the job's store: give the job a port of its own."
        ) from None


def pack_ranks(ranks: Iterable[int]) -> str:
    """``[0, 1, 2, 5]`` as ``0-2,5``, in the order given. A long stride is ``0-800/8``."""
    if isinstance(ranks, range) and ranks.step == 1 and len(ranks) > 1:
        return f"{ranks[0]}-{ranks[-1]}"
    listed, runs, start = list(ranks), [], 0
    while start < len(listed):
        end, step = start + 1, listed[min(start + 1, len(listed) - 1)] - listed[start]
        while end < len(listed) and step and listed[end] - listed[end - 1] == step:
            end += 1
        if step != 1 and end - start <= _MOST_RUNS:
            end = start + 1
        stride = f"/{step}" * (step != 1)
        runs.append(f"{listed[start]}" + f"-{listed[end - 1]}{stride}" * (end - start > 1))
        start = end
    return ",".join(runs)


def unpack_ranks(text: str) -> list[int]:
    found: list[int] = []
    for run in filter(None, text.split(",")):
        if not (numbers := re.fullmatch(r"(\d{1,7})(?:-(\d{1,7})(?:/(-?[1-9]\d*))?)?", run)):
            raise ValueError(f"{shown(run)} is no run of ranks")
        step = int(numbers[3] or 1)
        found += range(int(numbers[1]), int(numbers[2] or numbers[1]) + step // abs(step), step)
    return found


def name_ranks(ranks: Iterable[int]) -> str:
    """``rank 2`` or ``ranks 0-2, 5``; a long list ends with its count."""
    ordered = sorted(set(ranks))
    rows = itertools.groupby(enumerate(ordered), lambda each: each[1] - each[0])
    runs = [
        pack_ranks(rank for _, rank in run) for _, run in itertools.islice(rows, _MOST_RUNS + 1)
    ]
    if len(runs) > _MOST_RUNS:
        runs[_MOST_RUNS:] = [f"... ({len(ordered)} in all)"]
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {', '.join(runs)}"


def table(rows: Sequence[Sequence[str]], indent: str = "  ") -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(indent + line for line in lines)


def duration(seconds: float) -> str:
    if 0 < seconds < 0.01:
        return f"{seconds:.1g} s"
    if seconds < 120:
        return f"{round(seconds, 2 if seconds < 10 else None):g} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
