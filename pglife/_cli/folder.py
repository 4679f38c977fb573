"""``pglife status FOLDER``: the records of a run, whether or not a job is running."""

import collections
import time
from collections.abc import Collection, Sequence
from typing import Any

from pglife._cli.style import counted, paint
from pglife._errors import ResumeError
from pglife._resume import listing, records
from pglife._resume.disk import homes
from pglife._resume.listing import Home, Listed
from pglife._storage.location import Location
from pglife._text import duration, one_line, table

Row = dict[str, Any]  # the facts about one record, as `--json` has them

_MOST_VALUES = 8  # A line shows no more arguments and values than this.
_ITEM = "the item"  # the name of the input that holds an item of a map
_STATES = {
    records.FINISHED: "finished",
    records.ENDED: "loop ended",
    records.PROGRESS: "at step",
    records.STARTED: "started",
}


def as_data(folder: Location) -> dict[str, Any]:
    """Return the newest record of each call for ``--json``, with the others as its ``earlier``."""
    rows = [{**newest, "earlier": earlier} for newest, *earlier in _describe_folder(folder)]
    return {"folder": str(folder), "records": rows}


def as_text(folder: Location) -> str:
    found = _describe_folder(folder)
    count = counted(sum(map(len, found)), "record") if found else "no records"
    title = f"{one_line(str(folder), 1000)}: {count}"
    return "\n".join([paint(title, "bold"), *_lines(found, shows_folders=True)])


def table_of(found: Sequence[Home], chosen: Collection[Listed]) -> str:
    """Return the table for only the chosen records of these homes."""
    paths = {each.path for each in chosen}
    differing = _differing_values(found)
    rows = [
        [_describe(each, differing) for each in home.records if each.path in paths]
        for home in found
    ]
    return "\n".join(_lines([each for each in rows if each], shows_folders=False))


def _lines(found: list[list[Row]], *, shows_folders: bool) -> list[str]:
    """Return the table of the readable records, and then a line for each problem."""
    cells = []
    below = {}  # the line that follows a row, by that row's number
    for of_call in found:
        readable = [row for row in of_call if "stage" in row]
        cells += [_cells(row, is_first=row is readable[0]) for row in readable]
        if shows_folders and readable and readable[0]["folder"]:
            below[len(cells) - 1] = f"    stage.folder: {one_line(readable[0]['folder'], 1000)}"
    lines = []
    for number, line in enumerate(table(cells).split("\n") if cells else ()):
        lines.append(line)
        if number in below:
            lines.append(below[number])
    problems = (row["problem"] for of_call in found for row in of_call if row["problem"])
    return [*lines, *(paint(f"  {each}", "yellow") for each in problems)]


def _cells(row: Row, *, is_first: bool) -> tuple[str, ...]:
    """Return a record's cells. Only the first record of a call says which call that is."""
    state = _STATES[row["state"]]
    if row["state"] == records.PROGRESS:
        state += " " + ", inner step ".join(map(str, row["step"]))
    if not row["finite"]:
        state += " (not finite)"
    return (
        one_line(" / ".join(row["stage"]), 60) if is_first else "",
        state,
        counted(row["ranks"], "rank"),
        f"{duration(row['seconds'])} ago",
        size_of(row["bytes"]),
        row["name"],
        _values_text(row) if is_first else "",
    )


def _values_text(row: Row) -> str:
    """Return the arguments and values of a row. If there are too many, those that differ stay."""
    values = row["arguments"] | row["differs"]
    if row["differs"].get(_ITEM) in row["arguments"].values():
        del values[_ITEM]  # The map's function has its own name for it.
    names = list(values)
    if len(names) > _MOST_VALUES:
        names.sort(key=lambda name: name not in row["differs"])
    texts = [one_line(f"{name}={values[name]}") for name in names[:_MOST_VALUES]]
    if rest := names[_MOST_VALUES:]:
        texts.append(f"and {len(rest)} more")
    return ", ".join(texts)


def _describe_folder(folder: Location) -> list[list[Row]]:
    """Describe the records of each call, the oldest call first and its newest record first."""
    try:
        found = listing.homes_in(folder)
        differing = _differing_values(found)
        described = (_describe_home(home, differing) for home in found)
        return [each for each in described if each]
    except OSError as error:
        raise records.unusable(folder, error) from None


def _describe_home(home: Home, differing: dict[tuple[str, ...], set[str]]) -> list[Row]:
    rows = [_describe(each, differing) for each in home.records]
    if any(row["problem"] for row in rows):  # A live job may have replaced a record meanwhile.
        present = list(homes.records_in(home.path))
        rows = [row for row, each in zip(rows, home.records, strict=True) if each.path in present]
        if not rows and present:
            again = listing.read_again(home)
            return _describe_home(again, differing) if again else []
    return rows


def _differing_values(found: Sequence[Home]) -> dict[tuple[str, ...], set[str]]:
    """Return, for each stage, the names of the short values in which its calls differ."""
    texts: dict[tuple[tuple[str, ...], str], set[str]] = collections.defaultdict(set)
    for home in found:
        if record := home.record:
            for name, text in (listing.short_values(record) | record.arguments).items():
                texts[tuple(record.key.stage), name].add(text)
    differing = collections.defaultdict(set)
    for (stage, name), each in texts.items():
        if len(each) > 1:
            differing[stage].add(name)
    return dict(differing)


def _describe(listed: Listed, differing: dict[tuple[str, ...], set[str]]) -> Row:
    """Describe a record. This checks the sizes of its files, and not their content."""
    row: Row = {"path": str(listed.path), "name": listed.name, "problem": None}
    record = listed.record
    if record is None:
        return row | {"problem": str(listed.error)}
    names = differing.get(tuple(record.key.stage), set())
    values = listing.short_values(record) | record.arguments
    has_files = homes.FILES in listed.files.parent.names()
    row |= {
        "stage": record.key.stage,
        "state": record.state,
        "step": record.step,
        "ranks": record.size,
        "seconds": max(0, time.time() - record.written),
        "bytes": sum(size for size, _ in record.files.values()),
        "finite": record.is_finite,
        "arguments": record.arguments,
        "differs": {name: text for name, text in values.items() if name in names},
        "folder": str(listed.files) if has_files else None,
    }
    try:
        records.require_sizes(listed.path, record)
    except ResumeError as error:
        row["problem"] = str(error)
    return row


def size_of(count: float) -> str:
    """Return a number of bytes in kB, MB, GB or TB."""
    unit = next((power for power in (4, 3, 2) if count >= 1000**power), 1)
    return f"{count / 1000**unit:.1f} {' kMGT'[unit]}B"
