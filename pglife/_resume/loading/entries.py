"""Single entries of a record's checkpoint, each read whole onto the CPU and checked for damage.

The manifest has checksums only of whole files. But the name of a tensor's entry holds a digest of
its content, and each shard of a DTensor is a zip archive with checksums of its own.
"""

import collections
import contextlib
import hashlib
import io
import pickle
import re
import threading
import weakref
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import torch

from pglife._errors import ResumeError
from pglife._resume import records
from pglife._resume.disk import homes
from pglife._resume.records import Record, shown_path
from pglife._storage.location import Location
from pglife._text import shown
from pglife._torch import tensors

_METADATA = ".metadata"
_DIGEST = re.compile(r"@(?:pickle-)?([0-9a-f]{32})$")
_MOST_OPEN = 128


class Replaced(ResumeError):
    """A live job has deleted the record while it was being read."""


class Entries:
    """The checkpoint of one record."""

    def __init__(self, path: Location, record: Record) -> None:
        self.path = path
        self.record = record
        self._lock = threading.Lock()
        self._verified: set[str] = set()  # the files that have been checked as a whole
        self._streams: dict[str, IO[bytes]] = {}
        with self._reading():
            self._hold_files()
            records.require_sizes(path, record)
            data = (path / _METADATA).read()
            if [len(data), hashlib.sha256(data).hexdigest()] != record.files[_METADATA]:
                raise records.damaged(path, f"{shown(_METADATA)} has been altered")
        metadata = pickle.loads(data)
        self._layouts = metadata.state_dict_metadata
        self._shards = collections.defaultdict(list)
        for index, place in metadata.storage_data.items():
            self._shards[index.fqn].append((index.offset, place))

    def _hold_files(self) -> None:
        """Open local files now, so that they stay readable if a live job replaces the record."""
        if self.path.local and len(self.record.files) <= _MOST_OPEN:
            opened = contextlib.ExitStack()
            weakref.finalize(self, opened.close)
            for name in self.record.files:
                with contextlib.suppress(FileNotFoundError):
                    self._streams[name] = opened.enter_context((self.path / name).reading())

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Return a context that tells a record which has gone from one that is damaged."""
        try:
            yield
        except (OSError, ResumeError) as error:
            if self.path not in homes.records_in(self.path.parent):
                raise Replaced(
                    f"the record {shown_path(self.path)} was deleted while it was being read, as "
                    "a live job does with its next save. Load it again, or give the loop a larger "
                    "`keep_last`.",
                    path=str(self.path),
                ) from None
            if isinstance(error, OSError):
                raise records.unusable(self.path, error) from None
            raise

    def length_of(self, entry: str) -> int:
        """Return the number of bytes that an entry takes."""
        return sum(place.length for _, place in self._shards[entry])

    def read(self, entry: str) -> torch.Tensor:
        """Return an entry as a new tensor, with its shards joined."""
        layout = self._layouts[entry]
        whole = torch.empty(layout.size, dtype=layout.properties.dtype, device="cpu")
        digest = _DIGEST.search(entry)
        count = 0
        with self._reading():
            for offsets, place in self._shards[entry]:
                shard = self._shard(place, is_checked_later=bool(digest))
                part = whole
                try:
                    for dim, (offset, size) in enumerate(zip(offsets, shard.shape, strict=True)):
                        part = part.narrow(dim, offset, size) if size else part.narrow(dim, 0, 0)
                    part.copy_(shard)
                except (RuntimeError, ValueError, IndexError):
                    self._verify(place.relative_path)
                    raise
                count += shard.numel()
            if digest and tensors.digest(whole) != digest[1]:
                raise records.damaged(self.path, f"{shown(entry)} has been altered")
        if count != whole.numel():
            raise records.damaged(self.path, f"it lacks a part of {shown(entry)}")
        return whole

    def _shard(self, place: Any, *, is_checked_later: bool) -> torch.Tensor:
        name = place.relative_path
        data = io.BytesIO(self._bytes_at(name, place.offset, place.length))
        # torch can be told to write no checksums, so only the file's own proves damage.
        if not (is_checked_later or _has_sound_checksums(data)):
            self._verify(name)
        data.seek(0)
        try:
            shard: torch.Tensor = torch.load(data, map_location="cpu", weights_only=True)
        except Exception:
            self._verify(name)
            raise
        return shard.detach()

    def _bytes_at(self, name: str, offset: int, length: int) -> bytes:
        def task() -> bytes:
            held = self._streams.get(name)
            with contextlib.nullcontext(held) if held else (self.path / name).reading() as stream:
                stream.seek(offset)
                return stream.read(length)

        with self._lock:
            return self.path.retrying(task)

    def _verify(self, name: str) -> None:
        """Raise if a file does not have its checksum. This reads all of it."""
        if name not in self._verified:
            if records.receipt_of(self.path / name) != self.record.files[name]:
                raise records.damaged(self.path, f"{shown(name)} has been altered")
            self._verified.add(name)


def _has_sound_checksums(data: IO[bytes]) -> bool:
    try:
        with zipfile.ZipFile(data) as archive:
            return archive.testzip() is None
    except Exception:  # Damage to an archive's headers shows as errors of many classes.
        return False
