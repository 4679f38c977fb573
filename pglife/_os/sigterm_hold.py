"""Puts off a SIGTERM that would kill the process, from any thread.

Only the main thread can install a handler in Python, and it may be blocked. So faulthandler, which
is C, takes the signal. The stack that it writes to a pipe is only the sign that the signal came.
"""

import contextlib
import os
import select
import signal

from pglife._os.signals import Action, StackOnSignal


class SigtermHold:
    """One thread begins a hold, and must soon end it."""

    def __init__(self) -> None:
        self._pipe: tuple[int, int] | None = None
        self._handler: StackOnSignal | None = None

    def begin(self) -> None:
        """Hold the signal, unless it is held, handled or ignored already."""
        if self._pipe or Action.of(signal.SIGTERM).address:
            return
        with contextlib.suppress(OSError):  # The process may be out of descriptors.
            self._pipe = os.pipe()
            os.set_blocking(self._pipe[1], False)
            self._handler = StackOnSignal(signal.SIGTERM, self._pipe[1])

    @property
    def is_on(self) -> bool:
        return self._pipe is not None

    @property
    def has_come(self) -> bool:
        """Return whether a SIGTERM is being held."""
        watch = select.poll()
        if pipe := self._pipe:
            watch.register(pipe[0], select.POLLIN)
        return bool(watch.poll(0))

    def end(self, *, deliver: bool = True) -> None:
        """Give the signal its action back, and with ``deliver`` let one that has come take that."""
        if not (pipe := self._pipe):
            return
        if self._handler:
            self._handler.remove()
            self._handler = None
        if deliver and self.has_come:
            os.kill(os.getpid(), signal.SIGTERM)
        self._pipe = None
        for descriptor in pipe:
            os.close(descriptor)
