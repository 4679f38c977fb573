"""One script under every launcher."""

import json
import sys

import pytest
import torch.distributed as dist

import pglife
from tests.support.hosts import own_tmp, require_namespaces
from tests.support.jobs import PROGRAMS, ROOT, Job, by_hand, free_port, torchrun
from tests.support.launchers import MPIRUN, flux, mpirun, srun
from tests.support.training import caught, check_two_stages, total, two_stages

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


def test_flux_with_a_private_tmp_for_each_rank(jobs):
    require_namespaces()

    def program():
        with own_tmp(), pglife.world():
            return pglife.stage("a")(total)()

    assert Job(jobs.rank(program, flux(rank, 2)) for rank in range(2)).results == [2, 2]


def test_mpiruns_ranks_that_inherit_a_size_of_one_do_not_train_alone(jobs):
    # To place a rank needs no torch, whose import would take most of this test's time.
    code = (
        "import os; from pglife._rendezvous.placement import Ancestry; "
        "from pglife._rendezvous.locating import place; "
        "place(os.environ, Ancestry())"
    )
    command = [*mpirun("mpirun.openmpi"), "-np", "2", sys.executable, "-c", code]
    process = jobs.command(command, RANK=0, WORLD_SIZE=1)
    assert process.wait() != 0
    assert "RANK='0', WORLD_SIZE='1' say rank 0 of 1, but Open MPI made" in process.output


def test_a_protected_script_that_inherits_a_size_of_one_runs_as_in_plain_torch(jobs):
    def program():
        pglife.protect()
        dist.init_process_group("gloo")
        return total()

    process = jobs.rank(program, {**flux(1, 2), **by_hand(0, 1, free_port())}, tidy=False)
    assert process.result == 1
    assert "Flux made this process rank 1 of 2" in process.output


def test_a_rank_that_is_claimed_twice_names_the_variables_that_contradict(jobs):
    inherited = by_hand(1, 3, port := free_port())
    job = Job(jobs.rank(lambda: caught(two_stages), {**srun(n, 3), **inherited}) for n in (0, 2))
    job.append(jobs.rank(lambda: caught(two_stages), by_hand(0, 3, port)))
    for error in job.results:
        assert "RANK='1', WORLD_SIZE='3' say rank 1 of 3, but srun made" in str(error)


def test_workers_of_mp_spawn_that_find_no_rank_are_refused(jobs):
    process = jobs.command([sys.executable, PROGRAMS / "spawned_without_ranks.py"], spares=0)
    assert process.wait() == 1
    assert "pglife.world(rank=index, world_size=nprocs)" in process.output
    assert "pglife.spawn(fn, nprocs)" in process.output
    assert "trained alone" not in process.output


def test_a_size_without_a_rank_is_an_error(jobs):
    error = jobs.rank(lambda: caught(two_stages), {"WORLD_SIZE": 4}).result
    assert str(error).startswith("WORLD_SIZE='4' is set, but nothing gives this process a rank")
