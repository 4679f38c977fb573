"""Reading other threads, and searching the heap, while those threads run."""

import gc
import queue
import subprocess
import sys
import threading
import weakref

import pytest
import torch

from pglife._drill.holders import Holders
from pglife._os import instances, stacks
from pglife._torch.aborts import samples
from pglife._torch.following.traffic import Traffic
from tests.support import leaks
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


class Sought:
    pass


class SoughtToo(Sought):
    pass


def test_a_search_finds_the_instances_of_a_class_and_runs_no_code_of_others():
    class Proxy:
        @property
        def __class__(self):
            raise AssertionError("The search asked a proxy for its class.")

    alive = [Sought(), SoughtToo(), Proxy()]
    assert set(instances.of(Sought)) == set(alive[:2])
    assert instances.of(SoughtToo) == [alive[1]]


@pytest.mark.parametrize(
    "search",
    [
        lambda: samples.live(torch.Tensor),
        lambda: samples.young(torch.Tensor),
        Holders.search,
    ],
    ids=["live", "young", "modules"],
)
def test_a_search_does_not_break_the_tuple_that_another_thread_is_building(search):
    """The other thread gets its turn at each line of the search, and there finishes a tuple."""
    orders, results = queue.SimpleQueue(), queue.SimpleQueue()
    outcomes = []

    def items():
        yield 1
        results.put(None)
        yield orders.get()

    def build():
        while outcomes[-1:] != [(1, "last")] and len(outcomes) < 1000:
            try:
                outcomes.append(tuple(items()))
            except SystemError as error:
                outcomes.append(error)

    def give_a_turn(*_):
        if len(outcomes) < 200:
            orders.put("next")
            results.get(timeout=60)
        return give_a_turn

    builder = threading.Thread(target=build, daemon=True)
    builder.start()
    results.get(timeout=60)
    tracer = sys.gettrace()
    sys.settrace(give_a_turn)
    try:
        search()
    finally:
        sys.settrace(tracer)
    orders.put("last")
    builder.join(60)
    assert set(outcomes) == {(1, "next"), (1, "last")}


def test_a_thread_that_has_ended_no_longer_counts_as_one_that_communicates():
    """The kernel gives its id to a later thread, which would then hide a deadlock."""
    traffic = Traffic(lambda: None, lambda lane: None, 1)
    meanwhile = []
    thread = threading.Thread(
        target=traffic.during, args=(None, lambda: meanwhile.extend(traffic.communicators))
    )
    thread.start()
    thread.join(60)
    assert meanwhile == [thread.native_id]
    leaks.until(lambda: not traffic.communicators, "the thread to be forgotten", 10)


def test_a_tensor_that_only_torch_held_stays_usable_once_it_is_found():
    weight, gradient = torch.ones(3, requires_grad=True), torch.ones(3)
    gradient.is_sought = True
    weight.grad = gradient
    del gradient
    (found,) = (each for each in samples.live(torch.Tensor) if "is_sought" in vars(each))
    weight.grad = None
    assert found.tolist() == [1, 1, 1]
