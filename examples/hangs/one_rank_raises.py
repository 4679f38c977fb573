"""Rank 1 meets a bad batch while the others are in backward."""

import torch

import pglife

with pglife.stage("train") as stage:
    model = stage.ddp(torch.nn.Linear(4, 1))
    for step in range(10):
        if stage.rank == 1 and step == 3:
            raise ValueError("corrupt sample")
        model(torch.randn(4)).sum().backward()
