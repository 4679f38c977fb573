"""A training whose checkpoint is right, unless `--omit` plants a mistake in it.

It has 12 steps in three epochs, and saves after every third step.
"""

import argparse
import copy
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

BATCH, PER_EPOCH, STEPS, SAVE_EVERY = 2, 4, 12, 3


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(0.2))
        self.head = nn.Linear(16, 1)

    def forward(self, inputs):
        return self.head(self.body(inputs))


class NormedNet(Net):
    """It has buffers. `calls` is one that no checkpoint holds, and that the drill must ignore."""

    def __init__(self):
        super().__init__()
        self.body.insert(1, nn.BatchNorm1d(16))
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs)


def loader_for(rank, size):
    rows = torch.randn(BATCH * PER_EPOCH * size, 5, generator=torch.Generator().manual_seed(1))
    sampler = DistributedSampler(rows, size, rank)
    return DataLoader(rows, BATCH, sampler=sampler, generator=torch.Generator())


def loss_of(model, batch):
    batch = batch.to(next(model.parameters()))
    return (model(batch[:, :4]) - batch[:, 4:]).square().mean()


class Training:
    def __init__(self, options, rank, size):
        self.options, self.rank = options, rank
        self.folder = Path(options.folder)
        if "seed" not in options.omit:
            torch.manual_seed(rank if options.wrap == "ddp" else 0)
        random.seed(rank)
        self.net = (NormedNet if options.extras else Net)().to(options.device)
        self.average = copy.deepcopy(self.net) if options.extras else None
        self.scratch = copy.deepcopy(self.net) if options.extras else None
        self.model = self.wrapped(size)
        self.optimizers = self.new_optimizers()
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizers[0], lambda n: 0.9**n)
        self.scaler = torch.amp.GradScaler(
            options.device, enabled=options.overflow or options.extras
        )
        self.loader = loader_for(rank, size)
        self.generators = torch.cuda if options.device == "cuda" else torch
        self.step = 0
        self.is_stopping = False

    def wrapped(self, size):
        if self.options.wrap == "fsdp":
            from torch.distributed.fsdp import fully_shard

            return fully_shard(self.net, mesh=dist.init_device_mesh(self.options.device, (size,)))
        return nn.parallel.DistributedDataParallel(self.net) if self.options.wrap else self.net

    def new_optimizers(self):
        if not self.options.overflow:
            return [torch.optim.Adam(self.net.parameters(), lr=0.1)]
        # After an overflow, the fused one steps without effect, and the other does not step.
        return [
            torch.optim.Adam(self.net.body.parameters(), lr=0.1, fused=True),
            torch.optim.SGD(self.net.head.parameters(), lr=0.1, momentum=0.9),
        ]

    def sharded_state(self):
        """On a new optimizer, this takes a step with a learning rate of 0."""
        from torch.distributed.checkpoint.state_dict import get_state_dict

        model, optimizer = get_state_dict(self.net, self.optimizers)
        return {"model": model, "optimizer": optimizer}

    def save(self):
        state = {
            "step": self.step,
            "scheduler": self.scheduler.state_dict(),
            "scaler": self.scaler.state_dict(),
            "random": self.generators.get_rng_state(),
            "Python's random": random.getstate(),
        }
        if self.options.extras:
            state["average"] = self.average.state_dict()
            self.scratch.load_state_dict(self.net.state_dict())  # as for an evaluation
        if self.options.wrap == "fsdp":
            dcp.save(self.sharded_state(), checkpoint_id=self.folder / f"shards{self.step}")
        else:
            state["model"] = self.net.state_dict()
            state["optimizers"] = [each.state_dict() for each in self.optimizers]
        torch.save(state, self.folder / f"draft{self.rank}")
        os.replace(self.folder / f"draft{self.rank}", self.folder / f"rank{self.rank}.pt")

    def load(self):
        omit = self.options.omit
        rank = 0 if "own random state" in omit else self.rank
        state = torch.load(self.folder / f"rank{rank}.pt", map_location="cpu")
        self.step = state["step"] - ("one step" in omit)
        if "intact file" in omit:
            raise EOFError("the checkpoint is cut short")
        if self.options.wrap == "fsdp":
            self.load_shards(state["step"])
        else:
            if "buffers" in omit:
                state["model"].update(self.net.named_buffers())
                del state["model"]["calls"]
            if "weights" not in omit:
                self.net.load_state_dict(state["model"])
            for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
                optimizer.load_state_dict(saved)
        if "optimizer state" in omit:
            self.optimizers[-1].state.clear()
        if "scheduler" not in omit:
            self.scheduler.load_state_dict(state["scheduler"])
        if "random state" not in omit:
            self.generators.set_rng_state(state["random"])
        if "Python's random state" not in omit:
            random.setstate(state["Python's random"])
        if "scaler" not in omit:
            self.scaler.load_state_dict(state["scaler"])
        if self.options.extras and "average" not in omit:
            self.average.load_state_dict(state["average"])

    def load_shards(self, step):
        from torch.distributed.checkpoint.state_dict import set_state_dict

        state = self.sharded_state()
        dcp.load(state, checkpoint_id=self.folder / f"shards{step}")
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.net, self.optimizers, **parts)

    def take_step(self, batch):
        self.step += 1
        overflows = self.options.overflow and self.step in (2, 7)
        # Each overflow halves the scale, so only a scaler that has missed one overflows here.
        overflows |= self.options.overflow and self.step == 10 and self.scaler.get_scale() > 2**14
        loss = loss_of(self.model, batch * random.uniform(1, 2)) * (torch.inf if overflows else 1)
        self.scaler.scale(loss).backward()
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        self.scheduler.step()
        if self.options.extras:
            self.average.head.bias.data.lerp_(self.net.head.bias.data, 0.1)

    def run(self):
        omit = self.options.omit
        if (self.folder / f"rank{self.rank}.pt").exists() and "loading" not in omit:
            self.load()
        epoch, position = divmod(self.step, PER_EPOCH)
        sampler_epoch = 0 if "sampler's epoch" in omit else epoch
        skipped = 0 if "position" in omit else position
        while True:
            self.loader.sampler.set_epoch(sampler_epoch)
            for batch in list(self.loader)[skipped:]:
                if self.step == STEPS:
                    return
                self.take_step(batch)
                if self.step % SAVE_EVERY == 0 or self.is_stopping:
                    self.save()
                if self.is_stopping:
                    return
            sampler_epoch += 1
            skipped = 0


def train(options, rank, size):
    training = Training(options, rank, size)
    handlers = {
        "save": lambda *_: setattr(training, "is_stopping", True),
        "ignore": signal.SIG_IGN,
        "hang": lambda *_: time.sleep(600),
    }
    signal.signal(signal.SIGTERM, handlers.get(options.on_term, signal.SIG_DFL))
    training.run()


def in_stages(options, rank, size):
    """Two stages that pglife resumes, of six steps each. The second trains on from the first."""
    import pglife

    torch.manual_seed(0)
    net = Net()
    torch.manual_seed(rank)

    def fit(net):
        stage = pglife.current()
        model = stage.ddp(net)
        optimizer = torch.optim.Adam(net.parameters(), lr=0.1)
        for _ in stage.lockstep(range(6), keep=True, save_every=2):
            loss_of(model, torch.randn(BATCH, 5)).backward()
            optimizer.step()
            optimizer.zero_grad()

    for name in ("first", "second"):
        pglife.stage(name, resume=True)(fit)(net)


def with_a_trainer(options, rank, size):
    from tests.support import trainers

    if options.job == "hugging_face":
        own = {"save_strategy": "steps", "save_steps": 2, "ignore_data_skip": bool(options.omit)}
        trainers.hugging_face(options.folder, is_plain=True, **own)
    elif options.omit:  # Lightning's own checkpoint lacks the random state.
        trainers.with_lightning(options.folder, is_plain=True, saves={"save_last": True})
    elif trainers.job(trainers.with_lightning, options.folder) == 128 + signal.SIGTERM:
        sys.exit(128 + signal.SIGTERM)


def as_a_rank(rank, options, size, port=None):
    # After a fork, torch rebuilds its thread pool at the first use. If that is left to autograd's
    # threads, they race, and one aborts with "Invalid thread pool".
    torch.set_num_threads(torch.get_num_threads())
    if port:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    if options.job == "stages":
        in_stages(options, rank, size)
        return
    if options.device == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    if options.job != "actor" or rank == size - 1:
        (train if options.job in ("plain", "actor") else with_a_trainer)(options, rank, size)
    dist.barrier()
    dist.destroy_process_group()


def spawn(options):
    from tests.support.jobs import free_port

    arguments = options, options.ranks, free_port()
    for restarts_left in reversed(range(options.restarts + 1)):
        try:
            torch.multiprocessing.start_processes(
                as_a_rank, arguments, options.ranks, start_method=options.start
            )
            return
        except torch.multiprocessing.ProcessExitedException:
            if not restarts_left:
                raise


def parse():
    parser = argparse.ArgumentParser()
    parser.add_argument("--folder", default=os.environ.get("PGLIFE_FOLDER"))
    parser.add_argument("--job", default="plain")
    parser.add_argument("--omit", action="append", default=[])
    parser.add_argument("--wrap", choices=["ddp", "fsdp"])
    parser.add_argument("--on-term", choices=["save", "ignore", "hang"])
    parser.add_argument("--overflow", action="store_true", help="two optimizers and a GradScaler")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--extras", action="store_true", help="state that no optimizer trains")
    parser.add_argument("--ranks", type=int, help="start so many itself")
    parser.add_argument("--start", default="fork", choices=["fork", "spawn"])
    parser.add_argument("--restarts", type=int, default=0)
    return parser.parse_args()


def main():
    options = parse()
    if "seed" in options.omit:
        torch.seed()  # Forks would otherwise all have one state.
    if options.ranks:
        spawn(options)
    elif "RANK" in os.environ:
        as_a_rank(int(os.environ["RANK"]), options, int(os.environ["WORLD_SIZE"]))
    else:
        train(options, 0, 1)


if __name__ == "__main__":
    main()
