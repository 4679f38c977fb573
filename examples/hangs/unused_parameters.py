"""On rank 1, a layer takes no part in the loss."""

import torch

import pglife


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk, self.head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

    def forward(self, inputs: torch.Tensor, with_head: bool) -> torch.Tensor:
        return self.head(self.trunk(inputs)) if with_head else self.trunk(inputs)


with pglife.stage("train") as stage:
    model = stage.ddp(Model())
    for _ in range(10):
        model(torch.randn(4), with_head=stage.rank != 1).sum().backward()
