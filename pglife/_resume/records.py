"""The folder of a run: each call of a stage has a home in it for its records. Imports no torch."""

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
LIST = "record.json"
FINISHED, PROGRESS, ENDED = "finished", "progress", "ended"
DRAFT = "writing-"
DELETED = "deleted-"  # This begins the name of a folder of files that a loop has deleted.
_ACCEPTED = "accepted"
_NUMBERED = re.compile(r"progress-(\d+)")


def digest_of(*values: object) -> str:
    text = json.dumps(values, default=attrs.asdict, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@attrs.frozen(kw_only=True)
class Key:
    stage: list[str]  # outermost first
    version: str | None
    is_call: bool  # of a decorated function. A block cannot be skipped.
    arguments: dict[str, str]  # a digest for each
    position: list[int]  # in the `keep` loops around it
    history: str

    @property
    def slug(self) -> str:
        return self.slug_of(self.stage[-1])

    @staticmethod
    def slug_of(name: str) -> str:
        return re.sub(r"[^A-Za-z0-9_]+", "_", name)[:40]

    @property
    def home(self) -> str:
        return f"{self.slug}-{digest_of(self)}"

    def differences(self, other: "Key") -> list[str]:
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
    """What ``record.json`` says."""

    key: Key
    state: str
    token: str  # stands for its outcome among the inputs of later stages
    size: int
    call: str = ""  # is the same for the generations of one call
    family: str = ""  # is the same for calls that differ only in their arguments or their count
    step: list[int] = attrs.field(factory=list)  # the next, of the outer loop and the inner
    is_finite: bool = True  # whether all its weights are
    written: float = 0.0
    files: dict[str, list[Any]] = attrs.field(factory=dict)  # bytes, and SHA-256
    # For each item: the members that have it, its entry in the checkpoint, and a digest that is
    # the same on members for which either's will do.
    items: dict[str, list[list[str]]] = attrs.field(factory=dict)
    # For each input: the members that have it, and what they noted.
    inputs: dict[str, list[list[Any]]] = attrs.field(factory=dict)
    # Format 1 has these in place of `family` and `inputs`.
    notes: dict[str, str] = attrs.field(factory=dict)
    loop: str = ""

    @property
    def has_format_1(self) -> bool:
        return not self.family

    @property
    def has_alike_inputs(self) -> bool:
        """Whether all members had the same values, and so another number could have them too."""
        return all(len(e) == 1 for e in self.inputs.values() if e[0][1]["kind"] == kinds.VALUE)

    def inputs_of(self, member: int) -> Inputs:
        return {
            name: Input(**noted)
            for name, rows in self.inputs.items()
            for members, noted in rows
            if member in unpack_ranks(members)
        }

    def encode(self) -> bytes:
        return to_json({"format": FORMAT, "digest": digest_of(self), "record": self})


def merged_inputs(members: Sequence[Mapping[str, str]]) -> dict[str, list[list[Any]]]:
    """Join the members' inputs. What one member writes or appends to is no other's input."""
    rows: dict[str, dict[str, list[int]]] = {}
    for member, inputs in enumerate(members):
        for name, text in inputs.items():
            rows.setdefault(name, {}).setdefault(text, []).append(member)
    found = {}
    for name, row in rows.items():
        noted = [(pack_ranks(ranks), json.loads(text)) for text, ranks in row.items()]
        present = {each["kind"] for _, each in noted}
        chosen = next(
            ({each} for each in (kinds.APPENDED, kinds.WRITTEN) if each in present), present
        )
        found[name] = [[ranks, each] for ranks, each in noted if each["kind"] in chosen]
    return found


def inputs_of(path: Path, record: Record, member: int) -> Inputs:
    """Return those that the member has amended, or else the record's own."""
    if not has_amended(path, member):
        return record.inputs_of(member)
    try:
        found = json.loads((file := _amendment(path, member)).read_bytes())
        return {name: Input(**noted) for name, noted in found.items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise damaged(path, f"{file.name} cannot be read ({one_line(str(error))})") from None


def _amendment(path: Path, member: object) -> Path:
    return path / f"inputs-{member}.json"


def has_amended(path: Path, member: int) -> bool:
    return _amendment(path, member).exists()


def amend(path: Path, member: int, inputs: Inputs) -> None:
    draft = path / f"{DRAFT}{member}"
    with draft.open("wb") as file:
        file.write(to_json({name: each.as_data() for name, each in inputs.items()}))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(_amendment(path, member))


def accept(path: Path) -> None:
    """Each member of the next run then amends the record with its own inputs."""
    (path / _ACCEPTED).touch()
    for each in path.glob(_amendment(path, "*").name):
        each.unlink()


def is_accepted(path: Path) -> bool:
    return (path / _ACCEPTED).exists()


def name_of(state: str, number: int) -> str:
    return FINISHED if state == FINISHED else f"{PROGRESS}-{number}"


def number_of(name: str) -> int:
    return int(found[1]) if (found := _NUMBERED.fullmatch(name)) else 0


def newest(home: Path) -> Path | None:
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
    try:
        found = json.loads((path / LIST).read_bytes())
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
        raise damaged(path, f"{LIST} cannot be read ({one_line(str(error))})") from None


def is_from_later(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        return bool(json.loads((path / LIST).read_bytes())["format"] > FORMAT)
    return False


def all_in(folder: Path, slug: str = "*") -> Iterator[Path]:
    """Return the newest record of each call."""
    homes = folder.glob(f"{slug}-{'[0-9a-f]' * 32}")
    return filter(None, map(newest, filter(Path.is_dir, homes)))


def receipt_of(file: Path) -> list[Any]:
    digest, buffer = hashlib.sha256(), memoryview(bytearray(2**20))
    with file.open("rb", buffering=0) as stream:
        while count := stream.readinto(buffer):
            digest.update(buffer[:count])
        return [stream.tell(), digest.hexdigest()]


def require_sizes(path: Path, record: Record, names: Iterable[str] | None = None) -> None:
    for name in record.files if names is None else names:
        try:
            size, expected = (path / name).stat().st_size, record.files[name][0]
        except FileNotFoundError:
            raise damaged(path, f"{shown(name)} is missing") from None
        if size != expected:
            raise damaged(path, f"{shown(name)} has {size:,} bytes and not {expected:,}")


def verify(path: Path, record: Record, member: int, size: int) -> None:
    """Check this member's share of the record's files against their checksums."""
    require_sizes(path, record, names := sorted(record.files)[member::size])
    for name in names:
        if receipt_of(path / name) != record.files[name]:
            raise damaged(path, f"{shown(name)} has been altered")


def seal(draft: Path, record: Record) -> None:
    with (draft / LIST).open("wb") as file:
        file.write(record.encode())
        file.flush()
        os.fsync(file.fileno())
    _sync(draft)


def publish(draft: Path, name: str) -> None:
    draft.rename(draft.with_name(name))
    _sync(draft.parent)
    _sync(draft.parent.parent)


def prune(home: Path, name: str = "", keep_last: int = 1) -> None:
    """Delete the drafts. After the record with this name, delete the progress that is spare."""
    names = os.listdir(home) if home.exists() else []
    spare = sorted(filter(number_of, names), key=number_of) if name else []
    if spare and name != FINISHED:
        finite = _newest_finite(home)
        spare = [each for each in spare[:-keep_last] if home / each != finite]
    for each in [*spare, *(each for each in names if each.startswith(DRAFT))]:
        shutil.rmtree(home / each, ignore_errors=True)
    kept = [number_of(each) for each in names if number_of(each) and each not in spare]
    for number, _, folder in deleted_in(home) if name else ():
        if all(number < each for each in kept):
            shutil.rmtree(folder, ignore_errors=True)


def deleted_in(home: Path) -> list[tuple[int, int, Path]]:
    """Return each folder of deleted files with its record's number and its member, oldest first."""
    found = (re.fullmatch(rf"{DELETED}(\d+)-(\d+)", each) for each in os.listdir(home))
    return sorted((int(each[1]), int(each[2]), home / each[0]) for each in found if each)


def step_of(record: Record) -> str:
    return ", inner step ".join(map(str, record.step))


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some file systems cannot sync a folder
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def shown_path(path: Path) -> str:
    return one_line(repr(str(path)), 1000)


def damaged(path: Path, how: str) -> ResumeError:
    return ResumeError(
        f"the record {shown_path(path)} is damaged: {how}. Put back a copy of it, or delete it to "
        "run that stage from its start.",
        path=str(path),
    )


def misfit(path: Path, how: str, remedy: str = "Give it the same objects as before") -> ResumeError:
    return ResumeError(
        f"the record {shown_path(path)} does not fit: {how}. {remedy}, or change the stage's "
        "`version` to run it from its start.",
        path=str(path),
    )


def command(action: str, folder: Path, stage: str) -> str:
    return shlex.join(["pglife", "records", action, one_line(str(folder), 1000), one_line(stage)])


def unfinished(path: Path, record: Record, stage: str, reason: str) -> ResumeError:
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
    remedy = "Give `resume` a folder that every rank can read and write."
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        remedy = "Make room there, and start the job again: it goes on from its last whole record."
    cause = one_line(error.strerror or str(error))
    return ResumeError(f"cannot use {shown_path(path)}: {cause}. {remedy}", path=str(path))
