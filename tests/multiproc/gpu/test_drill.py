"""`pglife drill` on CUDA tensors."""

import pytest

from tests.support.accelerators import NCCL, on
from tests.support.drills import agreement, difference, drill, training


@on(NCCL)
@pytest.mark.extended
def test_a_right_script_passes_and_a_forgotten_generator_of_the_gpu_is_found(accelerator):
    command = training("--device=cuda", "--extras")
    ranks = f"--ranks={min(2, accelerator.devices)}"
    assert agreement(drill(accelerator.jobs, *command, ranks, "--wrap=ddp")) == ("agree", 7, 2)
    report = drill(accelerator.jobs, *command, "--omit", "random state")
    assert difference(report) == ("differ", 7, "body.0.weight", ["random state"])
    assert "the random state (the GPU)" in report["message"]
