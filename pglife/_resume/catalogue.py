"""A cache of the records that earlier runs have left, for the search in ``search.py``.

The records under each stage's name are read once. This module imports no torch.
"""

import collections
import contextlib

import attrs

from pglife._errors import ResumeError
from pglife._resume import records
from pglife._resume.disk import amendments, homes
from pglife._resume.inputs import kinds
from pglife._resume.records import Key
from pglife._storage.location import Location


@attrs.frozen
class Entry:
    """What the search needs to know of the newest sound record in one home."""

    path: Location
    key: Key
    state: str
    written: float
    is_unfinished: bool
    is_accepted: bool
    call: str  # the identity of the call that has used the record last
    values: dict[str, str]  # the digests of the first member's plain inputs


class Catalogue:
    """The entries of each folder and stage name that a search has asked for."""

    def __init__(self) -> None:
        self._families: dict[tuple[Location, str], dict[str, list[Entry]]] = {}
        self._names: dict[Location, set[str]] = {}
        self.explained = ""  # the last map for whose items a miss has been explained

    def has_home(self, home: Location) -> bool:
        """Return whether an earlier run has left this home."""
        if home.parent not in self._names:
            self._names[home.parent] = set(home.parent.names())
        return home.name in self._names[home.parent]

    def families(self, folder: Location, slug: str) -> dict[str, list[Entry]]:
        """Return the records by family, the newest first. Format 1 has the family ""."""
        if (folder, slug) not in self._families:
            found = collections.defaultdict(list)
            for path in filter(None, map(homes.newest, homes.all_in(folder, slug))):
                if records.is_from_later(path):
                    records.read(path)  # This raises, since it may be this call's record.
                with contextlib.suppress(ResumeError, OSError):
                    path = homes.newest_sound(path.parent) or path
                    record = records.read(path)
                    inputs = amendments.inputs_of(path, record, 0).items()
                    values = {
                        n: e.digest for n, e in inputs if e.kind == kinds.VALUE and not e.at_loop
                    }
                    call = next((e.digest for _, e in inputs if e.kind == kinds.CALL), "")
                    entry = Entry(
                        path=path,
                        key=record.key,
                        state=record.state,
                        written=record.written,
                        is_unfinished=homes.is_unfinished(path, record),
                        is_accepted=amendments.is_accepted(path),
                        call=call,
                        values=values,
                    )
                    found[record.family].append(entry)
            for entries in found.values():
                entries.sort(key=lambda each: -each.written)
            self._families[folder, slug] = dict(found)
        return self._families[folder, slug]
