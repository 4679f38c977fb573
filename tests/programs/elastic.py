"""On two nodes it trains until it is told to stop. On one it goes on from their record."""

import os
import time
from pathlib import Path

import torch

import pglife
from tests.support import leaks, training

if os.environ["WORLD_SIZE"] == "1" and not Path("held").exists():
    time.sleep(200)  # until the second node joins, and torchrun starts it again

with pglife.stage("train", resume="run") as stage:
    model = stage.ddp(torch.nn.Linear(1, 1, bias=False))
    torch.nn.init.zeros_(model.module.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    for step in stage.lockstep(range(6), keep={"model": model, "optimizer": optimizer}):
        optimizer.zero_grad()
        model(torch.ones(1)).backward()
        optimizer.step()
        print(f"step {step} on {stage.size}.", flush=True)
        if step == 2:
            Path("held").touch()
            leaks.until(lambda: training.runtime_here().job.stop_signal, "the signal")
print(f"weight {model.module.weight.item()}")
