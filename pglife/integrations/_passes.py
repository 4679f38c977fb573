"""A trainer's pass over its data, and how a later run gets back to the same place in it.

That run puts back all that decided the pass as it began, and fetches the earlier batches again.
"""

import pickle
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, Sampler

from pglife._errors import ResumeError
from pglife._resume import randomness
from pglife._resume.loop.draws import Draws
from pglife._resume.values import holders, worker_state
from pglife._resume.values.holders import Misfit, TensorRoles
from pglife.integrations import _plain as plain
from pglife.integrations._own_objects import Changes, Key, OwnObjects, Starts
from pglife.integrations._states import digest_of

State = dict[str, Any]  # All of it is in the types that `weights_only` loads.

_PICKLES = "generators", "changes"  # These entries of a worker's state are pickles.
_HOST = torch.device("cpu")
_MOST_NOTED = 4000  # A pass notes the changed numbers of its data for this many fetches.


def refusal(checkpoint: object, reason: str, remedy: str = "") -> ResumeError:
    """Return the error for a checkpoint from which the trainer cannot go on exactly."""
    return ResumeError(
        f"the trainer cannot go on exactly from {str(checkpoint)!r}: {reason}. {remedy}To go on "
        "all the same, run the trainer without StopTogether until its next checkpoint.",
        path=str(checkpoint),
    )


def restore_objects(
    objects: OwnObjects, changes: Changes, checkpoint: object, *, with_data: bool = True
) -> None:
    """Put back what the training had changed in the user's objects, or refuse the checkpoint."""
    try:
        objects.restore(changes, with_data=with_data)
    except Misfit as error:
        remedy = "Make it before the training, or have the trainer save it. "
        raise refusal(checkpoint, str(error), remedy) from None


def gathered(value: Any) -> list[Any]:
    """Return the value of every rank of the trainer, which are the stage's members."""
    found = [value] * dist.get_world_size()
    if len(found) > 1:
        dist.all_gather_object(found, value)
    return found


def is_by_index(loader: Any) -> bool:
    """Return whether this is a ``DataLoader`` over a data set with indices."""
    loader = worker_state.loader_in(loader)
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def capture_workers(loader: Any) -> State | None:
    """Return the state of a loader's persistent workers between passes, if it has any."""
    loader = worker_state.loader_in(loader)
    if not worker_state.is_persistent(loader):
        return None
    try:
        state = worker_state.Workers(loader).capture(TensorRoles())
        for each in state["state"] or ():
            each.update({name: pickle.loads(each[name]) for name in _PICKLES if each[name]})
        return {"state": plain.encode(state)}
    except worker_state.Unreachable as error:
        return {"problem": str(error)}
    except plain.NotPlain:
        return {"problem": "its persistent workers have changed more than plain data"}


def restore_workers(loader: Any, saved: State | None) -> None:
    """Undo ``capture_workers``, or raise ``Misfit``."""
    loader = worker_state.loader_in(loader)
    if not (saved and worker_state.is_persistent(loader)):
        return
    if "problem" in saved:
        raise Misfit(saved["problem"])
    state = plain.decode(saved["state"], _HOST)
    for each in state["state"] or ():
        each.update({name: pickle.dumps(each[name]) for name in _PICKLES if each[name]})
    worker_state.Workers(loader).restore(state)


class Sources:
    """All that decides what some loaders give: generators, workers and the user's objects."""

    def __init__(self, loaders: Sequence[Any], device: torch.device, starts: Starts) -> None:
        self.loaders = [worker_state.loader_in(each) for each in loaders]
        self._device = device
        found = {
            f"{number}{path}": each
            for number, loader in enumerate(self.loaders)
            for path, each in worker_state.parts_of_loader(loader).items()
        }
        self.generators = {path: e for path, e in found.items() if holders.is_generator(e)}
        # A data module may collate, and through it a loader reaches the whole trainer.
        parts = {path: e for path, e in found.items() if not re.search(r"\._?trainer\b", path)}
        self.own = OwnObjects(parts, starts, device)

    def random(self) -> object:
        """Return the state of every generator. This is cheap, and has yet to be encoded."""
        own = {path: holders.state_of_generator(each) for path, each in self.generators.items()}
        return randomness.capture([self._device]), own

    def restore_random(self, encoded: object) -> None:
        default, own = plain.decode(encoded, _HOST)
        randomness.restore(default, [self._device])
        for path in own.keys() & self.generators.keys():
            holders.set_generator(self.generators[path], own[path])

    def capture(self, *, is_in_pass: bool = False) -> State:
        """Return the whole state. Within a pass, that of workers follows from a replay."""
        return {
            "random": plain.encode(self.random()),
            "objects": self.own.capture(),
            "workers": [] if is_in_pass else list(map(capture_workers, self.loaders)),
        }

    def restore(self, state: State) -> None:
        """Undo ``capture``, or raise ``Misfit``."""
        self.own.restore(state["objects"])
        for loader, saved in zip(self.loaders, state["workers"], strict=False):
            restore_workers(loader, saved)
        self.restore_random(state["random"])


class Pass(Iterator[Any]):
    """The iterator of one epoch, which notes what a replay of it needs.

    ``began`` is the state of the sources just before ``items`` was made. A loader may read a batch
    ahead, so ``look`` is asked before each fetch for what else that batch depends on.
    """

    def __init__(
        self,
        sources: Sources,
        began: State,
        items: Iterator[Any],
        look: Callable[[], object] = bool,
        saved: Mapping[str, Any] | None = None,
    ) -> None:
        """With ``saved``, the fetches up to that place draw what they drew then."""
        self._sources = sources
        self._began = began
        self._look = look
        self._saved = saved
        if saved:
            sources.restore_random(saved["ready"])
            sources.own.restore(saved["ready_objects"])
        # Lightning makes its first iterator before it calls `on_train_epoch_start`.
        self._ready_objects = {
            key: each
            for key, each in sources.own.capture().items()
            if digest_of(each) != digest_of(began["objects"].get(key))
        }
        self._ready = plain.encode(sources.random())
        self._before_last: tuple[object, object] = None, None
        self.count = 0
        self.is_exhausted = False
        self._items = items
        # A callback may change the data's numbers between fetches. These are the new ones by count.
        self._numbers: dict[int, dict[Key, Any]] = dict(saved["numbers"]) if saved else {}
        self._last_numbers: dict[Key, Any] = {}
        self._has_lost_numbers = False
        self._draws = None
        # What a data set with indices draws in this process decides only the batch at hand.
        if not all(is_by_index(each) and not each.num_workers for each in sources.loaders):
            noted = plain.decode(saved["draws"], _HOST) if saved else {}
            self._draws = Draws(items, list(sources.generators.values()), noted)
            self._draws.is_replaying = bool(saved)
            self._items = self._draws

    def __next__(self) -> Any:
        if self._saved and self._saved["count"] == self.count + 1:
            self._sources.restore_random(self._saved["before_last"])
        if self._saved and self.count < self._saved["count"]:
            self._sources.own.set_numbers(self._numbers.get(self.count, {}))
        else:
            self._note_numbers()
        before = self._sources.random(), self._look()
        try:
            item = next(self._items)
        except StopIteration:
            self.is_exhausted = True
            raise
        self._before_last = before
        self.count += 1
        return item

    def _note_numbers(self) -> None:
        now = self._sources.own.numbers()
        if now != self._last_numbers:
            self._numbers[self.count] = self._last_numbers = now
        if len(self._numbers) > _MOST_NOTED:
            del self._numbers[next(iter(self._numbers))]
            self._has_lost_numbers = True

    def skip(self, count: int) -> None:
        """Count this many items as fetched, which the iterator has left out."""
        self.count = count
        earlier = [each for number, each in self._numbers.items() if number < count]
        self._sources.own.set_numbers(earlier[-1] if earlier else {})

    @property
    def last_look(self) -> object:
        """What ``look`` gave before the last fetch."""
        return self._before_last[1]

    def problem(self, now: State, *, reads_ahead: bool = False) -> str:
        """Return why a replay could not come to this place, at which the sources are as ``now``."""
        loaders = self._sources.loaders
        is_stream = not all(map(is_by_index, loaders))
        # Workers have their own copies of the data, from the start of the pass.
        if not all(getattr(each, "num_workers", 0) for each in loaders):
            if is_stream and self._has_lost_numbers:
                return "its data's settings change in every step"
            own = self._sources.own
            before = self._began["objects"] | self._ready_objects
            for owner, name in own.changed_from_outside(before, now["objects"]):
                if is_stream or (reads_ahead and not isinstance(owner, Sampler)):
                    return f"{type(owner).__name__}.{name} was changed while the data was read"
        is_lost = self._draws is not None and self._draws.has_overflowed
        if is_lost and is_stream:
            return "its data draws from the model's random generator in every step"
        return ""

    def capture(self) -> State:
        has_draws = self._draws is not None and not self._draws.has_overflowed
        return {
            "began": self._began,
            "ready": self._ready,
            "ready_objects": self._ready_objects,
            "count": self.count,
            "numbers": dict(self._numbers),
            "before_last": plain.encode(self._before_last[0]),
            "draws": plain.encode(self._draws.noted if self._draws and has_draws else {}),
        }
