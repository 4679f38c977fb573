"""Correct programs are never accused. Each delay is long enough for the ranks to be probed."""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import itertools
import multiprocessing.pool
import random
import subprocess
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import pglife
from tests.support import training
from tests.support.training import total

pytestmark = [pytest.mark.pglife(world_size=3), pytest.mark.real_timings]


@pytest.fixture(params=[1, 2])
def pause(request, pglife_stage):
    """At each call one rank, the same draw on all, is late."""
    draws = random.Random(request.node.name)

    def pause():
        late, seconds = draws.randrange(3), draws.uniform(0.8, 1.2)
        time.sleep(seconds if late == pglife_stage.rank else 0)
        training.dawdle()

    return pause


def test_async_work_awaited_in_any_order(pglife_stage, pause):
    values = [torch.ones(1) for _ in range(3)]
    works = [dist.all_reduce(value, async_op=True) for value in values[:2]]
    if pglife_stage.rank == 0:
        works[1].wait()
    pause()
    works.append(dist.broadcast(values[2], 1, async_op=True))
    for work in works[:: 1 if pglife_stage.rank else -1]:
        work.wait()
    assert [value.item() for value in values] == [3, 3, 1]


def test_async_work_across_a_store_barrier(pglife_stage, pause):
    value = torch.ones(1)
    if pglife_stage.rank == 0:
        work = dist.all_reduce(value, async_op=True)
    pause()
    pglife_stage.barrier()
    if pglife_stage.rank != 0:
        work = dist.all_reduce(value, async_op=True)
    work.wait()
    assert value.item() == 3


def test_a_wait_with_a_timeout_of_its_own(pglife_stage):
    value = torch.ones(1)
    if pglife_stage.rank == 0:
        work = dist.all_reduce(value, async_op=True)
        with pytest.raises(RuntimeError):
            work.wait(timedelta(seconds=1.5))
    pglife_stage.barrier()
    work.wait() if pglife_stage.rank == 0 else dist.all_reduce(value)
    assert value.item() == 3


def test_a_ring_of_isend_and_irecv(pglife_stage, pause):
    rank, received = pglife_stage.rank, torch.zeros(1)
    receiving = dist.irecv(received, (rank - 1) % 3)
    pause()
    dist.isend(torch.tensor([float(rank)]), (rank + 1) % 3).wait()
    receiving.wait()
    assert received.item() == (rank - 1) % 3


def test_join_with_uneven_batches(pglife_stage, pause):
    net = pglife_stage.ddp(training.model())
    with net.join():
        for step in range(2 + 2 * pglife_stage.rank):
            net(torch.ones(1, 4)).sum().backward()
            if step == 1:
                pause()
    assert total() == 3


def test_a_chain_of_waits_over_several_groups(pglife_stage, pause):
    pairs = [[0, 1], [1, 2], [0, 2]]
    groups = [dist.new_group(pair) for pair in pairs]
    pause()
    for pair, group in zip(pairs, groups, strict=True):
        assert pglife_stage.rank not in pair or total(group=group) == 2


def test_a_cycle_through_a_wait_with_a_timeout_of_its_own(pglife_stage):
    if pglife_stage.rank == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        with pytest.raises(RuntimeError):
            work.wait(timedelta(seconds=1.5))
        for peer in (1, 2):
            dist.send(torch.ones(1), peer)
        work.wait()
    else:
        dist.recv(torch.ones(1), 0)
        assert total() == 3


def test_a_monitored_barrier_with_a_timeout_of_its_own(pglife_stage):
    probe = dist.new_group()
    if pglife_stage.rank == 0:
        with pytest.raises(RuntimeError, match="monitoredBarrier"):
            dist.monitored_barrier(probe, timedelta(seconds=1.5))
    assert total() == 3


def test_outstanding_work_while_a_rank_waits_for_something_else(pglife_stage):
    if pglife_stage.rank == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        subprocess.run(["sleep", "1.5"], check=True)
    pglife_stage.barrier()
    work.wait() if pglife_stage.rank == 0 else total()
    assert total() == 3


def test_tags_that_match_in_another_order(pglife_stage, pause):
    values = [torch.zeros(1) for _ in range(3)]
    tags = [1, 62, 7]  # two of which share a counter
    works = [
        dist.irecv(value, 0, tag=tag)
        for value, tag in zip(values, tags, strict=True)
        if dist.get_rank()
    ]
    pause()
    for tag, peer in itertools.product(reversed(tags), [1, 2] * (not works)):
        dist.send(torch.tensor([float(tag)]), peer, tag=tag)
    assert not works or [w.wait() and v.item() for w, v in zip(works, values, strict=True)] == tags


def test_a_broadcast_that_is_outstanding_while_ranks_are_numbered_anew(pglife_stage):
    value, rank = torch.ones(1), pglife_stage.rank
    time.sleep(1.2 * (rank == 1))
    work = dist.broadcast(value, 1, async_op=True)
    if rank == 0:
        work.wait()
    with pglife.stage("rotated", ranks=[1, 2, 0]):
        assert total() == 3
    assert work.wait()


def test_a_receiver_with_room_to_spare(pglife_stage, pause):
    """gloo fills the start of it, and scripts have come to rely on that."""
    value = torch.ones(2) if pglife_stage.rank == 0 else torch.zeros(3)
    pause()
    dist.broadcast(value, 0)
    assert value.sum() == 2


@contextlib.contextmanager
def soon(kind, call):
    """Another thread makes the call in 1.5 s."""

    def later():
        time.sleep(1.5)
        call()

    if kind == "pool":
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            yield pool.submit(later)
        return
    if kind == "callback":
        with contextlib.closing(multiprocessing.pool.ThreadPool(1)) as pool:
            yield pool.apply_async(time.sleep, [1.5], callback=lambda _: call())
        pool.join()
        return
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.call_later(1.5, lambda: (call(), loop.stop()))
        thread = threading.Thread(target=loop.run_forever if kind == "event loop" else later)
        thread = threading.Timer(1.5, call) if kind == "timer" else thread
        thread.daemon = kind != "thread"
        thread.start()
        yield
        thread.join(30)


@pytest.mark.parametrize("kind", ["thread", "pool", "daemon", "timer", "event loop", "callback"])
def test_a_second_thread_ends_the_wait(pglife_stage, kind):
    """The main threads alone are in a cycle."""
    other, sums = dist.new_group(), []
    first, second = (None, other) if pglife_stage.rank else (other, None)
    with soon(kind, lambda: sums.append(total(group=second))):
        sums.append(total(group=first))
    assert sums == [3, 3]


@pytest.mark.parametrize("holder", [0, 1])
def test_a_rank_that_holds_the_gil(pglife_stage, holder):
    if pglife_stage.rank == holder:
        ctypes.PyDLL(None).sleep(2)
    assert total() == 3
