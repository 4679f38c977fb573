"""A collective sits inside the branch that logs."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
loss = torch.rand(1)
if dist.get_rank() == 0:
    dist.all_reduce(loss)
    print(loss / dist.get_world_size())
dist.barrier()
dist.destroy_process_group()
