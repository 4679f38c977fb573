"""What only a real GPU can show: its libraries, its compiler, its memory and its driver."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import pglife
from pglife import PeerFailedError, UsageError
from tests.support import leaks
from tests.support.accelerators import NCCL, in_stage, on, outcome, real_gpu_only
from tests.support.jobs import ROOT
from tests.support.training import ones, total, weights

pytestmark = [on(NCCL), real_gpu_only]


def in_plain_torch(body):
    def program():
        torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
        dist.init_process_group("nccl")
        result = body()
        dist.destroy_process_group()
        return result

    return program


def train(module, inputs):
    """Take three steps in bfloat16, on inputs that differ by rank."""
    net = DistributedDataParallel(module.cuda())
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = net(inputs.cuda() + dist.get_rank()).square().mean()
        loss.backward()
        optimizer.step()
    return weights(net)


def test_no_more_sockets_stay_open_than_after_plain_torch(accelerator):
    def left_by(work):
        def program():
            before = leaks.sockets()
            work()
            pglife.shutdown()
            return len(leaks.sockets() - before)

        return accelerator.run(program, tidy=False, NCCL_RAS_ENABLE=1)

    def stages():
        for _ in range(5):
            in_stage(lambda _: total())()

    assert max(left_by(stages)) <= max(left_by(in_plain_torch(total)))


def test_cudnn_and_attention_reach_the_weights_of_plain_torch(accelerator):
    def body(*_):
        torch.manual_seed(0)
        torch.use_deterministic_algorithms(True)
        convolution = nn.Conv2d(3, 8, 3), nn.SyncBatchNorm(8), nn.Flatten(2)
        attention = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)
        return train(nn.Sequential(*convolution, attention), torch.randn(4, 3, 10, 10))

    def program():
        return [in_stage(body)() for _ in range(2)]

    repeatable = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    expected = accelerator.run(in_plain_torch(body), tidy=False, **repeatable)
    assert accelerator.run(program, **repeatable) == [[each] * 2 for each in expected]


def test_a_compiled_model_trains_again_after_a_failure(accelerator):
    def body(stage, fails=False):
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))
        module.compile()
        reached = train(module, torch.randn(4, 8))
        if fails:
            if stage.rank == 0:
                raise ValueError
            train(module, torch.randn(4, 8))
        return reached

    def program():
        with pglife.world():
            first = in_stage(body)()
            error = outcome(in_stage(lambda stage: body(stage, fails=True)))
            assert type(error) is (PeerFailedError if dist.get_rank() else ValueError)
            assert in_stage(body)() == first

    def in_a_new_interpreter():
        """The zygote hides Triton."""
        command = sys.executable, "-c", "import pickle, sys; pickle.load(sys.stdin.buffer)()"
        return subprocess.run(command, input=cloudpickle.dumps(program), timeout=150).returncode

    job = accelerator.start(
        in_a_new_interpreter, PYTHONPATH=os.pathsep.join([str(ROOT), *sys.path])
    )
    job.wait(160)
    assert job.results == [0, 0], job.output


def test_a_rank_that_runs_out_of_memory_is_named_and_the_next_stage_works(accelerator):
    def body(stage):
        total()
        if stage.rank == 1:
            torch.cuda.set_per_process_memory_fraction(0.01)
            kept = [torch.ones(2**24, device=stage.device) for _ in range(1000)]
            raise AssertionError(f"{len(kept)} tensors found room")
        total()

    errors = accelerator.failures(body)
    assert [type(each) for each in errors] == [PeerFailedError, torch.OutOfMemoryError]
    assert "rank 1" in str(errors[0])


def test_a_device_side_assert_ends_every_rank_and_is_named(accelerator):
    def body(stage):
        total()
        index = torch.tensor([100 * stage.rank], device=stage.device)
        dist.all_reduce(value := ones(4)[index])
        Path(f"read{stage.rank}").write_text(str(value.item()))

    job = accelerator.start(in_stage(body), tidy=False)
    assert all(job.wait()), job.output
    # torch's watchdog may abort rank 1 before it can tell the cause.
    assert re.search(r"pglife\.Peer\w+Error: .*rank 1", job[0].output), job.output
    assert "device-side assert" in job[1].output, job.output
    assert not list(accelerator.jobs.folder.glob("read*"))


def test_a_rank_that_loads_a_kernel_behind_stuck_work_raises_and_reads_no_garbage(accelerator):
    """CUDA loads a kernel at its first use, and that may wait for the whole device."""

    def body(stage, student):
        total()
        if stage.rank == 0:
            leaks.until(Path("queued").exists, "rank 1")
            raise ValueError
        dist.all_reduce(value := ones(8))
        Path("queued").touch()
        student.add_(value.cumsum(0).sort().values.lgamma())
        Path("read").write_text(str(student.tolist()))

    def program():
        with pglife.world() as root:
            student = torch.zeros(8, device=root.device)
            error = outcome(in_stage(lambda stage: body(stage, student)))
            with contextlib.suppress(UsageError):  # It is whole, or else it refuses use.
                assert student.tolist() == [0] * 8
            return type(error)

    assert accelerator.run(program) == [ValueError, PeerFailedError]
    assert not (accelerator.jobs.folder / "read").exists()
