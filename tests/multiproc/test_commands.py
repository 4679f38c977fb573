"""The manual's shell snippets run, with loopback for their hosts and two ranks for their sizes."""

import itertools
import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.support.jobs import PROGRAMS, ROOT, Job, free_port
from tests.support.launchers import beside_slurm, mpirun
from tests.support.manual import PAGES, snippets

RUN_BY_CI = ("scripts/example", "scripts/test", "pip install", "python benchmarks")
SMALLER = {
    r"--host \S+": "--host localhost:2",
    r"node1|trainer-0": "127.0.0.1",
    r"#SBATCH --gpus.*\n": "",
    r"ntasks-per-node=\d": "ntasks-per-node=1",
    r"(?<=--nnodes=2)(.*)per-node=\d+": r"\1per-node=1",
    r"(per-node=|-np )[3-9]": r"\g<1>2",
}
SECOND_HOST = {"--node-rank=0": "--node-rank=1", "RANK=0": "RANK=1"}


def commands():
    for page in PAGES:
        for block in snippets(page, "sh"):
            if "--requeue" in block:
                continue  # `test_preemption.py` runs it under a real SLURM
            if block.startswith("pglife drill"):
                continue  # `test_drill.py` runs the guide's example, and each option
            if block.startswith("#!"):
                yield block
            else:
                yield from (line.partition("#")[0].strip() for line in block.splitlines())


def run_warm(jobs, command, variables):
    """As a shell would, but from a process that has imported torch."""
    words = shlex.split(command)
    own = dict(word.split("=", 1) for word in itertools.takewhile(lambda w: "=" in w, words))
    program, *arguments = words[len(own) :]
    start = {"python": [], "torchrun": ["-m", "torch.distributed.run"]}[program]
    return jobs.command([sys.executable, *start, *arguments], spares=2, **{**variables, **own})


@pytest.mark.parametrize("command", [each for each in commands() if each.startswith(RUN_BY_CI)])
def test_ci_runs_the_commands_that_install_or_take_long(command):
    lines = (ROOT / ".ci/run").read_text().splitlines()
    assert any(command in line for line in lines if not line.startswith("#"))


@pytest.mark.extended
@pytest.mark.parametrize(
    "command",
    [*dict.fromkeys(each for each in commands() if not each.startswith(RUN_BY_CI))],
    ids=lambda command: command.splitlines()[-1],
)
def test_a_command_runs(jobs, command):
    (jobs.folder / "train.py").write_text(train := (PROGRAMS / "touch_a_file.py").read_text())
    (jobs.folder / "job.py").write_text(snippets(ROOT / "docs/quickstart.md")[0] + train)
    (jobs.folder / "examples").symlink_to(ROOT / "examples")
    port = free_port()
    for pattern, smaller in {**SMALLER, "29500": str(port)}.items():
        command = re.sub(pattern, smaller, command)
    if command.startswith("mpirun"):
        command = command.replace("mpirun", shlex.join(mpirun("mpirun.openmpi")))
    hosts = [command, *(command.replace(a, b) for a, b in SECOND_HOST.items() if a in command)]
    variables = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PGLIFE_BACKEND": "gloo",
        # torchrun reads its defaults from these.
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_LOCAL_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": port,
    }
    if "srun" in command:
        script = command if command.startswith("#!") else f"#!/bin/bash\n#SBATCH -N2\n{command}"
        (jobs.folder / "job.sh").write_text(script)
        submit = "sbatch job.sh && while squeue -h | grep -q .; do sleep 0.3; done; cat slurm-*"
        job = Job([jobs.command([*beside_slurm(), "bash", "-ec", submit], **variables)])
    elif command.startswith(("mpirun", "pglife run")):
        job = Job([jobs.command(["bash", "-ec", command], **variables, MASTER_PORT=port)])
    else:
        job = Job(run_warm(jobs, each, variables) for each in hosts)
    assert not any(job.wait(200)), job.output
    if "PGLIFE_TRACE" in command:
        events = json.loads((jobs.folder / "trace.json").read_text())["traceEvents"]
        assert {"teacher", "student", "evaluate"} <= {each["name"] for each in events}
    else:
        size = 1 if command.startswith(("python", "pglife run train.py")) else 2
        ranks = sorted(path.name for path in jobs.folder.glob("rank *"))
        assert ranks == [f"rank {rank} of {size}" for rank in range(size)]
