"""The layout of a ``resume`` folder, and how records come into it and leave it.

Each call of a stage has a *home*, which is a subfolder that is named after its key. Each record is
written in place, in a folder of the home whose name is never used again. It is a *draft* until its
manifest, ``record.json``, is whole. Nothing is renamed or overwritten, so the same steps are safe
on a local disk, a network mount and an object store. ``docs/reference/formats.md`` has the layout.
"""

import contextlib
import re
from collections.abc import Iterator

from pglife._errors import ResumeError
from pglife._resume import records
from pglife._resume.records import FINISHED, PROGRESS, RECORD_FILE, Record
from pglife._storage.location import Location

BOOKKEEPING = ".pglife"  # the folder, beside the homes, of the jobs' claims and notes
FILES = "files"  # the folder in a home that `Stage.folder` names
DELETED = "deleted-"  # the prefix of a folder of files that a loop has deleted
# This empty file follows the manifest. It tells a manifest that was damaged later from one that a
# kill has cut short.
_WHOLE = "whole"
_OVER = "over"  # This is in a record `started` whose stage has ended, with no record of its own.
# Formats 1 and 2 have no nonce in a record's name, since they renamed a draft `writing-*`.
_NAME = re.compile(rf"(?:{FINISHED}|{PROGRESS}-(?P<number>\d+))(?P<nonce>-[0-9a-f]{{8}})?")
_OLD_DRAFT = "writing-"
_HOME = re.compile(r"(\w*)-[0-9a-f]{32}")


def name_of(state: str, number: int, nonce: str) -> str:
    """Return the name of a new record's folder in its home."""
    return f"{FINISHED}-{nonce}" if state == FINISHED else f"{PROGRESS}-{number}-{nonce}"


def number_of(name: str) -> int:
    """Return the N of ``progress-N``, or 0 for any other name."""
    found = _NAME.fullmatch(name)
    return int(found["number"] or 0) if found else 0


def is_finished(path: Location) -> bool:
    return path.name.startswith(FINISHED)


# Finding records


def all_in(folder: Location, slug: str | None = None) -> Iterator[Location]:
    """Yield the folder's homes, or only those of the stages with this slug."""
    for name in sorted(folder.names()):
        found = _HOME.fullmatch(name)
        if found and slug in (None, found[1]):
            yield folder / name


def records_in(home: Location) -> Iterator[Location]:
    """Yield a home's records, the newest first.

    That is the finished one, then those of its loop, and last the note of its start.
    """
    names = home.names()
    found = sorted(filter(_NAME.fullmatch, names), key=_age)
    yield from filter(_is_committed, (home / name for name in found))
    if records.STARTED in names and records.manifest_of(home / records.STARTED):
        yield home / records.STARTED


def has_started(home: Location) -> bool:
    """Return whether some member of a home's call has asked for ``Stage.folder``."""
    return records.STARTED in home.names() and bool(records.manifest_of(home / records.STARTED))


def _age(name: str) -> tuple[bool, int, str]:
    return not name.startswith(FINISHED), -number_of(name), name


def _is_committed(path: Location) -> bool:
    """Return whether a record's folder is no draft. It may have been damaged since."""
    name = _NAME.fullmatch(path.name)
    if not (name and name["nonce"]):
        return True
    names = path.names()
    if _WHOLE in names or RECORD_FILE not in names:
        return _WHOLE in names
    return records.is_whole(path / RECORD_FILE)


def newest(home: Location) -> Location | None:
    """Return the first of ``records_in``, or None if the home has none."""
    return next(records_in(home), None)


def newest_sound(home: Location) -> Location | None:
    """Return the record to go on from, which is not progress whose weights have diverged."""
    path = newest(home)
    if path is None or (record := records.read(path)).is_finite or record.state != PROGRESS:
        return path
    return _newest_finite(list(records_in(home))) or path


def _newest_finite(paths: list[Location]) -> Location | None:
    for path in paths:
        with contextlib.suppress(ResumeError):
            if number_of(path.name) and records.read(path).is_finite:
                return path
    return None


def files_of(path: Location, record: Record) -> Location:
    """Return the folder that ``Stage.folder`` names for this record."""
    return path.parent.parent / (record.folder or path.parent.name) / FILES


def is_among_files(path: str, folder: str) -> bool:
    """Return whether a local path lies in some record's ``Stage.folder`` below this folder."""
    home, name, *_ = *path.removeprefix(folder).split("/"), ""
    return path.startswith(folder) and bool(_HOME.fullmatch(home)) and name == FILES


def as_own_file(path: str) -> str:
    """Return a path as a message shows it, which holds also if the run's folder has moved."""
    return re.sub(rf"^.*/{_HOME.pattern}/{FILES}/", "<stage.folder>/", path)


def is_unfinished(path: Location, record: Record) -> bool:
    """Return whether a record is of work that has yet to end."""
    if record.state == records.STARTED:
        return _OVER not in path.names()
    return record.state == PROGRESS


def deleted_in(home: Location) -> list[tuple[int, int, Location]]:
    """Return the record's number, the member and the path of each ``deleted-N-R``, oldest first."""
    matches = (re.fullmatch(rf"{DELETED}(\d+)-(\d+)", each) for each in home.names())
    found = sorted((int(each[1]), int(each[2]), each[0]) for each in matches if each)
    return [(number, member, home / name) for number, member, name in found]


# Changing them


def publish(draft: Location, record: Record) -> None:
    """Write the manifest, which turns a draft whose files are all durable into a record."""
    draft.sync()
    (draft / RECORD_FILE).write(record.encode())
    for folder in draft, draft.parent, draft.parent.parent:
        folder.sync()
    with contextlib.suppress(OSError):
        (draft / _WHOLE).touch()


def mark_over(home: Location) -> None:
    """Note that the stage which has left the record ``started`` here has run to its end."""
    if records.STARTED in home.names():
        (home / records.STARTED / _OVER).touch()


def delete(path: Location) -> None:
    """Delete a record or a draft. If that is cut short, what is left is a draft."""
    (path / _WHOLE).remove()
    (path / RECORD_FILE).remove()
    path.remove_tree()


def delete_drafts(home: Location) -> None:
    """Delete what jobs have left half written. No rank may be writing to this home."""
    for name in home.names():
        if name.startswith(_OLD_DRAFT) or not _is_committed(home / name):
            with contextlib.suppress(OSError):
                delete(home / name)
    with contextlib.suppress(OSError):  # The credentials may not allow it.
        home.abort_uploads(lambda path: bool(_NAME.fullmatch(path.partition("/")[0])))


def delete_replaced(new: Location, keep_last: int) -> None:
    """Delete the progress that a new record replaces.

    The last ``keep_last`` records of the loop stay, and so does the newest whose weights are
    finite. They outlast the stage, so that it can be continued or rolled back.
    """
    home = new.parent
    loop = [each for each in records_in(home) if number_of(each.name)]
    earlier = [each for each in loop if number_of(each.name) < number_of(new.name)]
    finite = _newest_finite(loop) if earlier[keep_last - 1 :] else None
    obsolete = [each for each in earlier[keep_last - 1 :] if each != finite]
    for each in reversed(obsolete):
        with contextlib.suppress(OSError):
            delete(each)
    # A run that goes on from a record needs only the files that were deleted after it.
    remaining = [number_of(each.name) for each in loop if each not in obsolete]
    for since, _, folder in deleted_in(home):
        if all(since < each for each in remaining):
            with contextlib.suppress(OSError):
                folder.remove_tree()
