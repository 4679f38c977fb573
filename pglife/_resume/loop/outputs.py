"""The files that a loop writes piece by piece. A later run finds them as they were at the save.

A script that opens such a file with "w" empties it as it starts again, so a record holds its bytes.
"""

import io
import logging
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from pglife._resume.inputs import filenames, files, sampling, watching
from pglife._resume.values import anatomy
from pglife._resume.values.holders import Misfit
from pglife._text import shown

logger = logging.getLogger("pglife")

LARGEST = 2**28  # A record holds up to this many bytes of one file.


def handles_among(values: Iterable[object]) -> dict[str, Any]:
    """Return the files that are open for writing, by their names."""
    found = {}
    for value in filter(None, map(anatomy.file_behind, values)):
        is_open = (
            not value.closed and type(getattr(value, "name", None)) is str and value.writable()
        )
        if is_open and os.path.isfile(value.name) and not filenames.is_bookkeeping(value.name):
            found[files.name_of(value.name)] = value
    return found


def _is_plain(handle: Any) -> bool:
    """Return whether the handle writes straight to its file.

    A compressor has a state of its own.
    """
    buffer = getattr(handle, "buffer", handle)
    raw = getattr(buffer, "raw", buffer)
    return type(raw) is io.FileIO


class Outputs:
    """Saves and restores the files of one loop.

    Of a file that is written from its start, a record holds the content. Of one that is appended
    to, it holds the size and a digest of the end.
    """

    def __init__(self, activity: watching.FileActivity, open_files: Collection[str]) -> None:
        self._activity = activity
        self._open_files = open_files
        # These are the versions, as the loop began, of the files that are appended to.
        self._versions = {
            each: watching.version_of(each) for each in (*activity.appended, *open_files)
        }
        self._sizes: dict[str, int] = {}  # their sizes after the last load

    @watching.paused()
    def take(
        self, handles: Mapping[str, Any], *, is_trial: bool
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
                    problems[f"the file {name}"] = "it has over 256 MiB, and is not appended to"
                elif not is_trial:
                    found[name] = {"content": Path(name).read_bytes()}
        rewritten = {name for name, each in handles.items() if "a" not in str(each.mode)}
        for path in {*self._activity.appended, *self._open_files}:
            name = files.name_of(path)
            version = watching.version_of(path)
            is_kept = name not in rewritten and not filenames.is_bookkeeping(path)
            if is_kept and version and version != self._versions.get(path) and os.path.isfile(path):
                tail = sampling.digest_of_part(path, 0, version[1])
                found[name] = {"size": version[1], "tail": tail}
        return found, problems

    @watching.paused()
    def restore(
        self,
        saved: Mapping[str, Any],
        handles: Mapping[str, Any],
        moved: Mapping[str, str],
        own: Collection[str],
        *,
        cuts: bool,
    ) -> None:
        """Put the files back as they were saved.

        With ``cuts``, this member's ``own`` files lose what was appended after the save.
        """
        for then, state in saved.items():
            name = files.moved_path(then, moved)
            if handle := handles.get(name):
                handle.flush()
            if "content" not in state:
                self._restore_appended(then, name, state, cuts=cuts and then in own)
                if then in own and os.path.isfile(name):
                    self._sizes[name] = os.path.getsize(name)
            elif handle:  # Otherwise the top of the step has yet to open it.
                Path(name).write_bytes(state["content"])
                handle.seek(0, os.SEEK_END)

    def _restore_appended(
        self, then: str, name: str, state: Mapping[str, Any], *, cuts: bool
    ) -> None:
        """Check that a file still has what was appended. ``then`` was its name at the save."""
        if name != then and name not in self._sizes and os.path.isfile(then):
            files.copy_from_earlier_run(then, name, is_forced=True)
        size = os.path.getsize(name) if os.path.isfile(name) else -1
        if size < state["size"] or sampling.digest_of_part(name, 0, state["size"]) != state["tail"]:
            if filenames.is_log(name):  # A log that has been cleared away costs no record.
                return
            raise Misfit(f"the file {shown(name)} has lost what the loop had appended to it")
        if cuts and size > state["size"]:
            _cut(name, state["size"])
        path = os.path.abspath(name)
        self._activity.note_append(path)
        self._versions.pop(path, None)

    def undo_appends(self, handles: Mapping[str, Any]) -> None:
        """Remove what the top of a step has appended for a second time, as it ran again."""
        for name, size in self._sizes.items():
            if name in handles:
                handles[name].flush()
            if os.path.isfile(name) and os.path.getsize(name) > size:
                os.truncate(name, size)


def _cut(name: str, size: int) -> None:
    """Truncate a file, since the steps that wrote the rest will run again.

    The rest is set aside, in case another job wrote it.
    """
    aside = f"{name}.unsaved"
    with open(name, "r+b") as file, open(aside, "ab") as rest:
        file.seek(size)
        rest.write(file.read())
        rest.flush()
        file.truncate(size)
    message = "pglife: what was appended to %s after the last save is now in %s."
    logger.warning(message, shown(name), shown(aside))
