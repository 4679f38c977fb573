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
from pglife._text import shown

_MOST_OWN = 16
_MOST_SIBLINGS = 8
_MOST_EXPLAINED = 50


@attrs.frozen
class Candidate:
    """A record that the call might use, as the first member describes it to the others."""

    home: str
    name: str
    state: str
    token: str
    is_own: bool  # false for a sibling
    has_format_1: bool


@attrs.frozen
class Finding:
    """The result of a search, which the first member sends to all ranks."""

    call: str  # a digest of the key, without the count of equal calls
    count: int  # the number of equal calls before this one
    fresh_home: str  # the home for new records, unless a candidate is used
    chain: str  # the home that format 1 gave this call
    nonce: str  # what makes the names of this attempt's drafts unique
    candidates: list[Candidate]

    @property
    def identity(self) -> str:
        """Return a digest that tells this call from all others, and is the same in every run."""
        return digest_of(self.call, self.count)


class Search:
    """The search for one call. The ``history`` of its key stands for the calls around it."""

    def __init__(self, folder: Path, key: Key, body: Body, history: History) -> None:
        self._folder = folder
        self._key = key
        self._body = body
        self._history = history
        self.family = digest_of(attrs.evolve(key, arguments={}))

    def find(self, chain: str) -> Finding:
        """Return the call's own records, the newest first, and then its siblings.

        This also deletes the drafts that earlier runs have left in the call's homes.
        """
        call = digest_of(self._key)
        count = self._history.count_of(call)
        own: list[Path] = []
        for generation in itertools.count():  # This ends at the first one that has no record.
            self.fresh_key = attrs.evolve(self._key, history=digest_of(call, count, generation))
            home = self._folder / self.fresh_key.home
            records.prune(home)
            if not (path := records.newest_sound(home)):
                break
            own.insert(0, path)
        own += self._taken_over(digest_of(call, count), own)
        old = self._of_format_1(chain)
        if not own and old and (path := records.newest(self._folder / old)):
            own.append(path)
        own = [each for each in own if each.parent.name not in self._history.used][:_MOST_OWN]
        homes = {each.parent for each in own}
        siblings = (each for each in self._siblings() if each not in homes)
        others = filter(None, map(records.newest_sound, itertools.islice(siblings, _MOST_SIBLINGS)))
        candidates = [_candidate(each, each in own) for each in [*own, *others]]
        return Finding(call, count, self.fresh_key.home, old, os.urandom(4).hex(), candidates)

    def _taken_over(self, identity: str, own: list[Path]) -> list[Path]:
        """Return the records that this call has gone on from, although they have another key."""
        homes = {each.path.parent for each in self._family() if each.call == identity}
        found = map(records.newest_sound, sorted(homes - {each.parent for each in own}))
        return list(filter(None, found))

    def _family(self) -> list[Entry]:
        """Return the records of the calls that differ from this one only in arguments or count."""
        # A map may have a million items, each of which is found by its value alone.
        if self._body.item:
            return []
        return self._history.catalogue.families(self._folder, self._key.slug).get(self.family, [])

    def _of_format_1(self, chain: str) -> str:
        """Return the home that release 0.2 gave this call."""
        key = attrs.evolve(self._key, history=chain)
        body = self._body
        if isinstance(body, Invocation) and not body.digests.are_as_in_format_1:
            if "" not in self._history.catalogue.families(self._folder, key.slug):
                return ""
            key = attrs.evolve(key, arguments={**key.arguments, **format1.digests_of(body)})
        return attrs.evolve(key, arguments=format1.with_item(key.arguments, body)).home

    def _siblings(self) -> Iterator[Path]:
        """Yield the unused homes in the family that are accepted, or may have the same inputs."""
        for entry in self._family():
            is_accepted = entry.state == records.PROGRESS and records.is_accepted(entry.path)
            is_unused = entry.path.parent.name not in self._history.used
            if is_unused and (is_accepted or self._may_be_same(entry)):
                yield entry.path.parent

    def _may_be_same(self, entry: Entry) -> bool:
        """Return whether the entry may have the same inputs, despite other digests of arguments.

        It is not if they differ in a plain value that the stage never reads, since that may be
        there to tell repeated trials apart.
        """
        arguments = self._body.arguments()
        inputs = self._body.inputs
        for name, digest in self._key.arguments.items():
            value = arguments[name]
            is_stamped = isinstance(value, str) and stamps.without_stamps(value) != value
            is_unread = type(value) in ATOMS and name not in entry.values
            if digest != entry.key.arguments.get(name) and is_unread and not is_stamped:
                return False
        return all(inputs[n].digest == each for n, each in entry.values.items() if n in inputs)

    def nearest(self) -> tuple[list[str], bool]:
        """Return how the most similar unused record differs, and whether it could be accepted."""
        catalogue = self._history.catalogue
        key = self._key
        # In a map, a rank explains only the first of its items that has no record.
        if self._body.item:
            if catalogue.explained == key.slug:
                return [], False
            catalogue.explained = key.slug
        entries = itertools.chain(*catalogue.families(self._folder, key.slug).values())
        unused = (each for each in entries if each.path.parent.name not in self._history.used)
        found = []
        for entry in itertools.islice(unused, _MOST_EXPLAINED):
            is_same = entry.key.position == key.position
            is_same_item = not self._body.item or entry.key.arguments == key.arguments
            if entry.key.stage == key.stage and is_same and is_same_item:
                is_progress = entry.state == records.PROGRESS and entry.key.version == key.version
                found.append((self._differences(entry), is_progress and not self._body.item))
        return min(found, key=lambda each: len(each[0]), default=([], False))

    def _differences(self, entry: Entry) -> list[str]:
        """Return how the entry's key differs. Of an argument with many options, name the option."""
        inputs = self._body.inputs
        texts = self._key.differences(entry.key)
        changed = [
            n for n, each in entry.values.items() if n in inputs and inputs[n].digest != each
        ]
        for name in self._key.arguments:
            inside = [each for each in changed if each.startswith((f"{name}.", f"{name}["))]
            if inside:
                texts = [text.replace(shown(name), shown(inside[0])) for text in texts]
        return texts


def _candidate(path: Path, is_own: bool) -> Candidate:
    record = records.read(path)
    where = path.parent.name, path.name
    return Candidate(*where, record.state, record.token, is_own, record.has_format_1)
