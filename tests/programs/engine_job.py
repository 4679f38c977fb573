"""What each worker of an engine runs. In the job's first run, one dies in the second stage."""

import os
import signal
from pathlib import Path

import torch

import pglife


def train(folder):
    @pglife.stage("prepare", ranks=[0], share=True, resume=f"{folder}/run")
    def prepare():
        Path(folder, f"prepared by {os.getpid()}").touch()
        return 1.0

    rate = prepare()
    with pglife.stage("train", resume=f"{folder}/run") as stage:
        model = stage.ddp(torch.nn.Linear(1, 1, bias=False))
        torch.nn.init.zeros_(model.module.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=rate)
        for step in stage.lockstep(range(6), keep={"model": model}, save_every=1e-9):
            if (step, stage.rank) == (4, 1) and not (died := Path(folder, "died")).exists():
                died.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            model(torch.ones(1) * stage.rank).backward()
            optimizer.step()
    Path(folder, f"weight {stage.rank} {model.module.weight.item()}").touch()
