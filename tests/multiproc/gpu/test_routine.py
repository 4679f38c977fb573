"""Launches that take the short way lose no proof, and what is kept of them is bounded."""

import gc

import pytest
import torch
import torch.distributed as dist

import pglife
from pglife._torch.backends import accelerator_of
from pglife._torch.following.hooks import has_hooks
from pglife._torch.following.ledger import Operation
from pglife._torch.following.routine import RoutineLaunch
from tests.support.accelerators import NCCL, on

pytestmark = on(NCCL)


def alive(kind):
    return sum(type(each) is kind for each in gc.get_objects())


@pytest.mark.skipif(not has_hooks(), reason="torch has no hooks")
def test_few_launches_are_kept_and_no_tensor_is(accelerator):
    def program():
        with pglife.stage("train") as stage:
            before = torch.cuda.memory_allocated()
            for step in range(1000):
                dist.all_reduce(torch.ones(4, device=stage.device))
                if step % 50 == 49:
                    torch.cuda.synchronize()
            kept = alive(RoutineLaunch) + alive(Operation)
            return kept, torch.cuda.memory_allocated() - before

    for kept, grown in accelerator.run(program):
        assert 256 <= kept < 700
        assert grown < 100 * 512


def test_the_first_stuck_one_is_named_among_hundreds(accelerator):
    def body(stage):
        value = torch.zeros(4, device=stage.device)
        for _ in range(300):
            dist.all_reduce(value)
        torch.cuda.synchronize()
        if stage.rank == 0:
            dist.all_reduce(value)
            for _ in range(300):
                dist.reduce(value, 0)
            value.tolist()

    for error in accelerator.failures(body):
        assert isinstance(error, pglife.DeadlockError)
        assert "rank 0  all_reduce" in str(error)


def test_the_default_stream_is_told_from_another(accelerator):
    def program():
        with pglife.stage("train"):
            ask = accelerator_of("nccl").is_on_default_stream
            with torch.cuda.stream(torch.cuda.Stream()):
                inside = ask()
            return ask(), inside

    assert accelerator.run(program, 1) == [(True, False)]
