"""The folder of a run: each call of a stage has a home in it for its records. Imports no torch."""

import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs

from pglife._diagnostics.handlers import Ignoring
from pglife._errors import ResumeError
from pglife._text import one_line, shown, to_json

FORMAT = 1
LIST = "record.json"
FINISHED, PROGRESS, ENDED = "finished", "progress", "ended"
DRAFT = "writing-"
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
        return re.sub(r"[^A-Za-z0-9_]+", "_", self.stage[-1])[:40]

    @property
    def home(self) -> str:
        return f"{self.slug}-{digest_of(self)}"

    def differences(self, other: "Key") -> list[str]:
        names = sorted(self.arguments.keys() | other.arguments.keys())
        changed = [n for n in names if self.arguments.get(n) != other.arguments.get(n)]
        return [
            *["another version"] * (self.version != other.version),
            *[f"a {'function' if other.is_call else 'block'}"] * (self.is_call != other.is_call),
            *(f"another value of {shown(name)}" for name in changed),
            *["another step of the loop around it"] * (self.position != other.position),
            *["other records before it"] * (self.history != other.history),
        ]


@attrs.frozen(kw_only=True)
class Record:
    """What ``record.json`` says."""

    key: Key
    state: str
    token: str  # stands for its outcome in the keys of later stages
    size: int
    notes: dict[str, str]  # digests that are not part of the key
    step: list[int] = attrs.field(factory=list)  # the next, of the outer loop and the inner
    loop: str = ""  # the history as the loop began
    written: float = 0.0
    files: dict[str, list[Any]] = attrs.field(factory=dict)  # bytes, and SHA-256
    # For each item: the members that have it, its entry in the checkpoint, and a digest that is
    # the same on members for which either's will do.
    items: dict[str, list[list[str]]] = attrs.field(factory=dict)

    def encode(self) -> bytes:
        return to_json({"format": FORMAT, "digest": digest_of(self), "record": self})


def name_of(state: str, number: int) -> str:
    return FINISHED if state == FINISHED else f"{PROGRESS}-{number}"


def number_of(name: str) -> int:
    return int(found[1]) if (found := _NUMBERED.fullmatch(name)) else 0


def newest(home: Path) -> Path | None:
    names = os.listdir(home) if home.exists() else []
    name = FINISHED if FINISHED in names else max(names, key=number_of, default="")
    return home / name if name == FINISHED or number_of(name) else None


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
    with Ignoring(OSError, ValueError, TypeError, KeyError, RecursionError):
        return bool(json.loads((path / LIST).read_bytes())["format"] > FORMAT)
    return False


def all_in(folder: Path, slug: str = "*") -> Iterator[Path]:
    """The newest record of each call."""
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
    """This member's share of the files."""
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


def prune(home: Path, name: str = "") -> None:
    """Delete the drafts, and all progress from before the record with this name."""
    for each in os.listdir(home) if home.exists() else ():
        is_older = number_of(each) and (name == FINISHED or number_of(each) < number_of(name))
        if is_older or each.startswith(DRAFT):
            shutil.rmtree(home / each, ignore_errors=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with Ignoring(OSError):  # some file systems cannot sync a folder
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


def unusable(path: Path, error: OSError) -> ResumeError:
    remedy = "Give `resume` a folder that every rank can read and write."
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        remedy = "Make room there, and start the job again: it goes on from its last whole record."
    cause = one_line(error.strerror or str(error))
    return ResumeError(f"cannot use {shown_path(path)}: {cause}. {remedy}", path=str(path))
