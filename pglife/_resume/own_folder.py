"""``Stage.folder``: the place for a record's own files, such as a trainer's checkpoints.

Those files are progress that pglife has not written, and yet a run with other inputs must never go
on from them. So each member notes its inputs in the record ``started``, and a later run compares
them at its entry. Each does that alone, since only some may ask for the folder. The others' work
may be in the files all the same, so they write their notes as the body begins, if its code may ask.
Only a member that asks writes a manifest, without which the notes are no record.
"""

import contextlib
import functools
import os
import pickle
import shutil
import threading
import time
from collections.abc import Callable
from typing import Any

import attrs

from pglife._errors import UsageError
from pglife._resume import records
from pglife._resume.body import Body
from pglife._resume.disk import amendments, homes
from pglife._resume.inputs import kinds, watching
from pglife._resume.inputs.kinds import Inputs
from pglife._resume.records import Record
from pglife._storage.location import Location

# What the stage reads is noted at once for this many seconds, and then for this share of its time.
_FIRST_SECONDS = 1.0
_SHARE_OF_TIME = 0.01


def _mark_of(member: int) -> str:
    """Return the name of the empty file which says that a member's random state is whole."""
    return f"begun-{member}"


def has_begun(note: Location, member: int) -> bool:
    """Return whether a member has left its part of the record ``started``."""
    # Before 0.3.0 there was no mark, but a manifest for each member that was known.
    return not {_mark_of(member), records.manifest_name(member)}.isdisjoint(note.names())


def _mark_of_output(name: str) -> str:
    """Return the name of the empty file which says that a member has written to this input."""
    return f"output-{records.digest_of(name)}"


def without_outputs(note: Location, inputs: Inputs) -> Inputs:
    """Return a member's inputs without the files that another member has written to since."""
    marks = set(note.names())
    return {name: each for name, each in inputs.items() if _mark_of_output(name) not in marks}


def random_start(note: Location, member: int) -> dict[str, Any]:
    """Return the random state in which a member began, or nothing if it has left no note."""
    if not has_begun(note, member):
        return {}
    try:
        found: dict[str, Any] = pickle.loads((note / f"random-{member}").read())
    except (FileNotFoundError, EOFError, pickle.UnpicklingError):
        raise records.damaged(note, f"random-{member} cannot be read") from None
    return found


class StartNote:
    """One member's part of the record ``started``, which it keeps up to date as the body runs."""

    def __init__(self, path: Location, body: Body, member: int, late: Callable[[], Inputs]) -> None:
        """``late`` returns the inputs for the seeds drawn from, and what earlier stages gave."""
        self._path = path
        self._body = body
        self._member = member
        self._late = late
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._noted: Inputs = {}
        self._counts: tuple[int, ...] = ()  # how much the stage had read when it was last noted
        self._paths: set[str] = set()  # the files and folders among the noted inputs
        self._began = time.monotonic()
        self._seconds_for_reads = 0.0

    def begin(self, random: dict[str, Any]) -> None:
        """Write the note, with the random state in which the body began."""
        with watching.paused():
            self._path.make()
            self._write_inputs()
            if not has_begun(self._path, self._member):
                self._replace(f"random-{self._member}", pickle.dumps(random))
                (self._path / _mark_of(self._member)).touch()

    def publish(self, record: Record) -> None:
        """Write this member's manifest, which makes a record of all members' notes."""
        manifest = records.manifest_name(self._member)
        with watching.paused():
            if not records.is_whole(self._path / manifest):
                self._replace(manifest, record.encode())
                self._path.sync()

    def _replace(self, name: str, data: bytes) -> None:
        (self._path / name).remove()
        (self._path / name).write(data)

    def update_for_read(self) -> None:
        """Note a file that is about to be read, since another member may save what comes of it."""
        now = time.monotonic()
        if self._seconds_for_reads < _FIRST_SECONDS + _SHARE_OF_TIME * (now - self._began):
            self.update()
            self._seconds_for_reads += time.monotonic() - now

    def update(self, written: str = "") -> None:
        """Note what the stage has read or drawn from since, before it writes this file."""
        if os.getpid() != self._pid or not self._lock.acquire(blocking=False):
            return
        try:
            with watching.paused(), contextlib.suppress(OSError):
                if self._is_stale(written):
                    self._write_inputs()
        finally:
            self._lock.release()

    def _is_stale(self, written: str) -> bool:
        return (
            not self._paths.isdisjoint([written, os.path.dirname(written)])
            or self._counts != self._counts_now()
            or not self._late().keys() <= self._noted.keys()
        )

    def _counts_now(self) -> tuple[int, ...]:
        seen = self._body.files.activity
        return tuple(
            map(len, (seen.read, seen.listed, seen.patterns, seen.modules, seen.more_read))
        )

    def _write_inputs(self) -> None:
        body = self._body
        self._counts = self._counts_now()
        own = os.path.join(str(self._path.parent.parent), "")
        named = body.inventory.named
        files = {
            name: each
            for name, each in body.file_inputs(named, [body.inventory], is_over=False).items()
            if each.kind in (kinds.READ, kinds.LISTED)
            and not homes.is_among_files(os.path.abspath(each.shown), own)
        }
        self._paths = {os.path.abspath(each.shown) for each in files.values()}
        # A retry finds the objects as the last attempt has left them.
        values = {name: attrs.evolve(each, is_state=True) for name, each in body.inputs.items()}
        inputs = values | self._late() | files
        for name in self._noted.keys() - inputs.keys():
            if self._noted[name].kind in kinds.FILES:
                (self._path / _mark_of_output(name)).touch()
        if inputs != self._noted:
            amendments.amend(self._path, self._member, inputs)
            self._noted = inputs


def copy(source: Location, target: Location) -> None:
    """Copy a stage's files, so that the work which continues them leaves them as they are."""
    if source.local and source.is_folder():
        shutil.copytree(source.path, target.path, symlinks=True, dirs_exist_ok=True)
    elif source.local is None:
        for name in source.walk():
            source.retrying(functools.partial(_copy_file, source / name, target / name))


def _copy_file(source: Location, target: Location) -> None:
    target.parent.make()
    with source.reading() as reading, target.writing() as writing:
        shutil.copyfileobj(reading, writing, 2**25)


def refuse_as_path(folder: Location, written: str) -> None:
    """Raise if the stage is about to make a local folder out of this URL."""
    scheme = folder.address.partition("://")[0]
    if folder.local is None and f"{scheme}:" in written.split("/"):
        raise UsageError(
            f"stage.folder is the URL {records.shown_path(folder)}, and some code has taken it for "
            "a local path. Open it with fsspec. For a library that takes only paths, as Hugging "
            "Face's Trainer does, give `resume` a folder that every rank has mounted."
        )
