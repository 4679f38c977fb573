"""Asks a rank's DDP wrappers for advice, in a way that cannot block the thread that watches.

The question takes the reducer's lock, which a backward holds while it runs a comm hook. A hook
that waits for a collective would thus stop the watcher, which has to prove that very deadlock.
"""

import contextlib
import threading
from collections.abc import Callable

from pglife._monitor.glance import Glance
from pglife._os import threads
from pglife._timing import timing
from pglife._torch import frames


class DdpAdvice:
    """Makes the call ``ask`` on a thread of its own, and never two at once."""

    def __init__(self, ask: Callable[[], str]) -> None:
        self._ask = ask
        self._asking: threads.Thread | None = None

    def at(self, glance: Glance) -> str:
        """Return the advice for the wait that this glance has found, or ''."""
        if not glance.wait.is_announced or any(frames.runs_backward(c) for c, _ in glance.stack):
            return ""  # A backward that is still running has left nothing out yet.
        if glance.thread == threading.get_ident():
            return self._ask()
        if self._asking and self._asking.is_alive():
            return ""
        answers: list[str] = []

        def ask() -> None:
            with contextlib.suppress(IndexError):  # The last scope has just closed.
                answers.append(self._ask())

        try:
            self._asking = thread = threads.Thread("advice", ask, is_listed=False)
        except RuntimeError:
            return ""
        thread.join(timing.held_lock)
        threads.let_go(thread, not thread.is_alive())
        return answers[0] if answers else ""
