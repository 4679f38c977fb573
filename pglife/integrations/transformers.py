"""``StopTogether`` for the Hugging Face ``Trainer``.

The callback asks the trainer for a checkpoint, and raises ``Stopped`` as the next step or epoch
begins. It never sets ``should_training_stop``. The trainer would then evaluate as if an epoch had
ended, load its best model, and with ``save_total_limit=1`` delete the checkpoint to go on from.
"""

from typing import Any

import torch

from pglife._core import steps
from pglife._errors import UsageError
from pglife.integrations import _trainer_checkpoints as checkpoints
from pglife.integrations._pacer import Pacer, open_stage

try:
    from transformers import TrainerCallback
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

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        _check(args)
        runtime, scope = open_stage(args.world_size)
        if args.process_index == 0:
            checkpoints.set_aside_unfinished(args.output_dir, keeps_one=args.save_total_limit == 1)
        steps.barrier(runtime.job, scope, "StopTogether", scope.plan.timeout)

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        _check(args)
        if self._run:  # An exception has ended it, as with `auto_find_batch_size`.
            self._run.abandon()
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


class _Run:
    """One call of ``Trainer.train``, which decides at which step a stop is saved."""

    def __init__(self, args: Any, state: Any, model: torch.nn.Module) -> None:
        self._args = args
        self._state = state
        self._pacer = Pacer(args.world_size)
        self._saves_only_model = args.save_only_model
        self._saved_step = -1
        self._has_put_off = False  # The stop has passed over a step that was evaluated.
        self._can_stop_here = False  # A run from this step's checkpoint would miss nothing.
        is_complete = 0 < state.max_steps <= state.global_step
        self.extra_step = _ExtraStep(state, model) if is_complete else None

    def begin(self) -> None:
        self._save_only_model(self._saves_only_model)
        if self._pacer.meet():  # Nothing has been trained yet, so there is nothing to save.
            self._pacer.stop()

    def end_step(self, control: Any) -> None:
        if self.extra_step:
            self.extra_step.undo(control)
            return
        self._can_stop_here = False
        if not self._pacer.meet():
            return
        self._save_only_model(False)
        # What the trainer does at an epoch's end must be in the checkpoint, or it is never done.
        ends_epoch = float(self._state.epoch).is_integer() or control.should_training_stop
        if not ends_epoch:
            self._ask_for_checkpoint(control)

    def end_epoch(self, control: Any) -> None:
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
            self._save_only_model(self._saves_only_model)
            self._pacer.stop()

    def _save_only_model(self, only: bool) -> None:
        """Say whether checkpoints leave out the optimizer and the ranks' random states."""
        args = self._args
        args.save_only_model = only
        is_shared = args.world_size > 1 and not args.save_on_each_node
        checkpoints.note_random_states(
            self._state, args.world_size if is_shared and not only else 0
        )

    def end(self) -> None:
        self._save_only_model(self._saves_only_model)
        self._pacer.end()

    def abandon(self) -> None:
        self._save_only_model(self._saves_only_model)
        self._pacer.abandon()


class _ExtraStep:
    """Takes back the step that the trainer makes when it resumes from its very last checkpoint.

    Unless ``max_steps`` ends with an epoch, the trainer looks at it only after a step, and no
    callback can keep that step from beginning.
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

    def undo(self, control: Any) -> None:
        with torch.no_grad():
            for buffer, before in zip(self._model.buffers(), self._buffers, strict=False):
                if buffer.shape == before.shape:  # A cache may have grown.
                    buffer.copy_(before)
        self._state.global_step = self._step
        self._state.epoch = self._epoch
        control.should_save = False
        control.should_evaluate = False
