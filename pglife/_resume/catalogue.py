"""A cache of the records that earlier runs have left, for the search in ``search.py``.

The records under each stage's name are read once. This module imports no torch.
"""

import collections
import contextlib
from pathlib import Path

import attrs

from pglife._errors import ResumeError
from pglife._resume import records
from pglife._resume.inputs import kinds
from pglife._resume.records import Key


@attrs.frozen
class Entry:
    """What the search needs to know of the newest sound record in one home."""

    path: Path
    key: Key
    state: str
    written: float
    call: str  # the identity of the call that has used the record last
    values: dict[str, str]  # the digests of the first member's plain inputs


class Catalogue:
    """The entries of each folder and stage name that a search has asked for."""

    def __init__(self) -> None:
        self._families: dict[tuple[Path, str], dict[str, list[Entry]]] = {}
        self.explained = ""  # the last map for whose items a miss has been explained

    def families(self, folder: Path, slug: str) -> dict[str, list[Entry]]:
        """Return the records by family, the newest first. Format 1 has the family ""."""
        if (folder, slug) not in self._families:
            found = collections.defaultdict(list)
            for path in records.all_in(folder, slug):
                if records.is_from_later(path):
                    records.read(path)  # This raises, since it may be this call's record.
                with contextlib.suppress(ResumeError, OSError):
                    path = records.newest_sound(path.parent) or path
                    record = records.read(path)
                    inputs = records.inputs_of(path, record, 0).items()
                    values = {
                        n: e.digest for n, e in inputs if e.kind == kinds.VALUE and not e.at_loop
                    }
                    call = next((e.digest for _, e in inputs if e.kind == kinds.CALL), "")
                    entry = Entry(path, record.key, record.state, record.written, call, values)
                    found[record.family].append(entry)
            for entries in found.values():
                entries.sort(key=lambda each: -each.written)
            self._families[folder, slug] = dict(found)
        return self._families[folder, slug]
