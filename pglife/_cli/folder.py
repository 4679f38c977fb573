"""``pglife status FOLDER``: the records of a run, whether or not a job is running."""

import time
from typing import Any

from pglife._cli.style import counted, paint
from pglife._errors import ResumeError
from pglife._resume import records
from pglife._resume.disk import homes
from pglife._storage.location import Location
from pglife._text import duration, one_line, table

# A record is described by its facts for `--json`, and its state in words.
_Description = tuple[dict[str, Any], str]

_STATES = {
    records.FINISHED: "finished",
    records.ENDED: "loop ended",
    records.PROGRESS: "at step",
    records.STARTED: "started",
}


def as_data(folder: Location) -> dict[str, Any]:
    """Return the folder's records for ``--json``."""
    return {"folder": str(folder), "records": [row for row, _ in _describe_all(folder)]}


def as_text(folder: Location) -> str:
    found = _describe_all(folder)
    count = counted(len(found), "record") if found else "no records"
    title = f"{one_line(str(folder), 1000)}: {count}"
    return "\n".join([paint(title, "bold"), *_lines(folder, found)])


def rows_of(folder: Location, paths: list[Location]) -> str:
    """Return the table for these records only."""
    return "\n".join(_lines(folder, list(filter(None, map(_describe, paths)))))


def _lines(folder: Location, found: list[_Description]) -> list[str]:
    """Return the table of the readable records, and then a line for each problem."""
    rows = [
        (
            one_line(" / ".join(row["stage"]), 60),
            state,
            counted(row["ranks"], "rank"),
            f"{duration(row['seconds'])} ago",
            _size(row["bytes"]),
            one_line(row["path"].removeprefix(str(folder)).lstrip("/")),
        )
        for row, state in found
        if "stage" in row
    ]
    problems = [paint(f"  {row['problem']}", "yellow") for row, _ in found if row["problem"]]
    return [table(rows), *problems] if rows else problems


def _describe_all(folder: Location) -> list[_Description]:
    """Describe the folder's records, the oldest first."""
    try:
        found = filter(None, map(_describe, filter(None, map(homes.newest, homes.all_in(folder)))))
        return sorted(found, key=lambda each: -each[0].get("seconds", 0))
    except OSError as error:
        raise records.unusable(folder, error) from None


def _describe(path: Location) -> _Description | None:
    """Describe a record, or return None if it has just been deleted.

    This checks the sizes of its files, and leaves their content for the job to check.
    """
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
        state = _STATES[record.state]
        if record.state == records.PROGRESS:
            state += f" {records.step_of(record)}"
        records.require_sizes(path, record)
    except ResumeError as error:
        newer = homes.newest(path.parent)
        if newer != path:  # A live job has replaced the record.
            return _describe(newer) if newer else None
        row["problem"] = str(error)
    return row, state


def _size(count: float) -> str:
    """Return a number of bytes in kB, MB, GB or TB."""
    unit = next((power for power in (4, 3, 2) if count >= 1000**power), 1)
    return f"{count / 1000**unit:.1f} {' kMGT'[unit]}B"
