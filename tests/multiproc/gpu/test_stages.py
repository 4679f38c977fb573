"""Stages on NCCL, with one rank and with two."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn

import pglife
from tests.support import leaks
from tests.support.accelerators import NCCL, on, outcome, real_gpu_only
from tests.support.training import total

pytestmark = [on(NCCL), pytest.mark.parametrize("size", [1, 2])]


def train(stage, module):
    net = stage.ddp(module)
    net(torch.randn(8, 4, device=stage.device)).sum().backward()
    return net


def test_stages_in_sequence(accelerator, size):
    def program():
        kept = []
        for _ in range(3):
            with pglife.stage("train") as stage:
                kept.append(train(stage, nn.Linear(4, 4)))
                index = stage.rank % torch.cuda.device_count()
                assert (dist.get_backend(), stage.device) == ("nccl", torch.device("cuda", index))
                assert kept[-1].device_ids == [index]
                assert total() == size

    accelerator.run(program, size)


@pytest.mark.whole_gpu
def test_memory_returns_to_its_first_level(accelerator, size):
    # What is used is counted for the whole card, so no two ranks may share one.
    accelerator.need(size)

    def used():
        with pglife.stage("train") as stage:
            train(stage, nn.Linear(4, 100_000))
        leaks.await_freeing()
        gc.collect()
        torch.cuda.empty_cache()
        free, whole = torch.cuda.mem_get_info()
        return torch.cuda.memory_allocated(), whole - free

    results = accelerator.run(lambda: [used() for _ in range(20)], size)
    for first, *_, last in results:
        assert last[0] == first[0]
        assert last[1] - first[1] < 32 * 2**20


@real_gpu_only
def test_sync_batch_norm(accelerator, size):
    def program():
        with pglife.stage("train") as stage:
            net = stage.ddp(nn.SyncBatchNorm(1, momentum=1.0))
            net(torch.full((4, 1), float(stage.rank), device=stage.device)).sum().backward()
        return net.module.running_mean.item()

    assert accelerator.run(program, size) == pytest.approx([(size - 1) / 2] * size)


def test_a_failed_stage_then_a_good_one(accelerator, size):
    @pglife.stage("bad")
    def bad():
        if dist.get_rank() == 0:
            raise ValueError
        total()

    def program():
        assert pglife.caused_by(outcome(bad), ValueError)
        with pglife.stage("good"):
            return total()

    assert accelerator.run(program, size) == [size] * size


def test_a_gloo_stage_inside_a_spawned_nccl_world(accelerator, size):
    accelerator.need(size)

    def each_rank():
        with pglife.world(backend="nccl"):
            with pglife.stage("cpu", backend="gloo"):
                inner = dist.get_backend(), total()
            return inner, dist.get_backend(), total()

    parent = accelerator.jobs.rank(lambda: pglife.spawn(each_rank, size), tidy=False, spares=size)
    assert parent.result == [(("gloo", size), "nccl", size)] * size
