"""The layout of a ``resume`` folder, and the file ``record.json`` in each record.

Each call of a stage has a *home*, which is a subfolder that is named after its key. A home holds
that call's records and drafts. ``docs/formats.md`` describes the format. This module also has the
errors about records. It imports no torch, so that the command line starts quickly.
"""

import contextlib
import errno
import hashlib
import json
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from pglife._errors import ResumeError
from pglife._resume.inputs import kinds
from pglife._resume.inputs.kinds import Input, Inputs
from pglife._text import one_line, pack_ranks, shown, to_json, unpack_ranks

FORMAT = 2
RECORD_FILE = "record.json"
# These are the states of a record.
FINISHED = "finished"  # The stage has finished.
PROGRESS = "progress"  # Its loop has steps left.
ENDED = "ended"  # Its loop has ended, and the code after the loop has yet to run.
DRAFT = "writing-"  # the prefix of what is still being written
DELETED = "deleted-"  # the prefix of a folder of files that a loop has deleted
_ACCEPTED = "accepted"
_NUMBERED = re.compile(r"progress-(\d+)")


def digest_of(*values: object) -> str:
    """Return a digest of JSON data. Stored records depend on it, so it must never change."""
    text = json.dumps(values, default=attrs.asdict, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@attrs.frozen(kw_only=True)
class Key:
    """What tells one call of a stage from all others. Its digest names the call's home."""

    stage: list[str]  # the names of the open stages, the outermost first
    version: str | None
    is_call: bool  # true for a decorated function, false for a block, which is never skipped
    arguments: dict[str, str]  # a digest of each argument, by its name
    position: list[int]  # the steps of the `keep` loops around the call
    history: str  # a digest that tells equal calls, and the generations of one call, apart

    @property
    def slug(self) -> str:
        """Return the stage's name, as it is spelled in the name of its home."""
        return self.slug_of(self.stage[-1])

    @staticmethod
    def slug_of(name: str) -> str:
        return re.sub(r"[^A-Za-z0-9_]+", "_", name)[:40]

    @property
    def home(self) -> str:
        return f"{self.slug}-{digest_of(self)}"

    def differences(self, other: "Key") -> list[str]:
        """Return a phrase for each way in which the other key is for something else."""
        names = sorted(self.arguments.keys() | other.arguments.keys())
        changed = [n for n in names if self.arguments.get(n) != other.arguments.get(n)]
        found = ["another version"] if self.version != other.version else []
        if self.is_call != other.is_call:
            found.append("a function" if other.is_call else "a block")
        found += [f"another value of {shown(name)}" for name in changed]
        if self.position != other.position:
            found.append("another step of the loop around it")
        return found


@attrs.frozen(kw_only=True)
class Record:
    """The content of ``record.json``."""

    key: Key
    state: str
    token: str  # a digest of the outcome, which is an input of later stages
    size: int  # the number of members
    call: str = ""  # a digest that the generations of one call share
    family: str = ""  # a digest shared by calls that differ only in arguments or count
    step: list[int] = attrs.field(factory=list)  # the next step: outer loop, then inner
    is_finite: bool = True  # whether all weights in the record are finite
    written: float = 0.0
    files: dict[str, list[Any]] = attrs.field(factory=dict)  # each one's size and SHA-256
    # Each item has rows of three: the members that have it, its entry in the checkpoint, and a
    # digest that is equal on members whose versions of the item can stand in for each other.
    items: dict[str, list[list[str]]] = attrs.field(factory=dict)
    # Each input has rows of two: the members that have it, and what they noted.
    inputs: dict[str, list[list[Any]]] = attrs.field(factory=dict)
    # Format 1 has these in place of `family` and `inputs`.
    notes: dict[str, str] = attrs.field(factory=dict)
    loop: str = ""

    @property
    def has_format_1(self) -> bool:
        return not self.family

    @property
    def has_alike_inputs(self) -> bool:
        """Return whether all members had the same values, so that another number could too."""
        values = (rows for rows in self.inputs.values() if rows[0][1]["kind"] == kinds.VALUE)
        return all(len(rows) == 1 for rows in values)

    def inputs_of(self, member: int) -> Inputs:
        """Return the inputs that this member noted when the record was written."""
        return {
            name: Input(**noted)
            for name, rows in self.inputs.items()
            for members, noted in rows
            if member in unpack_ranks(members)
        }

    def encode(self) -> bytes:
        return to_json({"format": FORMAT, "digest": digest_of(self), "record": self})


def merged_inputs(members: Sequence[Mapping[str, str]]) -> dict[str, list[list[Any]]]:
    """Join the members' inputs, each of which is JSON, into ``Record.inputs``.

    A file that one member writes or appends to is not noted as another member's input.
    """
    rows: dict[str, dict[str, list[int]]] = {}
    for member, inputs in enumerate(members):
        for name, text in inputs.items():
            rows.setdefault(name, {}).setdefault(text, []).append(member)
    found = {}
    for name, row in rows.items():
        noted = [(pack_ranks(ranks), json.loads(text)) for text, ranks in row.items()]
        present = {each["kind"] for _, each in noted}
        if kinds.APPENDED in present:
            chosen = {kinds.APPENDED}
        elif kinds.WRITTEN in present:
            chosen = {kinds.WRITTEN}
        else:
            chosen = present
        found[name] = [[ranks, each] for ranks, each in noted if each["kind"] in chosen]
    return found


def inputs_of(path: Path, record: Record, member: int) -> Inputs:
    """Return a member's inputs: the amended ones if there are any, or else the record's own."""
    if not has_amended(path, member):
        return record.inputs_of(member)
    file = _amendment(path, member)
    try:
        found = json.loads(file.read_bytes())
        return {name: Input(**noted) for name, noted in found.items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise damaged(path, f"{file.name} cannot be read ({one_line(str(error))})") from None


def _amendment(path: Path, member: object) -> Path:
    return path / f"inputs-{member}.json"


def has_amended(path: Path, member: int) -> bool:
    return _amendment(path, member).exists()


def amend(path: Path, member: int, inputs: Inputs) -> None:
    """Store inputs beside a record, which from now on replace those of this member."""
    draft = path / f"{DRAFT}{member}"
    with draft.open("wb") as file:
        file.write(to_json({name: each.as_data() for name, each in inputs.items()}))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(_amendment(path, member))


def accept(path: Path) -> None:
    """Let the next run use this record, whatever has changed.

    Each member of that run then amends the record with its own inputs.
    """
    (path / _ACCEPTED).touch()
    for each in path.glob(_amendment(path, "*").name):
        each.unlink()


def is_accepted(path: Path) -> bool:
    return (path / _ACCEPTED).exists()


def name_of(state: str, number: int) -> str:
    """Return the name of a record's folder in its home."""
    return FINISHED if state == FINISHED else f"{PROGRESS}-{number}"


def number_of(name: str) -> int:
    """Return the N of ``progress-N``, or 0 for any other name."""
    return int(found[1]) if (found := _NUMBERED.fullmatch(name)) else 0


def newest(home: Path) -> Path | None:
    """Return the home's finished record, or else its latest progress, or else None."""
    names = os.listdir(home) if home.exists() else []
    name = FINISHED if FINISHED in names else max(names, key=number_of, default="")
    return home / name if name == FINISHED or number_of(name) else None


def newest_sound(home: Path) -> Path | None:
    """Return the record to go on from, which is not progress whose weights have diverged."""
    path = newest(home)
    if path is None or (record := read(path)).is_finite or record.state != PROGRESS:
        return path
    return _newest_finite(home) or path


def _newest_finite(home: Path) -> Path | None:
    for name in sorted(filter(number_of, os.listdir(home)), key=number_of, reverse=True):
        with contextlib.suppress(ResumeError):
            if read(home / name).is_finite:
                return home / name
    return None


def read(path: Path) -> Record:
    """Read a record's ``record.json``. Raise if it is damaged, or from a later release."""
    try:
        found = json.loads((path / RECORD_FILE).read_bytes())
        if found["format"] > FORMAT:
            raise ResumeError(
                f"the record {shown_path(path)} has format {found['format']}, from a later pglife, "
                f"and this one reads format {FORMAT}. Upgrade pglife, or use another folder.",
                path=str(path),
            )
        if digest_of(found["record"]) != found["digest"]:
            raise ValueError("it has been altered")
        return Record(**{**found["record"], "key": Key(**found["record"]["key"])})
    except (FileNotFoundError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise damaged(path, f"{RECORD_FILE} cannot be read ({one_line(str(error))})") from None


def is_from_later(path: Path) -> bool:
    """Return whether the record has a format that only a later release can read."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        return bool(json.loads((path / RECORD_FILE).read_bytes())["format"] > FORMAT)
    return False


def all_in(folder: Path, slug: str = "*") -> Iterator[Path]:
    """Return the newest record of each call in the folder, or only of the stages with this slug."""
    homes = folder.glob(f"{slug}-{'[0-9a-f]' * 32}")
    return filter(None, map(newest, filter(Path.is_dir, homes)))


def receipt_of(file: Path) -> list[Any]:
    """Return the file's size and its SHA-256, as ``Record.files`` has them."""
    digest = hashlib.sha256()
    buffer = memoryview(bytearray(2**20))
    with file.open("rb", buffering=0) as stream:
        while count := stream.readinto(buffer):
            digest.update(buffer[:count])
        return [stream.tell(), digest.hexdigest()]


def require_sizes(path: Path, record: Record, names: Iterable[str] | None = None) -> None:
    """Raise unless the named files of the record, by default all, have their recorded sizes."""
    if names is None:
        names = record.files
    for name in names:
        try:
            size = (path / name).stat().st_size
            expected = record.files[name][0]
        except FileNotFoundError:
            raise damaged(path, f"{shown(name)} is missing") from None
        if size != expected:
            raise damaged(path, f"{shown(name)} has {size:,} bytes and not {expected:,}")


def verify(path: Path, record: Record, member: int, size: int) -> None:
    """Check this member's share of the record's files against their checksums."""
    names = sorted(record.files)[member::size]
    require_sizes(path, record, names)
    for name in names:
        if receipt_of(path / name) != record.files[name]:
            raise damaged(path, f"{shown(name)} has been altered")


def seal(draft: Path, record: Record) -> None:
    """Write ``record.json`` into a draft, and sync it to the disk."""
    with (draft / RECORD_FILE).open("wb") as file:
        file.write(record.encode())
        file.flush()
        os.fsync(file.fileno())
    _sync(draft)


def publish(draft: Path, name: str) -> None:
    """Turn a sealed draft into a record, by one rename that is then synced to the disk."""
    draft.rename(draft.with_name(name))
    _sync(draft.parent)
    _sync(draft.parent.parent)


def prune(home: Path, name: str = "", keep_last: int = 1) -> None:
    """Delete a home's drafts. Given the ``name`` of a new record, also delete what it replaces.

    A finished record replaces all progress. Otherwise the last ``keep_last`` records stay, and so
    does the newest whose weights are finite.
    """
    names = os.listdir(home) if home.exists() else []
    progress = sorted(filter(number_of, names), key=number_of)
    obsolete = progress if name else []
    if obsolete and name != FINISHED:
        finite = _newest_finite(home)
        obsolete = [each for each in progress[:-keep_last] if home / each != finite]
    drafts = [each for each in names if each.startswith(DRAFT)]
    for each in [*obsolete, *drafts]:
        shutil.rmtree(home / each, ignore_errors=True)
    if not name:
        return
    # A run that goes on from a record needs only the files that were deleted after it.
    remaining = [number_of(each) for each in progress if each not in obsolete]
    for number, _, folder in deleted_in(home):
        if all(number < each for each in remaining):
            shutil.rmtree(folder, ignore_errors=True)


def deleted_in(home: Path) -> list[tuple[int, int, Path]]:
    """Return the record's number, the member and the path of each ``deleted-N-R``, oldest first."""
    found = (re.fullmatch(rf"{DELETED}(\d+)-(\d+)", each) for each in os.listdir(home))
    return sorted((int(each[1]), int(each[2]), home / each[0]) for each in found if each)


def step_of(record: Record) -> str:
    """Return the record's next step, as a message shows it."""
    return ", inner step ".join(map(str, record.step))


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some file systems cannot sync a folder.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def shown_path(path: Path) -> str:
    return one_line(repr(str(path)), 1000)


def damaged(path: Path, how: str) -> ResumeError:
    """Return the error for a record whose files are not as they were written."""
    return ResumeError(
        f"the record {shown_path(path)} is damaged: {how}. Put back a copy of it, or delete it to "
        "run that stage from its start.",
        path=str(path),
    )


def misfit(path: Path, how: str, remedy: str = "Give it the same objects as before") -> ResumeError:
    """Return the error for a whole record that cannot be loaded into this run's objects."""
    return ResumeError(
        f"the record {shown_path(path)} does not fit: {how}. {remedy}, or change the stage's "
        "`version` to run it from its start.",
        path=str(path),
    )


def command(action: str, folder: Path, stage: str) -> str:
    """Return the ``pglife records`` command line that a message suggests."""
    return shlex.join(["pglife", "records", action, one_line(str(folder), 1000), one_line(stage)])


def unfinished(path: Path, record: Record, stage: str, reason: str) -> ResumeError:
    """Return the error for progress that this run can neither use nor silently drop."""
    folder = path.parent.parent
    return ResumeError(
        f"stage {shown(stage)} was stopped at step {step_of(record)}, and cannot go on as it is: "
        f"{reason}. What is drawn at random before a stage needs a seed, and what cannot "
        "change the result belongs in its `ignore`.\n"
        f"To go on all the same:   {command('accept', folder, stage)}\n"
        f"To start the stage anew: {command('drop', folder, stage)}",
        path=str(path),
    )


def unusable(path: Path, error: OSError) -> ResumeError:
    """Return the error for a folder that cannot be read or written."""
    remedy = "Give `resume` a folder that every rank can read and write."
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        remedy = "Make room there, and start the job again: it goes on from its last whole record."
    cause = one_line(error.strerror or str(error))
    return ResumeError(f"cannot use {shown_path(path)}: {cause}. {remedy}", path=str(path))
