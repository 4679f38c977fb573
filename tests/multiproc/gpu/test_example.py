"""The manual's example, on NCCL."""

import re

import pytest
import torch
import torch.distributed as dist

from tests.support.accelerators import NCCL, on
from tests.support.jobs import ROOT, script

EXAMPLE = script(ROOT / "examples/distil.py")


def accuracies(job):
    assert job.wait(300) == [0, 0], job.output
    found = re.findall(r"(\w+): held-out accuracy ([\d.]+)%", job.output)
    return {name: float(percent) for name, percent in found}


@on(NCCL)
@pytest.mark.extended
def test_distil_reaches_the_accuracy_of_the_cpu(accelerator):
    def on_gpus():
        EXAMPLE()
        assert dist.get_backend() == "nccl"
        assert torch.cuda.max_memory_allocated() > 0

    found = accuracies(accelerator.start(on_gpus, tidy=False))
    expected = accuracies(accelerator.start(EXAMPLE, tidy=False, PGLIFE_BACKEND="gloo"))
    assert list(found) == ["teacher", "student"]
    # A GPU rounds differently, which can change a few of the 360 answers.
    assert found == pytest.approx(expected, abs=1.5)
    assert min(found.values()) > 95
