"""Keeps pglife's warnings coming, whatever a script does to ``logging`` on its way."""

import contextlib
import logging
import os
import sys

from pglife._os.threads import Thread
from pglife._timing import timing


class _KeptLogger(logging.Logger):
    """A logger that ``dictConfig`` and ``fileConfig`` do not disable in passing.

    By default they disable every logger that exists and that they do not name. A level, a filter,
    or the user's own assignment to ``disabled`` still silences this one.
    """

    def __setattr__(self, name: str, value: object) -> None:
        if name == "disabled" and value:
            caller = sys._getframe(1).f_globals.get("__name__")
            if caller == "logging.config":
                return
        super().__setattr__(name, value)


def kept_logger(name: str) -> logging.Logger:
    """Return one of pglife's loggers, which from now on stays enabled under ``logging.config``."""
    found = logging.getLogger(name)
    if type(found) is logging.Logger:  # The class of `logging.setLoggerClass` is left as it is.
        found.__class__ = _KeptLogger
    return found


logger = kept_logger("pglife")


def warn_in_time(message: str) -> None:
    """Log a warning, and write it to stderr as well if that blocks.

    A handler may write to the dead file server that the warning is about, or a stuck thread may
    hold its lock.
    """
    if not logger.isEnabledFor(logging.WARNING):
        return
    try:
        thread = Thread("warning", lambda: logger.warning("%s", message), is_listed=False)
    except RuntimeError:  # No thread can start.
        logger.warning("%s", message)
        return
    thread.join(timing.held_lock)
    if thread.is_alive():
        with contextlib.suppress(OSError):
            os.write(2, f"{message}\n".encode(errors="backslashreplace"))
