"""The parts of following a device's work that need no device."""

import ctypes
import queue
import signal
import sys
import threading
import time

import pytest
import torch

from pglife._os import stacks
from pglife._os.alarm import Alarm
from pglife._os.native_calls import libc
from pglife._torch import frames
from pglife._torch.following import recorder
from pglife._torch.following.ledger import Ledger, family
from pglife._torch.frames import Sync
from tests.support.jobs import ALARMED


class Spot:
    """Answers any call with what pglife makes of its caller's instruction."""

    def __getattr__(self, name):
        return lambda *_: frames.sync_at(sys._getframe(1).f_code, sys._getframe(1).f_lasti)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("spot.item()", Sync.STREAM),
        ("[str(1), spot.tolist()][1]", Sync.STREAM),
        ("spot.synchronize()", Sync.SOME),
        ("spot.sum()", None),
        ("spot.save(spot.item())", None),
        ("spot.save(spot.item)", None),
        ("spot.item(0)", None),
    ],
)
def test_the_call_that_a_frame_is_in(source, expected):
    assert eval(source, {"spot": Spot()}) is expected


def test_torchs_own_syncs():
    assert frames.sync_at(torch.cuda.synchronize.__code__, 0) is Sync.DEVICE
    assert frames.sync_at(torch.accelerator.synchronize.__code__, 0) is Sync.DEVICE
    assert frames.sync_at(torch.cuda.Stream.synchronize.__code__, 0) is Sync.SOME


@pytest.mark.parametrize("is_one_call", [True, False])
def test_one_long_call_is_told_from_a_loop_of_short_ones(jobs, is_one_call):
    def program():
        found, main = queue.SimpleQueue(), threading.get_ident()

        def watch():
            for _ in range(3):
                time.sleep(0.3)
                seconds = stacks.seconds_in_one_call(main)
            found.put(seconds)

        threading.Thread(target=watch).start()
        while not is_one_call and found.empty():
            time.sleep(0.001)
        return found.get(timeout=60)

    assert (jobs.rank(program, tidy=False).result > 0.25) == is_one_call


def test_the_alarm_ends_a_process_that_holds_the_gil(jobs):
    def program():
        with Alarm(0.05, "cancelled"):
            pass
        Alarm(0.3, "the reason, 100%s é")
        return sum(range(10**12))

    process = jobs.rank(program)
    assert process.wait() == ALARMED
    assert "the reason, 100%s é" in process.output
    assert process.output.count("in program") == 1


def test_the_alarm_aborts_even_if_printing_the_stacks_crashes(jobs):
    def program():
        Alarm(0.3, "the reason")
        libc().signal(signal.SIGRTMAX - 1, ctypes.c_void_p(8))  # No code is at this address.
        return sum(range(10**12))

    assert jobs.rank(program).wait() == ALARMED


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["allgather", "_allgather_base", "ALLGATHER_BASE", "all_gather_single"], "all_gather"),
        (["barrier", "all_reduce_barrier", "BARRIER"], "barrier"),
        (["allreduce_coalesced", "ALLREDUCE_COALESCED"], "all_reduce_coalesced"),
        (["recv", "recv_anysource", "recv 0<-1"], "recv"),
        (["abort", "reconfigure", "SPLIT", "register_pre_hook", "monitored_barrier"], ""),
    ],
)
def test_names_of_operations(names, expected):
    assert {family(name) for name in names} == {expected}


def test_entries_of_coalesced_work_are_never_unfinished():
    def entry(name, number, retired=False, is_p2p=False):
        fields = {"retired": retired, "is_p2p": is_p2p, "state": "scheduled", "time_created_ns": 1}
        return {"profiling_name": f"nccl:{name}", "collective_seq_id": number, **fields}

    entries = [
        *(entry("broadcast", 1, retired=True), entry("send 0->1", 1, is_p2p=True)),
        *(entry("all_reduce", 2), entry("coalesced", 2, retired=True)),
        *(entry("allreduce_coalesced", 3), entry("_all_gather_base", 4)),
    ]
    backlog = recorder.parse(entries, Ledger("key", "0", [0, 1], 0, queued=True))
    assert [(each.op, each.number) for each in backlog.unfinished] == [("all_gather", 4)]
    assert backlog.count == 4
