"""A folder's records as a user sees them: by the name of their stage, and by a short name.

``pglife status``, ``pglife records`` and ``pglife.load`` find records through this module, which
imports no torch and writes nothing.
"""

import collections
import os
import re
from collections.abc import Iterable, Sequence

import attrs

from pglife._errors import ResumeError, UsageError
from pglife._resume import records
from pglife._resume.disk import homes
from pglife._resume.inputs import kinds
from pglife._resume.records import Key, Record, shown_path
from pglife._storage.location import Location
from pglife._storage.parsing import location_of
from pglife._text import shown, without_credentials

_DIGEST = 32  # The name of a home ends with so many hex digits.
_SHORT_DIGEST = 6
_NONCE = re.compile(r"-[0-9a-f]{8}$")
_MOST_NAMED = 8  # An error names no more records than this.
_TRIES = 5  # So often a home is read again if a live job keeps replacing its records.


@attrs.frozen
class Listed:
    """One record. If its manifest cannot be read, it has an ``error`` and no ``record``."""

    path: Location
    name: str  # the short name, such as `train-3fa9c1/progress-4`
    record: Record | None
    error: ResumeError | None = None

    @property
    def is_unfinished(self) -> bool:
        return bool(self.record and homes.is_unfinished(self.path, self.record))

    @property
    def files(self) -> Location:
        """The folder that ``Stage.folder`` names for this record. It may not exist."""
        if self.record:
            return homes.files_of(self.path, self.record)
        return self.path.parent / homes.FILES

    def readable(self) -> Record:
        """Return the record, or raise the reason why it cannot be read."""
        if self.record is None:
            assert self.error
            raise self.error
        return self.record


@attrs.frozen
class Home:
    """The records of one call, the newest first. There is at least one."""

    path: Location
    records: list[Listed]

    @property
    def newest(self) -> Listed:
        return self.records[0]

    @property
    def record(self) -> Record | None:
        """The newest record that can be read."""
        return next((each.record for each in self.records if each.record), None)

    @property
    def written(self) -> float:
        return self.record.written if self.record else 0

    def ended_loop(self) -> Listed | None:
        """Return the record of the call's loop, if that has ended."""
        last = next((each for each in self.records if homes.number_of(each.path.name)), None)
        return last if last and (not last.record or last.record.state == records.ENDED) else None


def existing_folder(given: object, name: str) -> Location:
    """Return the folder that the user has given as ``name``, or raise if there is none."""
    folder = location_of(given, name).absolute()
    try:
        is_there = folder.is_folder()
    except OSError as error:
        raise records.unusable(folder, error) from None
    if not is_there:
        raise UsageError(
            f"{shown_path(folder)} is no folder. Give the run's folder. A job that could not write "
            f"there has left its history in /tmp/pglife-{os.getuid()}."
        )
    return folder


def homes_in(folder: Location, slugs: Iterable[str] | None = None) -> list[Home]:
    """Return the homes that have a record, the oldest first, or only those with these slugs."""
    paths = list(homes.all_in(folder))
    if slugs is not None:
        wanted = set(slugs)
        paths = [each for each in paths if _slug_of(each) in wanted]
    counts = collections.Counter(map(_shortened, paths))
    found = []
    for path in paths:
        is_unique = counts[_shortened(path)] == 1
        if listed := _records_in(path, _shortened(path) if is_unique else path.name):
            found.append(Home(path, listed))
    return sorted(found, key=lambda each: each.written)


def read_again(home: Home) -> Home | None:
    """Return the home with its present records, or None if it has none any more."""
    found = _records_in(home.path, home.newest.name.partition("/")[0])
    return Home(home.path, found) if found else None


def _slug_of(home: Location) -> str:
    return home.name[: -_DIGEST - 1]


def _shortened(home: Location) -> str:
    return home.name[: _SHORT_DIGEST - _DIGEST]


def _records_in(home: Location, short: str) -> list[Listed]:
    """Read a home's records. The note of its start is one of them only if there is no other."""
    for _ in range(_TRIES):
        names = set(home.names())
        paths = list(homes.records_in(home))
        paths = [each for each in paths if each.name != records.STARTED] or paths
        found = [_read(each, f"{short}/{_NONCE.sub('', each.name)}") for each in paths]
        if found and not any(each.error for each in found):
            break
        # A live job may have replaced a record between the listing and the reading.
        if set(home.names()) == names and set(paths) <= set(homes.records_in(home)):
            break
    return found


def _read(path: Location, name: str) -> Listed:
    try:
        return Listed(path, name, records.read(path))
    except ResumeError as error:
        return Listed(path, name, None, error.with_traceback(None))


def of_stage(folder: Location, stage: str) -> list[Home]:
    """Return the homes of a stage's calls, the oldest first, or raise if it has none.

    The user may name the stage alone, or with some of the stages around it.
    """
    parts = stage.split("/")
    endings = {"/".join(parts[n:]) for n in range(len(parts))}
    slugs = {Key.slug_of(text) for each in endings for text in (each, each.removeprefix(" "))}
    # Only the name of its home tells which stage a damaged record belongs to.
    found = [e for e in homes_in(folder, slugs) if not e.record or stage in _spellings(e.record)]
    if not found:
        names = {" / ".join(each.record.key.stage) for each in homes_in(folder) if each.record}
        known = f"Its stages are {shown(sorted(names))}." if names else "Give a `resume` folder."
        if re.search(r"-[0-9a-f]{6,32}(/|$)", stage):
            known += " Give a record's name as --record, after its stage."
        raise UsageError(f"{shown_path(folder)} has no record of a stage {shown(stage)}. {known}")
    return found


def _spellings(record: Record) -> set[str]:
    parts = record.key.stage
    return {joint.join(parts[n:]) for joint in ("/", " / ") for n in range(len(parts))}


def named(found: Sequence[Home], given: str) -> tuple[Home, Listed | None]:
    """Return the home and the record that a name, a prefix of one, or a path stands for.

    The record is None if the name goes no further than the home.
    """
    text = without_credentials(given.strip()).rstrip("/")
    is_whole_path = text.count("/") > 1 or os.path.isdir(text)
    path = str(location_of(given, "record").absolute()) if text and is_whole_path else ""
    first, _, second = text.partition("/")
    exact: list[tuple[Home, Listed | None]] = []
    begun: list[tuple[Home, Listed | None]] = []
    for home in found if text else ():
        name = home.path.name
        is_meant = bool(first) and (name.startswith(first) or name[-_DIGEST:].startswith(first))
        if path == str(home.path):
            exact.append((home, None))
        elif is_meant and not second:
            begun.append((home, None))
        for each in home.records:
            rest = second if is_meant and second else text
            if path == str(each.path) or rest == each.name.partition("/")[2]:
                exact.append((home, each))
            elif each.path.name.startswith(rest):
                begun.append((home, each))
    matches = exact or begun
    if len(matches) == 1:
        return matches[0]
    if matches:
        problem = "fits more than one record"
        names = [(each or home.newest).name for home, each in matches]
    else:
        problem = "is no record of that stage"
        names = [each.name for home in reversed(found) for each in home.records]
    more = ", or another that `pglife status` lists" if names[_MOST_NAMED:] else ""
    raise UsageError(
        f"{shown(text)} {problem}. Give one of {', '.join(names[:_MOST_NAMED])}{more}."
    )


def short_values(record: Record) -> dict[str, str]:
    """Return the text of each short value that the first member had as the stage began."""
    inputs = record.inputs_of(0).items()
    return {
        name.strip(): each.shown
        for name, each in inputs
        if each.kind in (kinds.VALUE, kinds.SEED) and each.shown and not each.at_loop
    }
