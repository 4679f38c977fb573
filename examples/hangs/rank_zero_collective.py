"""A collective sits inside the branch that logs."""

import torch
import torch.distributed as dist

import pglife

with pglife.stage("train") as stage:
    loss = torch.rand(1)
    if stage.rank == 0:
        dist.all_reduce(loss)
        print(loss / stage.size)
