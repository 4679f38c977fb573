"""Checksums of what DDP and an optimizer should have kept the same on every rank."""

import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from pglife._torch import tensors
from pglife._torch.compiler import untraced

_DRIFTING = "post_localSGD_hook", "noop_hook"  # These leave replicas apart on purpose.


def after_each_step(note: Callable[[Collection[int]], None]) -> RemovableHandle:
    """Call ``note`` with the ids of the parameters of any optimizer that has just stepped."""

    @untraced
    def hook(optimizer: Any, *_: object) -> None:
        note({id(each) for group in optimizer.param_groups for each in group["params"]})

    return register_optimizer_step_post_hook(hook)


class Replica:
    """This rank's copy of one module, from the moment at which DDP wraps it.

    It holds neither the module nor the wrapper.
    """

    def __init__(self, wrapper: Any, module: torch.nn.Module) -> None:
        self.module = weakref.ref(module)
        self._wrapper = weakref.ref(wrapper)
        self._wrapper_id = id(wrapper)
        ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        trained = ((n, p) for n, p in module.named_parameters() if p.requires_grad)
        self._kinds = {
            name: (type(each), each.dtype) for name, each in trained if name not in ignored
        }
        self._versions: dict[str, int] = {}  # each parameter's version at its last step
        self._last: dict[str, str] = {}  # the checksums as the wrapper was freed

    def _parameters(self) -> dict[str, torch.Tensor]:
        """Return the trained parameters, without any that were converted or sharded since."""
        module = self.module()
        if module is None:
            return {}
        return {
            name: each
            for name, each in module.named_parameters()
            if self._kinds.get(name) == (type(each), each.dtype)
        }

    def note_step(self, stepped: Collection[int]) -> None:
        """Note the version of each parameter whose id is among those that have just stepped."""
        found = self._parameters().items()
        self._versions |= {n: tensors.version(p) for n, p in found if id(p) in stepped}

    def note_dropped(self, wrapper: Any) -> None:
        """Take the checksums as the wrapper is freed, which may be before its stage ends."""
        if id(wrapper) == self._wrapper_id:
            self._wrapper_id = 0
            self._exempt_if_drifting(wrapper)
            self._last = self.checksums()

    def _exempt_if_drifting(self, wrapper: Any) -> None:
        """Stop checking the module if its wrapper lets replicas drift, or has no reducer."""
        hooks = (getattr(hook, "__name__", "") for hook, _ in getattr(wrapper, "_comm_hooks", ()))
        if any(each in _DRIFTING for each in hooks) or not hasattr(wrapper, "reducer"):
            self._kinds = {}

    def checksums(self) -> dict[str, str]:
        """Return each parameter's checksum, by its name and its changes since its last step.

        Ranks need not make such changes alike, so only equal counts are compared.
        """
        if self.module() is None:
            return self._last
        if (wrapper := self._wrapper()) is not None:
            self._exempt_if_drifting(wrapper)
        found = {}
        for name, each in self._parameters().items():
            changes = tensors.version(each) - self._versions.get(name, tensors.version(each))
            if tensors.address(each):
                found[f"{name}\0{changes}"] = tensors.digest(tensors.local(each))
        return found
