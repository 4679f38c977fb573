"""The first member's search for the records that a call might use.

A call that runs again for other inputs takes the next *generation* of its key, and so a new home.
A *sibling* is the record of a call that has another key, and may yet have had the same inputs.
"""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import attrs

from pglife._resume import format1, records
from pglife._resume.body import Body, Invocation
from pglife._resume.catalogue import Entry
from pglife._resume.history import History
from pglife._resume.records import Key, digest_of
from pglife._resume.values import stamps
from pglife._resume.values.anatomy import ATOMS

_MOST_OWN, _MOST_SIBLINGS, _MOST_EXPLAINED = 16, 8, 50


@attrs.frozen
class Candidate:
    home: str
    name: str
    state: str
    token: str
    is_own: bool
    has_format_1: bool


@attrs.frozen
class Finding:
    call: str  # This is a digest of the key, without the count of equal calls.
    count: int
    fresh_home: str  # This is for new records, unless a candidate is used.
    chain: str  # This is the home that format 1 gave this call.
    nonce: str
    candidates: list[Candidate]

    @property
    def identity(self) -> str:
        return digest_of(self.call, self.count)


class Search:
    """The key's ``history`` stands for the calls around this one."""

    def __init__(self, folder: Path, key: Key, body: Body, history: History) -> None:
        self._folder, self._key, self._body, self._history = folder, key, body, history
        self.family = digest_of(attrs.evolve(key, arguments={}))

    def find(self, chain: str) -> Finding:
        call = digest_of(self._key)
        count = self._history.count_of(call)
        own: list[Path] = []
        for generation in itertools.count():  # It ends with the homes that exist.
            self.fresh_key = attrs.evolve(self._key, history=digest_of(call, count, generation))
            records.prune(home := self._folder / self.fresh_key.home)
            if not (path := records.newest_sound(home)):
                break
            own.insert(0, path)
        old = self._of_format_1(chain)
        if not own and old and (path := records.newest(self._folder / old)):
            own.append(path)
        own = [each for each in own if each.parent.name not in self._history.used][:_MOST_OWN]
        homes = {each.parent for each in own}
        siblings = (each for each in self._siblings() if each not in homes)
        others = filter(None, map(records.newest_sound, itertools.islice(siblings, _MOST_SIBLINGS)))
        candidates = [_candidate(each, each in own) for each in [*own, *others]]
        return Finding(call, count, self.fresh_key.home, old, os.urandom(4).hex(), candidates)

    def _of_format_1(self, chain: str) -> str:
        """Return the home that release 0.2 gave this call."""
        key, body = attrs.evolve(self._key, history=chain), self._body
        if isinstance(body, Invocation) and not body.digests.are_as_in_format_1:
            if "" not in self._history.catalogue.families(self._folder, key.slug):
                return ""
            key = attrs.evolve(key, arguments={**key.arguments, **format1.digests_of(body)})
        return attrs.evolve(key, arguments=format1.with_item(key.arguments, body)).home

    def _siblings(self) -> Iterator[Path]:
        if self._body.item:
            return
        families = self._history.catalogue.families(self._folder, self._key.slug)
        for entry in families.get(self.family, ()):
            if entry.path.parent.name not in self._history.used and self._may_be_same(entry):
                yield entry.path.parent

    def _may_be_same(self, entry: Entry) -> bool:
        """A number that the stage never reads may be there to tell repeated trials apart."""
        arguments, inputs = self._body.arguments(), self._body.inputs
        for name, digest in self._key.arguments.items():
            value = arguments[name]
            is_stamped = isinstance(value, str) and stamps.without_stamps(value) != value
            if digest != entry.key.arguments.get(name) and type(value) in ATOMS and not is_stamped:
                return False
        return all(inputs[n].digest == each for n, each in entry.values.items() if n in inputs)

    def nearest(self) -> list[str]:
        """Say how the unused record that is most like this call differs from it."""
        catalogue, key = self._history.catalogue, self._key
        if self._body.item:  # Of a map's items, only the first that a rank misses looks.
            if catalogue.explained == key.slug:
                return []
            catalogue.explained = key.slug
        entries = itertools.chain(*catalogue.families(self._folder, key.slug).values())
        unused = (each for each in entries if each.path.parent.name not in self._history.used)
        found = []
        for entry in itertools.islice(unused, _MOST_EXPLAINED):
            is_same = entry.key.position == key.position
            is_same_item = not self._body.item or entry.key.arguments == key.arguments
            if entry.key.stage == key.stage and is_same and is_same_item:
                found.append(key.differences(entry.key))
        return min(found, key=len, default=[])


def _candidate(path: Path, is_own: bool) -> Candidate:
    record = records.read(path)
    where = path.parent.name, path.name
    return Candidate(*where, record.state, record.token, is_own, record.has_format_1)
