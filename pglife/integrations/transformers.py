"""``StopTogether`` for the Hugging Face ``Trainer``.

The callback asks the trainer for a checkpoint, and raises ``Stopped`` as the next step or epoch
begins. It never sets ``should_training_stop``. The trainer would then evaluate as if an epoch had
ended, load its best model, and with ``save_total_limit=1`` delete the checkpoint to go on from.
"""

import traceback
from typing import Any

import torch

from pglife._core import steps
from pglife._errors import UsageError
from pglife.integrations import _states
from pglife.integrations import _trainer_checkpoints as checkpoints
from pglife.integrations._pacer import Pacer, open_stage
from pglife.integrations._passes import refusal
from pglife.integrations._replacing import Replacements
from pglife.integrations._trainer_position import Positions

try:
    from transformers import EarlyStoppingCallback, Trainer, TrainerCallback
except ModuleNotFoundError as error:
    if error.name != "transformers":
        raise
    raise ModuleNotFoundError(
        "pglife.integrations.transformers needs transformers, which is not installed. Install it "
        "with `pip install transformers accelerate`.",
        name=error.name,
    ) from None

__all__ = ["StopTogether"]


class StopTogether(TrainerCallback):
    """Stops a ``Trainer`` on every rank after the same optimizer step, when the job is asked to.

    Give it to the ``Trainer``'s constructor, inside a stage with ``resume`` or ``stop_on``. At a
    stop the trainer saves a checkpoint in its ``output_dir``, whatever its ``save_strategy``, and
    ``train()`` raises ``pglife.Stopped``. If that step was the last, ``train()`` returns as usual.

    As the ``Trainer`` is made, a checkpoint that a kill has left half written is set aside. So look
    for the checkpoint to resume from after that.
    """

    _run: "_Run | None" = None  # This is set while the trainer trains.

    def __init__(self) -> None:
        _states.note_caller()

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        _check(args)
        runtime, scope = open_stage(args.world_size)
        if args.process_index == 0:
            checkpoints.set_aside_unfinished(args.output_dir)
        steps.barrier(runtime.job, scope, "StopTogether", scope.plan.timeout)

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        _check(args)
        if self._run:  # An exception has ended it, as with `auto_find_batch_size`.
            self._run.abandon()
            self._run = None
        self._run = _Run(args, state, others["model"])
        self._run.begin()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run:
            self._run.stop_if_saved()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run:
            self._run.stop_if_saved()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run and self._run.extra_step:
            self._run.extra_step.drop_gradients()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run:
            self._run.end_step(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run:
            self._run.end_epoch(control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run:
            self._run.note_save()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        run, self._run = self._run, None
        if run:
            run.end()


def _check(args: Any) -> None:
    """Raise if a stop could not be saved with these ``TrainingArguments``."""
    if "://" in str(args.output_dir):
        scheme = str(args.output_dir).partition("://")[0]
        raise UsageError(
            f"StopTogether was given to a Trainer whose output_dir is a URL ({scheme}://...), "
            "which the Trainer takes for a local path. Give it a folder that all ranks share. For "
            "`stage.folder` give the stage such a folder as `resume`."
        )
    if getattr(args, "enable_jit_checkpoint", False):
        raise UsageError(
            "StopTogether was given to a Trainer with enable_jit_checkpoint=True, which makes each "
            "rank save and stop at a step of its own. Leave that option out: StopTogether saves at "
            "SIGTERM too."
        )


def _calling_trainer() -> tuple[Any, str | None]:
    """Return the trainer and the checkpoint that it resumes from. No callback is told of either."""
    for frame, _ in traceback.walk_stack(None):
        if {"self", "resume_from_checkpoint"} <= set(frame.f_code.co_varnames):
            variables = frame.f_locals
            if isinstance(variables["self"], Trainer):
                return variables["self"], variables["resume_from_checkpoint"]
    raise UsageError("StopTogether was called by no Trainer.train(). Give it to a Trainer.")


def _restore_callbacks(callbacks: list[Any], saved: dict[str, Any]) -> None:
    """Give each callback the attributes that it has exported, such as its count of patience.

    The trainer's own option for this is off by default, and replaces the user's objects.
    """
    for name, found in saved.items():
        alike = [each for each in callbacks if type(each).__name__ == name]
        # For several callbacks of one class, each save appends their states to a list.
        states = found[-len(alike) :] if isinstance(found, list) else [found]
        for callback, state in zip(alike, states, strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)


def _has_stopped_early(callback: Any) -> bool:
    if not isinstance(callback, EarlyStoppingCallback):
        return False
    return bool(0 < callback.early_stopping_patience <= callback.early_stopping_patience_counter)


class _Run:
    """One call of ``Trainer.train``, which decides at which step a stop is saved."""

    def __init__(self, args: Any, state: Any, model: torch.nn.Module) -> None:
        self._args = args
        self._state = state
        trainer, checkpoint = _calling_trainer()
        is_complete = 0 < state.max_steps <= state.global_step
        is_partial = checkpoint and args.save_only_model and checkpoints.has_only_model(checkpoint)
        if is_partial and not is_complete:
            raise refusal(
                checkpoint,
                "with save_only_model, it holds no state of the optimizer",
                "Move it away, to go on from an earlier one or from the start. ",
            )
        self._pacer = Pacer(args.world_size)
        self._handler = trainer.callback_handler
        self._replacements = Replacements()
        self._positions = Positions(trainer, checkpoint, self._stop_without_saving)
        self._saves_at_epoch_end = False
        self._saves_only_model = args.save_only_model
        self._saved_step = -1
        self._has_put_off = False  # The stop has passed over a step that was evaluated.
        self._can_stop_here = False  # A run from this step's checkpoint would miss nothing.
        callbacks = trainer.callback_handler.callbacks
        is_over = is_complete
        if checkpoint:
            _restore_callbacks(callbacks, state.stateful_callbacks or {})
            is_over = is_complete or any(map(_has_stopped_early, callbacks))
        self.extra_step = _ExtraStep(state, model) if is_over else None

    def begin(self) -> None:
        if self.extra_step:  # Another callback might change the weights after that step.
            self._replacements.replace(self._handler, "on_step_end", self.extra_step.undo)
        self._positions.install(self._replacements)
        self._pacer.at_stage_exit(self._put_back)  # No callback is told of an exception.
        self._stop_without_saving()

    def _stop_without_saving(self) -> None:
        if self._pacer.meet():  # Nothing has been trained yet, so there is nothing to save.
            self._put_back()
            self._pacer.stop()

    def end_step(self, control: Any) -> None:
        self._can_stop_here = False
        # What the trainer does at an epoch's end must be in the checkpoint, or it is never done.
        ends_epoch = float(self._state.epoch).is_integer() or self._positions.is_epoch_over
        if ends_epoch and control.should_save and self._args.save_strategy != "best":
            control.should_save = False
            self._saves_at_epoch_end = True
        if not self._pacer.meet():
            return
        self._args.save_only_model = False
        if not (ends_epoch or control.should_training_stop):
            self._ask_for_checkpoint(control)

    def end_epoch(self, control: Any) -> None:
        if self._saves_at_epoch_end:
            self._saves_at_epoch_end = False
            control.should_save = True
        if self.extra_step:
            control.should_save = False
        elif not self._pacer.signal:
            return
        elif self._saved_step == self._state.global_step:
            # To write a checkpoint again would put the one that is there at the mercy of a kill.
            self._can_stop_here = not control.should_evaluate
        else:
            self._ask_for_checkpoint(control)

    def _ask_for_checkpoint(self, control: Any) -> None:
        # Only a step with a checkpoint can be the best, so a stop must not add one to those.
        adds_a_candidate = control.should_evaluate and not control.should_save
        if self._args.load_best_model_at_end and adds_a_candidate and not self._has_put_off:
            self._has_put_off = True
        else:
            control.should_save = True
            self._can_stop_here = True

    def note_save(self) -> None:
        self._saved_step = self._state.global_step
        if self._args.process_index == 0:
            checkpoints.discard_unfinished(self._args.output_dir, self._saved_step)

    def stop_if_saved(self) -> None:
        """Raise ``Stopped`` if the checkpoint is there. Otherwise the next step asks again.

        With ``save_strategy="best"``, an evaluation overrules the request for one.
        """
        if self._can_stop_here and self._saved_step == self._state.global_step:
            self._put_back()
            self._pacer.stop()

    def _put_back(self) -> None:
        """Leave the trainer as the user has made it."""
        self._args.save_only_model = self._saves_only_model
        self._replacements.close()

    def end(self) -> None:
        self._put_back()
        are_all_made = self._state.global_step >= self._state.max_steps
        self._pacer.note_steps(self._handler.callbacks, are_all_made=are_all_made)
        self._pacer.end()

    def abandon(self) -> None:
        self._put_back()
        self._pacer.abandon()


class _ExtraStep:
    """Takes back the step that the trainer makes when it resumes from its very last checkpoint.

    Unless ``max_steps`` ends with an epoch, the trainer looks at it only after a step. It also
    forgets an early stop. No callback can keep that step from beginning.
    """

    def __init__(self, state: Any, model: torch.nn.Module) -> None:
        self._state = state
        self._model = model
        self._step = state.global_step
        self._epoch = state.epoch
        self._buffers = [each.clone() for each in model.buffers()]

    def drop_gradients(self) -> None:
        """Make the optimizer's step do nothing."""
        self._model.zero_grad(set_to_none=True)

    def undo(self, args: Any, state: Any, control: Any) -> Any:
        """Stand in for the trainer's call of every callback's ``on_step_end``."""
        with torch.no_grad():
            for buffer, before in zip(self._model.buffers(), self._buffers, strict=False):
                if buffer.shape == before.shape:  # A cache may have grown.
                    buffer.copy_(before)
        self._state.global_step = self._step
        self._state.epoch = self._epoch
        control.should_save = False
        control.should_evaluate = False
        control.should_training_stop = True
        return control
