"""mpirun on loopback, and what srun, Flux and Cray PALS would give a task."""

import os
import shutil
import struct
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


def flux(rank, size, nodes=1):
    return {
        "FLUX_JOB_ID": f"\u0192{os.getpid()}",
        "FLUX_JOB_SIZE": size,
        "FLUX_JOB_NNODES": nodes,
        "FLUX_TASK_RANK": rank,
        "FLUX_TASK_LOCAL_ID": rank % (size // nodes),
        "PMI_RANK": rank,
        "PMI_SIZE": size,
    }


def pals(rank, local_size):
    return {
        "PALS_APID": f"apid-{os.getpid()}",
        "PALS_RANKID": rank,
        "PALS_LOCAL_RANKID": rank % local_size,
        "PALS_LOCAL_SIZE": local_size,
        "PMIX_RANK": rank,
    }


def apinfo(hosts, local_size):
    """Return the content of PALS's file, in version 5 for a 64-bit host."""
    ranks = [(local, 0, node) for node in range(len(hosts)) for local in range(local_size)]
    rank_table = b"".join(struct.pack("=iii", *each) for each in ranks)
    node_table = b"".join(struct.pack("=i64s", n, host.encode()) for n, host in enumerate(hosts))
    nodes_at = 160 + len(rank_table)
    tables = [(40, 160, 0), (12, 160, 0), (12, 160, len(ranks)), (68, nodes_at, len(hosts))]
    header = struct.pack("=i4xQ", 5, nodes_at + len(node_table))
    header += b"".join(struct.pack("=QQi4x", *each) for each in tables)
    return header.ljust(160, b"\0") + rank_table + node_table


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
