"""Correct programs are never accused. Each delay is long enough for the ranks to be probed."""

import concurrent.futures
import ctypes
import random
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.support import training
from tests.support.training import total

pytestmark = pytest.mark.pglife(world_size=3)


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


@pytest.mark.parametrize("kind", ["thread", "pool"])
def test_a_second_thread_ends_the_wait(pglife_stage, kind):
    """The main threads alone are in a cycle."""
    other, sums = dist.new_group(), []
    first, second = (None, other) if pglife_stage.rank else (other, None)

    def later():
        time.sleep(1.5)
        sums.append(total(group=second))

    if kind == "thread":
        thread = threading.Thread(target=later)
        thread.start()
        sums.append(total(group=first))
        thread.join(30)
    else:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(later)
            sums.append(total(group=first))
    assert sums == [3, 3]


@pytest.mark.parametrize("holder", [0, 1])
def test_a_rank_that_holds_the_gil(pglife_stage, holder):
    if pglife_stage.rank == holder:
        ctypes.PyDLL(None).sleep(2)
    assert total() == 3
