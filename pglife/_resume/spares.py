"""Files that a loop has deleted since its last record, such as the oldest of its checkpoints.

A run that goes on from that record repeats those steps, and they need the files again. So each is
preserved, as a hard link where possible, in ``deleted-N-R`` beside the records. N is the number of
the newest record at the time, and R is the member.
"""

import contextlib
import functools
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator

from pglife._resume.disk import homes
from pglife._resume.inputs import sampling
from pglife._storage.location import Location

# These are the two subfolders of `deleted-N-R`. A path below the working directory is stored
# relative to that, so that a project can move.
_RELATIVE = "here"
_ABSOLUTE = "root"
_UNFINISHED = ".pglife-copying"  # An empty file with this ending lies beside a half-made copy.


class Spares:
    """Preserves the files that one member deletes after one record was taken.

    ``written`` are the files that the stage had written by then.
    """

    def __init__(self, home: Location, number: int, member: int, written: Collection[str]) -> None:
        self._folder = home / f"{homes.DELETED}{number}-{member}"
        self._taken = time.time_ns()
        self._written = set(written)
        self._written_to = {os.path.dirname(each) for each in self._written}

    def preserve(self, path: str) -> None:
        """Preserve a file or folder that is about to be deleted or renamed. This never raises."""
        for each in _tree(path):
            with contextlib.suppress(OSError):
                if _is_folder(each):
                    if each in self._written or each in self._written_to:
                        self._spare_of(each).make()
                elif self._was_there(each):
                    self._preserve_file(each)

    def _was_there(self, path: str) -> bool:
        """Return whether the file existed when the record was taken."""
        version = sampling.version_of_file(path)
        return path in self._written or bool(version and version[0] <= self._taken)

    def _preserve_file(self, path: str) -> None:
        spare = self._spare_of(path)
        unfinished = spare.parent / (spare.name + _UNFINISHED)
        names = spare.parent.names()
        if spare.name in names and unfinished.name not in names:
            return
        spare.parent.make()
        if spare.local:
            with contextlib.suppress(OSError):
                _link(path, spare.path)
                return
        # A copy takes long, so it is only for what the stage itself may have written.
        if os.path.dirname(path) in self._written_to:
            unfinished.touch()
            spare.remove()
            _store(path, spare)
            unfinished.remove()

    def _spare_of(self, path: str) -> Location:
        """Return the place at which this file is preserved."""
        base = os.path.join(os.getcwd(), "")
        if path.startswith(base):
            return self._folder / _RELATIVE / path.removeprefix(base)
        return self._folder / _ABSOLUTE / path.lstrip("/")


def put_back(record: Location, member: int, size: int) -> None:
    """Bring back what was deleted after this record, and is still missing."""
    for number, owner, folder in homes.deleted_in(record.parent):
        if number >= homes.number_of(record.name) and owner % size == member:
            _put_back_tree(folder / _RELATIVE, os.getcwd())
            _put_back_tree(folder / _ABSOLUTE, "/")


def _put_back_tree(spares: Location, base: str) -> None:
    if spares.local:  # Only a file system has empty folders and symbolic links.
        found = filter(os.path.lexists, _tree(spares.path))
        names = [os.path.relpath(each, spares.path) for each in found]
    else:
        names = list(spares.walk())
    unfinished = {each for each in names if each.endswith(_UNFINISHED)}
    for name in names:
        path = os.path.join(base, name)
        if not (os.path.lexists(path) or {name, name + _UNFINISHED} & unfinished):
            _bring_back(spares / name, path)


def _bring_back(spare: Location, path: str) -> None:
    if not spare.local:
        _place(path, lambda draft: spare.retrying(lambda: _fetch(spare, draft)))
    elif _is_folder(spare.path):
        os.makedirs(path, exist_ok=True)
    else:
        try:
            _place(path, functools.partial(_link, spare.path))
        except OSError:
            _place(path, functools.partial(_copy, spare.path))


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _tree(path: str) -> Iterator[str]:
    """Yield the path, and everything below it if it is a folder."""
    yield path
    if _is_folder(path):
        for folder, folders, files in os.walk(path):
            yield from (os.path.join(folder, each) for each in (*folders, *files))


def _place(target: str, make: Callable[[str], object]) -> None:
    """Make the target under another name and rename it, so that a kill leaves no half of it."""
    folder, name = os.path.split(target)
    os.makedirs(folder, exist_ok=True)
    draft = f"{folder}/.{name}.pglife-{os.urandom(4).hex()}"
    make(draft)
    os.replace(draft, target)


def _link(source: str, target: str) -> None:
    os.link(source, target, follow_symlinks=False)


def _copy(source: str, target: str) -> None:
    shutil.copy2(source, target, follow_symlinks=False)


def _store(path: str, spare: Location) -> None:
    def upload() -> None:
        with open(path, "rb") as source, spare.writing() as target:
            shutil.copyfileobj(source, target)

    if spare.local:
        _copy(path, spare.path)
    else:
        spare.retrying(upload)


def _fetch(spare: Location, path: str) -> None:
    with spare.reading() as source, open(path, "wb") as target:
        shutil.copyfileobj(source, target, 2**24)
