"""Digests of files and folders. What is too large to read at each start is sampled."""

import collections
import functools
import glob
import hashlib
import itertools
import os
import re
import stat
from pathlib import Path

from pglife._diagnostics.handlers import Ignoring
from pglife._resume.reach.flow import flow_of

MISSING, FOLDER = "missing", "a folder"
WHOLE_FILE = 2**28  # A file of up to this many bytes is read whole.
MOST_NAMES, MOST_FILES = 1_000_000, 1000  # These are the limits for one folder.

_BLOCKS = 256
_CACHED_FROM = 2**20  # A smaller file may be written twice within one tick of the clock.
_OF_A_RECORD = r"\w*-[0-9a-f]{32}|lock|owner"
_OF_A_TRACKER = r".*tfevents.*|wandb|mlruns|lightning_logs"
_LOG = rf".*\.(log|out|err|lock|wandb|unsaved)(\.\d+)?|(.*[._-])?logs?\.txt|{_OF_A_TRACKER}"
_PASSED_OVER = re.compile(rf"{_OF_A_RECORD}|{_LOG}|\..*|__pycache__|.*\.pyc?", re.DOTALL)
_IN_RECORD_OR_LOG = re.compile(r"/(\w*-[0-9a-f]{32}|wandb|mlruns|lightning_logs)/")


def is_passed_over(path: str) -> bool:
    """Whether it is a log, a record or source code, none of which counts as a file."""
    name = os.path.basename(path).lstrip(".")
    return bool(_PASSED_OVER.fullmatch(name) or _IN_RECORD_OR_LOG.search(path))


def digest_of_file(path: str, most: int = WHOLE_FILE) -> str:
    """Return an empty text for a device, a pipe, or a file that may not be read."""
    if not os.path.exists(path):
        return MISSING
    with Ignoring(OSError):
        found = os.stat(path)
        if stat.S_ISDIR(found.st_mode):
            return FOLDER
        if stat.S_ISREG(found.st_mode):
            read = _read if found.st_size >= _CACHED_FROM else _read.__wrapped__
            return read(os.path.abspath(path), found.st_size, most, found.st_ctime_ns)
    return ""


@functools.lru_cache(4096)
def _read(path: str, size: int, most: int, changed: int) -> str:
    found = hashlib.sha256(b"%d" % size)
    block = 2**20 if size <= most else most // _BLOCKS
    spaced = (index * (size - block) // (_BLOCKS - 1) for index in range(_BLOCKS))
    descriptor = os.open(path, os.O_RDONLY)
    try:
        for offset in range(0, size, block) if size <= most else spaced:
            found.update(os.pread(descriptor, block, offset))
    finally:
        os.close(descriptor)
    return found.hexdigest()[:32]


def digest_of_part(path: str, start: int, end: int) -> str:
    """Only the last MiB of it is read."""
    with Ignoring(OSError), open(path, "rb") as file:
        file.seek(start := max(start, end - 2**20))
        return hashlib.sha256(file.read(end - start)).hexdigest()[:32]
    return MISSING


def digest_of_module(path: str) -> str:
    with Ignoring(OSError, SyntaxError, ValueError):
        flow = flow_of(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True))
        return flow.digest(flow.whole)
    return MISSING


def matches_of(pattern: str) -> list[str]:
    found = itertools.islice(glob.iglob(pattern, recursive=True), MOST_NAMES)
    return sorted(each for each in found if not is_passed_over(each))


def files_in(folder: str, *, is_deep: bool = True) -> list[str]:
    """Return their paths from there, in an order that does not depend on the file system."""
    found: list[str] = []
    pending, count = collections.deque([""]), 0
    while pending and count < MOST_NAMES:
        inner = pending.popleft()
        with Ignoring(OSError), os.scandir(os.path.join(folder, inner)) as entries:
            files, folders = list[str](), list[str]()
            for each in entries:
                if not _PASSED_OVER.fullmatch(each.name):
                    (folders if is_deep and each.is_dir() else files).append(inner + each.name)
            found += sorted(files)
            # A link may lead back up, but the count bounds that.
            pending += [f"{each}/" for each in sorted(folders)]
            count += len(files) + 100 * len(folders)
    return found


def digest_of_names(names: list[str]) -> str:
    return hashlib.sha256(os.fsencode("\0".join(names))).hexdigest()[:32]
