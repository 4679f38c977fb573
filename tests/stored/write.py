"""Writes what users may keep, into the current folder. Run it on two ranks, under a release.

Each folder beside this file holds its output for that release, and is never written again. Use the
oldest torch, since a DDP wrapper's state can name classes that an earlier torch lacks.
"""

import pickle
from pathlib import Path

import torch
import torch.distributed as dist

import pglife


def weigh(module):
    torch.nn.init.constant_(module.weight, 2)
    torch.nn.init.constant_(module.bias, 1)
    return module


def failure_of(body, **options):
    try:
        with pglife.stage("train", **options) as stage:
            body(stage)
    except Exception as error:
        return error
    raise AssertionError("the stage did not fail")


def run_out_of_memory(stage):
    if stage.rank == 1:
        raise MemoryError("batch 7")


with pglife.stage("teacher") as stage:
    wrappers = {
        "stage.ddp": stage.ddp(weigh(torch.nn.Linear(3, 1))),
        "plain": torch.nn.parallel.DistributedDataParallel(weigh(torch.nn.Linear(3, 1))),
    }
errors = {
    "raised": failure_of(run_out_of_memory),
    "deadlock": failure_of(lambda stage: stage.rank and dist.barrier()),
    "mismatch": failure_of(lambda stage: stage.barrier(str(stage.rank))),
    "timeout": failure_of(lambda stage: dist.recv(torch.ones(1), 1 - stage.rank), deadline=0.1),
    "usage": failure_of(lambda stage: stage.barrier(timeout=-1)),
    "lost": pglife.PeerLostError("gone", stage="train", ranks=[1]),
    "rendezvous": pglife.RendezvousError("late", address="node1:29500", ranks=[1]),
}
if stage.rank == 0:
    torch.save(wrappers, "wrappers.pt")
Path(f"errors{stage.rank}.pickle").write_bytes(pickle.dumps(errors))
