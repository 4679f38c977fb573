"""The mapping that ``pglife.load`` gives: which names a record has, and the value of each."""

import collections
import contextlib
import logging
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
_TRIES = 5  # So often a live job may replace the newest record before any of it has been read.


@attrs.frozen
class _Source:
    """Where a name's value is."""

    entries: Entries
    item: str
    key: object = None  # the key in the item `changes`
    part: int | slice | None = None  # which of that change's entries, if they are not the whole


class Contents(Mapping[str, Any]):
    """A record's result and objects by their names. Each is read when it is first indexed.

    All values are of one record, also while a job goes on saving.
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
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._sources))

    def __len__(self) -> int:
        return len(self._sources)

    def __repr__(self) -> str:
        return f"<record {self.name} with {one_line(', '.join(self), 1000) or 'nothing'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Have a copy or a pickle of this be a real dict."""
        return collections.OrderedDict, (), None, None, iter(self.read(list(self)).items())

    def read(self, names: Sequence[str]) -> dict[str, Any]:
        """Return the values of these names, or raise a ``KeyError`` that lists the names."""
        for name in names:
            if name not in self._sources:
                raise KeyError(self._without(name))
        return self._following(lambda: {name: self._value_of(name) for name in names})

    def _without(self, name: object) -> str:
        """Return the message for a name that the record lacks."""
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
            for name in self:
                try:
                    found[name] = self._value_of(name)
                except ResumeError:
                    if name not in self._lacking:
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
        # Each different version of an item has a digest for each of its names.
        self._digests: dict[tuple[Entries, str], list[dict[object, str]]] = {}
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

    # The values

    def _value_of(self, name: str) -> Any:
        if name not in self._values:
            source = self._sources[name]
            self._loading.add(name)
            try:
                self._values[name] = self._mover.move(self._load(name, source))
            except (PglifeError, OSError, MemoryError):
                raise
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

    def _load(self, name: str, source: _Source) -> Any:
        entries = source.entries
        simplify = plain.Simplifier(self._resolve)
        rows = entries.record.items[source.item]
        if source.item == state.CHANGES:
            if self._differs_by_rank(source):
                self._warn_of_ranks(name, rows)
            return simplify(self._changed_value(source))
        # A rank that has left an object as it was has no row for it.
        is_partial = sum(len(unpack_ranks(row[0])) for row in rows) < entries.record.size
        if len({row[2] for row in rows}) > 1 or (
            is_partial and not entries.record.is_only_first_members(source.item)
        ):
            self._warn_of_ranks(name, rows)
        if source.item in (finished.RESULT, finished.SHARED):
            return simplify(items.unpickle(entries, rows[0][1], bool))

        def load(entry: str) -> Any:
            gradients = f"{source.item}.gradients."
            return items.unpickle(entries, entry, lambda row: not row["path"].startswith(gradients))

        held = load(rows[0][1])
        if not rows[0][2]:  # Each rank of a ZeRO optimizer has saved a part.
            parts = held["state"]["state"]
            for _, entry, _ in rows[1:]:
                parts.update(load(entry)["state"]["state"])
            held["state"]["state"] = dict(sorted(parts.items()))
        return simplify(_state_in(held))

    def _warn_of_ranks(self, name: str, rows: list[list[str]]) -> None:
        message = "pglife: the ranks of %s had each their own %s. This is that of rank %d."
        logger.warning(message, self.name, shown(name), unpack_ranks(rows[0][0])[0])

    def _differs_by_rank(self, source: _Source) -> bool:
        """Return whether some rank had another value for this name of the item ``changes``."""
        entries = source.entries
        if (entries, source.item) not in self._digests:
            rows = entries.record.items[source.item]
            versions = {row[2]: row[1] for row in rows}.values()
            self._digests[entries, source.item] = [
                items.digests_in(entries, entry) for entry in versions if len(versions) > 1
            ]
        found = self._digests[entries, source.item]
        return len({each.get(source.key) for each in found}) > 1

    def _changed_value(self, source: _Source) -> Any:
        """Return a variable's value, a container, an instance's attributes, or a part of those."""
        key: Any = source.key
        change = self._item(source.entries, state.CHANGES)[key]
        if isinstance(key, tuple):
            return change
        if key.endswith(" ="):
            return change[0]["value"]
        if source.part is not None:
            return containers.written_in(change)[source.part]
        return containers.joined(change, self._item(source.entries, state.UNCHANGED).get(key))

    def _item(self, entries: Entries, item: str) -> Mapping[Any, Any]:
        """Return an item that has the values of several names, which is read only once."""
        if (entries, item) not in self._changes:
            rows = entries.record.items.get(item)
            self._changes[entries, item] = items.unpickle(entries, rows[0][1], bool) if rows else {}
        return self._changes[entries, item]

    def _resolve(self, path: str) -> Any:
        """Return the value of one of the run's objects, or of a layer or a weight in a model."""
        title = state.title_of(path)
        source = self._sources.get(title)
        if source and source.key == path and source.part is None and title not in self._loading:
            return self._value_of(title)
        whole = {name for name, each in self._sources.items() if each.item != state.CHANGES}
        for name in sorted(whole - self._loading, key=len, reverse=True):
            if title == name:
                return self._value_of(name)
            if title.startswith(f"{name}.") and isinstance(model := self._value_of(name), dict):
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
