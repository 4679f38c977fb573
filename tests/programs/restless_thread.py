"""A collection starts at each of the reader's allocations in turn.

During it the other thread leaves its calls, and makes others in the same memory.
"""

import gc
import queue
import threading

from pglife._os import stacks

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
    stack = stacks.stack(other.ident)
    move("", None)
    names = [code.co_name for code, _ in stack[4:]]
    assert names in (["first"] * 21, ["second"] * 21), (allocation, names)
    orders.put(None)
    other.join()
