"""A small, exact training problem: any number of ranks should reach the weights that one does."""

import contextlib
import random
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import pglife
from pglife._world.process import process

STEPS, BATCH = 4, 12
RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))


def model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def batches(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [tuple(torch.randn(BATCH, n, generator=generator) for n in (4, 2)) for _ in range(STEPS)]


def train(net, rank=0, size=1, seed=0, optimizer=None, device="cpu"):
    optimizer = optimizer or torch.optim.SGD(net.parameters(), lr=0.1)
    for inputs, targets in batches(seed):
        optimizer.zero_grad()
        inputs, targets = (each[rank::size].to(device) for each in (inputs, targets))
        nn.functional.mse_loss(net(inputs), targets).backward()
        optimizer.step()
    return weights(net)


def weights(net):
    return torch.cat([each.detach().cpu().flatten() for each in net.parameters()]).tolist()


def alone(seed=0):
    return train(model(seed), seed=seed)


def assert_close(actual, expected):
    torch.testing.assert_close(torch.tensor(actual), torch.tensor(expected), atol=1e-5, rtol=0)


def ones(*shape):
    """On the device that the default group works with."""
    is_cpu = not dist.is_initialized() or dist.get_backend() in ("gloo", "undefined")
    return torch.ones(*shape, device="cpu" if is_cpu else torch.accelerator.current_accelerator())


def total(value=1, group=None):
    tensor = ones(1).mul_(value)
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def runtime_here():
    return process.runtime


def dawdle(longest=0.03):
    time.sleep(random.SystemRandom().uniform(0, longest))


def two_stages():
    """model_a, then model_b, with the ranks out of step and the first wrapper kept."""
    kept, results = [], []
    for seed, name in enumerate(("a", "b")):
        dawdle()
        with pglife.stage(name):
            kept.append(DistributedDataParallel(model(seed)))
            dawdle()
            results.append(train(kept[-1], dist.get_rank(), dist.get_world_size(), seed))
            size = dist.get_world_size()
    return size, results


def check_two_stages(results, size):
    assert [each[0] for each in results] == [size] * size
    for _, reached in results:
        assert_close(reached, [alone(0), alone(1)])


def caught(function, *args):
    """The exception that the call must raise."""
    try:
        function(*args)
    except BaseException as error:
        return error
    raise AssertionError("nothing was raised")


@contextlib.contextmanager
def companion():
    """A thread that runs the user's code, and so might end a cycle of waits."""
    is_over = threading.Event()
    thread = threading.Thread(target=lambda: is_over.wait(300), name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join(30)
