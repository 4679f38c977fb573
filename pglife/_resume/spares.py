"""Files that a loop has deleted since its last record, such as the oldest of its checkpoints.

A run that goes on from that record repeats those steps, and they need the files again. So each is
preserved, as a hard link where possible, in ``deleted-N-R`` beside the records. N is the number of
the newest record at the time, and R is the member.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from pglife._resume import records
from pglife._resume.inputs import sampling

# These are the two subfolders of `deleted-N-R`. A path below the working directory is stored
# relative to that, so that a project can move.
_RELATIVE = "here"
_ABSOLUTE = "root"


class Spares:
    """Preserves the files that one member deletes after one record was taken.

    ``written`` are the files that the stage had written by then.
    """

    def __init__(self, home: Path, number: int, member: int, written: Collection[str]) -> None:
        self._folder = home / f"{records.DELETED}{number}-{member}"
        self._next = home / records.name_of(records.PROGRESS, number + 1)
        self._taken = time.time_ns()
        self._written = set(written)
        self._written_to = {os.path.dirname(each) for each in self._written}

    def preserve(self, path: str) -> None:
        """Preserve a file or folder that is about to be deleted or renamed. This never raises."""
        if os.path.exists(self._next):  # Only the record of the loop's end has no spares.
            return
        for each in _tree(path):
            with contextlib.suppress(OSError):
                if _is_folder(each):
                    if each in self._written or each in self._written_to:
                        os.makedirs(self._spare_of(each), exist_ok=True)
                elif self._was_there(each):
                    self._preserve_file(each)

    def _was_there(self, path: str) -> bool:
        """Return whether the file existed when the record was taken."""
        version = sampling.version_of_file(path)
        return path in self._written or bool(version and version[0] <= self._taken)

    def _preserve_file(self, path: str) -> None:
        spare = self._spare_of(path)
        if os.path.lexists(spare):
            return
        try:
            _place(path, spare, _link)
        except OSError:
            # A copy takes long, so it is only for what the stage itself may have written.
            if os.path.dirname(path) in self._written_to:
                _place(path, spare, _copy)

    def _spare_of(self, path: str) -> str:
        """Return the path at which this file is preserved."""
        base = os.path.join(os.getcwd(), "")
        if path.startswith(base):
            return os.path.join(self._folder, _RELATIVE, path.removeprefix(base))
        return os.path.join(self._folder, _ABSOLUTE, path.lstrip("/"))


def put_back(record: Path, member: int, size: int) -> None:
    """Bring back what was deleted after this record, and is still missing."""
    for number, owner, folder in records.deleted_in(record.parent):
        if number >= records.number_of(record.name) and owner % size == member:
            _put_back_tree(str(folder / _RELATIVE), os.getcwd())
            _put_back_tree(str(folder / _ABSOLUTE), "/")


def _put_back_tree(spares: str, base: str) -> None:
    for spare in _tree(spares):
        path = os.path.join(base, os.path.relpath(spare, spares))
        if os.path.lexists(path) or not os.path.lexists(spare):
            continue
        if _is_folder(spare):
            os.makedirs(path, exist_ok=True)
            continue
        try:
            _place(spare, path, _link)
        except OSError:
            _place(spare, path, _copy)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _tree(path: str) -> Iterator[str]:
    """Yield the path, and everything below it if it is a folder."""
    yield path
    if _is_folder(path):
        for folder, folders, files in os.walk(path):
            yield from (os.path.join(folder, each) for each in (*folders, *files))


def _place(source: str, target: str, make: Callable[[str, str], object]) -> None:
    """Make the target under another name and rename it, so that a kill leaves no half of it."""
    folder, name = os.path.split(target)
    os.makedirs(folder, exist_ok=True)
    draft = f"{folder}/.{name}.pglife-{os.urandom(4).hex()}"
    make(source, draft)
    os.replace(draft, target)


def _link(source: str, target: str) -> None:
    os.link(source, target, follow_symlinks=False)


def _copy(source: str, target: str) -> None:
    shutil.copy2(source, target, follow_symlinks=False)
