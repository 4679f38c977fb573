"""What a Hugging Face checkpoint lacks for an exact resume, and how a later run puts that back.

The ``Trainer`` loads its random state only after it has fetched the first step's batches. It skips
the earlier ones without loading them, and takes a stream to be in its first epoch. So a collator
that masks at random gives other batches. Each rank therefore adds a file to the checkpoint, and a
later run fetches by that. No callback is told of a fetch, so the trainer's methods are wrapped.
"""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from pglife._resume.loop.cursor import length_of
from pglife._resume.values import worker_state
from pglife._resume.values.holders import Misfit
from pglife.integrations import _own_objects as own_objects
from pglife.integrations import _passes as passes
from pglife.integrations._passes import Pass, Sources, State
from pglife.integrations._replacing import Replacements

logger = logging.getLogger("pglife")

# The loader reads a batch ahead, which the second of these fetches loads as it was loaded before.
_FETCHES_AFTER_A_SKIP = 2
_OBJECTS = "pglife_objects.pth"  # This has what the training has changed in the user's objects.
# These attributes of a trainer hold functions of the user's.
_FUNCTIONS = "compute_metrics", "compute_loss_func", "preprocess_logits_for_metrics"


class Positions:
    """One rank's place in one call of ``Trainer.train``."""

    def __init__(self, trainer: Any, checkpoint: str | None, check: Callable[[], None]) -> None:
        """``check`` is called at each batch that is read again."""
        self._trainer = trainer
        self._checkpoint = checkpoint
        self._check = check
        self._loader = trainer.callback_handler.train_dataloader
        starts: own_objects.Starts = {}
        self._sources = Sources([self._loader], trainer.args.device, starts)
        roots = [trainer, *trainer.callback_handler.callbacks, trainer.eval_dataset]
        functions = {name: getattr(trainer, name, None) for name in _FUNCTIONS}
        self._objects = own_objects.OwnObjects(
            own_objects.named_by_class(roots) | functions,
            starts,
            trainer.args.device,
            trainer.model,
            self._saved_by_trainer,
        )
        self._has_epoch_ended = False  # whether `on_epoch_end` has been called for the last step
        self._changes: own_objects.Changes = {}  # This is set until a step has been made.
        self._read_changes()
        self._first_step = trainer.state.global_step
        self._has_begun = False  # whether this run has begun an epoch
        self._began: State = {}
        self._pass: Pass | None = None
        self._saved = self._read()  # This is set until the first fetch.
        self._is_resumed = self._saved is not None
        self._epoch = self._saved["epoch"] if self._saved else int(trainer.state.epoch or 0)

    def install(self, replacements: Replacements) -> None:
        trainer = self._trainer
        replacements.wrap(trainer.callback_handler, "on_epoch_begin", self._begin_epoch)
        replacements.wrap(trainer.callback_handler, "on_epoch_end", self._end_epoch)
        replacements.wrap(trainer.callback_handler, "on_train_end", self._end)
        replacements.call_after(trainer.callback_handler, "on_step_end", self._note_step)
        replacements.wrap(trainer, "get_batch_samples", self._fetch)
        replacements.wrap(trainer, "_save_rng_state", self._save)
        if self._saved:
            replacements.replace(trainer, "_load_rng_state", lambda checkpoint: None)
        # A loader's workers end only with the last reference to its iterator.
        replacements.at_close(vars(self).clear)

    @property
    def is_epoch_over(self) -> bool:
        found = self._pass
        return found is not None and (found.is_exhausted or found.count == length_of(self._loader))

    def _file_in(self, checkpoint: str) -> Path:
        return Path(checkpoint, f"pglife_position_{self._trainer.args.process_index}.pth")

    def _layout(self) -> list[int | None]:
        """Return what has to be as it was, for a place in the data to mean the same."""
        args = self._trainer.args
        sizes = args.world_size, args.train_batch_size, args.gradient_accumulation_steps
        return [*sizes, length_of(self._loader)]

    def _saved_by_trainer(self) -> list[object]:
        trainer = self._trainer
        return [getattr(trainer.optimizer, "optimizer", None), trainer.lr_scheduler]

    # Saving

    def _save(self, save_random_state: Callable[[str], None], folder: str) -> None:
        save_random_state(folder)
        if self._pass:
            torch.save(self._capture(self._pass), self._file_in(folder))
        changes = own_objects.of_all_ranks(self._objects.capture())
        if self._trainer.args.should_save:
            torch.save((changes, self._has_epoch_ended), Path(folder, _OBJECTS))
        # The first rank goes on to complete this checkpoint, and to delete the one before.
        self._trainer.accelerator.wait_for_everyone()

    def _capture(self, current: Pass) -> State:
        is_over = self.is_epoch_over
        evaluated = getattr(self._trainer, "_eval_dataloaders", {})
        sources = self._sources.capture(is_in_pass=not is_over)
        return {
            "layout": self._layout(),
            "epoch": self._epoch + 1 if is_over else self._epoch,
            "pass": None if is_over else current.capture(),
            "problem": "" if is_over else current.problem(sources, reads_ahead=True),
            "sources": sources,
            "evaluated": {name: passes.capture_workers(each) for name, each in evaluated.items()},
        }

    # Going on

    def _read_changes(self) -> None:
        if self._checkpoint and (file := Path(self._checkpoint, _OBJECTS)).exists():
            saved, self._has_epoch_ended = torch.load(file, "cpu", weights_only=True)
            self._changes = own_objects.of_this_rank(saved)

    def _restore_objects(self, *, with_data: bool = True) -> None:
        passes.restore_objects(self._objects, self._changes, self._checkpoint, with_data=with_data)

    def _note_step(self) -> None:
        if self._trainer.state.global_step > self._first_step:  # It has not been taken back.
            self._changes = {}
            self._has_epoch_ended = False

    def _end_epoch(self, end: Callable[..., Any], *args: Any) -> Any:
        """Stand in for ``on_epoch_end``, which may still have been to follow the checkpoint."""
        if self._changes and not self._has_epoch_ended:
            self._restore_objects()
            self._changes = {}
        self._has_epoch_ended = True
        return end(*args)

    def _end(self, end: Callable[..., Any], *args: Any) -> Any:
        """Stand in for ``on_train_end``. From its last checkpoint, a trainer makes no real step."""
        self._restore_objects()
        return end(*args)

    def _read(self) -> State | None:
        """Return this rank's position, if all ranks have one that fits."""
        if not self._checkpoint:
            return None
        file = self._file_in(self._checkpoint)
        saved = torch.load(file, "cpu", weights_only=True) if file.exists() else None
        fits = saved is not None and saved["layout"] == self._layout()
        rows = passes.gathered(saved["problem"] if saved and fits else None)
        if None in rows or self._trainer.args.ignore_data_skip:
            return None
        for problem in filter(None, rows):
            raise passes.refusal(
                self._checkpoint, problem, "Give the data a generator of its own. "
            )
        return saved

    def _begin_epoch(self, begin: Callable[..., Any], *args: Any) -> Any:
        """Stand in for the trainer's call of every callback's ``on_epoch_begin``."""
        is_first = not self._has_begun
        self._has_begun = True
        if not is_first:
            self._epoch += 1
        elif self._saved and not self._saved["pass"]:
            self._restore(self._saved)
        else:
            self._restore_objects(with_data=not self._saved)
        self._pass = None
        control = begin(*args)
        if is_first and not (self._saved or float(self._trainer.state.epoch or 0).is_integer()):
            self._restore_objects()  # The hooks had run for this epoch before.
        self._began = self._sources.capture()
        return control

    def _fetch(self, fetch: Callable[..., Any], items: Iterator[Any], *args: Any) -> Any:
        """Stand in for ``get_batch_samples``, which is given the epoch's iterator at each step."""
        if self._pass is None:
            saved, self._saved = self._saved, None
            if saved and saved["pass"]:
                self._pass = self._go_on(saved["pass"])
                self._restore(saved)
            else:
                if self._is_resumed and length_of(self._loader) is None:
                    # The trainer counts a stream's epochs from 0, and would skip all earlier steps.
                    self._set_epoch(self._loader)
                    items = iter(self._loader) if saved else items
                self._pass = Pass(self._sources, self._began, items)
        return fetch(self._pass, *args)

    def _set_epoch(self, loader: Any) -> None:
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(self._epoch)

    def _go_on(self, saved: State) -> Pass:
        """Return the epoch's iterator, at the batch that comes next."""
        from accelerate import skip_first_batches  # The trainer needs it, and has imported it.

        count = saved["count"]
        skipped = 0
        if all(passes.gathered(self._can_skip())):
            skipped = max(0, count - _FETCHES_AFTER_A_SKIP)
        elif self._trainer.args.process_index == 0:
            logger.warning("pglife: the epoch's first %d batches are read again.", count)
        loader = skip_first_batches(self._loader, skipped) if skipped else self._loader
        self._restore_sources(saved["began"])
        self._set_epoch(loader)
        found = Pass(self._sources, saved["began"], iter(loader), saved=saved)
        found.skip(skipped)
        for _ in range(skipped, count):
            self._check()
            next(found, None)
        return found

    def _can_skip(self) -> bool:
        """Return whether later batches are the same if the earlier ones are not loaded."""
        loader = worker_state.loader_in(self._loader)
        if not passes.is_by_index(loader) or loader.persistent_workers:
            return False
        first = 0 if loader.batch_sampler is None else [0]
        return not (loader.num_workers and worker_state.have_state(loader, first))

    def _restore(self, saved: State) -> None:
        self._restore_objects()
        try:
            for name, workers in saved["evaluated"].items():
                loader = self._trainer.get_eval_dataloader(None if name == "eval" else name)
                passes.restore_workers(loader, workers)
        except Misfit as error:
            raise passes.refusal(self._checkpoint, f"in a loader, {error}") from None
        self._restore_sources(saved["sources"])

    def _restore_sources(self, state: State) -> None:
        try:
            self._sources.restore(state)
        except Misfit as error:
            raise passes.refusal(self._checkpoint, f"in a loader, {error}") from None
