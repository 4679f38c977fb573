"""Nothing here is wrong. But a later init reads the addresses of the group before it."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

trained = []
for name in ("model_a", "model_b", "model_c"):
    dist.init_process_group("gloo")
    trained.append(model := DistributedDataParallel(torch.nn.Linear(4, 1)))
    model(torch.randn(4)).sum().backward()
    if is_first := dist.get_rank() == 0:
        print(f"trained {name}")
    dist.destroy_process_group()
    time.sleep(0.2 if is_first else 0)  # as if it saved the model
