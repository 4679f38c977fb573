"""Jobs on an accelerator: on a model of NCCL, or on NCCL itself where there is a GPU."""

import functools
import gc
import pickle
import sys
import time

import pytest
import torch
import torch.distributed as dist

import pglife
from pglife._torch.traffic import has_hooks
from tests.support.jobs import Job, by_hand, free_port
from tests.support.training import caught, total

MODELS = "oldmodel", "newmodel", "anymodel"

OLD, ANY, NCCL = "oldmodel", "anymodel", pytest.param("nccl", marks=pytest.mark.gpu)
# NCCL2 came with the hooks, and without them nothing counts another backend's collectives.
NEW, COUNTED = ("newmodel", ANY) if has_hooks() else (None, None)


def on(*backends):
    return pytest.mark.parametrize("backend", [each for each in backends if each])


everywhere = on(OLD, NEW, ANY, NCCL)


class Accelerator:
    def __init__(self, jobs, backend):
        self.jobs, self.backend, self.is_model = jobs, backend, backend in MODELS
        self.devices = 8 if self.is_model else torch.cuda.device_count()
        self.visible = "TOY_VISIBLE" if self.is_model else "CUDA_VISIBLE_DEVICES"
        # The first use of a real device, and each real communicator, takes seconds.
        self.timeout = 2 if self.is_model else 20
        self.need(1)

    def __getstate__(self):
        """A rank's program may refer to this, but starts no jobs."""
        return {**vars(self), "jobs": None}

    def need(self, devices):
        if self.devices < devices:
            pytest.skip(f"needs {devices} GPU(s), and this host has {self.devices}")

    def start(self, program, size=2, *, tidy=True, each=lambda rank: {}, **variables):
        port, common = free_port(), {"PGLIFE_BACKEND": self.backend, "TMPDIR": self.jobs.folder}

        def environment(rank):
            sharing = {}
            if size > self.devices:  # NCCL takes them for hosts of their own, with a GPU each
                sharing = {"NCCL_HOSTID": f"host{rank}", "NCCL_SOCKET_IFNAME": "lo"}
                sharing |= {"NCCL_IB_DISABLE": 1, self.visible: rank % self.devices}
            own = {**by_hand(rank, size, port), "LOCAL_RANK": rank, **each(rank)}
            return {**common, **sharing, **own, **variables}

        return Job(self.jobs.rank(program, environment(rank), tidy=tidy) for rank in range(size))

    def run(self, program, size=2, **options):
        return self.start(program, size, **options).results

    def failures(self, body, size=2, *, stage=(), **options):
        """What each rank raises from a stage with this body. The next stage must work."""

        def program():
            error = outcome(in_stage(body, **dict(stage)))
            with pglife.stage("next"):
                assert total() == size
            return error

        return self.run(program, size, **options)


def outcome(program):
    """Its exception, without the traceback that would keep its groups open."""
    error = pickle.loads(pickle.dumps(caught(program)))
    gc.collect()
    return error


def in_stage(body, grace=30, **options):
    @functools.wraps(body)
    def program():
        with pglife.stage("train", **options) as stage:
            return body(stage)

    return program if grace == 30 else pglife.world(grace=grace)(program)


def toy():
    """The model's knobs, in a rank that has it."""
    return sys.modules["toy_native"]


def compute(seconds):
    """Keep the current stream busy."""
    if "toy_native" in sys.modules:
        toy().compute(seconds)
    else:
        torch.cuda._sleep(int(seconds * 1.5e9))


def backend_of(group):
    return group._get_backend(torch.accelerator.current_accelerator())


def exchange(stage, tensor):
    """With the other of two ranks, in one batch."""
    peer, received = 1 - stage.rank, torch.empty_like(tensor)
    batch = [dist.P2POp(dist.isend, tensor, peer), dist.P2POp(dist.irecv, received, peer)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    return received


def await_failure(stage, seconds=80):
    """Own work, until the stage fails."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        stage.check()
        time.sleep(0.02)
    raise AssertionError("the stage did not fail")
