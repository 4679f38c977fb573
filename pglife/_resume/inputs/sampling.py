"""Digests of files and folders, from which ``files.py`` makes inputs.

What is too large to read at each start is sampled.
"""

import collections
import contextlib
import functools
import glob
import hashlib
import itertools
import os
import stat
from pathlib import Path

from pglife._resume.inputs import filenames
from pglife._resume.reach.flow import flow_of

# These stand in for the digest of what is no file.
MISSING = "missing"
FOLDER = "a folder"

WHOLE_FILE = 2**30  # A file of up to this many bytes is read whole.
MOST_NAMES = 1_000_000  # At most this many files of a folder are listed.
MOST_FILES = 1000  # At most this many files of a folder get an input each.

_BLOCKS = 256  # A sample consists of this many blocks, evenly spaced.
_CACHED_FROM = 2**20  # A smaller file may be written twice within one tick of the clock.
_DATED = "@"  # This stands between the digest of a file's sample and the file's date.


def version_of_file(path: str) -> tuple[int, int] | None:
    """Return the time of a regular file's last change, and its size."""
    with contextlib.suppress(OSError, ValueError):
        found = os.stat(path)
        if stat.S_ISREG(found.st_mode):
            return found.st_mtime_ns, found.st_size
    return None


def is_sampled(digest: str) -> bool:
    """Return whether this is the digest of a file that was too large to read."""
    return _DATED in digest


def differ_only_in_date(first: str, second: str) -> bool:
    """Return whether these digests of large files have the same samples."""
    return _DATED in first and first.partition(_DATED)[0] == second.partition(_DATED)[0]


def digest_of_file(path: str) -> str:
    """Return a digest of a whole file. Of a large file, its date stands for what is not read."""
    found = digest_of_sample(path, WHOLE_FILE)
    version = version_of_file(path)
    return f"{found}{_DATED}{version[0]}" if version and version[1] > WHOLE_FILE else found


def digest_of_sample(path: str, most: int) -> str:
    """Return a digest of up to ``most`` bytes of a file.

    It is empty for a device, a pipe, or a file that may not be read.
    """
    if not os.path.exists(path):
        return MISSING
    with contextlib.suppress(OSError):
        found = os.stat(path)
        if stat.S_ISDIR(found.st_mode):
            return FOLDER
        if stat.S_ISREG(found.st_mode):
            read = _read if found.st_size >= _CACHED_FROM else _read.__wrapped__
            return read(os.path.abspath(path), found.st_size, most, found.st_ctime_ns)
    return ""


@functools.lru_cache(4096)
def _read(path: str, size: int, most: int, changed: int) -> str:
    """Read and digest a sample. ``changed`` is only there as a part of the cache's key."""
    found = hashlib.sha256(b"%d" % size)
    block = 2**20 if size <= most else min(2**20, most // _BLOCKS)
    if size <= most:
        offsets = list(range(0, size, block))
    else:
        offsets = [index * (size - block) // (_BLOCKS - 1) for index in range(_BLOCKS)]
    descriptor = os.open(path, os.O_RDONLY)
    try:
        for offset in offsets:
            found.update(os.pread(descriptor, block, offset))
    finally:
        os.close(descriptor)
    return found.hexdigest()[:32]


def digest_of_part(path: str, start: int, end: int) -> str:
    """Return a digest of the last MiB of this range of a file."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        start = max(start, end - 2**20)
        file.seek(start)
        return hashlib.sha256(file.read(end - start)).hexdigest()[:32]
    return MISSING


def digest_of_module(path: str) -> str:
    """Return a digest of a Python file's bytecode, which its comments do not change."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        flow = flow_of(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True))
        return flow.digest(flow.whole)
    return MISSING


def matches_of(pattern: str) -> list[str]:
    """Return the paths that match a glob and that count, in order."""
    found = itertools.islice(glob.iglob(pattern, recursive=True), MOST_NAMES)
    # The glob asks for files that are usually ignored, so here they count.
    if filenames.is_unlisted(os.path.basename(pattern)):
        return sorted(itertools.filterfalse(filenames.is_bookkeeping, found))
    return sorted(itertools.filterfalse(is_ignored, found))


def is_ignored(path: str) -> bool:
    """Return whether the file is ignored where a stage only names it, or lists its folder."""
    return filenames.is_bookkeeping(path) or filenames.is_unlisted(os.path.basename(path))


def files_in(folder: str, *, is_deep: bool = True) -> list[str]:
    """Return the relative paths of a folder's files, in the same order on any file system."""
    found: list[str] = []
    pending = collections.deque([""])
    count = 0
    while pending and count < MOST_NAMES:
        inner = pending.popleft()
        with contextlib.suppress(OSError), os.scandir(os.path.join(folder, inner)) as entries:
            files = []
            folders = []
            for each in entries:
                if filenames.is_unlisted(each.name):
                    continue
                if is_deep and each.is_dir():
                    folders.append(inner + each.name)
                else:
                    files.append(inner + each.name)
            found += sorted(files)
            # A link may lead back up, but the count bounds that.
            pending += [f"{each}/" for each in sorted(folders)]
            count += len(files) + 100 * len(folders)
    return found


def digest_of_names(names: list[str]) -> str:
    return hashlib.sha256(os.fsencode("\0".join(names))).hexdigest()[:32]
