import os
import sys
import time

import pytest
import torch
import torch.distributed as dist


@pytest.mark.pglife(deadline=60)
def test_crash(pglife_stage):
    if pglife_stage.rank:
        print("last words")
        os.kill(os.getpid(), 9)


@pytest.fixture
def late(pglife_stage):
    if not pglife_stage.rank:
        time.sleep(100)


@pytest.mark.pglife(deadline=60)
def test_crash_before_another_rank_is_set_up(late):
    os.kill(os.getpid(), 9)


def test_hang(pglife_stage):
    import ctypes

    if pglife_stage.rank:
        ctypes.PyDLL(None).sleep(100)
    dist.barrier()


@pytest.mark.pglife(deadline=60)
def test_deadlock(pglife_stage, tmp_path):
    if pglife_stage.rank:
        dist.barrier()


@pytest.mark.pglife(deadline=60)
@pytest.mark.parametrize("waiter", [1])
def test_deadlock_with_no_fixture(pglife_stage, waiter):
    if pglife_stage.rank == waiter:
        dist.barrier()


@pytest.mark.pglife(world_size=1, deadline=60)
def test_fails_at_the_exit(pglife_stage):
    pair = torch.nn.Linear(1, 1)
    pair.unused = torch.nn.Parameter(torch.ones(1))
    sys.kept = pglife_stage.ddp(pair)
    sys.kept(torch.ones(1)).backward()


@pytest.mark.pglife(world_size=1, deadline=60)
def test_goes_on(): ...
