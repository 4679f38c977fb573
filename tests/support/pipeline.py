"""A training job with every kind of state, whose result can be compared bit for bit.

As a script it takes a folder, prints a line for each step, and at the end a digest of its result.
"""

import contextlib
import hashlib
import os
import random
import sys

import numpy as np
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import pglife

EPOCHS, BATCHES = 3, 4


class Noisy(Dataset):
    """Each item draws from all three generators, as augmentation does."""

    def __init__(self, size, is_noisy=True):
        self._rows = torch.randn(size, 6, generator=torch.Generator().manual_seed(1))
        self._scale = 0.1 * is_noisy

    def __len__(self):
        return len(self._rows)

    def __getitem__(self, index):
        noise = torch.randn(6) + random.random() + float(np.random.rand()) if self._scale else 0
        return self._rows[index] + self._scale * noise


def seed(number):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def network():
    return nn.Sequential(
        nn.Linear(6, 23), nn.BatchNorm1d(23), nn.Dropout(0.3), nn.Linear(23, 17), nn.Linear(17, 1)
    )


def loader_for(stage, kind):
    data = Noisy(2 * BATCHES * stage.size, is_noisy=kind != "persistent")
    if kind == "stateful":
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(Noisy(2 * BATCHES), 2, shuffle=True)
    if kind == "generator":
        return DataLoader(Noisy(2 * BATCHES), 2, True, generator=torch.Generator().manual_seed(5))
    if kind in ("shuffle", "persistent"):
        workers = {"num_workers": 1, "persistent_workers": True} if kind == "persistent" else {}
        return DataLoader(Noisy(2 * BATCHES, kind == "shuffle"), 2, shuffle=True, **workers)
    return DataLoader(data, 2, sampler=DistributedSampler(data), num_workers=kind == "workers")


def whole(state):
    gather = (getattr(each, "full_tensor", each.clone)() for each in state.values())
    return dict(zip(state, (each.tolist() for each in gather), strict=True))


def train(after_step, *, way="ddp", loader="sampler", accumulate=1, save_every=None):
    """In a stage. Gives the weights, and a log of every loss."""
    stage, module = pglife.current(), network()
    torch.manual_seed(torch.randint(2**30, ()).item() + stage.rank)
    model = fully_shard(module) if way == "fsdp" else stage.ddp(module)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    if way == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=3, enabled=way == "ddp")
    batches, log = loader_for(stage, loader), {}
    keep = {"model": model, "optimizer": optimizer, "rate": scheduler, "scaler": scaler, "log": log}
    for epoch in stage.lockstep(range(EPOCHS), keep=keep, save_every=save_every):
        getattr(batches.sampler, "set_epoch", int)(epoch)
        shift = torch.rand(())  # a local, which a resumed step has to draw again
        for batch in (inner := stage.lockstep(batches)):
            step = epoch * BATCHES + inner.index
            syncs = (step + 1) % accumulate == 0
            if way == "fsdp":
                model.set_requires_gradient_sync(syncs)
            with contextlib.nullcontext() if syncs or way == "fsdp" else model.no_sync():
                loss = (model(batch) - shift).square().mean()
                scaler.scale(loss).backward()
            if syncs:
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
                optimizer.zero_grad()
            log.setdefault("losses", []).append(loss.item())
            after_step(step)
    return whole(module.state_dict()), log


def run(folder, after_step, save_every):
    @pglife.stage("teacher", resume=folder, ignore="after_step")
    def teacher():
        return train(after_step, accumulate=3, save_every=save_every)

    seed(0)
    results = [teacher()]
    with pglife.stage("student", resume=folder, ignore="after_step"):
        results.append(train(after_step, way="zero", loader="shuffle", save_every=save_every))

    @pglife.stage("evaluate", ranks=[0], share=True, resume=folder)
    def evaluate(found):
        return len(repr(found)), torch.rand(()).item()

    results.append(evaluate(results))
    return hashlib.sha256(repr([results, torch.rand(2).tolist()]).encode()).hexdigest()


def main(folder, hold_at="-1"):
    """The job's first run waits for a signal after that step."""

    def after_step(step):
        stage = pglife.current()
        os.write(1, f"rank {stage.rank} pid {os.getpid()} {stage.name} step {step}.\n".encode())
        if step == int(hold_at) and not os.path.exists(mark := f"{folder}/held{stage.rank}"):
            from tests.support import leaks, training

            open(mark, "w").close()
            leaks.until(lambda: training.runtime_here().job.stop_signal, "the signal")

    digest = run(folder, after_step, None)
    os.write(1, f"result {pglife.current().rank} {digest}\n".encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
