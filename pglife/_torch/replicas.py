"""Checksums of what DDP and an optimizer should have kept the same on every rank."""

import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from pglife._torch import tensors
from pglife._torch.compiler import untraced

_DRIFTING = "post_localSGD_hook", "noop_hook"  # these leave replicas apart on purpose


def after_each_step(note: Callable[[Collection[int]], None]) -> RemovableHandle:
    """``note`` gets the ids of the parameters of any optimizer that has just stepped."""

    @untraced
    def hook(optimizer: Any, *_: object) -> None:
        note({id(each) for group in optimizer.param_groups for each in group["params"]})

    return register_optimizer_step_post_hook(hook)


class Replica:
    """One module, from the moment at which it is wrapped. It keeps nothing alive."""

    def __init__(self, wrapper: Any, module: torch.nn.Module) -> None:
        self.module, self._wrapper, self._id = (
            weakref.ref(module),
            weakref.ref(wrapper),
            id(wrapper),
        )
        ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        trained = ((n, p) for n, p in module.named_parameters() if p.requires_grad)
        self._kinds = {
            name: (type(each), each.dtype) for name, each in trained if name not in ignored
        }
        self._versions: dict[str, int] = {}  # at each parameter's last step
        self._last: dict[str, str] = {}  # the checksums as the wrapper was freed

    def _parameters(self) -> dict[str, torch.Tensor]:
        """Without those that have been converted or sharded since."""
        found = module.named_parameters() if (module := self.module()) is not None else ()
        return {n: p for n, p in found if self._kinds.get(n) == (type(p), p.dtype)}

    def note_step(self, stepped: Collection[int]) -> None:
        found = self._parameters().items()
        self._versions |= {n: tensors.version(p) for n, p in found if id(p) in stepped}

    def note_dropped(self, wrapper: Any) -> None:
        """A function's model is freed before its stage ends."""
        if id(wrapper) == self._id:
            self._id = 0
            self._heed(wrapper)
            self._last = self.checksums()

    def _heed(self, wrapper: Any) -> None:
        hooks = (getattr(hook, "__name__", "") for hook, _ in getattr(wrapper, "_comm_hooks", ()))
        if any(each in _DRIFTING for each in hooks) or not hasattr(wrapper, "reducer"):
            self._kinds = {}

    def checksums(self) -> dict[str, str]:
        """By name and by the changes since its last step, which ranks need not make alike."""
        if self.module() is None:
            return self._last
        if (wrapper := self._wrapper()) is not None:
            self._heed(wrapper)
        found = {}
        for name, each in self._parameters().items():
            changes = tensors.version(each) - self._versions.get(name, tensors.version(each))
            if tensors.address(each):
                found[f"{name}\0{changes}"] = tensors.digest(tensors.local(each))
        return found
