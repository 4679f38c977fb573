"""A short slice of the soak in ``tests/chaos.py``."""

import pytest

from tests import chaos
from tests.support.accelerators import NCCL, on


@pytest.mark.extended
@pytest.mark.real_timings
@pytest.mark.parametrize("seed", range(10))
def test_a_random_job_ends_as_planned(jobs, seed):
    assert chaos.run_job(jobs, seed).total() > 0


@on(NCCL)
@pytest.mark.extended
@pytest.mark.real_timings
@pytest.mark.parametrize("seed", [5, 11])
def test_a_random_job_on_gpus_ends_as_planned(accelerator, seed):
    assert chaos.run_job(accelerator.jobs, seed, accelerator.start).total() > 0
