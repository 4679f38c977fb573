"""Rank 0 validates through the DDP wrapper, whose BatchNorm buffers need every rank."""

import torch
import torch.distributed as dist

import pglife

with pglife.stage("train") as stage:
    model = stage.ddp(torch.nn.BatchNorm1d(4))
    model(torch.randn(8, 4)).sum().backward()
    if stage.rank == 0:
        with torch.no_grad():
            model.eval()(torch.randn(8, 4))
    dist.barrier()
