"""One script under every launcher."""

import json
import sys

import pytest

from tests.support.jobs import PROGRAMS, ROOT, Job, free_port, torchrun
from tests.support.launchers import MPIRUN, mpirun, srun
from tests.support.training import caught, check_two_stages, two_stages

pytestmark = pytest.mark.extended

SCRIPT = ROOT / "tests/support/two_stages.py"


def check_results(jobs, size):
    check_two_stages([json.loads(p.read_text()) for p in jobs.folder.glob("result*.json")], size)


def test_python(jobs):
    assert jobs.output_of([sys.executable, SCRIPT], cold=True) == ""
    check_results(jobs, 1)


def test_torchrun_standalone_inside_a_slurm_job(jobs):
    command = [*torchrun(2)[:4], "--standalone", "--local-addr=127.0.0.1", SCRIPT]
    jobs.output_of(command, **srun(0, 1), SLURM_NTASKS=8)
    check_results(jobs, 2)


def test_two_torchrun_agents(jobs):
    command = torchrun(1, "--nnodes=2")
    agents = Job(jobs.command([*command, f"--node-rank={node}", SCRIPT]) for node in range(2))
    assert agents.wait() == [0, 0], agents.output
    check_results(jobs, 2)


def test_torchrun_restarts_never_read_old_keys(jobs):
    jobs.output_of(torchrun(2, "--max-restarts=1", PROGRAMS / "restarted.py"), seconds=150)
    check_results(jobs, 2)


def test_torch_multiprocessing_spawn(jobs):
    assert jobs.output_of([sys.executable, PROGRAMS / "spawned_by_torch.py"]) == ""
    check_results(jobs, 2)


@pytest.mark.parametrize("name", MPIRUN)
def test_mpirun(jobs, name):
    # As inside an allocation, where each rank inherits its helper's SLURM variables.
    inherited = [f"{name}={value}" for name, value in srun(0, 1).items()]
    command = [*mpirun(name), "-np", "2", "env", *inherited, sys.executable, SCRIPT]
    assert jobs.output_of(command) == ""
    check_results(jobs, 2)


def test_srun_with_a_batch_scripts_own_exports(jobs):
    exports = {"MASTER_ADDR": f'"127.0.0.1:{free_port()}"\r', "WORLD_SIZE": " 2", "RANK": ""}
    job = Job(jobs.rank(two_stages, {**srun(rank, 2), **exports}) for rank in range(2))
    check_two_stages(job.results, 2)


def test_a_size_without_a_rank_is_an_error(jobs):
    error = jobs.rank(lambda: caught(two_stages), {"WORLD_SIZE": 4}).result
    assert str(error).startswith("WORLD_SIZE='4' is set, but nothing gives this process a rank")
