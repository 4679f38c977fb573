"""``pglife run``, before real launchers and with new interpreters."""

import importlib.util
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import workloads
from tests.support.jobs import PROGRAMS, ROOT, free_port, torchrun
from tests.support.launchers import MPIRUN, beside_slurm, mpirun

RUN = [Path(sys.executable).with_name("pglife"), "run"]
SCRIPT = PROGRAMS / "unedited.py"


def run(jobs, *command, **variables):
    return jobs.command([*RUN, *command], GLOO_SOCKET_IFNAME="lo", **variables)


def require(package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")


def address():
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}


def check(jobs, process, workload=workloads.join, name="world 2"):
    assert process.wait(250) == 0, process.output
    # Lightning starts rank 1 only once rank 0 is at its init, and imports can take that long.
    output = re.sub("pglife: rank 0 has waited .* did not come yet.*", "", process.output)
    assert "pglife" not in output.replace(str(ROOT), "").replace(sys.prefix, "")
    found = [json.loads(path.read_text()) for path in sorted(jobs.folder.glob("result?.json"))]
    alone = jobs.start(workloads.in_a_plain_job(workload), tidy=False)
    alone.wait(250)
    assert found == [[name, numbers] for numbers in alone.results]


@pytest.mark.extended
def test_torchrun(jobs):
    check(jobs, run(jobs, *torchrun(2, SCRIPT, "env")))


@pytest.mark.extended
def test_mp_spawn_from_a_bare_script(jobs):
    check(jobs, run(jobs, SCRIPT, "spawn", **address()))


@pytest.mark.extended
@pytest.mark.parametrize("name", MPIRUN)
def test_mpirun(jobs, name):
    check(jobs, jobs.command([*mpirun(name), "-np", 2, *RUN, SCRIPT, name], **address()))


@pytest.mark.extended
def test_srun(jobs):
    command = [*beside_slurm(), "srun", "-N2", "-n2", *RUN, SCRIPT, "srun"]
    check(jobs, jobs.command(command, MASTER_ADDR="a", MASTER_PORT=29500))


@pytest.mark.extended
@pytest.mark.libraries
def test_accelerate_launch_with_the_trainer(jobs):
    require("transformers")
    options = ["--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"]
    launch = [Path(sys.executable).with_name("accelerate"), "launch", *options]
    check(jobs, run(jobs, *launch, SCRIPT, "trainer"), workloads.trainer, "world")


@pytest.mark.extended
@pytest.mark.libraries
def test_lightnings_own_launcher(jobs):
    require("lightning")
    process = run(jobs, sys.executable, SCRIPT, "lightning", **address())
    check(jobs, process, workloads.lightning, "world")


@pytest.mark.extended
@pytest.mark.parametrize("way", ["fails", "fails, seen late"])
def test_the_report_under_mp_spawn(jobs, way):
    process = run(jobs, SCRIPT, way, **address())
    assert process.wait() == 1
    assert process.output.count("PeerFailedError: stage 'world' failed: rank 1") == 1
    assert "Process 1 terminated with the following error" in process.output


def test_torchrun_names_the_culprit_and_may_be_given_another_port(jobs):
    process = jobs.command(torchrun(2, PROGRAMS / "own_port.py", free_port()), spares=2)
    assert process.wait() == 1
    assert process.output.count("=== pglife ===") == 1
    assert "KeyError: 'bad batch'" in process.output.partition("Root Cause")[2]


def test_a_script_that_imports_pglife_before_torch(jobs):
    process = run(jobs, sys.executable, PROGRAMS / "pglife_first.py")
    assert (process.wait(), process.output) == (0, "world 1")


def test_the_process_streams_signals_and_exit_code_are_the_commands(jobs):
    line = "echo $$ $1; grep SigIgn /proc/$$/status >&2; cat; exit 7"
    command = ["sh", "-c", line, "sh", "--json"]
    options = {"input": "typed", "capture_output": True, "text": True, "timeout": 60}
    alone = subprocess.run(command, **options)
    with subprocess.Popen([*RUN, *command], stdin=-1, stdout=-1, stderr=-1, text=True) as ours:
        assert ours.communicate("typed", 60) == (f"{ours.pid} --json\ntyped", alone.stderr)
    assert ours.returncode == 7
    module = [sys.executable, "-m", "pglife", "run", "--", "sh", "-c", "kill -TERM $$"]
    assert jobs.command(module, cold=True).wait() == -signal.SIGTERM


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ([], 2, "run needs a command"),
        (["trochrun"], 127, "'trochrun' was not found. Check its spelling"),
        (["missing.py"], 127, "'missing.py' was not found"),
        (["python train.py"], 127, "Leave out the quotes"),
        (["A=1", "python"], 127, "Put variables before"),
        (["-m", "train"], 127, "Begin with a program"),
        ([""], 127, "'' was not found"),
        (["./"], 126, "cannot run './': Permission denied"),
    ],
)
def test_a_command_that_cannot_start(jobs, command, code, message):
    process = run(jobs, *command)
    assert (process.wait(), message in process.output, "\n" in process.output) == (
        code,
        True,
        False,
    )


def test_an_existing_sitecustomize_still_runs_and_nothing_else_is_loaded(jobs):
    (jobs.folder / "sitecustomize.py").write_text("MINE = True\n")
    code = "import sys, sitecustomize; print(sitecustomize.MINE, sorted(sys.modules), sys.path)"
    alone = jobs.output_of([sys.executable, "-c", code], cold=True, PYTHONPATH=jobs.folder)
    twice = run(jobs, *RUN, sys.executable, "-c", code, PYTHONPATH=jobs.folder)
    assert (twice.wait(), twice.output, alone[:4]) == (0, alone, "True")


def test_an_interpreter_without_pglife_is_left_alone(jobs):
    """It has a stand-in for torch, since the real one lies beside pglife."""
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", jobs.folder / "bare"], check=True
    )
    (package := jobs.folder / "torch").mkdir()
    (package / "__init__.py").write_text("from torch import distributed\n")
    (package / "distributed.py").write_text("def is_available(): return True\n")
    code = "import sys, torch; print('pglife' in sys.modules)"
    process = run(jobs, jobs.folder / "bare/bin/python", "-c", code, PYTHONPATH="")
    assert (process.wait(), process.output) == (0, "False")
