"""Reading another thread while it runs."""

import gc
import subprocess
import sys
import threading
import weakref

import pytest

from pglife._os import stacks
from tests.support.jobs import PROGRAMS


def test_a_collection_cannot_move_the_thread_that_is_being_read():
    ran = subprocess.run(
        [sys.executable, PROGRAMS / "restless_thread.py"], capture_output=True, timeout=120
    )
    assert (ran.returncode, ran.stderr) == (0, b"")


@pytest.mark.parametrize("enabled", [True, False])
def test_reading_leaves_the_collector_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        stack, here = stacks.stack(threading.get_ident()), sys._getframe().f_lineno
        assert (sys._getframe().f_code, here) in stack
        assert stacks.stack(0) == []
        assert gc.isenabled() is enabled
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "read", [stacks.stack, stacks.handled_exception, lambda _: stacks.innermost_codes()]
)
def test_reading_keeps_no_frame_alive(read):
    """A frame holds the user's variables, and so their groups and sockets."""

    def user():
        variable = threading.Event()
        read(threading.get_ident())
        return weakref.ref(variable)

    gc.disable()
    try:
        assert user()() is None
    finally:
        gc.enable()
