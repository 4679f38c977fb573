"""Has faulthandler write a crash's stacks to a file of pglife's, while nobody else uses it.

A process has only one such file. So a script that has enabled faulthandler keeps it, one that
enables it later takes it over, and a library's own handler for a crash is never displaced.
"""

import faulthandler
import signal
import weakref
from collections.abc import Callable
from typing import BinaryIO

from pglife._os.signals import Action
from pglife._torch.patching.installing import Patches

_CRASHES = signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT, signal.SIGBUS, signal.SIGILL


class _Target:
    """The file as faulthandler holds it. This lives until faulthandler gets another, or none."""

    def __init__(self, file: BinaryIO) -> None:
        self.fileno = file.fileno


def _handlers() -> list[int]:
    return [Action.of(number).address for number in _CRASHES]


class CrashDumps:
    """Directs the dumps to ``file``, from its construction until ``close``."""

    def __init__(self, file: BinaryIO) -> None:
        self._target: Callable[[], _Target | None] = lambda: None
        self._patches = Patches()
        if faulthandler.is_enabled() or any(_handlers()):
            return
        target = _Target(file)
        faulthandler.enable(target)
        self._target = weakref.ref(target)
        self._installed = _handlers()
        self._patches.wrap("faulthandler:is_enabled", self._is_enabled)

    def _is_enabled(self, original: Callable[[], bool]) -> bool:
        return original() and self._target() is None

    def close(self) -> bool:
        """Turn the dumps off, and return whether the file may be closed.

        If a library has installed a handler since, as a JVM does, turning them off would remove it.
        """
        self._patches.remove()
        if self._target() and _handlers() == self._installed:
            faulthandler.disable()
        return self._target() is None
