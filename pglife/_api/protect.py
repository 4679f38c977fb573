"""``pglife.protect``, which hands torch's init and destroy over to the ``_protect`` package.

This module imports little, since it may run in the middle of any import of torch.
"""

import atexit
import functools
import importlib
import os
import sys
import weakref
from typing import Any

from pglife._protect import hard_exits
from pglife._torch.patching.installing import Patches
from pglife._torch.patching.table import C10D

_PROTECTION = "pglife._protect.protection"


def protect() -> None:
    """From here on ``init_process_group`` opens a stage, which its destroy or the exit ends.

    Every rank must call it, before its init. ``pglife run`` does so in every Python process under
    a command. A destroy waits for nobody, and only an uncaught exception, a death or a proven
    deadlock fails the stage. It is safe to call this twice.
    """
    divert()
    hard_exits.watch()


@functools.cache
def divert() -> None:
    """Redirect torch's init and destroy, once. The rest of pglife loads at their first call."""
    importlib.import_module("torch.distributed")
    launched = dict(os.environ)
    patches = Patches()
    patches.divert(f"{C10D}:init_process_group", lambda *call: _protection().init(launched, *call))
    patches.divert(f"{C10D}:destroy_process_group", lambda *call: _protection().destroy(*call))
    # These are registered now, so that they run after the script's finalisers and exit handlers.
    weakref.finalize(divert, _at_last)
    atexit.register(_at_exit)


def _at_last() -> None:
    if _PROTECTION in sys.modules:
        _protection().exits.at_last()


def _at_exit() -> None:
    if _PROTECTION in sys.modules:
        _protection().exits.at_exit()


def _protection() -> Any:
    """Return the process's ``Protection``. Its module is imported only now, and by name."""
    return importlib.import_module(_PROTECTION).protection
