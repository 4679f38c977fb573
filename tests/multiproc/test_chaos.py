"""A short slice of the soak in ``tests/chaos.py``."""

import pytest

from tests import chaos


@pytest.mark.extended
@pytest.mark.real_timings
@pytest.mark.parametrize("seed", range(12))
def test_a_random_job_ends_as_planned(jobs, seed):
    assert chaos.run_job(jobs, seed).total() > 0
