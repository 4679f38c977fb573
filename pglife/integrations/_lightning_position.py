"""What a Lightning checkpoint lacks for an exact resume, and how a later run puts that back.

Lightning saves no random state. Within an epoch it starts a loader that has no state from its first
batch again, and it starts any loader before it has told the sampler the epoch. So each rank adds a
``Position`` to the checkpoint, and a later run starts the loader once more from that.
"""

import logging
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

from pglife._resume import randomness
from pglife._resume.values.holders import is_stateful

logger = logging.getLogger("pglife")


class Position(TypedDict):
    """One rank's addition to a checkpoint, in types that ``weights_only`` loads."""

    random: dict[str, Any]
    random_at_epoch_start: dict[str, Any]
    loaders: list[Any]  # the state of each training loader, or None if it has none
    metrics: dict[str, Any]  # what was last logged, which a scheduler or a callback may monitor


def random_state(trainer: Any) -> dict[str, Any]:
    """Return this rank's random state, with no NumPy array in it."""
    state = randomness.capture([trainer.strategy.root_device])
    state["numpy"] = _without_arrays(state["numpy"])
    return state


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(each) for key, each in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _restore_random(trainer: Any, state: dict[str, Any]) -> None:
    randomness.restore(state, [trainer.strategy.root_device])


def _loaders(trainer: Any) -> list[Any]:
    return list(trainer.fit_loop._combined_loader.flattened)


def _metrics(trainer: Any) -> Any:
    """Return the dict behind ``callback_metrics``. The property may compute and reduce them."""
    return trainer._logger_connector._callback_metrics


def capture(trainer: Any, random_at_epoch_start: dict[str, Any]) -> Position:
    """Return where this rank is now."""
    return Position(
        random=random_state(trainer),
        random_at_epoch_start=random_at_epoch_start,
        loaders=[each.state_dict() if is_stateful(each) else None for each in _loaders(trainer)],
        metrics={name: value.cpu() for name, value in _metrics(trainer).items()},
    )


def restore_as_training_starts(trainer: Any, position: Position) -> bool:
    """Go on from the position, and return whether ``restore_within_epoch`` has yet to follow."""
    _restore_random(trainer, position["random"])
    for name, value in position["metrics"].items():
        _metrics(trainer).setdefault(name, value.to(trainer.strategy.root_device))
    epochs = trainer.fit_loop.epoch_progress
    batches = trainer.fit_loop.epoch_loop.batch_progress
    if epochs.total.processed < epochs.total.started:
        return not batches.is_last_batch
    # The epoch was over, even if the checkpoint was saved before Lightning had counted that.
    for counts in (epochs.total, epochs.current, batches.total):
        counts.completed = counts.processed
    _forget_restart(trainer)
    return False


def restore_within_epoch(trainer: Any, position: Position, check: Callable[[], None]) -> None:
    """Bring the loaders to the batch that comes next. ``check`` is called at each that is skipped.

    Call this just before the first batch is fetched, when the samplers know the epoch.
    """
    fetcher = trainer.fit_loop._data_fetcher
    done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
    loaders = _loaders(trainer)
    states = position["loaders"]
    if len(states) == len(loaders) and all(map(is_stateful, loaders)) and None not in states:
        for loader, state in zip(loaders, states, strict=True):
            loader.load_state_dict(state)
        iter(fetcher)
        fetcher.fetched += done
    elif needs_replay(trainer):
        _restore_random(trainer, position["random_at_epoch_start"])
        if trainer.current_epoch:
            iter(fetcher)
        else:  # As in the earlier run, the first epoch's iterator was made before it started.
            fetcher.fetched -= done
        _replay(trainer, fetcher, done, check)
    _restore_random(trainer, position["random"])
    _forget_restart(trainer)


def needs_replay(trainer: Any) -> bool:
    """Return whether no part of the data has a state, with which it may skip what is done."""
    if trainer.datamodule is not None and trainer.datamodule.state_dict():
        return False
    for loader in _loaders(trainer):
        parts = [getattr(loader, name, None) for name in ("dataset", "sampler", "batch_sampler")]
        if any(map(is_stateful, [loader, *parts])):
            return False
    return True


def _replay(trainer: Any, fetcher: Any, count: int, check: Callable[[], None]) -> None:
    if trainer.is_global_zero:
        message = "pglife: the loader has no state, so its first %d batches are read and skipped."
        logger.warning(message, count)
    for _ in range(count):
        check()
        fetched = next(fetcher, None)
        if isinstance(fetched, Iterator):  # The module's `training_step` takes `dataloader_iter`.
            next(fetched, None)


def _forget_restart(trainer: Any) -> None:
    """Have the loops go on as if they had never stopped.

    While they count as restarting, they leave out a step of ``ReduceLROnPlateau``, keep the
    iterator that they made too early, and with ``max_steps`` count an epoch that has no batches.
    """
    epoch_loop = trainer.fit_loop.epoch_loop
    for loop in (trainer.fit_loop, epoch_loop, epoch_loop.val_loop):
        loop.on_iteration_done()
