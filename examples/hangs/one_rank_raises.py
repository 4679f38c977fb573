"""Rank 1 meets a bad batch, and its cleanup waits for the others, which are in backward."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(4, 1))
try:
    for step in range(10):
        if dist.get_rank() == 1 and step == 3:
            raise ValueError("corrupt sample")
        model(torch.randn(4)).sum().backward()
finally:
    dist.barrier()
    dist.destroy_process_group()
