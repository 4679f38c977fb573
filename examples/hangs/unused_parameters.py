"""On rank 1, a layer takes no part in the loss."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk, self.head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

    def forward(self, inputs: torch.Tensor, with_head: bool) -> torch.Tensor:
        return self.head(self.trunk(inputs)) if with_head else self.trunk(inputs)


dist.init_process_group("gloo")
model = DistributedDataParallel(Model())
for _ in range(10):
    model(torch.randn(4), with_head=dist.get_rank() != 1).sum().backward()
dist.destroy_process_group()
