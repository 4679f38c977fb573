"""What a Lightning checkpoint lacks for an exact resume, and how a later run puts that back.

Lightning saves no random state. Within an epoch it starts a loader that has no state from its first
batch again, and it starts any loader before it has told the sampler the epoch. It also leaves out
what was still to come after a ``ModelCheckpoint``'s hook. So each rank adds a position to the
checkpoint, and a later run goes on from that. Lightning has no hook at which loaders are made or
started, so those methods of its loops are wrapped.
"""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from pglife._resume import randomness
from pglife._resume.values import worker_state
from pglife._resume.values.digest import hashed
from pglife._resume.values.holders import Misfit, is_stateful
from pglife.integrations import _lightning_epoch as epochs
from pglife.integrations import _own_objects as own_objects
from pglife.integrations import _passes as passes
from pglife.integrations import _plain as plain
from pglife.integrations._passes import Pass, Sources, State
from pglife.integrations._replacing import Replacements

logger = logging.getLogger("pglife")

# A checkpoint may be saved after one of these, and before Lightning has done all that follows it.
BATCH = "batch"
VALIDATION = "validation"
EPOCH = "epoch"
# These are the ways in which the data goes on.
_OVER = "over"  # The epoch has no more batches.
_BY_STATE = "state"  # Each loader loads its `state_dict`.
_BY_REPLAY = "replay"  # The earlier batches are read again, unless the data skips them itself.
_PARTS = "dataset", "sampler", "batch_sampler"


def agreed(positions: list[State]) -> list[State]:
    """Return the ranks' positions, such that all refuse or replay if one has to."""
    problem = next(filter(None, (each["problem"] for each in positions)), "")
    is_replayed = any(each["way"] == _BY_REPLAY for each in positions)
    return [
        {**each, "problem": problem, "way": _BY_REPLAY if is_replayed else each["way"]}
        for each in positions
    ]


class Positions:
    """One rank's place in one call of ``Trainer.fit``."""

    def __init__(self, trainer: Any, replacements: Replacements, check: Callable[[], None]) -> None:
        """``check`` is called at each batch that is read again."""
        self._trainer = trainer
        self._check = check
        self._device = trainer.strategy.root_device
        self._saved: State | None = None  # the position that has yet to be restored
        self._loading: State = {}  # how things stood as the loaders were asked for
        self._starts: own_objects.Starts = {}
        self._objects: own_objects.OwnObjects | None = None
        self.changes: own_objects.Changes = {}  # what has yet to be put back in those objects
        self._sources = Sources([], self._device, self._starts)
        self._began: State = {}
        self._before_hooks: object = None  # the random state before `on_train_epoch_start`
        self._parts_when_new: str | None = None  # the digest of the parts of new loaders
        self._parts_at_epoch_start: str | None = None
        self._skips_by_itself = False  # whether the script has put its data at the next batch
        self._pass: Pass | None = None
        self._flags: epochs.Flags | None = None
        self._loaded_attributes: set[str] = set()
        self._loaded: epochs.Loaded | None = None
        self.after = ""  # `BATCH`, `VALIDATION` or `EPOCH`, while the rest of that is to come
        loop = trainer.fit_loop
        replacements.wrap(trainer._checkpoint_connector, "restore_model", self._restore_model)
        replacements.wrap(loop, "setup_data", self._set_up_data)
        replacements.wrap(loop, "_load_combined_loader_states", self._before_first_iterator)
        replacements.call_after(loop, "on_run_start", self._after_start)
        replacements.wrap(loop.epoch_loop, "on_run_start", self._begin_epoch)
        replacements.wrap(loop.epoch_loop, "reset", self._reset_quietly)

    @property
    def _epoch_loop(self) -> Any:
        return self._trainer.fit_loop.epoch_loop

    def _loaders(self) -> list[Any]:
        return list(self._trainer.fit_loop._combined_loader.flattened)

    def _validation_loaders(self) -> list[Any]:
        combined = self._epoch_loop.val_loop._combined_loader
        return list(combined.flattened) if combined is not None else []

    def watch_objects(self) -> own_objects.OwnObjects:
        """Return the user's objects, whose changes count from the first call on."""
        trainer = self._trainer
        if not self._objects:
            validated = self._epoch_loop.val_loop._data_source.instance
            roots = own_objects.named_by_class([trainer.datamodule, validated, *trainer.callbacks])
            for path, each in list(roots.items()):
                if type(each).__name__ == "LambdaCallback":
                    roots |= {f"{path}.{name}": hook for name, hook in vars(each).items()}
            self._objects = own_objects.OwnObjects(
                {"model": trainer.lightning_module, **roots},
                self._starts,
                self._device,
                trainer.lightning_module,
                lambda: [*trainer.optimizers, *(e.scheduler for e in trainer.lr_scheduler_configs)],
                loaders=("load_state_dict", "on_load_checkpoint"),
            )
        return self._objects

    def _restore_objects(self, changes: own_objects.Changes, *, with_data: bool = True) -> None:
        path = self._trainer.ckpt_path
        passes.restore_objects(self.watch_objects(), changes, path, with_data=with_data)

    # Following the fit

    def _set_up_data(self, set_up: Callable[[], None]) -> None:
        """Have the loaders made in the epoch and from the random state in which they first were.

        Lightning calls this as the fit starts, and again as each epoch does.
        """
        loop = self._trainer.fit_loop
        progress = loop.epoch_progress.current
        epoch = progress.completed
        if loop._combined_loader is None and self._saved:
            self._loading = self._saved["loading"]
            self._restore_objects(self._loading["objects"])
            randomness.restore(plain.decode(self._loading["random"], self._device), [self._device])
            progress.completed = self._loading["epoch"]
        elif loop._combined_loader is None or loop._should_reload_train_dl:
            state = plain.encode(randomness.capture([self._device]))
            # What the first loaders are made from is made again by each run.
            objects = self.watch_objects().capture(only_small=True) if epoch else {}
            self._loading = {"epoch": epoch, "random": state, "objects": objects}
        try:
            set_up()
        finally:
            progress.completed = epoch
        if self._saved:
            self._sources.restore_random(self._saved["before_hooks"])
        self._before_hooks = plain.encode(self._sources.random())

    def _before_first_iterator(self, load_states: Callable[[], None]) -> None:
        """Note the state from which new loaders start. The first epoch uses that iterator."""
        self._sources = Sources(self._loaders(), self._device, self._starts)
        saved = self._saved
        self._parts_when_new = saved["parts_when_new"] if saved else self._digest_of_parts()
        if saved and saved["way"] == _BY_REPLAY:
            self._trainer.fit_loop._combined_loader_states_to_load = []
            now = self._digest_of_parts()
            is_restored = now is None or (saved["parts_move"] and now != self._parts_when_new)
            self._skips_by_itself = any(passes.gathered(is_restored))
            if saved["epoch"] == 0 and not self._skips_by_itself:
                self._restore_sources(saved["pass"]["began"])
        load_states()
        self._began = self._sources.capture()

    def _restore_model(self, restore: Callable[[], None]) -> None:
        """Note which attributes the module takes from the checkpoint."""
        attributes = vars(self._trainer.lightning_module)
        before = dict(attributes)
        restore()
        self._loaded_attributes = {n for n, e in attributes.items() if before.get(n) is not e}

    def _after_start(self) -> None:
        """Go on from the checkpoint, now that every ``on_train_start`` has run."""
        self._flags = epochs.Flags(self._trainer)
        loop = self._trainer.fit_loop
        self._restore_objects(self.changes, with_data=not self._saved)
        if not self._saved:
            self.changes = {}
        elif not self._saved["is_in_epoch"]:
            saved, self._saved = self._saved, None
            self._go_on_after_epoch(saved)
        elif epochs.has_start_hook(self._trainer):
            self._loaded = epochs.Loaded(self._trainer, self._loaded_attributes)
            # Lightning takes the epoch for one that has yet to start, and so calls those hooks.
            for counts in loop.epoch_progress.total, loop.epoch_progress.current:
                counts.ready -= 1
                counts.started -= 1
            loop.reset_restart_stage()

    def _begin_epoch(self, begin: Callable[[Any], None], fetcher: Any) -> None:
        """Stand in for the start of the epoch's loop, at which the samplers know the epoch."""
        saved, self._saved = self._saved, None
        if self._trainer.current_epoch and not saved:
            self._began = self._sources.capture()
        begin(fetcher)
        if self._loaded:
            self._loaded.put_back()
            self._loaded = None
        if saved:
            self._go_on_within_epoch(saved, fetcher)
        else:
            self._parts_at_epoch_start = self._digest_of_parts()
            self._follow(fetcher, self._began)

    def _follow(self, fetcher: Any, began: State, saved: State | None = None) -> Pass:
        is_ahead = fetcher.length is None and all(map(is_stateful, self._loaders()))
        look = self._states_of_loaders if is_ahead else bool
        try:
            self._pass = Pass(self._sources, began, fetcher.iterator, look, saved)
        except Misfit as error:
            raise passes.refusal(self._trainer.ckpt_path, f"in a loader, {error}") from None
        fetcher.iterator = self._pass
        return self._pass

    def _reset_quietly(self, reset: Callable[[], None]) -> None:
        """Keep Lightning from saying that the loader cannot go on, if a replay sees to that."""
        with warnings.catch_warnings():
            if self._saved and not self._skips_by_itself:
                warnings.filterwarnings("ignore", ".*your dataloader is not resumable")
            reset()

    def _states_of_loaders(self) -> list[Any]:
        return [copy.deepcopy(each.state_dict()) for each in self._loaders()]

    def _digest_of_parts(self) -> str | None:
        """Return a digest of the states with which a script may resume loaders that have none.

        Those are the data module's, the data sets' and the samplers'. None means that one of them
        cannot be read.
        """
        parts = [self._trainer.datamodule]
        for loader in self._loaders():
            if not is_stateful(loader):
                parts += [getattr(loader, name, None) for name in _PARTS]
        try:
            return hashed([plain.encode(each.state_dict()) for each in parts if is_stateful(each)])
        except Exception:  # The `state_dict` of some streams takes arguments.
            return None

    # Saving

    def capture(self) -> State | None:
        """Return where this rank is now, or None before its first epoch."""
        trainer = self._trainer
        if not (self._pass and self._flags):
            return None
        progress = trainer.fit_loop.epoch_progress.total
        is_in_epoch = progress.processed < progress.started
        way = self._way() if is_in_epoch else _OVER
        sources = self._sources.capture(is_in_pass=way != _OVER)
        return {
            "epoch": trainer.current_epoch,
            "is_in_epoch": is_in_epoch,
            "after": self.after,
            "way": way,
            "problem": self._problem(way, self._pass, sources),
            "loading": self._loading,
            "before_hooks": self._before_hooks,
            "parts_when_new": self._parts_when_new,
            "parts_move": self._digest_of_parts() != self._parts_at_epoch_start,
            "pass": None if way == _OVER else self._pass.capture(),
            "is_ahead": bool(self._pass.last_look),
            "loaders": (self._pass.last_look or self._states_of_loaders())
            if way == _BY_STATE
            else [],
            "sources": sources,
            "validated": list(map(passes.capture_workers, self._validation_loaders())),
            "flags": self._flags.changed(),
            "metrics": epochs.capture_metrics(trainer, is_in_epoch=is_in_epoch),
            "should_stop": bool(trainer.should_stop),
        }

    def _way(self) -> str:
        loaders = self._loaders()
        if self._epoch_loop._num_ready_batches_reached():
            return _OVER
        if all(map(is_stateful, loaders)):
            draws = any(worker_state.draw_unsaved(each, is_in_pass=True) for each in loaders)
            return _BY_REPLAY if draws else _BY_STATE
        return _BY_REPLAY

    def _problem(self, way: str, current: Pass, sources: State) -> str:
        if any(worker_state.draw_unsaved(each, is_in_pass=False) for each in self._loaders()):
            return f"in a loader, {worker_state.UNSAVED}"
        return current.problem(sources) if way == _BY_REPLAY else ""

    # Going on

    def load(self, saved: State, checkpoint: dict[str, Any]) -> None:
        """Take this rank's position from the checkpoint that Lightning is about to restore."""
        if saved["problem"]:
            raise passes.refusal(self._trainer.ckpt_path, saved["problem"])
        self._saved = saved
        if saved["after"] == BATCH:  # Lightning would take a last batch for the end of its epoch.
            progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
            for counts in progress["total"], progress["current"]:
                counts["completed"] = counts["processed"]

    def _go_on_after_epoch(self, saved: State) -> None:
        progress = self._trainer.fit_loop.epoch_progress
        self._restore(saved)
        if saved["after"] == EPOCH:
            progress.current.completed = saved["epoch"]
            self._epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        # The epoch was over, even if the checkpoint was saved before Lightning had counted that.
        for counts in progress.total, progress.current, self._epoch_loop.batch_progress.total:
            counts.completed = counts.processed

    def _go_on_within_epoch(self, saved: State, fetcher: Any) -> None:
        """Bring the loaders to the next batch, and do what was still to follow the last one."""
        done = self._epoch_loop.batch_progress.current.ready
        began = saved["pass"]["began"] if saved["pass"] else self._began
        if saved["way"] == _BY_STATE:
            self._load_loaders(saved, fetcher, done)
        elif saved["way"] == _BY_REPLAY and not self._skips_by_itself:
            if saved["epoch"]:
                self._restore_sources(began)
                iter(fetcher)
            else:  # As in the earlier run, the first epoch's iterator was made before it started.
                fetcher.fetched -= done
            self._parts_at_epoch_start = self._digest_of_parts()
            self._follow(fetcher, began, saved["pass"])
            self._replay(fetcher, done)
        else:
            self._follow(fetcher, began)
        self._restore(saved)
        if saved["after"]:
            self._epoch_loop._skip_next_val = saved["after"] == VALIDATION
            self._epoch_loop.on_advance_end(fetcher)

    def _load_loaders(self, saved: State, fetcher: Any, done: int) -> None:
        """Load their states. Lightning reads one without a length a batch ahead."""
        for loader, state in zip(self._loaders(), saved["loaders"], strict=True):
            loader.load_state_dict(state)
        ahead = getattr(fetcher, "prefetch_batches", 0)
        fetcher.prefetch_batches = 0
        iter(fetcher)
        fetcher.prefetch_batches = ahead
        current = self._follow(fetcher, saved["pass"]["began"])
        if saved["is_ahead"]:  # The states are those from before its last fetch.
            self._sources.restore_random(saved["pass"]["before_last"])
            batch = next(current)
            if ahead:
                fetcher.batches.append(batch)
                fetcher.fetched += 1
        fetcher.fetched += done

    def _replay(self, fetcher: Any, count: int) -> None:
        if self._trainer.is_global_zero:
            logger.warning("pglife: the epoch's first %d batches are read again.", count)
        for _ in range(count):
            self._check()
            fetched = next(fetcher, None)
            if isinstance(fetched, Iterator):  # `training_step` takes `dataloader_iter`.
                next(fetched, None)

    def _restore(self, saved: State) -> None:
        """Put back all but the place in the data."""
        trainer = self._trainer
        assert self._flags
        self._flags.restore(saved["flags"])
        self._restore_objects(self.changes)
        self.changes = {}
        epochs.restore_metrics(trainer, saved["metrics"])
        # Other reasons to end, such as a limit of time, may not hold for this run.
        is_patience_over = any(e.wait_count >= e.patience for e in trainer.early_stopping_callbacks)
        trainer.should_stop = saved["should_stop"] and is_patience_over
        try:
            for loader, workers in zip(
                self._validation_loaders(), saved["validated"], strict=False
            ):
                passes.restore_workers(loader, workers)
        except Misfit as error:
            raise passes.refusal(trainer.ckpt_path, f"in a loader, {error}") from None
        self._restore_sources(saved["sources"])
        # While the loops count as restarting, they leave out a step of `ReduceLROnPlateau`, keep
        # the iterator that they made too early, and with `max_steps` count an empty epoch.
        for loop in trainer.fit_loop, self._epoch_loop, self._epoch_loop.val_loop:
            loop.on_iteration_done()

    def _restore_sources(self, state: State) -> None:
        try:
            self._sources.restore(state)
        except Misfit as error:
            raise passes.refusal(self._trainer.ckpt_path, f"in a loader, {error}") from None
