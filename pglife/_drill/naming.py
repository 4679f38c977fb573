"""Finds the names of an optimizer's parameters. The optimizer itself does not know its module."""

import gc
from collections.abc import Sequence

import torch
from torch import nn

from pglife._torch import weights

_WRAPPERS = nn.parallel.DistributedDataParallel, nn.DataParallel


def names_in_modules(parameters: Sequence[torch.Tensor]) -> dict[int, str]:
    """Return each parameter's name in the outermost module below any wrapper, by its id.

    This walks through all objects, which also finds a module that was copied or unpickled.
    """
    wanted = set(map(id, parameters))
    found: dict[int, str] = {}
    for module in gc.get_objects():
        # `isinstance` would ask a proxy for its class, which may run any code.
        if not issubclass(type(module), nn.Module):
            continue
        try:
            if any(isinstance(each, _WRAPPERS) for each in module.modules()):
                continue
            named = list(nn.Module.named_parameters(module))
        except (AttributeError, RuntimeError):  # The module is only half made.
            continue
        for path, parameter in named:
            if id(parameter) in wanted:
                name = ".".join(weights.words_of(path))
                found[id(parameter)] = max(found.get(id(parameter), ""), name, key=len)
    return found
