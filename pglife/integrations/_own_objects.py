"""What a training has changed in the user's own objects, of which no trainer saves anything.

Those are callbacks, the layers of the model, data sets and samplers, the objects that they hold,
and the variables that they share with other code. Each attribute is marked before the training.
A checkpoint gets those that differ from their marks. One that cannot be saved gets a digest, and a
later run goes on only if it has that value.
"""

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs
import torch
import torch.distributed as dist

from pglife._os.class_cache import per_class
from pglife._resume.exits import signal_flags
from pglife._resume.reach import assignments
from pglife._resume.reach.ownership import package_of
from pglife._resume.values import (
    anatomy,
    holders,
    stamps,
    timers,
    tools,
    worker_data,
    worker_state,
)
from pglife._resume.values.anatomy import ATOMS
from pglife._resume.values.contents import SMALL
from pglife._resume.values.holders import Misfit
from pglife._torch import hidden, tensors
from pglife.integrations import _of_this_run as of_this_run
from pglife.integrations import _shared as shared
from pglife.integrations import _states as states

Key = tuple[str, str]  # the path of an object, and the name of its attribute
# Each change is whether the attribute is still the same object, and its state.
Changes = dict[Key, tuple[bool, Any]]

_LOADING = "__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "__len__"
# A later run calls these hooks again, so what they write is always saved.
_STARTING = (
    *("on_fit_start", "on_train_start", "on_train_epoch_start"),
    *("on_train_begin", "on_epoch_begin"),
)
_FILLING = "append", "extend", "add", "update", "setdefault", "insert", "move_to_end"
_STORE = "STORE_ATTR"
_COPIES_OF_WEIGHTS = 4  # There is room for this many, such as an average and the best so far.
_ROOM = 2**26  # This many bytes come on top of those.
_MOST_OBJECTS = 20_000
_MOST_ENTRIES = 100  # The objects in a longer container are saved as a part of it.
_MOST_FOLLOWED = 100  # The numbers of this many parts of the data are read at each fetch.
_GONE = ("gone",)
_CHANGED = ""  # An attribute with this mark is saved even once it is as it was at first.


@attrs.define
class _Start:
    """How one object was before the training."""

    owner: Any  # This keeps its id from being used again.
    marks: dict[str, str]
    ids: dict[str, int]
    numbers: dict[str, Any]


Starts = dict[int, _Start]  # by the objects' ids


class OwnObjects:
    """The user's objects among some ``roots``, which are given by their paths.

    ``starts`` lasts for a whole training, in which an object may be among several sets of roots.
    The trainer itself saves the ``model``'s weights, the objects that ``saved`` returns, and the
    attributes that a root's methods with the names in ``loaders`` load.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        starts: Starts,
        device: torch.device,
        model: torch.nn.Module | None = None,
        saved: Callable[[], Iterable[object]] = tuple,
        loaders: tuple[str, ...] = (),
    ) -> None:
        self._starts = starts
        self._device = device
        self._layers = {} if model is None else dict(model.named_modules(prefix="model"))
        self._saved = saved
        self._loaded = {id(e): _named_by(type(e), loaders) for e in roots.values()}
        self._owners: dict[str, Any] = {}
        self._data: set[str] = set()  # the paths of the owners that are parts of the data
        self._find(roots)
        self._flags = signal_flags.Writes(functools.partial(_entries_of, self._owners))
        reader = states.Reader(self._known())
        for owner in self._owners.values():
            if id(owner) not in starts:
                found = self._attributes_of(owner)
                early = _written_by(type(owner), _STARTING)
                marks = {n: _CHANGED if n in early else _mark(reader, e) for n, e in found.items()}
                ids = {name: id(each) for name, each in found.items()}
                starts[id(owner)] = _Start(owner, marks, ids, _numbers_in(found))

    def _find(self, roots: Mapping[str, Any]) -> None:
        layers = self._layers
        pending = [(path, each, not layers) for path, each in {**layers, **roots}.items()]
        in_model = set(map(id, layers.values()))
        seen: set[int] = set()
        kinds: set[type] = set()
        for path, value, is_data in pending:  # The list grows meanwhile.
            if type(value) in ATOMS or id(value) in seen or len(seen) > _MOST_OBJECTS:
                continue
            seen.add(id(value))
            is_data = is_data or isinstance(value, states.DATA)
            children: Iterable[tuple[object, Any]] = ()
            if type(value) in (dict, list, tuple):
                if len(value) <= _MOST_ENTRIES and layers:
                    children = value.items() if type(value) is dict else enumerate(value)
            elif type(value) is types.FunctionType:
                if layers and not is_data:
                    pending += self._lasting(shared.of_function(path, value))
            elif type(value) is types.MethodType and layers:
                children = [("__self__", value.__self__)]
            elif type(value) is functools.partial and layers:
                children = [("func", value.func)]
                pending += self._lasting([] if is_data else shared.of_partial(path, value))
            elif id(value) in in_model or type(value) is states.Shared or _is_watched(value):
                self._owners[path] = value
                if is_data:
                    self._data.add(path)
                if layers:  # The roots of a loader already are all its parts.
                    children = self._attributes_of(value).items()
                    if type(value) not in kinds:
                        kinds.add(type(value))
                        loading = _reached_from(type(value), _LOADING)
                        pending += self._lasting(shared.of_class(type(value), loading))
            pending += [(f"{path}.{k}", e, is_data) for k, e in children if type(k) in ATOMS]

    def _lasting(self, found: list[states.Shared]) -> list[tuple[str, Any, bool]]:
        """Return what ``_find`` needs of the stand-ins. One made earlier in the training stays."""
        owners = (each.owner for each in self._starts.values()) if found else ()
        earlier = {each.path: each for each in owners if type(each) is states.Shared}
        return [(each.path, earlier.get(each.path, each), False) for each in found]

    def _attributes_of(self, owner: Any) -> dict[str, Any]:
        kind: Any = type(owner)
        found = states.attributes_of(owner)
        if kind is states.Shared:
            return found
        if not (states.has_attributes(owner) or isinstance(owner, states.DATA)):
            # A library's layer has rates, as of dropout. Its integers may describe its caches.
            return {name: each for name, each in found.items() if type(each) is float}
        left_out = _of_the_trainer(kind) | self._loaded.get(id(owner), frozenset())
        # A trainer replaces methods such as `forward` for a while, on the object itself.
        left_out |= {name for name in found if inspect.isfunction(getattr(kind, name, None))}
        return {name: each for name, each in found.items() if name not in left_out}

    def _known(self) -> dict[str, Any]:
        found = {f"saved.{number}": each for number, each in enumerate(self._saved())}
        for path, layer in self._layers.items():
            own = *layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)
            unsaved = hidden.unsaved_buffers_of(layer)
            found |= {f"{path}.{name}": each for name, each in own if name not in unsaved}
        return found | self._owners

    def capture(self, *, only_small: bool = False) -> Changes:
        """Return the changes. With ``only_small``, leave out what does not fit in a little room."""
        known = self._known()
        weights = sum(e.nbytes for e in known.values() if torch.is_tensor(e) and tensors.address(e))
        room = _ROOM + _COPIES_OF_WEIGHTS * weights if self._layers else worker_data.LARGEST
        marker = states.Reader(known)
        reader = states.Reader(known, SMALL if only_small else room)
        changes: Changes = {}
        for path in self._owners:
            found = self._changes_of(path, marker, reader, only_small=only_small)
            changes |= {(path, name): each for name, each in found.items()}
        return changes

    def _changes_of(
        self, path: str, marker: states.Reader, reader: states.Reader, *, only_small: bool
    ) -> dict[str, tuple[bool, Any]]:
        owner = self._owners[path]
        kind: Any = type(owner)
        start = self._starts[id(owner)]
        # What loading has written may be a cache or an open file, which it would make again.
        is_loaded = path in self._data or hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")
        made = _written_by(kind, _LOADING) if is_loaded else frozenset()
        has_cache = False
        changes: dict[str, tuple[bool, Any]] = {}
        for name, value in signal_flags.undone(owner, self._attributes_of(owner)).items():
            is_iterator = hasattr(type(value), "__next__") and not tools.is_tool(value)
            is_moved = is_iterator and name in worker_data.habits_of(kind).advanced
            if start.marks.get(name) == _mark(marker, value) and not is_moved:
                continue
            start.marks[name] = _CHANGED
            if name in of_this_run.timed_in(kind):
                changes[name] = False, states.LEFT_ALONE
                continue
            is_optional = only_small or name in made or _is_activation(kind, name, value)
            most = worker_data.LARGEST if path in self._data else None
            state = reader.state_within(value, SMALL if is_optional else most)
            if state is states.TOO_LARGE and not is_optional:
                state = "same", states.fingerprint(value)
            if is_optional and not states.is_whole(state):
                has_cache = has_cache or name in made
            else:
                changes[name] = start.ids.get(name) == id(value), state
        if kind is states.Shared:
            return {n: each for n, each in changes.items() if self._can_load(owner, n, *each)}
        if has_cache:  # A flag such as `is_open` only describes that. A count does not.
            lasting = {*worker_data.habits_of(kind).counted, *worker_state.counters_of(owner)}
            changes = {n: each for n, each in changes.items() if n in lasting or n not in made}
        left_alone = {name for name, (_, state) in changes.items() if state == states.LEFT_ALONE}
        for name in of_this_run.flags_of(kind, left_alone):
            if name in changes and type(changes[name][1]) is bool:
                changes[name] = False, states.LEFT_ALONE
        gone = start.marks.keys() - states.attributes_of(owner).keys()
        return changes | dict.fromkeys(gone, (False, _GONE))

    def _can_load(self, owner: states.Shared, name: str, is_in_place: bool, state: Any) -> bool:
        """Return whether a later run can put this change of a shared variable back.

        It cannot if the variable was given a file or another model on demand, which that run does
        again by itself.
        """
        if states.is_plain(state):
            return True
        is_copy = states.is_like_one_of(owner.variables[name].read(), self._layers.values())
        return state[0] in ("model", "state") and (is_in_place or is_copy)

    def restore(self, changes: Changes, *, with_data: bool = True) -> None:
        """Put the changes back, or raise ``Misfit``. An object that this run lacks needs none."""
        writer = states.Writer(self._known(), self._device)
        for (path, name), (is_in_place, state) in changes.items():
            if path not in self._owners or (path in self._data and not with_data):
                continue
            owner = self._owners[path]
            present = states.attributes_of(owner).get(name)
            self._starts[id(owner)].marks[name] = _CHANGED
            if state == _GONE:
                getattr(owner, "__dict__", {}).pop(name, None)
            elif state != states.LEFT_ALONE and not _is_of_this_run(present, owner):
                try:
                    value = writer.value_of(state, present, is_in_place=is_in_place)
                except Misfit as error:
                    raise Misfit(f"{_title_of(owner)}.{name} {error}") from None
                states.set_attribute(owner, name, value)

    def numbers(self) -> dict[Key, Any]:
        """Return the numbers and strings that others than the loading have changed. It is cheap."""
        found = {}
        for path, owner in itertools.islice(self._owners.items(), _MOST_FOLLOWED):
            before = self._starts[id(owner)].numbers
            made = _written_by(type(owner), _LOADING)
            for name, each in _numbers_in(getattr(owner, "__dict__", {})).items():
                if name not in made and before.get(name, _GONE) != each:
                    before[name] = _GONE  # It also counts once it is as it was at first.
                    found[path, name] = each
        return found

    def set_numbers(self, numbers: Mapping[Key, Any]) -> None:
        for (path, name), each in numbers.items():
            if path in self._owners:
                object.__setattr__(self._owners[path], name, each)

    def changed_from_outside(self, before: Changes, now: Changes) -> Iterator[tuple[Any, str]]:
        """Yield each owner and attribute that differs, is no number, and is not loading's own."""
        for (path, name), (_, state) in now.items():
            owner = self._owners[path]
            kind: Any = type(owner)
            if type(state) is not tuple or state[0] == "generator" or state == states.LEFT_ALONE:
                continue
            _, earlier = before.get((path, name), (False, None))
            is_same = states.digest_of(earlier) == states.digest_of(state)
            is_own = is_same or name in _written_by(kind, _LOADING)
            if not (is_own or name in worker_data.habits_of(kind).shuffled):
                yield owner, name


def of_all_ranks(own: Changes) -> dict[str, Any]:
    """Return what the first rank saves for all. What another rank has alike is there only once."""
    if dist.get_world_size() == 1:
        return {"first": own, "others": [dict.fromkeys(own)]}
    digests = {key: states.digest_of(each) for key, each in own.items()}
    firsts = [digests]
    dist.broadcast_object_list(firsts, 0)
    other = {key: None if firsts[0].get(key) == digests[key] else own[key] for key in own}
    others: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(others, other)
    return {"first": own, "others": others}


def of_this_rank(saved: Mapping[str, Any]) -> Changes:
    """Undo ``of_all_ranks``.

    With another number of ranks, each gets the first one's, but for what may be a rank or a size.
    """
    first: Changes = saved["first"]
    size = len(saved["others"])
    if size != dist.get_world_size():
        return {k: e for k, e in first.items() if type(e[1]) is not int or e[1] not in (0, size)}
    return {key: each or first[key] for key, each in saved["others"][dist.get_rank()].items()}


def named_by_class(objects: Iterable[object]) -> dict[str, object]:
    """Return the objects by paths that stay the same if one of another class is added."""
    found: dict[str, object] = {}
    for each in objects:
        name = type(each).__name__
        found[f"{name}#{sum(path.startswith(f'{name}#') for path in found)}"] = each
    return found


def _entries_of(owners: Mapping[str, Any]) -> dict[int, signal_flags.Entries]:
    """Return the owners' attributes, and the items of the short containers among those, by id."""
    found = {}
    for owner in owners.values():
        found[id(owner)] = attributes = dict(states.attributes_of(owner))
        for each in attributes.values():
            if type(each) in (dict, list, set) and len(each) <= _MOST_ENTRIES:
                found[id(each)] = signal_flags.entries_of(each)
    return found


def _is_watched(value: object) -> bool:
    """Return whether the value is followed attribute by attribute, and not saved as a whole."""
    if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
        return holders.is_metric(value)
    if isinstance(value, states.DATA):  # Those of torch hold the user's, or weights for sampling.
        return states.has_attributes(value) or package_of(type(value).__module__) == "torch"
    return states.has_attributes(value) and not isinstance(value, anatomy.CONTAINERS)


def _title_of(owner: object) -> str:
    return owner.title if type(owner) is states.Shared else type(owner).__name__


def _is_of_this_run(value: object, owner: object) -> bool:
    """Return whether the value is a reading of this run's clock, or has its date or job in it."""
    if type(value) is str:
        return stamps.without_stamps(value) != value
    return timers.is_time_of_this_run(value, owner)


def _is_activation(kind: type, name: str, value: object) -> bool:
    """Return whether the value is a result of ``forward``, which that replaces before any use."""
    if not (isinstance(value, torch.Tensor) and value.grad_fn):
        return False
    steps = (e for code in _reached_from(kind, ("forward",)) for e in dis.get_instructions(code))
    return next((e.opname for e in steps if e.argval == name and "ATTR" in e.opname), "") == _STORE


def _numbers_in(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {n: e for n, e in attributes.items() if type(e) in ATOMS and type(e) is not bytes}


def _mark(reader: states.Reader, value: object) -> str:
    try:
        return states.digest_of(reader.state_of(value))
    except Exception:  # What cannot be read changes only by being replaced.
        return str(id(value))


def _reached_from(kind: type, names: tuple[str, ...]) -> list[types.CodeType]:
    """Return the user's methods of these names, and those of the class that they name in turn."""
    methods = list(states.methods_of(filter(states.is_own, kind.__mro__)))
    found = [code for name, code in methods if name in names]
    for code in found:  # The list grows meanwhile.
        found += [e for name, e in methods if name in code.co_names and e not in found]
    return [inner for code in found for inner in assignments.nested_in(code)]


@per_class
def _named_by(kind: type, methods: tuple[str, ...]) -> frozenset[str]:
    return frozenset(name for code in _reached_from(kind, methods) for name in code.co_names)


@per_class
def _written_by(kind: type, methods: tuple[str, ...]) -> frozenset[str]:
    """Return the attributes that these methods of the user's assign to or fill."""
    codes = _reached_from(kind, methods)
    found = set(states.names_used_by(codes, _STORE))
    for code in codes:
        for _, target, value in assignments.effects_in(code):
            written = target or value.operands[0]
            if written.parts and (target or written.last_name in _FILLING):
                found.add(str(written.parts[0].key))
    return frozenset(found)


@per_class
def _of_the_trainer(kind: type) -> frozenset[str]:
    """Return the attributes that a class has from the trainer's library, but for its settings."""
    bases = (each for each in kind.__mro__ if package_of(each.__module__) in states.TRAINERS)
    return frozenset(name for each in bases for name in _of_one_class(each)) - {"_hparams"}


@per_class
def _of_one_class(kind: type) -> frozenset[str]:
    return states.names_used_by((code for _, code in states.methods_of([kind])), _STORE)
