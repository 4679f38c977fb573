"""``pglife run`` before a script that uses NCCL."""

import json
import os
import sys

import pytest
import torch
import torch.distributed as dist

import pglife
from pglife._torch.following import hooks, lanes
from tests.support.accelerators import NCCL, on
from tests.support.jobs import PROGRAMS, ROOT, Job, by_hand, free_port, script

SCRIPT = PROGRAMS / "unedited_on_gpus.py"


@on(NCCL)
@pytest.mark.extended
def test_a_healthy_script_gives_what_it_gives_in_plain_torch(accelerator):
    jobs = accelerator.jobs
    size = min(2, accelerator.devices)

    def results(name):
        paths = (jobs.folder / f"{name}{rank}.json" for rank in range(size))
        return [json.loads(path.read_text()) for path in paths]

    port = free_port()
    command = [sys.executable, "-m", "pglife", "run", SCRIPT, "protected"]
    protected = Job(
        jobs.command(command, cold=True, **by_hand(rank, size, port), LOCAL_RANK=rank)
        for rank in range(size)
    )
    assert protected.wait() == [0] * size, protected.output
    assert "pglife" not in protected.output.replace(str(ROOT), "").replace(sys.prefix, "")
    accelerator.run(script(SCRIPT, "plain"), size, tidy=False)

    for found, expected in zip(results("protected"), results("plain"), strict=True):
        assert found["is_protected"]
        assert found["losses"] == expected["losses"]
        assert found["weights"] == expected["weights"]


@on(NCCL)
def test_without_hooks_the_device_of_a_script_with_only_ddp_is_found(accelerator):
    """An abort would otherwise shield none of its tensors."""

    def program():
        hooks.has_hooks = lambda: False
        pglife.protect()
        torch.cuda.set_device(index := int(os.environ["RANK"]) % torch.cuda.device_count())
        dist.init_process_group("nccl")
        (lane,) = lanes.followed[id(dist.group.WORLD)].lanes.values()
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).cuda())
        is_found = not lane.is_hooked and lane.device == torch.device("cuda", index)
        dist.destroy_process_group()
        return is_found

    assert accelerator.run(program, tidy=False) == [True, True]
