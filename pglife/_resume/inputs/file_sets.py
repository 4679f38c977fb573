"""Inputs for files that are too many for an input each. One then stands for a folder's files.

It holds their sizes and dates. Where they are few enough to read, it also holds their content, so
that a copy with new dates is known to be the same. Its trace shows an edit that has kept the dates.
"""

import contextlib
import functools
import hashlib
import math
import os
import stat
import time
from collections.abc import Iterable
from typing import NamedTuple

import attrs

from pglife._resume.inputs import kinds, sampling, traces
from pglife._resume.inputs.kinds import Input

METHOD = "group"  # the `method` of such an input
_DEEP = "/**"
_FLAT = "/*"
_PER_FILE = 2**16  # To open a file takes about as long as to read this many bytes.
_MOST_GROUPS = 1000

_Row = tuple[str, os.stat_result]  # a file's name and its status


class Group(NamedTuple):
    """The files in a folder whose names have one ending. A deep group includes subfolders."""

    folder: str
    is_deep: bool
    ending: str = ""

    @classmethod
    def around(cls, path: str) -> "Group":
        """Return the group of the files beside this one that have its ending."""
        return cls(os.path.dirname(path), False, os.path.splitext(path)[1])

    @classmethod
    def parse(cls, pattern: str) -> "Group":
        """Return the group whose ``pattern`` this is."""
        folder, _, rest = pattern.rpartition(_FLAT)
        return cls(folder, rest.startswith("*"), rest.removeprefix("*"))

    @property
    def pattern(self) -> str:
        return self.folder + (_DEEP if self.is_deep else _FLAT) + self.ending

    def holds(self, path: str) -> bool:
        is_below = self.is_deep and path.startswith(self.folder + "/")
        return (is_below or os.path.dirname(path) == self.folder) and path.endswith(self.ending)

    def rows(self, before: float) -> list[_Row]:
        """Return the files that were last changed before that time, in seconds."""
        found = []
        for name in sampling.files_in(self.folder, is_deep=self.is_deep):
            if not name.endswith(self.ending):
                continue
            with contextlib.suppress(OSError):
                status = os.stat(os.path.join(self.folder, name))
                if stat.S_ISREG(status.st_mode) and status.st_mtime_ns / 1e9 < before:
                    found.append((name, status))
        return found


def merged_to_fit(groups: Iterable[Group]) -> list[Group]:
    """Merge the groups of the deepest folders into their parents', until they fit in a record."""
    found = set(groups)
    while len(found) > _MOST_GROUPS:
        depth = max(each.folder.count("/") for each in found)
        if depth <= 1:
            break
        deepest = {each for each in found if each.folder.count("/") == depth}
        found -= deepest
        found |= {Group(os.path.dirname(each.folder), True, each.ending) for each in deepest}
    return sorted(found)


@attrs.define
class Allowance:
    """The number of bytes that a stage may still read to digest its groups."""

    left: int = attrs.field(factory=lambda: sampling.WHOLE_FILE)

    def take(self, rows: list[_Row]) -> bool:
        """Deduct the cost of reading these files, and return whether enough was left for that."""
        cost = sum(max(status.st_size, _PER_FILE) for _, status in rows)
        if cost > self.left:
            return False
        self.left -= cost
        return True


def input_of(group: Group, allowance: Allowance, outputs_from: float) -> Input:
    """Return the input for a group.

    Files that have been changed since ``outputs_from``, in seconds, are outputs and do not count.
    """
    rows = group.rows(math.inf)
    soon = time.time() + 10
    has_outputs = any(outputs_from <= status.st_mtime_ns / 1e9 <= soon for _, status in rows)
    if has_outputs:
        rows = [each for each in rows if each[1].st_mtime_ns / 1e9 < outputs_from]
    digests = [_digest_of_dates(rows)]
    if allowance.take(rows):
        digests.append(_digest_of_content(group, rows))
    limits = [outputs_from] if has_outputs else []
    digest = " ".join(digests) + traces.MARK + traces.of_group([status for _, status in rows])
    return Input.of_file(kinds.READ, digest, group.pattern, METHOD, limits)


def digest_now(saved: Input, pattern: str) -> str:
    """Return the group's present digest, which is the saved one if the files are unchanged."""
    group = Group.parse(pattern)
    rows = group.rows(min(saved.bounds, default=math.inf))
    statuses = [status for _, status in rows]
    digests, _, trace = saved.digest.partition(traces.MARK)
    dates, _, content = digests.partition(" ")
    dates_now = _digest_of_dates(rows)
    trace_now = traces.of_group(statuses)
    if dates_now == dates and trace in ("", trace_now):
        return saved.digest
    if content and Allowance().take(rows):
        content_now = _digest_of_content(group, rows)
        is_same = content_now == content
        return saved.digest if is_same else f"{dates_now} {content_now}{traces.MARK}{trace_now}"
    if dates_now == dates and not traces.is_group_edited(trace, statuses):
        return saved.digest
    return dates_now + traces.MARK + trace_now


def has_content(saved: Input) -> bool:
    """Return whether the input has a digest of the files' content, beside that of their dates."""
    return " " in saved.digest


def _digest_of_dates(rows: list[_Row]) -> str:
    dated = [(name, status.st_mtime_ns, status.st_size) for name, status in rows]
    return hashlib.sha256(ascii(dated).encode()).hexdigest()[:32]


def _digest_of_content(group: Group, rows: list[_Row]) -> str:
    versions = tuple((each.st_mtime_ns, each.st_ctime_ns, each.st_size) for _, each in rows)
    return _read(group.folder, tuple(name for name, _ in rows), versions)


@functools.lru_cache(8)  # Each item of a map may ask for the same.
def _read(folder: str, names: tuple[str, ...], versions: object) -> str:
    """Read and digest these files. ``versions`` is only there as a part of the cache's key."""
    digests = (sampling.digest_of_file(os.path.join(folder, name)) for name in names)
    return sampling.digest_of_names([*names, *digests])
