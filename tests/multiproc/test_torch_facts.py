"""What pglife assumes about torch, pinned on plain torch. A failure here explains others."""

import importlib
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pglife._torch import caches, frames, names, recorder, wrappers
from tests.support import leaks, training
from tests.support.training import caught, total


@pytest.fixture
def plain(jobs):
    def run(body):
        def program():
            recorder.start_recorder()
            dist.init_process_group("gloo", timeout=timedelta(seconds=200))
            result = body(dist.group.WORLD, dist.get_rank())
            dist.destroy_process_group()
            return result

        return jobs.run(program, tidy=False, GLOO_SOCKET_IFNAME="lo")

    return run


def test_the_required_names_exist():
    assert names.missing_names() == []


def test_the_names_that_are_needed_only_with_a_library():
    importlib.import_module("torch.distributed.tensor")
    assert caches.dtensor_clearers()
    assert callable(importlib.import_module("torch._dynamo").reset)


@pytest.mark.gpu
@pytest.mark.skipif(not dist.is_nccl_available(), reason="torch was built without NCCL")
def test_the_names_that_nccl_needs():
    assert names.missing_names(names.REQUIRED_FOR_NCCL) == []


def test_the_arguments_through_which_groups_are_made():
    assert names.missing_arguments() == []


def test_a_receive_that_times_out_ends_a_blocked_collective(plain):
    def body(group, rank):
        total()
        if rank == 1:
            leaks.until(Path("done").exists, "rank 0")
            return None
        work = dist.all_reduce(torch.ones(1), async_op=True)
        aborter = threading.Thread(target=groups._close_gloo_pairs, args=(group,))
        aborter.start()
        error = caught(work.wait)
        aborter.join()
        Path("done").touch()
        return frames.is_transport_error(error)

    assert plain(body) == [True, None]


def test_the_recorder_numbers_collectives_alike_on_every_rank(plain):
    def body(group, rank):
        total()
        (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank)
        dist.barrier()
        tracked = groups.Tracked(group, "gloo", [0, 1], "key")
        assert group._get_backend(torch.device("cpu")).options._timeout == timedelta(seconds=200)
        return [(each.number, each.op) for each in recorder.collectives([tracked]) if each.number]

    first, second = plain(body)
    assert first == second
    assert [op for _, op in first] == ["all_reduce", "barrier"]


def test_a_wrapper_reaches_its_group_only_through_what_is_released(plain):
    def body(group, rank):
        net = torch.nn.parallel.DistributedDataParallel(training.model())
        held = {name for name, value in vars(net).items() if "c10d" in type(value).__module__}
        state = {"_comm_hooks", "_forward_pre_hooks", "parameters_to_ignore"}
        return held <= set(wrappers._RELEASED) and state <= set(vars(net))

    assert plain(body) == [True, True]
