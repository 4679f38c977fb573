"""Several runs of a job in one process, and what they leave on the disk."""

import contextlib
import os
import signal

import pglife
from pglife._cli import folder
from pglife._resume.history import History
from pglife._storage.parsing import location_of
from pglife._world.process import process

# By these names a test watches or disturbs a run, which a user's script does not do to itself.
SPIES = "ran, after, after_step, stop_at, stop_in, stops, fails, flag, grows, when, later"


@contextlib.contextmanager
def anew(**options):
    """A world that knows of earlier ones only what a new process would: their records."""
    process.history = History()
    with pglife.world(**options) as root:
        yield root


def ask_to_stop(number=signal.SIGTERM):
    os.kill(os.getpid(), number)


def stopped(run):
    try:
        run()
    except pglife.Stopped as error:
        return error
    raise AssertionError("it was not stopped")


def records_in(path):
    return folder.as_data(location_of(path, "path"))["records"]
