"""A plain DDP script for NCCL, which knows nothing of pglife. Each rank writes what it reached."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank = dist.get_rank()

torch.manual_seed(rank)
layers = nn.Linear(4, 8), nn.Dropout(0.5), nn.Tanh(), nn.Linear(8, 2)
model = DistributedDataParallel(nn.Sequential(*layers).to(device), device_ids=[device])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
losses = []
for _ in range(5):
    optimizer.zero_grad()
    loss = model(torch.randn(8, 4, device=device)).square().mean()
    loss.backward()
    optimizer.step()
    dist.all_reduce(total := loss.detach())
    losses.append(total.item())
dist.barrier()

result = {
    "losses": losses,
    "weights": [each.tolist() for each in model.parameters()],
    "is_protected": "pglife._protect.protected_world" in sys.modules,
}
Path(f"{sys.argv[1]}{rank}.json").write_text(json.dumps(result))
dist.destroy_process_group()
