"""The state of a loader's persistent workers, which lasts from one pass to the next.

It is each worker's random state, and what it has changed in its copy of the data set. The
functions whose names begin with ``_own`` run in a worker.
"""

import contextlib
import functools
import pickle
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from pglife._resume.inputs import seeds
from pglife._resume.reach.ownership import Ownership
from pglife._resume.values import anatomy, holders, worker_data
from pglife._resume.values.anatomy import ATOMS, Form
from pglife._resume.values.contents import Contents
from pglife._resume.values.digest import Digester, hashed
from pglife._resume.values.holders import Holder, Misfit, State, TensorRoles
from pglife._resume.values.nodes import Whole
from pglife._torch import hidden
from pglife._torch.loaders import loading

SUFFIX = "<workers>"  # The path of the workers' node is their loader's path with this.
UNSAVED = (
    "its workers draw random numbers, which its state_dict leaves out (torch's own DataLoader goes "
    "on exactly)"
)

_MOST_OBJECTS = 2000  # A worker looks at this many objects of its data set.
_SAVERS_OF_RANDOM_STATE = frozenset(["get_rng_state", "getstate", "get_state"])


class Unreachable(Exception):
    """The workers have a state, and cannot be asked for it."""


def is_persistent(loader: object) -> bool:
    """Return whether this is one of torch's own loaders, with workers that outlive a pass."""
    kind = type(loader)
    is_plain = issubclass(kind, data.DataLoader) and not holders.is_stateful(loader)
    is_wrapper = is_plain and "base_dataloader" in vars(loader)
    return is_plain and not is_wrapper and bool(vars(loader).get("persistent_workers"))


def loader_in(iterable: object) -> Any:
    """Return the loader inside one that Accelerate has prepared, or else the iterable."""
    return getattr(iterable, "__dict__", {}).get("base_dataloader", iterable)


class Workers(Holder):
    """The holder of a loader's persistent workers between two passes."""

    kind = "workers"

    def _capture(self, roles: TensorRoles) -> State:
        loader = self.value
        if not hidden.has_live_workers(loader):
            return {"state": None}
        sources = {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
        question = functools.partial(_own_state, worker_data.marks_of(_objects_in(sources)))
        if (states := loading.ask_workers(loader, question)) is not None:
            return {"state": states}
        if _may_have_state(loader):
            raise Unreachable("its persistent workers were started outside a stage, or hang")
        return {"state": []}

    def _restore(self, state: State) -> None:
        loader = self.value
        states = state["state"]
        loading.drop_workers(loader)
        if states is None:
            return
        loading.start_workers(loader)
        if len(states) != loader.num_workers:
            if any(each["has_drawn"] for each in states):
                raise Misfit(f"it had {len(states)} workers that draw random numbers")
            return
        problems = loading.ask_workers(loader, functools.partial(_own_restore, states))
        for problem in filter(None, problems or ["its workers do not answer"]):
            raise Misfit(problem)


class WorkersNode(Whole):
    """The node of a loader's workers. Live ones always count as changed, since nothing shows it."""

    def __init__(self, loader: object) -> None:
        super().__init__(loader, hidden.has_live_workers, Workers)

    def has_changed(self) -> bool:
        return hidden.has_live_workers(self.value)


def draw_unsaved(loader: Any, *, is_in_pass: bool) -> bool:
    """Return whether the workers of a loader with a ``state_dict`` draw numbers that it leaves out.

    They run ahead of the loop, so only the loader could know their state at a step.
    """
    if not (issubclass(type(loader), data.DataLoader) and holders.is_stateful(loader)):
        return False
    if hidden.iterator_of(loader) is None or not (is_in_pass or loader.persistent_workers):
        return False
    saver = getattr(getattr(type(loader.dataset), "state_dict", None), "__code__", None)
    if saver and _SAVERS_OF_RANDOM_STATE & set(saver.co_names):
        return False
    answers = loading.ask_workers(loader, _own_has_drawn, when_idle=False)
    return _may_have_state(loader) if answers is None else any(answers)


def _may_have_state(loader: Any) -> bool:
    """Return whether workers that cannot be asked may have a state."""
    if isinstance(loader.dataset, data.IterableDataset):
        return True
    return have_state(loader, 0 if loader.batch_sampler is None else [0])


def have_state(loader: Any, indices: object) -> bool:
    """Return whether loading a batch changes a worker, as augmentation does to its random state.

    Its later batches then depend on its earlier ones. An extra worker loads the batch with these
    ``indices`` to find out.
    """
    if indices is None:
        return True
    probe = _Probe(loader.dataset, loader.collate_fn, indices, loader.batch_sampler is not None)
    trial = data.DataLoader[bool](
        probe,
        None,
        num_workers=1,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),  # The rank's own random state must stay as it is.
    )
    with contextlib.suppress(Exception):  # It may need its `worker_init_fn`.
        return any(list(trial))
    return True


class _Probe(data.Dataset[bool]):
    """A data set of one item, which is whether loading one real batch has changed the worker."""

    def __init__(self, dataset: Any, collate: Any, indices: Any, is_batched: bool) -> None:
        self._dataset = dataset
        self._collate = collate
        self._indices = indices
        self._is_batched = is_batched

    def __len__(self) -> int:
        return 1

    def _mark(self) -> object:
        return seeds.states_now(), _mark_of([self._dataset, self._collate])

    def __getitem__(self, _: int) -> bool:
        before = self._mark()
        dataset = self._dataset
        if not self._is_batched:
            self._collate(dataset[self._indices])
        elif getattr(dataset, "__getitems__", None):
            self._collate(dataset.__getitems__(self._indices))
        else:
            self._collate([dataset[each] for each in self._indices])
        return self._mark() != before


def _mark_of(value: object) -> str:
    return Digester(Ownership(""), Contents(only_samples=True), only_marks=True).digest(value)


def counters_of(value: object) -> dict[str, int]:
    """Return the attributes with which a sampler, a loader or a data set may count its passes.

    It may shuffle by that count.
    """
    found = anatomy.attributes_of(value).items()
    return {
        name: each
        for name, each in found
        if type(each) is int and ("epoch" in name or "iter" in name)
    }


def parts_of_loader(loader: object) -> dict[str, Any]:
    """Return the objects that decide what a loader, or any other iterable, gives."""
    sources = {"": loader}
    if isinstance(loader, data.DataLoader):
        names = "generator", "sampler", "batch_sampler", "collate_fn", "dataset"
        sources = {f".{name}": getattr(loader, name) for name in names}
    return {path: each for path, each, form in _objects_in(sources) if form is not Form.FUNCTION}


def _objects_in(sources: dict[str, Any]) -> Iterator[tuple[str, Any, Form]]:
    """Yield what the data set and the function that collates consist of, the nearest first."""
    pending = list(sources.items())
    seen: dict[int, object] = {}
    for path, value in pending:  # The list grows meanwhile.
        if type(value) in ATOMS or id(value) in seen or issubclass(type(value), type):
            continue
        if len(seen) == _MOST_OBJECTS:
            return
        seen[id(value)] = value
        parts = None
        # What cannot be read, such as an open file, holds no state.
        with contextlib.suppress(Exception):
            parts = anatomy.parts_of(value, Ownership(""), longest=100)
        if parts and not anatomy.is_default_generator(value):
            yield path, value, parts.form
            if not holders.is_generator(value):
                pending += [(path + suffix, each) for suffix, each in parts.children]


# In a worker


def _own_objects() -> Iterator[tuple[str, Any, Form]]:
    return _objects_in(loading.own_sources())


def _own_generators() -> dict[str, Any]:
    """Return the worker's default generators and those in its data set, by their names."""
    numpy = sys.modules.get("numpy.random")
    found = {"torch": torch.default_generator, "Python": random.random.__self__}  # type: ignore[attr-defined]
    if numpy:
        found["NumPy"] = numpy.rand.__self__
    return found | {path: each for path, each, _ in _own_objects() if holders.is_generator(each)}


def _own_orders() -> dict[str, str]:
    """Return a digest of each list of names or numbers, which a stream may shuffle in place."""
    if not isinstance(loading.own_sources()["dataset"], data.IterableDataset):
        return {}
    lists = ((path, each) for path, each, _ in _own_objects() if type(each) is list)
    return {path: hashed(e) for path, e in lists if e and all(type(x) in ATOMS for x in e)}


def _own_state(marks: dict[worker_data.Key, str]) -> dict[str, Any]:
    """Return this worker's state, given the marks of its rank's copy of the data set."""
    every = list(_own_objects())
    is_whole = len(every) < _MOST_OBJECTS // 2  # The walk also counts objects that it leaves out.
    changes = worker_data.changes_in(every, marks, is_whole=is_whole)
    generators = {path: holders.state_of_generator(e) for path, e in _own_generators().items()}
    objects = ((path, each) for path, each, form in every if form is Form.ATTRIBUTES)
    return {
        "seed": loading.own_seed(),
        "generators": pickle.dumps(generators),
        "counters": {path: found for path, each in objects if (found := counters_of(each))},
        "changes": changes.pickled,
        "problem": changes.problem,
        "orders": _own_orders(),
        "has_drawn": _own_has_drawn(),
    }


def _own_restore(states: list[dict[str, Any]]) -> str:
    """Load this worker's state. Return what could not be put back, or an empty string."""
    info = data.get_worker_info()
    assert info
    state = states[info.id]
    generators = _own_generators()
    loading.set_own_seed(state["seed"])
    for path, saved in pickle.loads(state["generators"]).items():
        if path not in generators:
            return f"its workers had made {path} as they loaded. Make that in `worker_init_fn`"
        holders.set_generator(generators[path], saved)
    for path, each, _ in _own_objects():
        for name, count in state["counters"].get(path, {}).items():
            object.__setattr__(each, name, count)
    if state.get("changes"):
        worker_data.restore(_own_objects(), state["changes"])
    if state.get("problem"):
        return str(state["problem"])
    orders = _own_orders()
    for path in sorted(orders.keys() & state["orders"].keys()):
        if orders[path] != state["orders"][path]:
            return f"its workers had changed {path} in place. Shuffle a copy of it"
    return ""


def _own_has_drawn() -> bool:
    """Return whether one of the worker's default generators is no longer as a seed leaves it."""
    fresh = torch.Generator().manual_seed(torch.initial_seed())
    numpy = sys.modules.get("numpy.random")
    keys = [random.getstate()[1], *([numpy.get_state()[1].tolist()] if numpy else [])]
    has_torch_drawn = not torch.equal(torch.get_rng_state(), fresh.get_state())
    return has_torch_drawn or not all(map(_is_freshly_seeded, keys))


def _is_freshly_seeded(key: list[int]) -> bool:
    """Return whether a Mersenne Twister with this key has not been drawn from.

    It has two ways to be seeded, and its first draw rewrites its whole key.
    """
    return key[0] == 2**31 or key[1] == (1812433253 * (key[0] ^ key[0] >> 30) + 1) % 2**32
