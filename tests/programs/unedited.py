"""A plain script for each way to launch. It imports pglife only to ask whether it is protected."""

import json
import os
import sys
from multiprocessing.connection import wait
from pathlib import Path

import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed import init_process_group

from tests.support import workloads

NAMES = {
    "env": ("RANK", "WORLD_SIZE"),
    "mpirun.openmpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    "mpirun.mpich": ("PMI_RANK", "PMI_SIZE"),
    "srun": ("SLURM_PROCID", "SLURM_NTASKS"),
}


def note(numbers):
    world = sys.modules["pglife"].current()
    Path(f"result{dist.get_rank()}.json").write_text(json.dumps([world.name, numbers]))


def main(rank, size=2):
    for _ in range(2):
        init_process_group("gloo", rank=rank, world_size=size)
        note(workloads.join())
        dist.destroy_process_group()


def fails(rank):
    init_process_group("gloo", rank=rank, world_size=2)
    if rank == 1:
        raise KeyError("bad batch")
    workloads.join()


if __name__ == "__main__":
    way = sys.argv[1]
    if way in NAMES:
        main(*(int(os.environ[name]) for name in NAMES[way]))
    elif way == "spawn":
        mp.spawn(main, nprocs=2)
    elif way == "fails":
        mp.start_processes(fails, nprocs=2, start_method="fork")
    elif way == "fails, seen late":
        context = mp.start_processes(fails, nprocs=2, start_method="fork", join=False)
        for each, seconds in zip(reversed(context.processes), (60, 1), strict=True):
            wait([each.sentinel], seconds)
        context.join(60)
    else:
        note(workloads.lightning(2) if way == "lightning" else workloads.trainer())
