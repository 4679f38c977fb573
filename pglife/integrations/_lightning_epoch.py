"""What Lightning loses of an epoch when it goes on from the middle of one.

It saves no running means, and does not call ``on_train_epoch_start`` again. By default it saves
only between epochs, where neither matters. A stop saves within one, so it has to see to both.
"""

import contextlib
import copy
from typing import Any

import torch

from pglife._torch import tensors
from pglife.integrations import _plain as plain
from pglife.integrations._passes import State

_SETTINGS = "prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx"


def _last_logged(trainer: Any) -> Any:
    """Return the dict behind ``callback_metrics``. The property may compute and reduce them."""
    return trainer._logger_connector._callback_metrics


def capture_metrics(trainer: Any, *, is_in_epoch: bool) -> State:
    """Return what was last logged, and the running means, which a scheduler may monitor."""
    running = trainer.fit_loop.epoch_loop._results.values() if is_in_epoch else ()
    # A group of the user's cannot be saved, and Lightning would refuse a metric without it.
    kept = (e for e in running if e.meta.on_epoch and not e.has_reset and not e.meta.sync.group)
    last = {name: value.cpu() for name, value in _last_logged(trainer).items()}
    means = []
    for each in kept:
        with contextlib.suppress(plain.NotPlain):  # It starts anew, as under Lightning alone.
            means.append(_capture_running(each))
    return {"last": last, "running": means}


def _capture_running(result: Any) -> State:
    meta = result.meta
    metric = result if result.is_tensor else result.value
    arguments = {name: getattr(meta, name) for name in ("fx", "name", *_SETTINGS)}
    arguments["metric_attribute"] = meta.metric_attribute
    arguments["reduce_fx"] = meta.reduce_fx.__name__
    arguments["sync_dist"] = meta.sync.should
    arguments["rank_zero_only"] = meta.sync.rank_zero_only
    states = {name: _states_of(each) for name, each in metric.named_modules()}
    return {"arguments": arguments, "states": plain.encode(states)}


def _states_of(metric: Any) -> dict[str, Any]:
    """Return what a metric of torchmetrics has been given so far. A layer of one has nothing."""
    if not hasattr(metric, "_defaults"):
        return {}
    return {name: getattr(metric, name) for name in (*metric._defaults, "_update_count")}


def restore_metrics(trainer: Any, saved: State) -> None:
    device = trainer.strategy.root_device
    for name, value in saved["last"].items():
        _last_logged(trainer).setdefault(name, value.to(device))
    results = trainer.fit_loop.epoch_loop._results
    for each in saved["running"]:
        trainer._logger_connector._first_loop_iter = False  # A first batch would reset the means.
        arguments = dict(each["arguments"])
        arguments["reduce_fx"] = getattr(torch, arguments["reduce_fx"])
        attribute = arguments["metric_attribute"]
        value = torch.zeros((), device=device)
        if attribute:
            value = trainer.lightning_module.get_submodule(attribute)
        results.log(value=value, batch_size=1, sync_dist_fn=trainer.strategy.reduce, **arguments)
        metric = value if attribute else results[f"{arguments['fx']}.{arguments['name']}"]
        for path, states in plain.decode(each["states"], device).items():
            for name, state in states.items():
                setattr(metric.get_submodule(path) if path else metric, name, state)


class Flags:
    """The layers' modes and the frozen weights, which a hook may change for all later epochs."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._at_first = self._now()

    def _now(self) -> dict[tuple[str, str], bool]:
        trainer = self._trainer
        module = trainer.lightning_module
        modes = {name: each.training for name, each in module.named_modules()}
        if trainer.validating:  # Lightning has put the modes for training aside.
            modes = trainer.fit_loop.epoch_loop.val_loop._module_mode.mode
        trained = {("trained", name): e.requires_grad for name, e in module.named_parameters()}
        return {("mode", name): each for name, each in modes.items()} | trained

    def changed(self) -> dict[tuple[str, str], bool]:
        return {key: each for key, each in self._now().items() if self._at_first.get(key) != each}

    def restore(self, changed: dict[tuple[str, str], bool]) -> None:
        module = self._trainer.lightning_module
        for name, layer in module.named_modules():
            layer.training = changed.get(("mode", name), layer.training)
        for name, weight in module.named_parameters():
            if ("trained", name) in changed:
                weight.requires_grad_(changed["trained", name])


class Loaded:
    """What a checkpoint has restored, which ``on_train_epoch_start`` must not change a second time.

    That hook runs again for what no checkpoint holds, such as frozen layers or a sampler's epoch.
    It may also step a scheduler or update a teacher, and that has been done already.
    """

    def __init__(self, trainer: Any, attributes: set[str]) -> None:
        """``attributes`` names those that the module's ``on_load_checkpoint`` has set."""
        self._module = trainer.lightning_module
        self._weights = {name: e.to("cpu", copy=True) for name, e in self._tensors().items()}
        found = vars(self._module)
        self._attributes = {name: _copy(found[name]) for name in attributes & found.keys()}
        groups = (group for each in trainer.optimizers for group in each.param_groups)
        self._settings = [(g, {k: _copy(v) for k, v in g.items() if k != "params"}) for g in groups]
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        owners = filter(None, [*schedulers, *_callbacks_with_hook(trainer), trainer.datamodule])
        self._states = [(each, copy.deepcopy(each.state_dict())) for each in owners]

    def _tensors(self) -> dict[str, torch.Tensor]:
        found = self._module.state_dict().items()
        own = {name: tensors.local(each) for name, each in found if torch.is_tensor(each)}
        return {name: each for name, each in own.items() if type(each) is torch.Tensor}

    def put_back(self) -> None:
        with torch.no_grad():
            for name, each in self._tensors().items():
                if name in self._weights and self._weights[name].shape == each.shape:
                    each.copy_(self._weights[name])
        vars(self._module).update(self._attributes)
        for group, settings in self._settings:
            group.update(settings)
        for owner, state in self._states:
            if state:
                owner.load_state_dict(state)


def _copy(value: Any) -> Any:
    """Return a container's copy, or else the value itself."""
    return value.copy() if isinstance(value, list | dict | set) else value


def _callbacks_with_hook(trainer: Any) -> list[Any]:
    found = (each for each in trainer.callbacks if each is not trainer.progress_bar_callback)
    return [each for each in found if _is_overridden(each.on_train_epoch_start)]


def _is_overridden(hook: Any) -> bool:
    owner = getattr(hook, "__qualname__", "").partition(".")[0]
    return owner not in ("Callback", "ModelHooks")


def has_start_hook(trainer: Any) -> bool:
    """Return whether the module or a callback has an ``on_train_epoch_start`` of its own."""
    hook = trainer.lightning_module.on_train_epoch_start
    return _is_overridden(hook) or bool(_callbacks_with_hook(trainer))
