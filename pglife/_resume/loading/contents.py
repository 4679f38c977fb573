"""The mapping that ``pglife.load`` gives: which names a record has, and the value of each."""

import collections
import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import attrs

from pglife._errors import PglifeError, ResumeError, UsageError
from pglife._resume import finished, listing, records, state
from pglife._resume.inputs import files
from pglife._resume.inputs.moving import Mover
from pglife._resume.listing import Listed
from pglife._resume.loading import containers, items, plain
from pglife._resume.loading.entries import Entries, Replaced
from pglife._resume.loading.plain import Lacking
from pglife._resume.records import shown_path
from pglife._storage.location import Location
from pglife._text import one_line, shown, unpack_ranks

logger = logging.getLogger("pglife")

T = TypeVar("T")

_RESULT = "result"
_OF_STEP = "step."  # the prefix of an object that the top of a step makes
_OF_FORMAT_1 = "keep.", "argument."
_ITERABLE = "the loop's iterable"
_LARGEST_MODEL = 2**22  # The pickle of a model, which has no tensors in it, is never larger.
_OF_RANK = re.compile(r"(.*)@(0|[1-9][0-9]{0,8})", re.DOTALL)  # one rank's value, as in `total@1`
_TRIES = 5  # So often a live job may replace the newest record before any of it has been read.


@attrs.frozen
class _Source:
    """Where a name's value is."""

    entries: Entries
    item: str
    key: object = None  # the key in the item `changes`
    part: int | slice | None = None  # which of that change's entries, if they are not the whole
    rank: int | None = None  # the rank whose value it is, if the name has one

    def entry_of(self, item: str) -> str | None:
        """Return the entry with this rank's version of an item, or else with the first version."""
        rows = self.entries.record.items.get(item, [])
        own = (row for row in rows if self.rank is None or self.rank in unpack_ranks(row[0]))
        return next((row[1] for row in own), None)


class _NeedsRank(Lacking):
    """A value that names no rank refers to an object of which each rank had its own."""


class Contents(Mapping[str, Any]):
    """A record's result and objects by their names. Each is read when it is first indexed.

    All values are of one record, also while a job goes on saving. A value that differs between
    ranks has a name for each, such as ``total@1``, and none for the whole.
    """

    def __init__(self, folder: Location, stage: str, record: str | None) -> None:
        self._folder = folder
        self._stage = stage
        self._record = record
        self._values: dict[str, Any] = {}
        self._loading: set[str] = set()
        self._lacking: set[str] = set()  # the names whose values need objects of the run
        self._sources: dict[str, _Source] = {}
        self._is_open = False
        self._following(lambda: None)

    def __getitem__(self, name: str) -> Any:
        return self.read([name])[name]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._following(lambda: self._source_of(name)) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._following(self._names))

    def __len__(self) -> int:
        return len(self._following(self._names))

    def __repr__(self) -> str:
        return f"<record {self.name} with {one_line(', '.join(self), 1000) or 'nothing'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Have a copy or a pickle of this be a real dict."""
        return collections.OrderedDict, (), None, None, iter(self.read(list(self)).items())

    def read(self, names: Sequence[str]) -> dict[str, Any]:
        """Return the values of these names, or raise a ``KeyError`` that lists the names."""
        for name in names:
            if name not in self:
                raise KeyError(self._without(name))
        return self._following(lambda: {name: self._value_of(name) for name in names})

    def _without(self, name: object) -> str:
        """Return the message for a name that the record lacks."""
        if isinstance(name, str) and name in self._sources:
            return (
                f"the ranks of {self.name} had each their own {shown(name)}. Load one rank's by "
                f"its own name: {shown(self._names_of(name))}."
            )
        if parts := [each for each in self if each.startswith((f"{name}[", f"{name}."))]:
            return (
                f"{self.name} holds only those parts of {shown(name)} that the stage has changed. "
                f"Load them by their own names: {shown(parts)}."
            )
        return f"{self.name} has no {shown(name)}. It has {shown(list(self))}."

    def read_all(self) -> dict[str, Any]:
        """Return every value, except those that refer to something outside the record."""

        def task() -> dict[str, Any]:
            found = {}
            pending = self._names()
            while pending:
                name = pending.pop(0)
                try:
                    found[name] = self._value_of(name)
                except ResumeError:
                    if name in self._needing_rank:
                        size = self._sources[name].entries.record.size
                        pending[:0] = [e for n in range(size) if (e := f"{name}@{n}") in self]
                    elif name not in self._lacking:
                        raise
            return found

        return self._following(task)

    def _following(self, task: Callable[[], T]) -> T:
        """Run a task. Until a value has been given out, follow a live job to its newest record."""
        may_follow = self._record is None and not self._values
        for _ in range(_TRIES if may_follow else 0):
            with contextlib.suppress(Replaced):
                return self._opened(task)
            self._is_open = False
            self._values = {}
            self._lacking = set()
        try:
            return self._opened(task)
        except Replaced as error:
            raise ResumeError(str(error), path=error.path) from None

    def _opened(self, task: Callable[[], T]) -> T:
        try:
            if not self._is_open:
                self._open()
                self._is_open = True
            return task()
        except OSError as error:
            raise records.unusable(self._folder, error) from None

    # The names

    def _open(self) -> None:
        """Choose the record, and find its names. A finished one adds to those of its loop."""
        chosen = self._choose()
        self.name = chosen[-1].name
        record = chosen[-1].readable()
        arguments = ", ".join(f"{name}={each}" for name, each in record.arguments.items())
        self.title = one_line(f"{self.name} ({arguments})", 400) if arguments else self.name
        self._mover = Mover(record.inputs_of(0), files.place_of_records(self._folder), self._folder)
        self._changes: dict[tuple[Entries, str], Mapping[Any, Any]] = {}
        self._digests: dict[tuple[Entries, str], dict[object, str]] = {}  # by an item's entry
        self._owners: dict[str, list[int]] = {}
        self._needing_rank: set[str] = set()  # the names that refer to what differs by rank
        sources: dict[str, _Source] = {}
        for each in chosen:
            entries = Entries(each.path, each.readable())
            sources |= _variables_in(entries) | _objects_in(entries)
            for item in (finished.SHARED, finished.RESULT):
                if item in entries.record.items:
                    sources[_RESULT] = _Source(entries, item)
        self._sources = sources
        if not all(each.readable().is_finite for each in chosen):
            logger.warning("pglife: the record %s has weights that are not finite.", self.name)

    def _choose(self) -> list[Listed]:
        found = listing.of_stage(self._folder, self._stage)
        if self._record is not None:
            home, one = listing.named(found, self._record)
        else:
            for each in found:
                each.newest.readable()  # A record that cannot be read may be the newest.
            saved = [each for each in found if each.newest.path.name != records.STARTED]
            home, one = (saved or found)[-1], None
        one = one or home.newest
        if one.readable().state == records.STARTED:
            raise UsageError(
                f"{one.name} holds no state, since its stage has only written files of its own. "
                f"They are in {shown_path(one.files)}."
            )
        loop = home.ended_loop()
        return [loop, one] if loop and one.readable().state == records.FINISHED else [one]

    def _names(self) -> list[str]:
        return [each for name in self._sources for each in self._names_of(name)]

    def _names_of(self, name: str) -> list[str]:
        return [f"{name}@{rank}" for rank in self._owners_of(name)] or [name]

    def _source_of(self, name: str) -> _Source | None:
        """Return where a name's value is. A value that all ranks share may be given any rank."""
        if name in self._sources:
            return None if self._owners_of(name) else self._sources[name]
        match = _OF_RANK.fullmatch(name)
        if not match or match[1] not in self._sources:
            return None
        source = attrs.evolve(self._sources[match[1]], rank=int(match[2]))
        ranks = self._owners_of(match[1]) or range(source.entries.record.size)
        return source if source.rank in ranks and source.entry_of(source.item) else None

    def _owners_of(self, name: str) -> list[int]:
        """Return the ranks that had a value of their own, or none if one value is the whole.

        It is the whole if all ranks had it, or if only the first had any, as under `if rank == 0`.
        """
        if name not in self._owners:
            source = self._sources[name]
            record = source.entries.record
            versions = {
                rank: version
                for row in record.items[source.item]
                if (version := self._version_in(source, row)) is not None
                for rank in unpack_ranks(row[0])
            }
            is_shared = len(versions) == record.size and len(set(versions.values())) == 1
            self._owners[name] = [] if is_shared or list(versions) == [0] else sorted(versions)
        return self._owners[name]

    def _version_in(self, source: _Source, row: list[str]) -> str | None:
        """Return a digest of the value that the ranks of a row had, or None if they had none."""
        entries = source.entries
        _, entry, digest = row
        if len({each[2] for each in entries.record.items[source.item]}) == 1:
            return digest
        if source.item == state.CHANGES:
            if (entries, entry) not in self._digests:
                self._digests[entries, entry] = items.digests_in(entries, entry)
            return self._digests[entries, entry].get(source.key)
        if source.item == finished.RESULT and items.is_none(entries, entry):
            return None
        return digest

    # The values

    def _value_of(self, name: str) -> Any:
        if name not in self._values:
            source = self._source_of(name)
            if source is None:  # The job has replaced the record with one that lacks the name.
                raise KeyError(self._without(name))
            self._loading.add(name)
            try:
                self._values[name] = self._mover.move(self._load(source))
            except (PglifeError, OSError, MemoryError):
                raise
            except _NeedsRank as error:
                self._needing_rank.add(name)
                why = (
                    f"it refers to {error}, of which each rank had its own. Load one rank's, such "
                    f"as {shown(f'{name}@0')}"
                )
                raise _unloadable(name, source, why) from None
            except Lacking as error:
                self._lacking.add(name)
                why = (
                    f"it refers to {error}, which the record does not hold. Load another name, or "
                    "have the stage keep or return a copy of that"
                )
                raise _unloadable(name, source, why) from None
            except Exception as error:
                why = f"{shown(error)}. Load it where the stage's packages are installed"
                raise _unloadable(name, source, why) from error
            finally:
                self._loading.remove(name)
        return self._values[name]

    def _load(self, source: _Source) -> Any:
        entries = source.entries
        simplify = plain.Simplifier(lambda path: self._resolve(path, source.rank))
        rows = entries.record.items[source.item]
        if source.item == state.CHANGES:
            return simplify(self._changed_value(source))
        own = source.entry_of(source.item)
        assert own
        if source.item in (finished.RESULT, finished.SHARED):
            return simplify(items.unpickle(entries, own, bool))

        def load(entry: str) -> Any:
            gradients = f"{source.item}.gradients."
            return items.unpickle(entries, entry, lambda row: not row["path"].startswith(gradients))

        is_divided = not rows[0][2]  # Each rank of a ZeRO optimizer has saved a part.
        held = load(rows[0][1] if is_divided else own)
        if is_divided:
            parts = held["state"]["state"]
            for _, entry, _ in rows[1:]:
                parts.update(load(entry)["state"]["state"])
            held["state"]["state"] = dict(sorted(parts.items()))
        return simplify(_state_in(held))

    def _changed_value(self, source: _Source) -> Any:
        """Return a variable's value, a container, an instance's attributes, or a part of those."""
        key: Any = source.key
        change = self._item(source, state.CHANGES)[key]
        if isinstance(key, tuple):
            return change
        if key.endswith(" ="):
            return change[0]["value"]
        if isinstance(source.part, int):  # Another rank may have written in another order.
            first = self._item(attrs.evolve(source, rank=None), state.CHANGES)[key]
            return change[0][list(first[0])[source.part]]
        if source.part is not None:
            return containers.written_in(change)[source.part]
        return containers.joined(change, self._item(source, state.UNCHANGED).get(key))

    def _item(self, source: _Source, item: str) -> Mapping[Any, Any]:
        """Return an item that has the values of several names, which is read only once."""
        entries = source.entries
        entry = source.entry_of(item)
        if entry is None:
            return {}
        if (entries, entry) not in self._changes:
            self._changes[entries, entry] = items.unpickle(entries, entry, bool)
        return self._changes[entries, entry]

    def _referred_to(self, name: str, rank: int | None) -> Any:
        """Return the value that a name had on this rank, or on all ranks."""
        if rank is not None and self._source_of(f"{name}@{rank}"):
            return self._value_of(f"{name}@{rank}")
        if self._owners_of(name):
            raise _NeedsRank(name) if rank is None else Lacking(name)
        return self._value_of(name)

    def _resolve(self, path: str, rank: int | None) -> Any:
        """Return the value of one of the run's objects, or of a layer or a weight in a model."""
        title = state.title_of(path)
        source = self._sources.get(title)
        loading = {each.removesuffix(f"@{rank}") for each in self._loading}
        if source and source.key == path and source.part is None and title not in loading:
            return self._referred_to(title, rank)
        whole = {name for name, each in self._sources.items() if each.item != state.CHANGES}
        for name in sorted(whole - loading, key=len, reverse=True):
            if title == name:
                return self._referred_to(name, rank)
            model = self._referred_to(name, rank) if title.startswith(f"{name}.") else None
            if isinstance(model, dict):
                inner = plain.without_wrappers(title.removeprefix(f"{name}."))
                # The state dict lacks the `module` that DDP puts before its names.
                for part in inner, inner.removeprefix("module").removeprefix("."):
                    if part in model:
                        return model[part]
                    if found := plain.below(model, f"{part}." if part else ""):
                        return found
        raise Lacking(title)


def _unloadable(name: str, source: _Source, why: str) -> ResumeError:
    path = source.entries.path
    return ResumeError(
        f"{shown(name)} in {shown_path(path)} cannot be loaded: {why}.", path=str(path)
    )


def _outline_of(entries: Entries, item: str) -> Any:
    """Return an item without reading its tensors."""
    return items.unpickle(entries, entries.record.items[item][0][1], lambda _: False)


def _objects_in(entries: Entries) -> dict[str, _Source]:
    """Return the objects that a record holds whole, by their names."""
    prefixes = _OF_FORMAT_1 if entries.record.has_format_1 else (state.WHOLE, _OF_STEP)
    found = {}
    for item in entries.record.items:
        prefix = next(filter(item.startswith, prefixes), None)
        if prefix is None or state.is_random(item) or _is_weightless(entries, item):
            continue
        path = item.rpartition(" ")[2] if prefix == _OF_STEP else item.removeprefix(prefix)
        if not path.startswith(_ITERABLE):
            found[state.title_of(path)] = _Source(entries, item)
    return found


def _is_weightless(entries: Entries, item: str) -> bool:
    """Return whether the item is a model of which only the modes and gradients were saved."""
    if entries.length_of(entries.record.items[item][0][1]) > _LARGEST_MODEL:
        return False
    try:
        held = _outline_of(entries, item)
    except PglifeError:
        raise
    except Exception:  # That is reported if the item is asked for.
        return False
    return bool(held["kind"] == "module" and held["state"] is None)


def _variables_in(entries: Entries) -> dict[str, _Source]:
    """Return the variables, containers and instances in the item ``changes``, by their names.

    Of one that the record holds only in part, each part has a name, and the whole has none.
    """
    if state.CHANGES not in entries.record.items:
        return {}
    try:
        changes = _outline_of(entries, state.CHANGES)
        has_others = state.UNCHANGED in entries.record.items
        others = _outline_of(entries, state.UNCHANGED) if has_others else {}
    except PglifeError:
        raise
    except Exception as error:  # The models are of use without these.
        message = "pglife: the variables in %s cannot be loaded: %s."
        logger.warning(message, shown_path(entries.path), shown(error))
        return {}
    inputs = entries.record.inputs_of(0)
    found = {}
    for key, change in changes.items():
        source = _Source(entries, state.CHANGES, key)
        if isinstance(key, tuple):
            if key[0].startswith("outer"):
                found[key[1]] = source
        elif key.endswith(" ="):
            if change[0]:  # Otherwise the variable was deleted.
                found[state.title_of(key)] = source
        elif key.startswith(_ITERABLE):
            continue
        elif containers.is_whole(key, change, others.get(key), inputs):
            found[state.title_of(key)] = source
        else:
            for suffix, part in containers.parts_of(key, change, others.get(key)).items():
                found[state.title_of(key) + suffix] = attrs.evolve(source, part=part)
    return found


def _state_in(held: Mapping[str, Any]) -> Any:
    """Return the ordinary state in what a holder has captured."""
    if held["kind"] == "module":
        return plain.state_of_model(held["state"])
    if held["kind"] != "container":
        return held["state"]
    # Only format 1 has this kind.
    entries = {**held["entries"], **{key: _state_in(each) for key, each in held["slots"].items()}}
    return entries if held["is_mapping"] else list(entries.values())
