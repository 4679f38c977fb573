"""Tells whether a library's function or class has been replaced by one that is not the user's.

Liger Kernel replaces those of Transformers, and a script may say ``nn.GELU = nn.ReLU``. Nothing
notes such a patch, so it must be told from the aliases and imports that a library makes itself.
"""

import contextlib
import functools
import re
import sys
import types
from pathlib import Path
from typing import Any

import torch

from pglife._resume.reach.ownership import is_library, package_of

# Every import of torch loads these, and each gives what it exports under its own name.
EXPORTS_OF_TORCH = {
    *("torch", "torch.nn", "torch.nn.functional", "torch.nn.init", "torch.nn.utils"),
    *("torch.optim", "torch.optim.lr_scheduler", "torch.utils.data", "torch.utils.checkpoint"),
}
_ALIASES_FROM_CPP = "JITException", "Storage"


def is_replacement(module: str, name: str, value: Any, *, is_in_class: bool) -> bool:
    """Return whether the module, or a class of it, was not written with this value at the name."""
    if name.startswith("_"):
        return False
    kind = type(value)
    is_export = not is_in_class and module in EXPORTS_OF_TORCH
    if not issubclass(kind, (types.FunctionType, types.BuiltinFunctionType, type)):
        return is_export and issubclass(kind, (functools.partial, torch.nn.Module))
    if value.__name__ == name and value.__module__ == module:
        return False
    package = package_of(value.__module__)
    if not is_library(package) or "<" in value.__qualname__:
        return False
    if package == package_of(module):
        return is_export and not _is_alias(module, name, value.__name__)
    if _source_has(module, rf"\b(import|from) {package}\b") is not False:
        return False  # The module may have got it from there by itself.
    return is_export or bool(_source_has(module, rf"\b(def|class) {re.escape(name)}\b"))


def _is_alias(module: str, name: str, own_name: str) -> bool:
    """Return whether torch itself exports something of ``own_name`` under ``name``."""
    if name in _ALIASES_FROM_CPP or name.replace("_", "") == own_name.replace("_", ""):
        return True
    name, own_name = re.escape(name), re.escape(own_name)
    pattern = rf"\b{name} = .*\b{own_name}\b|\b{own_name} as {name}\b"
    return _source_has(module, pattern) is not False


@functools.cache
def _source_has(module: str, pattern: str) -> bool | None:
    """Return whether the module's source has a match, or None if it has no source to read."""
    file = object.__getattribute__(sys.modules[module], "__dict__").get("__file__")
    if isinstance(file, str) and file.endswith(".py"):
        with contextlib.suppress(OSError):
            return re.search(pattern.encode(), Path(file).read_bytes()) is not None
    return None
