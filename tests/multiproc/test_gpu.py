"""NCCL. Run these alone with ``pytest -m gpu``; each size needs that many GPUs."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn

import pglife
from tests.support import leaks
from tests.support.training import caught

pytestmark = [pytest.mark.gpu, pytest.mark.pglife(backend="nccl", world_size=[1, 2], deadline=200)]


def total(device):
    value = torch.ones(1, device=device)
    dist.all_reduce(value)
    return value.item()


def train(s, module):
    net = s.ddp(module)
    net(torch.randn(8, 4, device=s.device)).sum().backward()
    return net


def test_nccl_stages_in_sequence(pglife_stage):
    kept = []
    for _ in range(3):
        with pglife.stage("train") as s:
            kept.append(train(s, nn.Linear(4, 4)))
            assert (dist.get_backend(), s.device) == ("nccl", torch.device("cuda", s.rank))
            assert kept[-1].device_ids == [s.rank]
            assert total(s.device) == s.size


def test_memory_returns_to_its_first_level(pglife_stage):
    def used():
        with pglife.stage("train") as s:
            train(s, nn.Linear(4, 100_000))
        leaks.await_freeing()
        gc.collect()
        torch.cuda.empty_cache()
        free, whole = torch.cuda.mem_get_info()
        return torch.cuda.memory_allocated(), whole - free

    first, *_, last = (used() for _ in range(20))
    assert last[0] == first[0]
    assert last[1] - first[1] < 32 * 2**20


def test_sync_batch_norm(pglife_stage):
    with pglife.stage("train") as s:
        net = s.ddp(nn.SyncBatchNorm(1, momentum=1.0))
        net(torch.full((4, 1), float(s.rank), device=s.device)).sum().backward()
    assert net.module.running_mean.item() == pytest.approx((s.size - 1) / 2)


def test_a_failed_stage_then_a_good_one(pglife_stage):
    @pglife.stage("bad")
    def bad():
        if dist.get_rank() == 0:
            raise ValueError
        total(pglife_stage.device)

    assert pglife.caused_by(caught(bad), ValueError)
    with pglife.stage("good") as s:
        assert total(s.device) == s.size


def test_a_gloo_stage_inside_an_nccl_world(pglife_stage):
    def program():
        with pglife.world(backend="nccl") as root:
            with pglife.stage("cpu", backend="gloo"):
                inner = dist.get_backend(), total("cpu")
            return inner, dist.get_backend(), total(root.device)

    size = pglife_stage.size
    if pglife_stage.rank == 0:
        assert pglife.spawn(program, size) == [(("gloo", size), "nccl", size)] * size
