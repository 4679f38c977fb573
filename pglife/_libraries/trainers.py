"""Reads from Hugging Face's and Lightning's trainers what may explain a failure."""

import sys
from collections.abc import Callable
from typing import Any

from pglife._diagnostics import places
from pglife._diagnostics.clues import LoggedKey, Training
from pglife._os import stacks
from pglife._torch.patching.installing import Patches
from pglife._torch.patching.table import LIGHTNING_RESULTS, LOGGED_KEY

_LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")
_MOST_KEYS = 200


def training(thread: int, stack: stacks.Stack) -> Training | None:
    """Describe the trainer whose loop the thread is in, if any.

    This reads only plain attributes, so it runs none of the trainer's code.
    """
    for code, _ in stack:
        entry = places.library_of(code.co_filename), code.co_name
        if entry == ("transformers", "train"):
            trainer = _attributes(stacks.receiver(thread, code))
            state = _attributes(trainer.get("state"))
            is_early = state.get("global_step", 0) < state.get("max_steps", 0)
            is_set = _attributes(trainer.get("control")).get("should_training_stop")
            return Training("control.should_training_stop", _is_true(is_set) and is_early)
        if entry in (("lightning", "_fit_impl"), ("pytorch_lightning", "_fit_impl")):
            is_set = _attributes(stacks.receiver(thread, code)).get("should_stop")
            return Training("trainer.should_stop", _is_true(is_set))
    return None


def _attributes(value: object) -> dict[str, Any]:
    return dict(getattr(value, "__dict__", {}))


def _is_true(flag: object) -> bool:
    """Return whether a flag is surely set. To ask a tensor could wait for its device."""
    return isinstance(flag, int) and bool(flag)


class LoggedKeys:
    """The keys that Lightning averages over the ranks of the open stage.

    ``stage`` gives the key of that stage, and ``changed`` is called for each new key of Lightning.
    """

    def __init__(self, stage: Callable[[], str], changed: Callable[[], None]) -> None:
        self._stage = stage
        self._changed = changed
        self._last_stage = ""  # the one that the keys are of
        self._keys: dict[tuple[str, str], LoggedKey] = {}

    @property
    def all(self) -> tuple[LoggedKey, ...]:
        """These are the keys so far, or none if there are too many to compare."""
        are_usable = self._last_stage == self._stage() and len(self._keys) < _MOST_KEYS
        return tuple(self._keys.values()) if are_usable else ()

    def follow(self, patches: Patches) -> None:
        """Patch Lightning, if the job has imported it."""
        for package in _LIGHTNINGS:
            module = sys.modules.get(f"{package}.{LIGHTNING_RESULTS}")
            if kind := getattr(module, "_ResultMetric", None):
                patches.wrap(LOGGED_KEY, self._add, on=kind)

    def _add(self, init: Callable[..., None], metric: Any, /, *args: Any, **kwargs: Any) -> None:
        """Stand in for the constructor that Lightning calls once for each new key."""
        init(metric, *args, **kwargs)
        try:
            meta = metric.meta
            key = str(meta.fx), str(meta.name)
            is_synced = meta.sync.should and not meta.sync.rank_zero_only
        except AttributeError:
            return  # This release keeps its keys in another way, so reports will name none.
        if self._last_stage != self._stage():
            self._keys = {}
            self._last_stage = self._stage()
        if is_synced and key not in self._keys and len(self._keys) < _MOST_KEYS:
            self._keys[key] = LoggedKey(key[1], f"{self._last_stage} {key[0]}", *places.here())
            self._changed()
