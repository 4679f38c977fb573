"""A loop's place in its iterable, and how a later run gets back to it.

There are three ways. An iterable with a ``state_dict`` loads that. A ``DataLoader`` passes over the
indices of its earlier batches. Any other iterable is *replayed*: it is begun from the same random
state, and its earlier items are fetched and dropped.
"""

import contextlib
import copy
import functools
import gc
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import DataLoader

from pglife._errors import UsageError
from pglife._os import handlers
from pglife._resume import randomness
from pglife._resume.loop import dealing, skipping
from pglife._resume.loop.draws import Draws, Noted
from pglife._resume.values import anatomy, holders, worker_state
from pglife._resume.values.holders import Holder, Misfit, TensorRoles, is_generator, is_stateful
from pglife._torch import hidden

_INERT = range, list, tuple, str, dict, torch.Tensor  # Iterating over these changes nothing.
_CODE = type, types.FunctionType, types.ModuleType
_DEEPEST = 3  # A loader is looked for inside this many wrappers.
# These attributes lead from a loader to what decides its order. A batch sampler may wrap another.
_PARTS = "dataset", "base_dataloader", "batch_sampler", "batch_sampler", "sampler", "generator"


class Cursor:
    """One pass over an iterable, with all that a later run needs to get to the same place.

    ``kept`` are the objects that were given to ``keep``, and every generator that is kept.
    """

    def __init__(
        self,
        iterable: Any,
        kept: Sequence[object],
        devices: Sequence[torch.device],
        digest: Callable[[object], str],
    ) -> None:
        self.iterable = iterable
        self._devices = devices
        self._digest = digest
        self.is_stateful = is_stateful(iterable)
        self.is_inert = type(iterable) in _INERT
        self.is_inert |= anatomy.is_array(iterable)
        self.index = 0  # the index of the next item
        self._first: str | None = None  # a digest of the first item
        self._indices: skipping.Indices | None = None
        self._draws: Draws | None = None
        for loader in filter(hidden.is_loading, _wrapped_by(iterable)):
            _refuse_wrapped(iterable, loader)
        reached = _with_parts(iterable)
        # These decide its order besides the rank's random state. A replay needs them as they began.
        parts = self._ordering_objects(reached[1:], kept)
        kinds = ((holders.kind_of_holder(each), each) for each in parts)
        self._parts: list[Holder] = [kind(each) for kind, each in kinds if kind]
        self._counting: list[object] = []  # the objects that may count their passes
        if not (self.is_stateful or self.is_inert):
            self._counting = _unique(each for each in reached if hasattr(each, "__dict__"))
        is_stock = type(iterable) is DataLoader and not parts and all(map(_is_stock, reached[1:]))
        # This is true if a save can treat an item that has been fetched as not yet fetched.
        self.can_put_back = self.is_inert or is_stock
        self.holds_saves = False
        self._loader = worker_state.loader_in(iterable)
        self._lost_workers = ""  # why the state of its workers is not known

    def _ordering_objects(self, parts: Sequence[object], kept: Sequence[object]) -> list[object]:
        """Return the generators and kept objects on which the iterable's order may depend."""
        if self.is_stateful:
            return []
        own = [each for each in parts if is_generator(each) or _is_among(each, kept)]
        shared = [] if self.is_inert else list(filter(is_generator, kept))
        return _unique([*own, *shared])

    @property
    def has_lost_track(self) -> bool:
        """Return whether the iterable has shared the body's random state too often for a replay."""
        return self._draws is not None and self._draws.has_overflowed

    def problem(self) -> str:
        """Return why a later run could not go on from this place, or an empty string."""
        if self.has_lost_track:
            return "it draws from the body's random generator in every step, and needs its own"
        if worker_state.draw_unsaved(self._loader, is_in_pass=self.index > 0):
            return worker_state.UNSAVED
        return self._lost_workers

    def hold_saves(self) -> None:
        """Put off saves until this pass ends, even one that another member has asked for."""
        self.holds_saves = True
        self.can_put_back = False

    @property
    def carries_over(self) -> bool:
        """Return whether the next pass depends on this one in a way that only a cursor saves."""
        return self.is_stateful or hidden.has_live_workers(self.iterable)

    @property
    def parts(self) -> tuple[object, ...]:
        """Return the objects that ``go_on`` has restored, which a load must leave alone."""
        return self.iterable, *(each.value for each in self._parts if each.kind != "generator")

    def begin(self) -> Iterator[Any]:
        """Begin a new pass, and note the state that a replay would have to start from."""
        self._began: dict[str, Any] = {
            "random": None if self.is_inert else randomness.capture(self._devices),
            "parts": copy.deepcopy([each.capture(TensorRoles()) for each in self._parts]),
            "counters": list(map(worker_state.counters_of, self._counting)),
            "has_workers": hidden.has_live_workers(self.iterable),
            "workers": self._state_of_workers(),
        }
        return self._iter(0, bool)

    def _state_of_workers(self) -> holders.State | None:
        if worker_state.is_persistent(self._loader):
            try:
                return worker_state.Workers(self._loader).capture(TensorRoles())
            except worker_state.Unreachable as error:
                self._lost_workers = str(error)
        return None

    def _restore_workers(self, state: holders.State, *, checks: bool) -> None:
        try:
            worker_state.Workers(self._loader).restore(state)
        except Misfit:
            if checks:
                raise

    def _iter(
        self, skipped: int, on_advance: Callable[[int], bool], noted: Noted | None = None
    ) -> Iterator[Any]:
        """Start iterating. A loader with indices passes over its first ``skipped`` batches."""
        if self.is_stateful or not skipping.is_indexed(self.iterable):
            items: Iterator[Any] = iter(self.iterable)
            is_by_index = isinstance(self.iterable, DataLoader) and not isinstance(
                self.iterable.dataset, data.IterableDataset
            )
            if not (self.is_stateful or self.is_inert or is_by_index):
                generators = [each.value for each in self._parts if each.kind == "generator"]
                self._draws = Draws(items, generators, noted or {})
                items = self._draws
            return items
        rest = None
        if (dealt := self._began.get("dealt")) and (deal := dealing.deal_of(self.iterable)):
            step, rows = dealt  # Another number of ranks had taken these rows before that step.
            rest = step, functools.partial(deal.batches_after, rows)
        self._indices = skipping.Indices(skipped, on_advance, rest)
        return self._indices.begin(self.iterable)

    def note(self, item: object) -> None:
        """Note a digest of the first item, by which a later run knows that it has the same pass."""
        if self._first is None:
            self._first = self._digest(self._indices.first if self._indices else item)

    def go_on(
        self,
        saved: dict[str, Any],
        own: object,
        on_advance: Callable[[int], bool],
        *,
        checks: bool,
    ) -> Iterator[Any]:
        """Go to the place that ``state`` and ``own_state`` described, and return the other items.

        ``on_advance`` is told how many items have been passed over, and stops that by returning
        False. With ``checks``, raise ``Misfit`` if the iterable is not the one that was saved.
        """
        began = saved["began"]
        self._began = began
        if saved["is_stateful"] != self.is_stateful:
            raise Misfit("it is of another kind")
        index = saved["index"]
        self.index = index
        self._load_iterable(began, own, checks=checks)
        is_indexed = skipping.is_indexed(self.iterable) and not self.is_stateful
        if is_indexed and index and self.iterable.num_workers:
            is_indexed = not worker_state.have_state(self.iterable, saved.get("latest"))
        self._rewind(began)
        items = self._iter(index if is_indexed else 0, on_advance, saved.get("draws"))
        if self.is_stateful:
            self._first = saved.get("first")
        elif self._indices and is_indexed:
            self._require(self._indices.passed >= index or not on_advance(index))
            if index:
                self.note(None)
        else:
            self._replay(items, on_advance)
        if checks:
            self._require_same_data(saved)
        return items

    def pass_over(self, saved: dict[str, Any]) -> None:
        """Stand at the saved end of a pass, without asking the iterable for anything."""
        self._began = saved.get("began", {})
        self.index = saved["index"]

    def _load_iterable(self, began: dict[str, Any], own: object, *, checks: bool) -> None:
        """Load the iterable's own state, or that with which its workers began the pass."""
        if self.is_stateful:
            self.iterable.load_state_dict(copy.deepcopy(own))
        elif began.get("workers") and worker_state.is_persistent(self._loader):
            self._restore_workers(began["workers"], checks=checks)
        elif began["has_workers"] and not hidden.has_live_workers(self.iterable):
            iter(self.iterable)  # This starts the workers, as an earlier pass had.

    def _require_same_data(self, saved: dict[str, Any]) -> None:
        if self.index and saved.get("first") not in (None, self._first):
            raise Misfit("its first item is not the one that it had")
        if saved.get("length", length_of(self.iterable)) != length_of(self.iterable):
            raise Misfit(f"it had {saved['length']} items, and now has {length_of(self.iterable)}")

    def _rewind(self, began: dict[str, Any]) -> None:
        """Put back all that decides the iterable's order, as it was when the pass began."""
        for holder, state in zip(self._parts, copy.deepcopy(began["parts"]), strict=False):
            holder.restore(state)
        for each, counters in zip(self._counting, began.get("counters", ()), strict=False):
            vars(each).update(counters)
        randomness.restore(began["random"] or {}, self._devices)

    def _replay(self, items: Iterator[Any], on_advance: Callable[[int], bool]) -> None:
        """Fetch and drop the items before the saved place."""
        count = 0
        if self._draws:
            self._draws.is_replaying = True
        while count < self.index:
            fetched = handlers.interruptibly(list, itertools.islice(items, 1))
            self._require(bool(fetched))
            self.note(fetched[0])
            count += 1
            if not on_advance(count):
                return

    def _require(self, has_enough: bool) -> None:
        if not has_enough:
            raise Misfit(f"it ends before step {self.index}, which the loop had reached")

    def state(self, index: int) -> dict[str, Any]:
        """Return what ``go_on`` needs to continue with the item at this index."""
        deal = dealing.deal_of(self.iterable)
        return {
            "began": self._began,
            "index": index,
            "is_stateful": self.is_stateful,
            "first": self._first,
            "length": length_of(self.iterable),
            "rows_per_step": deal and deal.rows_per_step,
            "order": order_of(self.iterable),
            "draws": self._draws.noted if self._draws else None,
            "latest": self._indices.latest if self._indices else None,
        }

    def own_state(self) -> object:
        """Return the iterable's ``state_dict``, or None if it has none."""
        return self.iterable.state_dict() if self.is_stateful else None


def length_of(iterable: Any) -> int | None:
    """Return the iterable's length, or None if it has none."""
    # A loader over an IterableDataset raises.
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(iterable)
    return None


def order_of(iterable: Any) -> object:
    """Return what decides all items of a ``range`` or a ``DistributedSampler``, and else None."""
    if type(iterable) is range:
        return iterable
    deal = dealing.deal_of(iterable)
    return deal and deal.order


def _with_parts(iterable: object) -> list[object]:
    """Return the iterable, and then its dataset, samplers and generator, with None for gaps."""
    found = [iterable]
    for name in _PARTS:
        found += [getattr(each, name, None) for each in found if _has_parts(each)]
    return found


def _unique(values: Iterable[object]) -> list[object]:
    return list({id(each): each for each in values}.values())


def _wrapped_by(iterable: object) -> list[object]:
    """Return the iterable and what it holds, if it may be a wrapper such as ``zip`` or tqdm."""
    is_plain = type(iterable) in _INERT or isinstance(iterable, DataLoader) or is_stateful(iterable)
    level = [] if is_plain else [iterable]
    found = level
    for _ in range(_DEEPEST):
        level = [each for each in level if not (hidden.is_loading(each) or _is_large(each))]
        near = (each for each in gc.get_referents(*level) if not isinstance(each, _CODE))
        level = [each for each in near if not (type(each) is dict and "__builtins__" in each)]
        found = found + level
    return found


def _is_large(value: object) -> bool:
    return isinstance(value, (list, tuple, dict)) and len(value) > 100


def _refuse_wrapped(iterable: object, loader: Any) -> None:
    """Raise for a wrapped loader whose replay would begin with the order of its first pass."""
    if is_stateful(loader) or hidden.orders_by_itself(loader):
        raise UsageError(
            f"lockstep() was given a {type(iterable).__name__} around a loader with a state, a "
            "generator or persistent workers, whose place a record could not hold. Give it the "
            "loader itself. Put tqdm around the loop, and use its `index` in place of enumerate."
        )


def _has_parts(value: object) -> bool:
    """Return whether the value's attributes are safe to read. A dataset may compute them."""
    return isinstance(value, data.Sampler | DataLoader)


def _is_stock(value: Any) -> bool:
    """Return whether this part of a loader changes nothing but the rank's random state."""
    if type(value) is data.Subset:
        return _is_stock(value.dataset)
    is_torchs = type(value).__module__.startswith("torch.utils.data.")
    return (
        value is None
        or type(value) in _INERT
        or (is_torchs and type(value) is not data.ConcatDataset)
    )


def _is_among(value: object, others: Sequence[object]) -> bool:
    return any(value is each for each in others)
