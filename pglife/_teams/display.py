"""Shows a map's tally on its first rank, as one line on a terminal and in the log."""

import contextlib
import logging
import os
import shutil
import sys
import threading
import time

from pglife._core import queue
from pglife._core.job import BRIEFLY, Job
from pglife._core.ports import StoreLost
from pglife._core.scope import Scope
from pglife._diagnostics.tally import Tally
from pglife._os.threads import Thread
from pglife._text import shown
from pglife._timing import timing

logger = logging.getLogger("pglife")


class Display:
    """Shows the tally from its own thread, since the rank's may spend hours in one item."""

    def __init__(self, job: Job, scope: Scope) -> None:
        self._job = job
        self._scope = scope
        is_terminal = bool(sys.stderr and sys.stderr.isatty())
        self._draws = is_terminal and os.environ.get("TERM") != "dumb"
        self._logged_at = scope.began
        self._logged: Tally | None = None
        self._stopping = threading.Event()
        self._thread = Thread("progress", self._run, is_listed=False)

    def close(self) -> None:
        self._stopping.set()
        self._thread.join(2 * BRIEFLY)

    def _run(self) -> None:
        with contextlib.suppress(StoreLost, OSError):
            gap = timing.progress_drawn if self._draws else timing.progress_logged
            while not self._stopping.wait(gap):
                self._show(is_last=False)
            self._show(is_last=True)

    def _show(self, *, is_last: bool) -> None:
        scope = self._scope
        now = time.monotonic()
        tally = queue.tally(self._job.store, scope.key, scope.plan.items or 0, self._job.grace)
        text = f"pglife: map {shown(scope.plan.name)}: {tally.text(now - scope.began)}"
        if self._draws:  # The cursor goes back, so that other output replaces the line.
            line = text if is_last else text[: shutil.get_terminal_size().columns - 1]
            print(f"\r\x1b[K{line}", end="\n" if is_last else "\r", file=sys.stderr, flush=True)
        is_due = tally != self._logged and now - self._logged_at >= timing.progress_logged
        if is_last or is_due:
            self._logged_at = now
            self._logged = tally
            # The user is always told that work was skipped, as for a stage.
            must_be_seen = is_last and tally.skipped and not self._draws
            logger.log(logging.WARNING if must_be_seen else logging.INFO, "%s", text)
