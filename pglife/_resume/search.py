"""The first member's search for the records that a call might use.

A call that runs again for other inputs takes the next *generation* of its key, and so a new home.
A *sibling* is the record of a call that has another key, and may yet have had the same inputs.
"""

import functools
import itertools
import os
from collections.abc import Iterator
from typing import Any

import attrs

from pglife._resume import format1, records
from pglife._resume.body import Body, Invocation
from pglife._resume.catalogue import Entry
from pglife._resume.disk import amendments, homes, marks
from pglife._resume.history import History
from pglife._resume.inputs import filenames
from pglife._resume.records import Key, digest_of
from pglife._resume.values import stamps
from pglife._resume.values.anatomy import ATOMS
from pglife._storage.location import Location
from pglife._text import shown

_MOST_OWN = 16
_MOST_SIBLINGS = 8
_MOST_EXPLAINED = 50
_LONGEST_GAP = 16  # So many generations in a row may have been deleted before one that is left.


@attrs.frozen
class Candidate:
    """A record that the call might use, as the first member describes it to the others."""

    home: str
    name: str
    state: str
    token: str
    is_own: bool  # false for a sibling
    has_format_1: bool
    is_unfinished: bool
    folder: str  # the home that has the files of its `Stage.folder`
    uses_folder: bool
    # If the user has accepted work that had ended, this is the name of the record with that mark.
    # The call may then continue from this candidate, and writes its own records to a new home.
    accepted_in: str = ""
    is_for_others: bool = False  # whether it was accepted for another call of a sweep
    is_copied: bool = False  # whether it had ended, so that the call gets a copy of its files


@attrs.frozen
class Finding:
    """The result of a search, which the first member sends to all ranks."""

    call: str  # a digest of the key, without the count of equal calls
    count: int  # the number of equal calls before this one
    fresh_home: str  # the home for new records, unless a candidate is used
    fresh_key: dict[str, Any]  # the fields of that home's key
    family: str
    chain: str  # the home that format 1 gave this call
    nonce: str  # what makes the names of this attempt's records unique
    candidates: list[Candidate]

    @property
    def identity(self) -> str:
        """Return a digest that tells this call from all others, and is the same in every run."""
        return digest_of(self.call, self.count)


class Search:
    """The search for one call. The ``history`` of its key stands for the calls around it."""

    def __init__(self, folder: Location, key: Key, body: Body, history: History) -> None:
        self._folder = folder
        self._key = key
        self._body = body
        self._history = history
        self.family = digest_of(attrs.evolve(key, arguments={}))

    @functools.cached_property
    def _traits(self) -> marks.Traits:
        return marks.traits_of(self._key, self._body.inputs | self._body.seeds.inputs(()))

    def find(self, chain: str) -> Finding:
        """Return the call's own records, the newest first, and then its siblings.

        This also deletes the drafts that earlier runs have left in the call's homes.
        """
        call = digest_of(self._key)
        count = self._history.count_of(call, self._folder)
        own = self._generations(call, count)
        own += self._taken_over(digest_of(call, count), own)
        old = self._of_format_1(chain)
        if not own and old and (path := homes.newest(self._folder / old)):
            own.append(path)
        own = [each for each in own if each.parent not in self._history.used][:_MOST_OWN]
        known = {each.parent for each in own}
        siblings = (each for each in self._siblings(count) if each not in known)
        others = filter(None, map(_newest_of_use, itertools.islice(siblings, _MOST_SIBLINGS)))
        candidates = [
            each for path in [*own, *others] for each in self._candidates(path, is_own=path in own)
        ]
        return Finding(
            call=call,
            count=count,
            fresh_home=self.fresh_key.home,
            fresh_key=attrs.asdict(self.fresh_key),
            family=self.family,
            chain=old,
            nonce=os.urandom(4).hex(),
            candidates=candidates,
        )

    def _generations(self, call: str, count: int) -> list[Location]:
        """Return the newest record of each generation, and choose the first free one's key."""
        found: list[Location] = []
        free: list[Key] = []
        for generation in itertools.count():
            key = attrs.evolve(self._key, history=digest_of(call, count, generation))
            home = self._folder / key.home
            if not free or self._history.catalogue.has_home(home):
                homes.delete_drafts(home)
                if path := _newest_of_use(home):
                    found.insert(0, path)
                    continue
                if _has_own_files(home / homes.FILES):  # They are those of another home's record.
                    continue
                if not free and records.STARTED in home.names():
                    homes.delete(home / records.STARTED)
            free.append(key)
            if len(free) > _LONGEST_GAP:
                break
        self.fresh_key = free[0]
        return found

    def _taken_over(self, identity: str, own: list[Location]) -> list[Location]:
        """Return the records that this call has gone on from, although they have another key."""
        known = {each.parent for each in own}
        used = (each.path.parent for each in self._family() if each.call == identity)
        found = (_newest_of_use(each) for each in used if each not in known)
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

    def _siblings(self, count: int) -> Iterator[Location]:
        """Yield the unused homes in the family that are accepted, or may have the same inputs.

        Those whose arguments differ least come first. Among equals, that is the one which had
        ``count`` equal calls before it, as this call has.
        """

        def distance(entry: Entry) -> tuple[int, bool]:
            call = digest_of(attrs.evolve(entry.key, history=self._key.history))
            return len(self._key.differences(entry.key)), entry.call != digest_of(call, count)

        for entry in sorted(self._family(), key=distance):
            if entry.path.parent in self._history.used:
                continue
            is_offered = entry.is_accepted and marks.is_meant_for(entry.path, self._traits)
            if is_offered or self._may_be_same(entry):
                yield entry.path.parent

    def _candidates(self, path: Location, *, is_own: bool) -> Iterator[Candidate]:
        """Yield a record, and then the record to continue from if the user has accepted it."""
        found = _candidate(path, is_own)
        if found.state == records.PROGRESS or found.has_format_1 or not _awaits_a_run(path):
            yield found
        elif not marks.is_meant_for(path, self._traits):
            yield attrs.evolve(found, is_for_others=True)
        else:
            yield found
            if source := _source_in(path.parent, is_own):
                is_copied = not found.is_unfinished
                yield attrs.evolve(source, accepted_in=path.name, is_copied=is_copied)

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
        unused = (each for each in entries if each.path.parent not in self._history.used)
        found = []
        for entry in itertools.islice(unused, _MOST_EXPLAINED):
            is_same = entry.key.position == key.position
            is_same_item = not self._body.item or entry.key.arguments == key.arguments
            if entry.key.stage == key.stage and is_same and is_same_item:
                is_progress = entry.is_unfinished and entry.key.version == key.version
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


def _has_own_files(files: Location) -> bool:
    """Return whether a ``Stage.folder`` holds anything that a later run might go on from."""
    return any(not filenames.is_unlisted(os.path.basename(each)) for each in files.walk())


def _newest_of_use(home: Location) -> Location | None:
    """Return a home's record to go on from. The note of a start that has left no files is none."""
    path = homes.newest_sound(home)
    is_start = path and path.name == records.STARTED
    if path and is_start and not _has_own_files(homes.files_of(path, records.read(path))):
        return None
    return path


def _awaits_a_run(path: Location) -> bool:
    """Return whether a record is accepted. A run that has used it as it is has amended it."""
    return amendments.is_accepted(path) and not amendments.has_amended(path, 0)


def _source_in(home: Location, is_own: bool) -> Candidate | None:
    """Return the record from which work that has ended can be continued, if the home has one."""
    path = next((each for each in homes.records_in(home) if not homes.is_finished(each)), None)
    if path is None:
        return None
    source = _candidate(path, is_own)
    if source.state == records.STARTED:
        return source if _has_own_files(home.parent / source.folder / homes.FILES) else None
    return source if source.state == records.ENDED else None


def _candidate(path: Location, is_own: bool) -> Candidate:
    record = records.read(path)
    holder = homes.files_of(path, record).parent
    return Candidate(
        home=path.parent.name,
        name=path.name,
        state=record.state,
        token=record.token,
        is_own=is_own,
        has_format_1=record.has_format_1,
        is_unfinished=homes.is_unfinished(path, record),
        folder=holder.name,
        uses_folder=homes.FILES in holder.names() or homes.has_started(holder),
    )
