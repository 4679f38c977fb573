"""Jobs on an accelerator: on NCCL, with a real GPU or the emulator, and on a made-up backend.

The ``accelerator`` fixture is in accelerator_fixtures.py.
"""

import functools
import gc
import pickle
import sys
import time

import pytest
import torch
import torch.distributed as dist

import pglife
from pglife._torch.adapters import nccl
from pglife._torch.following.hooks import has_hooks
from tests.emulator import controls, environment
from tests.support.jobs import Job, by_hand, free_port
from tests.support.training import caught, total

NCCL = pytest.param("nccl", marks=pytest.mark.gpu)
ANY = "anymodel"  # tests/model, which stands for any other accelerator's backend
COUNTED = ANY if has_hooks() else None  # Without the hooks, nothing counts its collectives.

# Whether "nccl" means NCCL2 on this torch, and not the old ProcessGroupNCCL.
IS_NCCL2 = dist.is_nccl_available() and nccl.kind_of("nccl") is nccl.Nccl2


def on(*backends):
    return pytest.mark.parametrize("backend", [each for each in backends if each])


everywhere = on(ANY, NCCL)

# For a test that needs tests.emulator.controls. It uses the emulator even where there is a GPU.
emulator_only = pytest.mark.emulator_only

# For a test of what the emulator cannot compute.
real_gpu_only = pytest.mark.real_gpu_only

# Runs a test with each of the emulator's guesses one way, and then with each the other way. A real
# GPU, where there is one, takes the place of the usual way.
both_ways = pytest.mark.parametrize("way", ["usual", pytest.param("other", marks=emulator_only)])


@functools.cache
def real_gpus():
    """Return how many real GPUs torch can use here."""
    if controls.is_loaded() or not dist.is_nccl_available():
        return 0
    return torch.cuda.device_count()


class Accelerator:
    """Starts the jobs of one test. ``way`` is the emulator's, and is None off the emulator."""

    def __init__(self, jobs, backend, way=None):
        self.jobs = jobs
        self.backend = backend
        self.way = way
        self.is_model = backend == ANY
        self.is_emulated = way is not None
        self.is_real = not (self.is_model or self.is_emulated)
        self.visible = "TOY_VISIBLE" if self.is_model else "CUDA_VISIBLE_DEVICES"
        # The first use of a real device, and each real communicator, takes seconds.
        self.timeout = 20 if self.is_real else 3
        if self.is_model:
            self.devices = 8
        elif self.is_emulated:
            self.devices = environment.GPUS
        else:
            self.devices = real_gpus()

    @property
    def emulator_folder(self):
        """The folder for the emulator's files and torch's dumps, which goes when the test ends."""
        return self.jobs.folder / "emulator"

    def take_complaints(self):
        """Return the emulator's complaints so far. Any that nobody takes fail the test."""
        return environment.take_complaints(self.emulator_folder)

    def __getstate__(self):
        """A rank's program may refer to this, but starts no jobs."""
        return {**vars(self), "jobs": None}

    def need(self, devices):
        if self.devices < devices:
            pytest.skip(f"needs {devices} GPU(s), and this host has {self.devices}")

    def start(self, program, size=2, *, tidy=True, each=lambda rank: {}, **variables):
        port, common = free_port(), {"PGLIFE_BACKEND": self.backend, "TMPDIR": self.jobs.folder}

        def variables_of(rank):
            sharing = {}
            if size > self.devices:  # NCCL takes them for hosts of their own, with a GPU each
                sharing = {"NCCL_HOSTID": f"host{rank}", "NCCL_SOCKET_IFNAME": "lo"}
                sharing |= {"NCCL_IB_DISABLE": 1, self.visible: rank % self.devices}
            own = {**by_hand(rank, size, port), "LOCAL_RANK": rank, **each(rank)}
            return {**common, **sharing, **own, **variables}

        return Job(self.jobs.rank(program, variables_of(rank), tidy=tidy) for rank in range(size))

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
    """The model's knobs, in a rank that has it. The emulator's are in tests.emulator.controls."""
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
