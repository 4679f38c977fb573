"""Patches the ways out of a process that skip its exit handlers: ``os._exit`` and ``os.exec*``.

A script may import one, or hand it to ``atexit``, before its init. So they are patched as soon as
the process is protected. Every process under ``pglife run`` that imports torch loads this module,
which therefore imports little.
"""

import functools
import posix
import sys
import traceback
from collections.abc import Callable
from typing import Any

from pglife._torch.patching.installing import Patches

Call = Callable[..., None]

# What stands in for each function of `os`, from the first init on. It is given the original first.
stand_ins: dict[str, Call] = {}
_patches = Patches()


def watch() -> None:
    """Patch them in ``os``, and in each calling module that has imported one."""
    callers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
    modules = [module for name, module in list(sys.modules.items()) if name in callers]
    for name in ("_exit", "execv", "execve"):
        around = functools.partial(_call, name)
        _patches.wrap(f"os:{name}", around)
        for module in modules:
            if vars(module).get(name) is getattr(posix, name):
                _patches.wrap(f"os:{name}", around, on=module)


def _call(name: str, original: Call, /, *args: Any, **kwargs: Any) -> None:
    if stand_in := stand_ins.get(name):
        stand_in(original, *args, **kwargs)
    else:
        original(*args, **kwargs)
