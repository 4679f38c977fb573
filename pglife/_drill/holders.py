"""Finds a process's modules and gradient scalers, of which an optimizer knows nothing.

They give the parameters their names, and hold the state that no optimizer trains: buffers, moving
averages of the weights, and the loss scale.
"""

import weakref
from collections.abc import Iterator, Sequence

import attrs
import torch
from torch import nn

from pglife._drill import digests
from pglife._os import instances
from pglife._torch import hidden, tensors, weights

SCALER = "gradient scaler"

_WRAPPERS = nn.parallel.DistributedDataParallel, nn.DataParallel


@attrs.frozen
class _Module:
    reference: "weakref.ref[nn.Module]"
    path: tuple[str, ...]  # within the outermost module below any wrapper
    outermost: str  # the class of that module


@attrs.frozen
class Holders:
    """The modules and scalers that lived at one moment. This keeps none of them alive."""

    _modules: Sequence[_Module] = ()
    _scalers: "Sequence[weakref.ref[torch.amp.GradScaler]]" = ()

    @classmethod
    def search(cls) -> "Holders":
        """Walk through all objects, which also finds a module that was copied or unpickled."""
        modules: dict[int, _Module] = {}
        for outer in instances.of(nn.Module):
            for path, inner in _modules_in(outer):
                if id(inner) not in modules or len(path) > len(modules[id(inner)].path):
                    modules[id(inner)] = _Module(weakref.ref(inner), path, type(outer).__name__)
        scalers = [weakref.ref(each) for each in instances.of(torch.amp.GradScaler)]
        return cls(sorted(modules.values(), key=lambda each: (each.outermost, each.path)), scalers)

    def _tensors(self) -> Iterator[tuple[str, str, torch.Tensor]]:
        """Yield the outermost module's class, the name and the tensor of all that can be saved."""
        for each in self._modules:
            if (module := each.reference()) is not None:
                for name, tensor in hidden.own_tensors(module):
                    yield each.outermost, ".".join([*each.path, name]), tensor

    def names(self) -> dict[int, str]:
        """Return each tensor's name, by its id."""
        return {id(tensor): name for _, name, tensor in self._tensors()}

    def of_scalers(self) -> list[str]:
        """Return a digest of each scaler's state."""
        alive = (scaler for each in self._scalers if (scaler := each()) is not None)
        return sorted(digests.of_state(scaler.state_dict()) for scaler in alive)

    def untrained(self, trained: Sequence[torch.Tensor]) -> list[tuple[str, str]]:
        """Return the name and the digest of each piece of state but these parameters."""
        seen = set(map(id, trained))
        found = [(f"the {SCALER}", digest) for digest in self.of_scalers()]
        for outermost, name, tensor in self._tensors():
            if id(tensor) not in seen:
                seen.add(id(tensor))
                # Frozen weights may be huge, and an average of the weights changes all over.
                is_sampled = isinstance(tensor, nn.Parameter) and tensors.address(tensor)
                digest = tensors.sample(tensor) if is_sampled else digests.of_tensor(tensor)
                found.append((f"{outermost}.{name}", digest))
        return found


def _modules_in(outer: nn.Module) -> list[tuple[tuple[str, ...], nn.Module]]:
    """Return a module and those in it, each with its path, unless one of them is a wrapper."""
    try:
        named = list(nn.Module.named_modules(outer))
    except (AttributeError, RuntimeError):  # The module is only half made.
        return []
    if any(isinstance(each, _WRAPPERS) for _, each in named):
        return []
    return [(weights.words_of(path), each) for path, each in named]
