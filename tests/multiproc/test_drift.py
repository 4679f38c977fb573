"""The default warning of DDP replicas that have drifted, and the uses that must not get it."""

import contextlib
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import pglife
from pglife._diagnostics.drift import first_difference
from tests.multiproc.test_protect import start
from tests.support import training
from tests.support.accelerators import NCCL, on

two = pytest.mark.pglife(world_size=2)


def train(net, steps=3, rate=0.1, optimizer=None, around=contextlib.nullcontext, skipped=None):
    optimizer = optimizer or torch.optim.SGD(net.parameters(), lr=rate, momentum=0.5)
    device = next(net.parameters()).device
    for step in range(steps):
        optimizer.zero_grad()
        with around():
            net(torch.full((1, 4), 1.0 + dist.get_rank(), device=device)).sum().backward()
        if step != skipped:
            optimizer.step()


def warnings_of(caplog, body):
    with pglife.stage("train") as s:
        body(s, training.model())
    dist.all_gather_object(found := [None] * 2, caplog.messages)
    return [line for lines in found for line in lines if "drifted" in line]


MISTAKES = {
    "rates": lambda s, m: train(s.ddp(m), rate=0.1 + 0.1 * s.rank),
    "a skipped step": lambda s, m: train(s.ddp(m), 50, 0.001, skipped=40 if s.rank else None),
    "past the wrapper": lambda s, m: train((_ := s.ddp(m)).module),
}


@two
@pytest.mark.parametrize("mistake", MISTAKES)
def test_drift_gets_one_warning(caplog, mistake):
    (warning,) = warnings_of(caplog, MISTAKES[mistake])
    assert "ranks 0-1 had different values of parameter" in warning
    assert "wrapped at test_drift.py:" in warning


def join(s, module):
    net = s.ddp(module)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5)
    for _ in range(2):
        with net.join():
            train(net, 2 + s.rank, optimizer=optimizer)


def no_sync(s, module):
    net = s.ddp(module)
    train(net, around=net.no_sync)
    train(net)


def local_sgd(s, module):
    net = s.ddp(module)
    state = post_localSGD_hook.PostLocalSGDState(None, None, 1, post_local_gradient_allreduce=False)
    net.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    train(net)


def ignored(s, module):
    names = ["0.weight", "0.bias"]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, names)
    train(s.ddp(module))


def zero(s, module):
    net = s.ddp(module)
    train(net, optimizer=ZeroRedundancyOptimizer(net.parameters(), torch.optim.SGD, lr=0.1))


def changed_afterwards(s, module):
    train(net := s.ddp(module))
    for each in net.parameters():
        each.data.add_(s.rank)
    if s.rank:
        train(module)


def another_optimizer(s, module):
    net = s.ddp(module)
    train(training.model(), s.rank)
    train(net)


@two
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "use", [join, no_sync, local_sgd, ignored, zero, changed_afterwards, another_optimizer]
)
def test_no_false_alarm(caplog, use):
    assert warnings_of(caplog, use) == []


def test_rounding_is_no_drift():
    ours = {"w": [1e-7, 1.0, 0.0], "nan": [1e-7, float("nan")], "only ours": [1e-7, 1.0]}
    assert first_difference(ours, {"w": [1e-7, 1.000001, 1e-6], "nan": ours["nan"]}) == ""
    assert first_difference(ours, {"w": [1e-7, 1.0, 0.01]}) == "w"


def test_a_protected_script_is_warned_and_ends_well(jobs):
    def program():
        dist.init_process_group("gloo")
        train(DistributedDataParallel(training.model()), rate=0.1 + dist.get_rank())
        dist.destroy_process_group()

    job = start(jobs, program)
    assert (job.wait(), job.output.count("have drifted apart")) == ([0, 0], 1)


@on(NCCL)
def test_on_a_device(accelerator):
    def program():
        for rate in 0.1, 0.1 + int(os.environ["RANK"]):
            with pglife.stage("train") as s:
                train(s.ddp(training.model()), rate=rate)

    job = accelerator.start(program)
    assert (job.wait(), job.output.count("have drifted apart")) == ([0, 0], 1), job.output
