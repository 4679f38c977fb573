"""mpirun on loopback, and what srun would give a task."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

MPIRUN = {
    "mpirun.openmpi": [
        *("--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
        *("--mca", "oob_tcp_if_include", "lo", "--mca", "plm", "isolated"),
    ],
    "mpirun.mpich": ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"],
}


def mpirun(name):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    return [name, *MPIRUN[name]]


def beside_slurm():
    """What runs a command beside a cluster of its own."""
    if not all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "munged", "ip"])):
        pytest.skip("SLURM is not installed")
    if subprocess.run(["unshare", "--net", "true"], capture_output=True, timeout=30).returncode:
        pytest.skip("cannot make namespaces")
    return ["bash", Path(__file__).with_name("slurm.sh")]


def srun(rank, size, step=0):
    return {
        "SLURM_JOB_ID": os.getpid(),
        "SLURM_STEP_ID": step,
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": rank,
        "SLURM_STEP_NUM_TASKS": size,
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_STEP_TASKS_PER_NODE": size,
    }
