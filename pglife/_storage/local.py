"""Locations that the operating system can open: local disks, NFS, Lustre and mounted buckets."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TypeVar

import attrs

from pglife._storage.location import Location

T = TypeVar("T")


@attrs.frozen(repr=False)
class LocalLocation(Location):
    """A path in the file system."""

    def __str__(self) -> str:
        return self.path

    @property
    def address(self) -> str:
        return self.path

    @property
    def local(self) -> Path:
        return Path(self.path)

    def absolute(self) -> Location:
        return LocalLocation(os.path.realpath(self.path))

    def anchored(self) -> Location:
        return LocalLocation(str(self.local.absolute()))

    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def names(self) -> list[str]:
        try:
            return os.listdir(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def walk(self) -> Iterator[str]:
        for folder, _, names in os.walk(self.path):
            for name in names:
                yield os.path.relpath(os.path.join(folder, name), self.path)

    def size(self) -> int:
        return os.stat(self.path).st_size

    def make(self) -> None:
        # This calls mkdir even if a network mount remembers the folder as missing, and that call
        # makes the mount ask its server again.
        os.makedirs(self.path, exist_ok=True)

    def reading(self) -> IO[bytes]:
        return open(self.path, "rb")

    @contextlib.contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        with open(self.path, "wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())

    def touch(self) -> None:
        with contextlib.suppress(FileExistsError):
            open(self.path, "xb").close()

    def sync(self) -> None:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # Some file systems cannot sync a folder.
                os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def remove(self) -> None:
        self.local.unlink(missing_ok=True)

    def remove_tree(self) -> None:
        # Another rank may be deleting the same files, so only what is still there is an error.
        shutil.rmtree(self.path, ignore_errors=True)
        if os.path.lexists(self.path):
            shutil.rmtree(self.path)

    def retrying(self, task: Callable[[], T]) -> T:
        """Run the task once, since a mount's own client retries what is transient."""
        return task()
