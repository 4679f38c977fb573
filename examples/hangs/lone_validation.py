"""Rank 0 validates through the DDP wrapper, whose BatchNorm buffers need every rank."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.BatchNorm1d(4))
model(torch.randn(8, 4)).sum().backward()
if dist.get_rank() == 0:
    with torch.no_grad():
        model.eval()(torch.randn(8, 4))
dist.barrier()
dist.destroy_process_group()
