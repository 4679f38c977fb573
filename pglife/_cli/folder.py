"""``pglife status FOLDER``: the records of a run, whether or not a job is running."""

import time
from pathlib import Path
from typing import Any

from pglife._cli.style import paint
from pglife._errors import ResumeError
from pglife._resume import records
from pglife._text import duration, one_line, table

_STATES = {records.FINISHED: "finished", records.ENDED: "loop ended", records.PROGRESS: "at step"}


def as_data(folder: Path) -> dict[str, Any]:
    return {"folder": str(folder), "records": [row for row, _ in _found(folder)]}


def as_text(folder: Path) -> str:
    found = _found(folder)
    title = f"{one_line(str(folder), 1000)}: {len(found) or 'no'} record{'s' * (len(found) != 1)}"
    return "\n".join([paint(title, "bold"), *_lines(folder, found)])


def rows_of(folder: Path, paths: list[Path]) -> str:
    return "\n".join(_lines(folder, list(filter(None, map(_describe, paths)))))


def _lines(folder: Path, found: list[tuple[dict[str, Any], str]]) -> list[str]:
    rows = [
        (
            one_line(" / ".join(row["stage"]), 60),
            state,
            f"{row['ranks']} rank{'s' * (row['ranks'] > 1)}",
            f"{duration(row['seconds'])} ago",
            _size(row["bytes"]),
            one_line(str(Path(row["path"]).relative_to(folder))),
        )
        for row, state in found
        if "stage" in row
    ]
    problems = [paint(f"  {row['problem']}", "yellow") for row, _ in found if row["problem"]]
    return [*([table(rows)] if rows else []), *problems]


def _found(folder: Path) -> list[tuple[dict[str, Any], str]]:
    try:
        found = filter(None, map(_describe, records.all_in(folder)))
        return sorted(found, key=lambda each: -each[0].get("seconds", 0))
    except OSError as error:
        raise records.unusable(folder, error) from None


def _describe(path: Path) -> tuple[dict[str, Any], str] | None:
    """It checks the files' sizes, and leaves their content to the job."""
    row: dict[str, Any] = {"path": str(path), "problem": None}
    state = ""
    try:
        record = records.read(path)
        row |= {
            "stage": record.key.stage,
            "state": record.state,
            "step": record.step,
            "ranks": record.size,
            "seconds": max(0, time.time() - record.written),
            "bytes": sum(size for size, _ in record.files.values()),
        }
        state = _STATES[record.state] + f" {records.step_of(record)}" * (
            record.state == records.PROGRESS
        )
        records.require_sizes(path, record)
    except ResumeError as error:
        if (newer := records.newest(path.parent)) != path:  # a live job has replaced it
            return _describe(newer) if newer else None
        row["problem"] = str(error)
    return row, state


def _size(count: float) -> str:
    unit = next((power for power in (4, 3, 2) if count >= 1000**power), 1)
    return f"{count / 1000**unit:.1f} {' kMGT'[unit]}B"
