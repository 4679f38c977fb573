"""Reading another thread while it runs."""

import gc
import subprocess
import sys
import threading
import weakref

import pytest

from pglife._monitor import threads

# A collection starts at each of the reader's allocations in turn. During it the other thread leaves
# its calls, and makes others in the same memory.
RESTLESS = """
import gc, queue, threading
from pglife._monitor import threads

orders, arrivals = queue.SimpleQueue(), queue.SimpleQueue()

def first(depth):
    return first(depth - 1) if depth else arrivals.put(None) or orders.get()

def second(depth, a=first, b=first, c=first):
    return second(depth - 1) if depth else arrivals.put(None) or orders.get()

def move(phase, _):
    if gc.get_threshold()[0]:
        gc.set_threshold(0)
        orders.put(None)
        arrivals.get()

gc.set_threshold(0)
gc.callbacks.append(move)
for allocation in range(1, 80):
    other = threading.Thread(target=lambda: (first(20), second(20)), daemon=True)
    other.start()
    arrivals.get()
    gc.collect(0)
    gc.set_threshold(allocation)
    stack = threads.stack(other.ident)
    move("", None)
    names = [code.co_name for code, _ in stack[4:]]
    assert names in (["first"] * 21, ["second"] * 21), (allocation, names)
    orders.put(None)
    other.join()
"""


def test_a_collection_cannot_move_the_thread_that_is_being_read():
    ran = subprocess.run([sys.executable, "-c", RESTLESS], capture_output=True, timeout=120)
    assert (ran.returncode, ran.stderr) == (0, b"")


@pytest.mark.parametrize("enabled", [True, False])
def test_reading_leaves_the_collector_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        stack, here = threads.stack(threading.get_ident()), sys._getframe().f_lineno
        assert (sys._getframe().f_code, here) in stack
        assert threads.stack(0) == []
        assert gc.isenabled() is enabled
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "read", [threads.stack, threads.handled_exception, lambda _: threads.innermost_codes()]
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
