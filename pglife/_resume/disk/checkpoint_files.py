"""The writer and the reader of ``torch.distributed.checkpoint``, on a record's ``Location``.

Both do all their work on files through their attribute ``fs``, which is replaced here. The files
are the same as ``dcp.save`` writes. Importing this module imports DCP, which takes a second.
"""

import contextlib
import hashlib
import io
import os
from collections.abc import Generator
from typing import IO, Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystemBase

from pglife._os import threads
from pglife._storage.location import Location

_TEMPORARY = ".tmp"
_WORTH_A_THREAD = 2**20  # bytes


class _Receipting(io.RawIOBase):
    """A stream that counts and hashes what is written, so that no file has to be read back."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._size = 0
        self._digest = hashlib.sha256()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        hashing = None
        if len(view) < _WORTH_A_THREAD:
            self._digest.update(view)
        else:
            hashing = threads.in_background("checksum", lambda: self._digest.update(view))
        try:
            self._stream.write(view)
        finally:
            if hashing:
                hashing.join()
        self._size += len(view)
        return len(view)

    def tell(self) -> int:
        return self._size

    @property
    def receipt(self) -> list[Any]:
        """The size and the SHA-256, as ``Record.files`` has them."""
        return [self._size, self._digest.hexdigest()]


class CheckpointFiles(FileSystemBase):
    """The files of one record. DCP's paths are only their names."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self.receipts: dict[str, list[Any]] = {}  # for each file that has been written

    @contextlib.contextmanager
    def create_stream(self, path: Any, mode: str) -> Generator[Any, None, None]:
        # DCP renames its metadata into place. Here the manifest, which comes later, does that job.
        name = os.fspath(path).removesuffix(_TEMPORARY)
        if "r" in mode:
            with (self._folder / name).reading() as stream:
                yield stream
            return
        with (self._folder / name).writing() as stream:
            receipting = _Receipting(stream)
            yield receipting
        self.receipts[name] = receipting.receipt

    def concat_path(self, path: Any, suffix: str) -> str:
        return suffix

    def init_path(self, path: Any) -> str:
        return ""

    def rename(self, path: Any, new_path: Any) -> None:
        """Do nothing, since ``create_stream`` has given the file its last name."""

    def mkdir(self, path: Any) -> None:
        """Do nothing, since a draft's folder is made only once the first member has made it."""

    def exists(self, path: Any) -> bool:
        """Return False. DCP asks only about the metadata of a new draft."""
        return False

    def rm_file(self, path: Any) -> None:
        (self._folder / os.fspath(path)).remove()

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True


def writer_of(files: CheckpointFiles) -> Any:
    """Return DCP's writer for these files, which are synced as they are closed."""
    # Every tensor is on the host already, and copying ahead would initialise a device.
    writer: Any = dcp.FileSystemWriter(".", sync_files=False, per_thread_copy_ahead=0)
    writer.fs = files
    return writer


def reader_of(folder: Location) -> Any:
    reader: Any = dcp.FileSystemReader(".")
    reader.fs = CheckpointFiles(folder)
    return reader
