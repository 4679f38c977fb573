"""``StopTogether`` for the Lightning ``Trainer``, of ``lightning`` and of ``pytorch_lightning``.

It stops at the two places at which Lightning itself obeys a SIGTERM: after a batch and its
validation, and after an epoch. No hook of a callback runs there. One that saved earlier would miss
the module's own hooks and a scheduler's step. So the callback wraps those methods of the loops.
"""

import importlib
import importlib.util
import logging
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from pglife._errors import Stopped
from pglife.integrations import _lightning_files as files
from pglife.integrations import _lightning_position as positions
from pglife.integrations import _own_objects as own_objects
from pglife.integrations import _states as states
from pglife.integrations._lightning_position import Positions
from pglife.integrations._pacer import Pacer
from pglife.integrations._passes import State, gathered
from pglife.integrations._replacing import Replacements

__all__ = ["StopTogether"]

logger = logging.getLogger("pglife")
_KEY = "pglife_places"  # the entry of a checkpoint that has each rank's position
_OBJECTS = "pglife_objects"  # the entry that has the changes to the user's objects
# A stop waits for at most this many batches for the step that uses the module's own gradients.
_MOST_BATCHES_PUT_OFF = 256


def _callback_classes() -> tuple[type, ...]:
    """Return ``Callback`` of each package that is installed, since a trainer takes only its own."""
    packages = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
    found = [module for name, module in packages.items() if importlib.util.find_spec(name)]
    if not found:
        raise ModuleNotFoundError(
            "pglife.integrations.lightning needs lightning, which is not installed. Install it "
            "with `pip install lightning`.",
            name="lightning",
        )
    return tuple(importlib.import_module(each).Callback for each in found)


if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    _Callback = type("_Callback", _callback_classes(), {})


class StopTogether(_Callback):
    """Stops ``Trainer.fit`` on every rank after the same optimizer step, when the job is asked to.

    Use it inside a stage with ``resume`` or ``stop_on``. At a stop the trainer saves
    ``last-stopped.ckpt`` in the folder of its ``ModelCheckpoint``, where ``ckpt_path="last"`` finds
    it, and ``fit()`` raises ``pglife.Stopped``. If that step was the last, ``fit()`` returns.

    Each checkpoint also gets every rank's random state, its place in the epoch, and what the
    training has changed in your own objects. A kill while it is written leaves the one before.
    """

    _fit: "_Fit | None" = None  # This is set while the trainer fits.
    _at_stop: tuple[int, State] | None = None  # the step of a stop, and its checkpoint's entries

    def __init__(self) -> None:
        states.note_caller()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._at_stop = None
            self._fit = _Fit(trainer)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        loaded = checkpoint.get(_KEY) or []
        if self._fit and len(loaded) == trainer.world_size:
            self._fit.positions.load(loaded[trainer.global_rank], checkpoint)
        if self._fit and _OBJECTS in checkpoint:
            self._fit.positions.changes = own_objects.of_this_rank(checkpoint[_OBJECTS])

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.positions.watch_objects()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.start()

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if self._fit and not pl_module.automatic_optimization:
            self._fit.has_gradients = True

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._fit:
            self._fit.positions.after = positions.BATCH

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit and not trainer.sanity_checking:
            self._fit.positions.after = positions.VALIDATION

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.positions.after = positions.EPOCH

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if "optimizer_states" not in checkpoint:  # Nobody can resume from weights alone.
            return
        if self._fit and self._fit.is_training:
            checkpoint.update(self._fit.gather_entries())
        elif self._at_stop and self._at_stop[0] == trainer.global_step:
            # Another callback saves as `Stopped` passes, and its checkpoint will be the last.
            checkpoint.update(self._at_stop[1])

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        fit, self._fit = self._fit, None
        if fit:
            if isinstance(exception, Stopped) and fit.saved_at_stop:
                self._at_stop = trainer.global_step, fit.saved_at_stop
            fit.abandon()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and self._fit:
            fit, self._fit = self._fit, None
            fit.end()

    def __getstate__(self) -> dict[str, Any]:
        """Leave the running fit out of a copy, as of a module's saved hyperparameters."""
        return {
            name: value for name, value in vars(self).items() if name not in ("_fit", "_at_stop")
        }


class _Fit:
    """One call of ``Trainer.fit``, with the methods of that trainer which are wrapped meanwhile."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._pacer = Pacer(trainer.world_size)
        self._wrapped = Replacements()
        self.positions = Positions(trainer, self._wrapped, self._stop_without_saving)
        self._gathered: State | None = None  # This is set only while a stop saves.
        self.saved_at_stop: State = {}
        self.is_training = False
        self.has_gradients = False  # In manual optimization, no step has followed a backward.
        self._put_off = 0
        self._saved_within_epoch = ""  # the checkpoint from before the user's own early end
        files.write_whole_files(trainer)
        if self._pacer.stops_on(signal.SIGTERM):
            self._leave_sigterm_to_pglife()

    def _leave_sigterm_to_pglife(self) -> None:
        """Keep Lightning from installing its handler of SIGTERM.

        That handler starts a broadcast, which pairs with whatever collective the others are in. The
        trainer then exits with code 0, and saves nothing.
        """
        connector = self._trainer._signal_connector
        register = connector._register_signal

        def register_others(number: int, handler: object) -> None:
            if number != signal.SIGTERM:
                register(number, handler)

        self._wrapped.replace(connector, "_register_signal", register_others)

    def start(self) -> None:
        fit_loop = self._trainer.fit_loop
        is_manual = not self._trainer.lightning_module.automatic_optimization
        if not self.is_training:
            self._wrapped.wrap(fit_loop.epoch_loop, "on_advance_end", self._finish_batch)
            self._wrapped.call_after(fit_loop, "on_advance_end", self._after_epoch)
            for each in self._trainer.optimizers:
                if isinstance(each, torch.optim.Optimizer) and is_manual:
                    self._wrapped.at_close(each.register_step_post_hook(self._note_step).remove)
        self.is_training = True
        files.warn_of_unused_checkpoint(self._trainer)
        self._stop_without_saving()

    def _note_step(self, *_: object) -> None:
        self.has_gradients = False

    def gather_entries(self) -> State:
        """Return what the ranks add to a checkpoint, which Lightning has them make together."""
        own = self.positions.capture()
        if own is None:
            return {}
        entries = {
            _KEY: positions.agreed(gathered(own)),
            _OBJECTS: own_objects.of_all_ranks(self.positions.watch_objects().capture()),
        }
        if self._gathered is not None:
            self._gathered = entries
        return entries

    def _stop_without_saving(self) -> None:
        """Stop while nothing has been trained. Only a save requeues, so that waits for a step."""
        if self._pacer.meet() and not self._requeues():
            self._pacer.stop()

    def _finish_batch(self, finish: Callable[..., None], *args: Any) -> None:
        """Stand in for the validation after a batch, and first save if the user ends the fit here.

        Lightning then validates and ends the epoch, so its own checkpoint would skip the rest.
        """
        is_accumulating = self._trainer.fit_loop.epoch_loop._should_accumulate()
        is_ending = self._is_ending and not is_accumulating
        if is_ending and any(gathered(self._pacer.may_be_asked_to_end(self._hooks))):
            self._saved_within_epoch = self._save()
        finish(*args)
        self._after_batch()

    def _after_batch(self) -> None:
        loop = self._trainer.fit_loop.epoch_loop
        self.positions.after = ""
        # A checkpoint holds no gradients, and an epoch's end follows its last batch.
        is_early = loop._should_accumulate() or loop._is_training_done
        if not is_early and self._pacer.meet():
            self._save_and_stop()

    @property
    def _hooks(self) -> list[object]:
        return [self._trainer.lightning_module, *self._trainer.callbacks]

    @property
    def _is_ending(self) -> bool:
        return bool(self._trainer.should_stop and self._trainer.fit_loop._can_stop_early)

    def _after_epoch(self) -> None:
        self.positions.after = ""
        if self._pacer.meet():
            self._save_and_stop()

    def _save_and_stop(self) -> None:
        trainer = self._trainer
        if self._is_ending:
            return  # The fit ends now, and a run from a checkpoint would not know that.
        if self._put_off < _MOST_BATCHES_PUT_OFF and any(gathered(self.has_gradients)):
            self._put_off += 1
            return
        self._gathered = {}
        self._save()
        is_complete = 0 <= trainer.max_steps <= trainer.global_step or (
            0 <= trainer.max_epochs <= trainer.current_epoch
        )
        if is_complete:  # A later run would skip `on_train_end`, where weights may be averaged.
            return
        self.saved_at_stop = self._gathered
        if self._requeues():
            trainer._signal_connector._slurm_sigusr_handler_fn(self._pacer.signal, None)
        self._pacer.stop()

    def _save(self) -> str:
        """Save the checkpoint of a stop, and return its path."""
        trainer = self._trainer
        path = files.path_at_a_stop(trainer)
        trainer.save_checkpoint(path, weights_only=False)
        if trainer.is_global_zero:
            message = "pglife: the trainer has saved step %d as %s."
            logger.warning(message, trainer.global_step, path)
        return path

    def _requeues(self) -> bool:
        """Return whether Lightning would requeue the SLURM job, had pglife not taken the signal."""
        environment = self._trainer._accelerator_connector.cluster_environment
        is_on = getattr(environment, "auto_requeue", False)
        return bool(is_on and environment.requeue_signal == self._pacer.signal)

    def end(self) -> None:
        self._wrapped.close()
        if self._saved_within_epoch and self._trainer.is_global_zero:
            files.make_newest(self._saved_within_epoch)
        self._pacer.note_steps(self._hooks, are_all_made=not self._trainer.should_stop)
        self._pacer.end()

    def abandon(self) -> None:
        self._wrapped.close()
        self._pacer.abandon()
