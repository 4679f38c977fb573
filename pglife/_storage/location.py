"""A file or folder on any kind of storage, with only the operations that all kinds have.

There is no rename, no lock and no append. A file that is being written may be seen half done.
Every failure is an ``OSError``.
"""

import abc
import posixpath
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, TypeVar

import attrs

from pglife._text import without_credentials

T = TypeVar("T")
L = TypeVar("L", bound="Location")


@attrs.frozen(repr=False)
class Location(abc.ABC):
    """A path on some storage. As text, it holds no credentials."""

    path: str

    def __truediv__(self: L, name: str) -> L:
        return attrs.evolve(self, path=posixpath.join(self.path, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self: L) -> L:
        return attrs.evolve(self, path=posixpath.dirname(self.path))

    def __str__(self) -> str:
        return without_credentials(self.address)

    def __repr__(self) -> str:
        return repr(str(self))

    @property
    @abc.abstractmethod
    def address(self) -> str:
        """The path or URL by which other libraries can open this, with any credentials."""

    @property
    @abc.abstractmethod
    def local(self) -> Path | None:
        """The path for the operating system, or None behind a URL."""

    @abc.abstractmethod
    def absolute(self) -> "Location":
        """Return the same place in a form that a change of the working directory does not move."""

    def anchored(self) -> "Location":
        """Do as ``absolute`` does, but follow no links, and so never wait for the storage."""
        return self.absolute()

    @abc.abstractmethod
    def is_folder(self) -> bool:
        """Return whether this is a folder. On an object store, an empty one is none."""

    @abc.abstractmethod
    def names(self) -> list[str]:
        """Return the names in this folder, or none if it is missing.

        A network mount may remember for a minute that a path was missing, but it lists afresh. So
        this is the way to ask whether another host has made a file.
        """

    @abc.abstractmethod
    def walk(self) -> Iterator[str]:
        """Yield the relative path of each file below this folder."""

    @abc.abstractmethod
    def size(self) -> int:
        """Return the size of this file in bytes."""

    @abc.abstractmethod
    def make(self) -> None:
        """Make this folder and those above it, unless they are there."""

    @abc.abstractmethod
    def reading(self) -> AbstractContextManager[IO[bytes]]:
        """Open this file for reading."""

    @abc.abstractmethod
    def writing(self) -> AbstractContextManager[IO[bytes]]:
        """Open this file for writing. It outlasts a loss of power once the block has ended."""

    @abc.abstractmethod
    def touch(self) -> None:
        """Make an empty file, for which a full disk usually still has room."""

    @abc.abstractmethod
    def sync(self) -> None:
        """Make the names in this folder outlast a loss of power."""

    @abc.abstractmethod
    def remove(self) -> None:
        """Delete this file, if it is there."""

    @abc.abstractmethod
    def remove_tree(self) -> None:
        """Delete this folder with all that is in it, if it is there."""

    @abc.abstractmethod
    def retrying(self, task: Callable[[], T]) -> T:
        """Run a task that uses this storage, and run it again after a transient error.

        The other methods do so themselves, except ``reading`` and ``writing``.
        """

    def abort_uploads(self, is_abandoned: Callable[[str], bool]) -> None:
        """Abort unfinished uploads below this folder, chosen by their relative paths.

        Only an object store has any. It charges for their parts, and no listing shows them.
        """
        return

    def read(self) -> bytes:
        def task() -> bytes:
            with self.reading() as stream:
                return stream.read()

        return self.retrying(task)

    def write(self, data: bytes) -> None:
        def task() -> None:
            with self.writing() as stream:
                stream.write(data)

        self.retrying(task)
