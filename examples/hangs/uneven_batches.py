"""Rank 0 has fewer batches than the others."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(4, 1))
for batch in torch.randn(10 if dist.get_rank() == 0 else 20, 4):
    model(batch).sum().backward()
dist.barrier()
dist.destroy_process_group()
