"""``pglife records accept`` and ``pglife records drop``.

They settle a stage whose inputs have changed since its record was written: the next run either uses
the record all the same, or starts afresh.
"""

import contextlib
import os
import sys
from collections.abc import Iterator

from pglife._cli import folder as listing
from pglife._cli.style import counted
from pglife._errors import ResumeError, UsageError
from pglife._resume import records
from pglife._resume.disk import amendments, homes
from pglife._resume.disk.claims import Claims
from pglife._resume.records import Key, Record, shown_path
from pglife._storage.location import Location
from pglife._storage.parsing import location_of
from pglife._text import one_line, shown

Found = list[tuple[Location, Record | None]]  # A damaged record has only its path.


def run(action: str, given: str, stage: str, *, is_confirmed: bool) -> int:
    """Accept or drop the stage's records in the folder ``given``, and return the exit code."""
    folder = location_of(given, "FOLDER").absolute()
    if not folder.is_folder():
        raise UsageError(f"{shown(given)} is no folder. Give the stage's `resume` folder.")
    try:
        _records_of_stage(folder, stage)  # A folder without such records gets no lock file.
        with _claimed(folder):
            found = _records_of_stage(folder, stage)
            if action == "accept":
                return _accept(found, stage)
            return _drop(folder, found, is_confirmed)
    except OSError as error:
        raise records.unusable(folder, error) from None


@contextlib.contextmanager
def _claimed(folder: Location) -> Iterator[None]:
    """Hold the folder's lock, since a live job would go on writing the records it has found."""
    with contextlib.closing(Claims(os.urandom(8).hex())) as locks:
        locks.hold(folder)
        yield


def _records_of_stage(folder: Location, stage: str) -> Found:
    """Return the newest record of each of the stage's calls, the oldest first."""
    found: Found = []
    names = set()
    for path in filter(None, map(homes.newest, homes.all_in(folder))):
        try:
            record = records.read(path)
        except ResumeError:
            # Only its folder's name tells which stage a damaged record belongs to.
            if path.parent.name.rpartition("-")[0] == Key.slug_of(stage):
                found.append((path, None))
            continue
        parts = record.key.stage
        names.add(" / ".join(parts))
        # The user may name the stage alone, or with some of the stages around it.
        spellings = {joint.join(parts[n:]) for joint in ("/", " / ") for n in range(len(parts))}
        if stage in spellings:
            found.append((path, record))
    if not found:
        known = f"Its stages are {shown(sorted(names))}." if names else "Give a `resume` folder."
        raise UsageError(f"{shown_path(folder)} has no record of a stage {shown(stage)}. {known}")
    return sorted(found, key=lambda each: each[1].written if each[1] else 0)


def _unfinished(found: Found) -> Found:
    return [
        (path, record) for path, record in found if record and homes.is_unfinished(path, record)
    ]


def _accept(found: Found, stage: str) -> int:
    """Mark the unfinished records as accepted, or if there are none, the newest of each call."""
    newest = {record.call or str(path): (path, record) for path, record in found if record}
    chosen = _unfinished(found) or list(newest.values())
    for path, _ in chosen:
        amendments.accept(homes.newest_sound(path.parent) or path)
    count = counted(len(chosen), "record")
    print(f"The next run will use {count} of stage {shown(stage)}, whatever has changed.")
    return 0


def _drop(folder: Location, found: Found, is_confirmed: bool) -> int:
    """Delete the unfinished records, or if there are none, all the others.

    Unfinished progress is what stands in a run's way, so it goes first, and alone.
    """
    chosen = _unfinished(found) or found
    print(f"This deletes from {one_line(str(folder), 1000)}:")
    print(listing.rows_of(folder, [path for path, _ in chosen]))
    if others := len(found) - len(chosen):
        print(f"The {others} that had finished will stay. To delete those too, run this again.")
    if not is_confirmed:
        print("Delete? [y/N] ", end="", flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            print("\nNothing was deleted. Answer y, or give --yes.")
            return 1
    for path, _ in chosen:
        for each in reversed(list(homes.records_in(path.parent))):
            homes.delete(each)
        path.parent.remove_tree()
    print(f"Deleted {len(chosen)}.")
    return 0
