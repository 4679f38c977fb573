"""An ordinary training script, with Hydra, tqdm, TensorBoard, a timer and an output folder."""

import dataclasses
import logging
import os
import time
from pathlib import Path

import hydra
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import pglife

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Config:
    rate: float = 0.3
    epochs: int = 5
    batch: int = 8


class Timer:
    def __init__(self):
        self.began, self.laps = time.perf_counter(), []

    def lap(self):
        self.laps.append(time.perf_counter() - self.began)


class Preemption(logging.Handler):
    """Holds the job at the step that the test has chosen, until its signal has come."""

    def emit(self, record):
        if record.getMessage() == f"step {os.environ['PAUSE']}":
            print("paused", flush=True)
            for _ in range(6000):
                if not pglife.current()._runtime.job.stop_signal:
                    time.sleep(0.01)


def train(config, data, out, writer, timer):
    stage = pglife.current()
    model = stage.ddp(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1)))
    optimizer = torch.optim.Adam(model.parameters(), config.rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config.epochs)
    loader = DataLoader(data, config.batch, shuffle=True)
    best, step = float("inf"), 0
    for epoch in stage.lockstep(range(config.epochs), keep=True):
        began, total = time.time(), 0.0
        for rows, targets in (bar := tqdm(stage.lockstep(loader), desc=f"epoch {epoch}")):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(rows), targets)
            loss.backward()
            optimizer.step()
            total, step = total + loss.item(), step + 1
            writer.add_scalar("loss", loss.item(), step)
            bar.set_postfix(loss=loss.item())
            log.info("step %d", step)
        schedule.step()
        timer.lap()
        log.info("epoch %d took %.1f s", epoch, time.time() - began)
        if epoch < 2 and total < best:
            best = total
            torch.save(model.module.state_dict(), chosen := out / "best.pt")
    assert chosen.parent == out
    return model, best


ConfigStore.instance().store("config", Config)


@hydra.main(None, "config", version_base=None)
def main(config):
    torch.manual_seed(0)
    log.addHandler(Preemption())
    out = Path(HydraConfig.get().runtime.output_dir)
    rows = torch.randn(32, 4)
    data = TensorDataset(rows, rows.sum(1, keepdim=True))
    with SummaryWriter(out / "board") as writer:
        stage = pglife.stage("train", resume=config.folder)
        model, best = stage(train)(config, data, out, writer, Timer())
    chosen = torch.load(out / "best.pt")["0.weight"].sum().item()
    print("result", best, chosen, model.module[0].weight.sum().item(), flush=True)


if __name__ == "__main__":
    main()
