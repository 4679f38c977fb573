"""Rank 0 has fewer batches than the others."""

import torch
import torch.distributed as dist

import pglife

with pglife.stage("train") as stage:
    model = stage.ddp(torch.nn.Linear(4, 1))
    for batch in torch.randn(10 if stage.rank == 0 else 20, 4):
        model(batch).sum().backward()
    dist.barrier()
