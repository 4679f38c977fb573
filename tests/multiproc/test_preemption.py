"""Jobs that real launchers stop, kill and start again."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from tests.support import pipeline
from tests.support.jobs import PROGRAMS, ROOT, free_port, torchrun
from tests.support.launchers import beside_slurm
from tests.support.manual import snippets

pytestmark = pytest.mark.extended

HELD = 5


def digests(output):
    return [each for _, each in sorted(re.findall(r"result (\d) (\w+)", output))]


def steps(output):
    return [int(each) for each in re.findall(r"rank 0 pid \d+ \w+ step (\d+)\.", output)]


@pytest.fixture
def untouched(jobs):
    return jobs.run(lambda: pipeline.run("whole", int, None), tidy=False)


def test_torchrun_restarts_a_job_that_a_signal_to_one_rank_has_stopped(jobs, untouched):
    launcher = jobs.command(torchrun(2, "--max-restarts=1", pipeline.__file__, "run", HELD))
    launcher.await_text(f"teacher step {HELD}.")
    os.kill(int(re.search(r"pid (\d+) teacher", launcher.output)[1]), signal.SIGUSR1)
    assert launcher.wait() == 0, launcher.output
    assert digests(launcher.output) == untouched
    assert steps(launcher.output) == [*range(12)] * 2


def test_an_elastic_job_comes_back_with_fewer_nodes(jobs):
    port = free_port()

    def node(is_host):
        options = (
            f"is_host={is_host},last_call_timeout=2,keep_alive_interval=1,keep_alive_max_attempt=10"
        )
        flags = [
            *("--nnodes=1:2", "--nproc-per-node=1", "--max-restarts=3", "--local-addr=127.0.0.1"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf={options}"),
        ]
        command = [sys.executable, "-m", "torch.distributed.run", *flags, PROGRAMS / "elastic.py"]
        # With a shared store, torchrun times out if the second node misses the last call.
        return jobs.command(command, spares=3, TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1)

    staying, leaving = node(1), node(0)
    for each in (staying, leaving):
        each.await_text("step 2 on 2.")
    leaving.signal(signal.SIGTERM)
    assert leaving.wait() != 0
    assert staying.wait() == 0, staying.output
    found = re.findall(r"step (\d) on (\d)", staying.output)
    assert found == [(str(step), "2" if step < 3 else "1") for step in range(6)]
    assert "weight -6.0" in staying.output


@pytest.fixture
def slurm(jobs):
    """Runs a command beside a cluster of its own, and gives its output."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    script = beside_slurm()
    return lambda *command: jobs.output_of([*script, *command], 280, PATH=path)


def test_the_manuals_batch_script_under_a_real_slurm(jobs, slurm, untouched):
    (script,) = [each for each in snippets(ROOT / "docs/resuming.md", "sh") if "#SBATCH" in each]
    script = re.sub(r"#SBATCH --gpus.*\n", "", script).replace("per-node=4", "per-node=1")
    (jobs.folder / "job.sh").write_text(
        script.replace("train.py", f"{pipeline.__file__} run {HELD}")
    )
    output = slurm(sys.executable, PROGRAMS / "preempt_under_slurm.py")
    assert "got SIGUSR1, so the job stops" in output
    assert digests(output) == untouched
    assert steps(output) == [*range(12)] * 2
