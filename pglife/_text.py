"""Text that is safe to print, and sets of ranks in few characters."""

import json
import re
from collections.abc import Iterable, Sequence

import attrs

# C0 and C1 controls but tab and newline, bidirectional overrides, line separators, lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MOST_RUNS = 8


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


def pack_ranks(ranks: Iterable[int]) -> str:
    """``[0, 1, 2, 5]`` as ``0-2,5``, in the order given."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in runs)


def unpack_ranks(text: str) -> list[int]:
    runs = (run.split("-") for run in text.split(",") if run)
    return [rank for run in runs for rank in range(int(run[0]), int(run[-1]) + 1)]


def name_ranks(ranks: Iterable[int]) -> str:
    """``rank 2`` or ``ranks 0-2, 5``; a long list ends with its count."""
    ordered = sorted(set(ranks))
    runs = pack_ranks(ordered).split(",")
    if len(runs) > _MOST_RUNS:
        runs[_MOST_RUNS:] = [f"... ({len(ordered)} in all)"]
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {', '.join(runs)}"


def table(rows: Sequence[Sequence[str]], indent: str = "  ") -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(indent + line for line in lines)


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{round(seconds, 2 if seconds < 10 else None):g} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
