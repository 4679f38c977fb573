"""What both callbacks share: a trainer's steps are the steps of a ``lockstep`` loop.

The members meet after each optimizer step, over the same links and at the same cost. While the loop
is open, a SIGTERM waits for the trainer, however long its step, its evaluation and its save take.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import NoReturn

from pglife._core import stopping, voting
from pglife._core.loop import LEFT, Loop
from pglife._core.scope import Phase, Scope
from pglife._errors import UsageError
from pglife._groups.owned import innermost_stage
from pglife._os import handlers
from pglife._resume.resuming import resuming_of
from pglife._text import shown
from pglife._world.process import process
from pglife._world.runtime import Runtime


def open_stage(trainer_size: int) -> tuple[Runtime, Scope]:
    """Return the innermost stage, or raise unless a trainer of so many ranks can stop with it."""
    runtime = process.runtime
    if runtime is None:
        raise UsageError(
            "StopTogether was used outside a stage, where no signal asks the job to stop. Make and "
            "run the trainer inside a pglife.stage() that has `resume` or `stop_on`."
        )
    runtime.require_own_process()
    scope, _ = innermost_stage(runtime.job)
    name = shown(scope.plan.name)
    size = len(scope.plan.members)
    if not size:
        raise UsageError(
            f"StopTogether was used on job rank {runtime.job.rank}, which is not a member of stage "
            f"{name}. Put the trainer under `if stage.member:`."
        )
    if size != trainer_size:
        raise UsageError(
            f"StopTogether was given to a trainer of {trainer_size} ranks, but stage {name} has "
            f"{size}. Run the trainer on all the members, or in a stage of its own with `ranks`."
        )
    return runtime, scope


class Pacer:
    """One run of a trainer on one member, which agrees with the others on when to stop."""

    _loop: Loop | None = None  # This is set until the run is over.

    def __init__(self, trainer_size: int) -> None:
        runtime, self._scope = open_stage(trainer_size)
        self._job = runtime.job
        self._stop_signals = runtime.stop_signals
        self._stop_signals.renew()
        self._loop = Loop(self._job, self._scope)
        self.signal = 0  # the signal for which all members have agreed to stop

    def stops_on(self, signal: int) -> bool:
        """Return whether this signal asks the job to stop."""
        return self._stop_signals.takes(signal)

    def at_stage_exit(self, method: Callable[[], None]) -> None:
        """Call this bound method as the stage ends, if its object still exists."""
        held = weakref.WeakMethod(method)

        def call() -> None:
            if found := held():
                found()

        innermost_stage(self._job)[1].undo.callback(call)

    @handlers.deferring
    def meet(self) -> int:
        """Wait for the members, and return the signal for which they all stop, or 0."""
        if self._loop:
            votes = self._loop.advance(stopping.votes(self._job))
            self.signal = self.signal or voting.signal_in(votes or ())
            self._job.ask_to_stop(self.signal)
        return self.signal

    def stop(self) -> NoReturn:
        """Raise ``Stopped``, once every member has come here and so has finished its save."""
        self.meet()
        self.end()
        raise stopping.stopped(self._job, self.signal)

    def may_be_asked_to_end(self, hooks: Iterable[object]) -> bool:
        """Return whether the user's code may be ending the training, for a later run to go on.

        ``hooks`` are the objects whose methods the trainer calls.
        """
        resuming = resuming_of(self._scope)
        return resuming is not None and resuming.requests.may_stop_a_trainer(hooks)

    def note_steps(self, hooks: Iterable[object], *, are_all_made: bool) -> None:
        """Tell the stage whether the trainer has finished, and has not been asked to end."""
        if resuming := resuming_of(self._scope):
            resuming.requests.trainers.append(are_all_made or not self.may_be_asked_to_end(hooks))

    @handlers.deferring
    def end(self) -> None:
        """End the run, since the trainer has."""
        loop, self._loop = self._loop, None
        if loop:
            loop.stop(LEFT)

    def abandon(self) -> None:
        """End the run after an exception. This never blocks and never raises."""
        loop, self._loop = self._loop, None
        if loop and self._scope.phase is Phase.RUNNING:
            loop.leave()

    def __del__(self) -> None:
        self.abandon()
