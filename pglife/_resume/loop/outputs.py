"""The files that a loop writes piece by piece. A later run finds them as they were at the save.

A script that opens such a file with "w" empties it as it starts again, so a record holds its bytes.
"""

import hashlib
import io
import logging
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from pglife._resume.inputs import files, sampling, watching
from pglife._resume.values import anatomy
from pglife._resume.values.holders import Misfit
from pglife._text import shown

logger = logging.getLogger("pglife")

LARGEST = 2**28  # A record holds up to this many bytes of one file.
_TAIL = 2**16  # By this many bytes a file that is appended to is known again.


def handles_among(values: Iterable[object]) -> dict[str, Any]:
    """Return the files that are open for writing, by their names."""
    found = {}
    for value in filter(None, map(anatomy.file_behind, values)):
        is_open = (
            not value.closed and type(getattr(value, "name", None)) is str and value.writable()
        )
        if is_open and os.path.isfile(value.name) and not sampling.is_passed_over(value.name):
            found[files.name_of(value.name)] = value
    return found


def _is_plain(handle: Any) -> bool:
    """A compressor has a state of its own."""
    raw = getattr(buffer := getattr(handle, "buffer", handle), "raw", buffer)
    return type(raw) is io.FileIO


def _tail_of(path: str, size: int) -> str:
    with open(path, "rb") as file:
        file.seek(start := max(0, size - _TAIL))
        return hashlib.sha256(file.read(size - start)).hexdigest()


@watching.paused()
def take(
    handles: Mapping[str, Any], appended: Collection[str], *, is_trial: bool
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the state of each file, and the problems with those that cannot be kept."""
    found: dict[str, Any] = {}
    problems = {}
    for name, handle in handles.items():
        if not _is_plain(handle):
            problems[f"the file {name}"] = "it is compressed as it is written"
            continue
        handle.flush()
        if "a" not in handle.mode and handle.tell():
            if os.path.getsize(name) > LARGEST:
                problems[f"the file {name}"] = "it has over 256 MiB, and is not open for appending"
            elif not is_trial:
                found[name] = {"content": Path(name).read_bytes()}
    for name in map(files.name_of, appended):
        if name not in found and os.path.isfile(name):
            found[name] = {"size": (size := os.path.getsize(name)), "tail": _tail_of(name, size)}
    return found, problems


@watching.paused()
def restore(
    saved: Mapping[str, Any],
    handles: Mapping[str, Any],
    moved: Mapping[str, str],
    cut: Collection[str],
) -> None:
    """Of the files that are appended to, those in ``cut`` lose what was added after the save."""
    for then, state in saved.items():
        name = files.moved_path(then, moved)
        if handle := handles.get(name):
            handle.flush()
        if "content" in state:
            if handle:  # Otherwise the top of the step has yet to open it.
                Path(name).write_bytes(state["content"])
                handle.seek(0, os.SEEK_END)
            continue
        if name != then and os.path.isfile(then):
            files.bring(then, name, is_forced=True)
        size = os.path.getsize(name) if os.path.isfile(name) else -1
        if size < state["size"] or _tail_of(name, state["size"]) != state["tail"]:
            raise Misfit(f"the file {shown(name)} has lost what the loop had appended to it")
        if size > state["size"] and then in cut:
            _cut(name, state["size"])


def undo_appends(sizes: Mapping[str, int], handles: Mapping[str, Any]) -> None:
    for name, size in sizes.items():
        if name in handles:
            handles[name].flush()
        if os.path.isfile(name) and os.path.getsize(name) > size:
            os.truncate(name, size)


def _cut(name: str, size: int) -> None:
    """The steps that wrote the rest will run again. It is set aside, in case another job did."""
    with open(name, "r+b") as file, open(aside := f"{name}.unsaved", "ab") as rest:
        file.seek(size)
        rest.write(file.read())
        rest.flush()
        file.truncate(size)
    message = "pglife: what was appended to %s after the last save is now in %s."
    logger.warning(message, shown(name), shown(aside))
