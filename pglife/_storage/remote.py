"""Locations behind a URL, such as ``s3://bucket/run``, which fsspec and its drivers open."""

import contextlib
import errno
import functools
import glob
import os
import posixpath
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

import attrs
import tenacity

from pglife._storage.location import Location
from pglife._text import secrets_in
from pglife._timing import timing

T = TypeVar("T")

# These stores have no folders, and to make one there would make its bucket.
_FLAT = frozenset(["s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "oci", "tos", "cos"])
_READ_AHEAD = 2**20  # The drivers' own 50 MiB would be fetched for each small item.
_MOST_FOLDERS = 1000
_LASTING_ERRORS = (
    *(FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError),
    *(NotImplementedError, ValueError, TypeError),
)
_LASTING_CODES = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EINVAL, errno.EROFS


class StorageError(OSError):
    """An error of a driver that may pass, such as a lost connection or a busy server."""


class Driver:
    """The fsspec file system for one URL, and the handling of its errors."""

    def __init__(self, url: str) -> None:
        import fsspec  # type: ignore[import-untyped]  # This comes with torch.

        self.url = url
        self._secrets = secrets_in(url)
        self._has_answered = False
        self._is_retrying = threading.local()
        self.folders: set[str] = set()  # some paths that have lately been folders
        self.fs, self.root = fsspec.url_to_fs(url, skip_instance_cache=True)
        # Other ranks and jobs change the folder, so no listing may come from a cache.
        self.fs.dircache.use_listings_cache = False
        protocols = self.fs.protocol
        self.is_flat = not _FLAT.isdisjoint([protocols] if type(protocols) is str else protocols)

    def call(self, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Call the driver once. Its error becomes an ``OSError`` that shows no credentials."""
        try:
            result = function(*arguments, **options)
        except Exception as error:
            translated = self._translated(error)
        else:
            self._has_answered = True
            return result
        raise translated  # This is outside the handler, so that no traceback shows the original.

    def _translated(self, error: Exception) -> OSError:
        text = getattr(error, "strerror", None) or str(error) or type(error).__name__
        for secret in self._secrets:
            text = text.replace(secret, "***")
        code = error.errno if isinstance(error, OSError) else None
        if isinstance(error, FileNotFoundError):
            self._has_answered = True
            return FileNotFoundError(errno.ENOENT, text)
        if isinstance(error, _LASTING_ERRORS) or code in _LASTING_CODES:
            return OSError(code or errno.EINVAL, text)
        return StorageError(errno.EIO, text)

    def retrying(self, task: Callable[[], T]) -> T:
        """Run the task, and again after each transient error for ``timing.storage_outage``.

        A store that has never answered is tried only once, since its address is probably wrong.
        """
        if not self._has_answered or getattr(self._is_retrying, "value", False):
            return task()
        retry = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            stop=tenacity.stop_after_delay(timing.storage_outage) & tenacity.stop_after_attempt(3),
            wait=tenacity.wait_random_exponential(0.1, max=5),
            reraise=True,
        )
        self._is_retrying.value = True
        try:
            return retry(task)
        finally:
            self._is_retrying.value = False

    def ask(self, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Call the driver, and again after a transient error."""
        return self.retrying(lambda: self.call(function, *arguments, **options))


def _is_transient(error: BaseException | None) -> bool:
    """Return whether a ``StorageError`` has led to this. ``torch.save`` raises one of its own."""
    while error is not None and not isinstance(error, StorageError):
        error = error.__cause__ or error.__context__
    return error is not None


@functools.lru_cache(64)
def driver_for(url: str, pid: int) -> Driver:
    """Return the driver for a URL. A forked child needs its own, hence the ``pid``."""
    return Driver(url)


class _Stream:
    """A driver's open file, whose errors are translated."""

    def __init__(self, driver: Driver, stream: Any) -> None:
        self._driver = driver
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._stream, name)
        return functools.partial(self._driver.call, found) if callable(found) else found


@attrs.frozen(repr=False)
class RemoteLocation(Location):
    """A place below a URL. Its ``path`` begins with a slash, which stands for that URL."""

    url: str

    @property
    def _driver(self) -> Driver:
        return driver_for(self.url, os.getpid())

    @property
    def _key(self) -> str:
        """The path by which the driver knows this place."""
        return (self._driver.root.rstrip("/") + self.path).rstrip("/") or "/"

    @property
    def address(self) -> str:
        # In a chain of URLs, such as `simplecache::s3://a`, the first that has a path takes ours.
        links = self.url.split("::")
        index = next(n for n, each in enumerate(links) if "://" in each)
        base, mark, query = links[index].partition("?")
        links[index] = base.removesuffix("/") + self.path.rstrip("/") + mark + query
        return "::".join(links)

    @property
    def local(self) -> None:
        return None

    def absolute(self) -> Location:
        return self

    def is_folder(self) -> bool:
        driver = self._driver
        try:
            return bool(driver.ask(driver.fs.info, self._key)["type"] == "directory")
        except FileNotFoundError:
            return False

    def _may_be_listed(self) -> bool:
        """Return whether this is a folder, or was one when this process last used it.

        Asked to list a missing folder, s3fs would list the whole one above it. To ask first takes
        two more requests.
        """
        if self.path not in self._driver.folders and not self.is_folder():
            return False
        self._note_folder()
        return True

    def _note_folder(self) -> None:
        folders = self._driver.folders
        if len(folders) > _MOST_FOLDERS:
            folders.clear()
        folders.add(self.path)

    def names(self) -> list[str]:
        driver = self._driver
        if not self._may_be_listed():
            return []
        try:
            found = driver.ask(driver.fs.ls, self._key, detail=False)
        except FileNotFoundError:
            driver.folders.discard(self.path)
            return []
        inside = (each.rstrip("/") for each in found if each.strip("/") != self._key.strip("/"))
        return list(map(posixpath.basename, inside))

    def _files(self) -> list[str]:
        """Return the driver's paths of all files below this folder."""
        driver = self._driver
        return driver.ask(driver.fs.find, self._key) if self._may_be_listed() else []

    def walk(self) -> Iterator[str]:
        for each in self._files():
            if not each.endswith("/"):  # Some tools mark a folder with such an object.
                yield each.lstrip("/").removeprefix(self._key.strip("/") + "/")

    def size(self) -> int:
        driver = self._driver
        return int(driver.ask(driver.fs.info, self._key)["size"])

    def make(self) -> None:
        driver = self._driver
        if not driver.is_flat:
            driver.ask(driver.fs.makedirs, self._key, exist_ok=True)

    @contextlib.contextmanager
    def reading(self) -> Iterator[IO[bytes]]:
        driver = self._driver
        stream: Any = _Stream(driver, driver.call(driver.fs.open, self._key, "rb", _READ_AHEAD))
        with contextlib.closing(stream):
            yield stream

    @contextlib.contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        driver = self._driver
        stream: Any = _Stream(driver, driver.call(driver.fs.open, self._key, "wb"))
        with contextlib.closing(stream):
            yield stream

    def read(self) -> bytes:
        driver = self._driver
        return bytes(driver.ask(driver.fs.cat_file, self._key))

    def write(self, data: bytes) -> None:
        driver = self._driver
        driver.ask(driver.fs.pipe_file, self._key, data)
        self.parent._note_folder()

    def touch(self) -> None:
        self.write(b"")

    def sync(self) -> None:
        """Do nothing, since the store has made a file durable by the time that it answers."""

    def remove(self) -> None:
        self._remove(self._driver.fs.rm_file, self._key)

    def remove_tree(self) -> None:
        fs = self._driver.fs
        files = self._files()
        if glob.has_magic(self._key + "".join(files)):  # `rm` would take such names for patterns.
            for each in files:
                self._remove(fs.rm_file, each)
        elif not self._driver.is_flat:
            self._remove(functools.partial(fs.rm, recursive=True), self._key)
        elif files:
            self._remove(fs.rm, files)

    def abort_uploads(self, is_abandoned: Callable[[str], bool]) -> None:
        driver = self._driver
        if not hasattr(driver.fs, "call_s3"):
            return
        bucket, _, folder = self._key.strip("/").partition("/")
        ask = functools.partial(driver.call, driver.fs.call_s3, Bucket=bucket)
        # One answer has up to 1,000 of them, and a later call aborts the rest.
        for each in ask("list_multipart_uploads", Prefix=f"{folder}/").get("Uploads", ()):
            key = each["Key"]
            if key.startswith(f"{folder}/") and is_abandoned(key.removeprefix(f"{folder}/")):
                ask("abort_multipart_upload", Key=key, UploadId=each["UploadId"])

    def _remove(self, function: Callable[[Any], object], what: object) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._driver.ask(function, what)

    def retrying(self, task: Callable[[], T]) -> T:
        return self._driver.retrying(task)
