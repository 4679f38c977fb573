"""One task under SLURM. It notes its place, and then does what its argument says."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import pglife
from tests.support.leaks import until

name, _, then = sys.argv[1].partition(":")
name += os.environ.get("SLURM_ARRAY_TASK_ID", "")


def note(**facts):
    with open(f"{name}.jsonl", "a") as file:
        print(json.dumps(facts), file=file)


with pglife.stage("a") as stage:
    dist.all_reduce(total := torch.ones(1))
    node = os.environ["SLURMD_NODENAME"]
    note(rank=stage.rank, total=total.item(), node=node, local=int(os.environ["LOCAL_RANK"]))
    if then.endswith(".jsonl"):  # so that the two jobs are surely open at once
        until(lambda: len(list(Path().glob(then))) == 2, "the other job", 90)

try:
    with pglife.stage("b", resume=f"run-{name}" if then == "loop" else None) as stage:
        if then == "die" and stage.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        for step in stage.lockstep(range(10**5), keep={"state": {}}) if then == "loop" else ():
            if step == 3:
                Path(f"{name} loops").touch()
        dist.barrier()
except pglife.PeerLostError as error:
    note(lost=error.ranks)
except pglife.Stopped as stopped:
    note(stopped=stopped.signal, step=step)
    raise
