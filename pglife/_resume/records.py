"""A record's manifest, which is the file ``record.json``, and the errors about records.

``disk/homes.py`` says where records lie, and ``docs/reference/formats.md`` describes the format.
This module imports no torch, so that the command line starts quickly.
"""

import contextlib
import errno
import hashlib
import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from pglife._errors import ResumeError
from pglife._resume.inputs import kinds
from pglife._resume.inputs.kinds import Input, Inputs
from pglife._storage.location import Location
from pglife._text import one_line, pack_ranks, shown, to_json, unpack_ranks

FORMAT = 3
RECORD_FILE = "record.json"
# These are the states of a record.
FINISHED = "finished"  # The stage has finished.
PROGRESS = "progress"  # Its loop has steps left.
ENDED = "ended"  # Its loop has ended, and the code after the loop has yet to run.
STARTED = "started"  # It has asked for `Stage.folder`. This is also the name of such a record.
_MEMBERS_MANIFEST = re.compile(r"record-\d+\.json")
_ADVICE_ON_INPUTS = (
    "What is drawn at random before a stage needs a seed, and what cannot change the result "
    "belongs in its `ignore`."
)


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
    arguments: dict[str, str] = attrs.field(factory=dict)  # those that are short and no secret
    folder: str = ""  # the home that has the files of `Stage.folder`, if not the record's own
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

    def is_only_first_members(self, item: str) -> bool:
        """Return whether the first of several members had this item, and no other did."""
        return self.size > 1 and [row[0] for row in self.items[item]] == [pack_ranks([0])]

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


def manifest_name(member: int) -> str:
    """Return the name of a member's manifest in a record ``started``, which each writes alone."""
    return f"record-{member}.json"


def manifest_of(path: Location) -> Location | None:
    """Return a record's manifest. Of a record ``started``, return any that is whole, or None."""
    if path.name != STARTED:
        return path / RECORD_FILE
    names = sorted(filter(_MEMBERS_MANIFEST.fullmatch, path.names()))
    return next(filter(is_whole, (path / name for name in names)), None)


def is_whole(manifest: Location) -> bool:
    """Return whether a manifest has been written to its end."""
    try:
        json.loads(manifest.read())
    except (FileNotFoundError, ValueError, RecursionError):
        return False
    return True


def read(path: Location) -> Record:
    """Read a record's ``record.json``. Raise if it is damaged, or from a later release."""
    try:
        found = json.loads((manifest_of(path) or path / RECORD_FILE).read())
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


def is_from_later(path: Location) -> bool:
    """Return whether the record has a format that only a later release can read."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        return bool(json.loads((path / RECORD_FILE).read())["format"] > FORMAT)
    return False


def receipt_of(file: Location) -> list[Any]:
    """Return the file's size and its SHA-256, as ``Record.files`` has them."""

    def task() -> list[Any]:
        digest = hashlib.sha256()
        size = 0
        with file.reading() as stream:
            while data := stream.read(2**20 if file.local else 2**25):
                digest.update(data)
                size += len(data)
        return [size, digest.hexdigest()]

    return file.retrying(task)


def require_sizes(path: Location, record: Record, names: Iterable[str] | None = None) -> None:
    """Raise unless the named files of the record, by default all, have their recorded sizes."""
    if names is None:
        names = record.files
    for name in names:
        try:
            size = (path / name).size()
            expected = record.files[name][0]
        except FileNotFoundError:
            raise damaged(path, f"{shown(name)} is missing") from None
        if size != expected:
            raise damaged(path, f"{shown(name)} has {size:,} bytes and not {expected:,}")


def verify(path: Location, record: Record, member: int, size: int) -> None:
    """Check this member's share of the record's files against their checksums."""
    names = sorted(record.files)[member::size]
    require_sizes(path, record, names)
    for name in names:
        if receipt_of(path / name) != record.files[name]:
            raise damaged(path, f"{shown(name)} has been altered")


def step_of(record: Record) -> str:
    """Return the record's next step, as a message shows it."""
    return ", inner step ".join(map(str, record.step))


def shown_path(path: Location) -> str:
    return one_line(repr(str(path)), 1000)


def damaged(path: Location, how: str) -> ResumeError:
    """Return the error for a record whose files are not as they were written."""
    return ResumeError(
        f"the record {shown_path(path)} is damaged: {how}. Put back a copy of it, or delete it to "
        "run that stage from its start.",
        path=str(path),
    )


def misfit(
    path: Location, how: str, remedy: str = "Give it the same objects as before"
) -> ResumeError:
    """Return the error for a whole record that cannot be loaded into this run's objects."""
    return ResumeError(
        f"the record {shown_path(path)} does not fit: {how}. {remedy}, or change the stage's "
        "`version` to run it from its start.",
        path=str(path),
    )


def command(action: str, folder: Location, stage: str) -> str:
    """Return the ``pglife records`` command line that a message suggests."""
    return shlex.join(["pglife", "records", action, one_line(str(folder), 1000), one_line(stage)])


def unfinished(
    path: Location, record: Record, stage: str, reason: str, advice: str = _ADVICE_ON_INPUTS
) -> ResumeError:
    """Return the error for progress that this run can neither use nor silently drop."""
    folder = path.parent.parent
    where = "has left files in its `stage.folder`"
    if record.state == PROGRESS:
        where = f"was stopped at step {step_of(record)}"
    elif record.state == ENDED:
        where = "has a record of its loop's end"
    return ResumeError(
        f"stage {shown(stage)} {where}, and cannot go on as it is: {reason}. {advice}\n"
        f"To go on all the same:   {command('accept', folder, stage)}\n"
        f"To start the stage anew: {command('drop', folder, stage)}",
        path=str(path),
    )


def unusable(path: Location, error: OSError) -> ResumeError:
    """Return the error for a folder that cannot be read or written."""
    remedy = "Give `resume` a folder that every rank can read and write."
    if path.local is None:
        remedy = "Check that it exists, and that every rank may list, read, write and delete there."
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        remedy = "Make room there, and start the job again: it goes on from its last whole record."
    cause = one_line(error.strerror or str(error), 400).rstrip(".")
    return ResumeError(f"cannot use {shown_path(path)}: {cause}. {remedy}", path=str(path))
