"""A small training under each library's trainer, which shuffles, drops out and can be disturbed.

Only ranks import this, since it imports both libraries.
"""

import collections
import copy
import csv
import datetime
import functools
import os
import random
import signal
import tempfile
import time

import lightning
import torch
import torch.distributed as dist
import torchmetrics
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from transformers.trainer_utils import get_last_checkpoint

import pglife
from pglife._world.process import process
from pglife.integrations import lightning as for_lightning
from pglife.integrations import transformers as for_transformers
from tests.support import leaks, runs

ROWS, BATCH = 20, 2  # With two ranks, an epoch has five batches, and three steps of up to two.


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))


def rows():
    data = torch.randn(ROWS, 6, generator=torch.Generator().manual_seed(0))
    return [{"inputs": each[:4], "labels": each[4:]} for each in data]


def state_of(net):
    """The weights, and the buffers of the first rank, which are those that a checkpoint holds."""
    tensors = net.state_dict().values() if dist.get_rank() == 0 else net.parameters()
    return [each.tolist() for each in tensors]


def signal_at(*when, number=signal.SIGUSR1):
    """Return a spy that signals the last rank, alone, at the event `when`."""

    def spy(*event):
        if event == when and dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), number)
            leaks.until(lambda: process.runtime.job.stop_signal, "the signal")

    return spy


def nothing(*event):
    pass


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, inputs, labels):
        outputs = self.net(inputs)
        return {"loss": nn.functional.mse_loss(outputs, labels), "logits": outputs}


def out_of_reach(spy):
    """Return a list of steps, a function that adds to it, and the spy. No checkpoint holds them."""
    steps = []
    return steps, steps.append, spy.__call__


def hugging_face(
    folder,
    spy=nothing,
    *,
    is_plain=False,
    ends_at=None,
    data=rows,
    others=list,
    functions=dict,
    **options,
):
    """Train from the folder's last checkpoint. Return the state, and the steps that this took."""
    steps, note_step, spy = out_of_reach(spy)

    class Spy(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            note_step(state.global_step + 1)
            spy("step", state.global_step + 1)

        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == ends_at

        def on_prediction_step(self, args, state, control, **_):
            spy("evaluation", state.global_step)

        def on_save(self, args, state, control, **_):
            spy("saved", state.global_step)

    usual = {
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        "logging_strategy": "no",
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": 2,
        "max_steps": 8,
        "learning_rate": 0.1,
        "save_strategy": "no",
        "ddp_find_unused_parameters": False,
    }
    arguments = transformers.TrainingArguments(folder, **{**usual, **options})
    callbacks = [Spy()] if is_plain else [for_transformers.StopTogether(), Spy()]
    net = Regression()
    trainer = transformers.Trainer(
        net,
        arguments,
        train_dataset=data(),
        eval_dataset=rows()[:4],
        callbacks=callbacks + others(),
        **functions(),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    spy("before")
    os.makedirs(folder, exist_ok=True)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
    return state_of(net), steps


class Noisy(list):
    """A data set that draws random numbers, as augmentation does."""

    def __getitem__(self, index):
        row = super().__getitem__(index)
        return {**row, "inputs": row["inputs"] + torch.randn(4) / 10}


def noisy():
    return Noisy(rows())


def shuffled(**options):
    return DataLoader(noisy(), BATCH, shuffle=True, **options)


def stateful():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(rows(), BATCH, sampler=DistributedSampler(rows()))


class Stream(IterableDataset):
    def __iter__(self):
        own = rows()[dist.get_rank() :: dist.get_world_size()]
        return (own[index] for index in torch.randperm(len(own)))


class Drawing(IterableDataset):
    """A stream that counts its passes, and draws as it goes, also from a generator of its own."""

    def __init__(self, length=ROWS):
        self.length = length
        self.epoch = 0
        self.random = random.Random(0)

    def __iter__(self):
        self.epoch += 1
        left = rows()[: self.length]
        while left:
            row = left.pop(torch.randint(len(left), ()))
            yield {**row, "inputs": row["inputs"] * self.epoch + self.random.random()}


class Resumable:
    """A loader with a state and no length."""

    index = 0

    def __iter__(self):
        batches = list(DataLoader(rows()[:10], BATCH, generator=torch.Generator()))
        while self.index < len(batches):
            self.index += 1
            yield {name: e + torch.rand(()) for name, e in batches[self.index - 1].items()}
        self.index = 0

    def state_dict(self):
        return {"index": self.index}

    def load_state_dict(self, state):
        self.index = state["index"]


class Counting(DistributedSampler):
    """A sampler with a state, which Lightning does not load."""

    done = 0

    def __iter__(self):
        for index in list(super().__iter__())[self.done :]:
            self.done += 1
            yield index
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Counted:
    """For a module whose data has such a sampler."""

    def setup(self, stage):
        self.sampler = Counting(rows(), shuffle=False)

    def train_dataloader(self):
        return DataLoader(rows(), BATCH, sampler=self.sampler)


class SkippingByItself(Counted):
    """For a module that loads the sampler's state, so that a replay would skip twice as much."""

    def on_save_checkpoint(self, checkpoint):
        checkpoint["sampler"] = self.sampler.state_dict()

    def on_load_checkpoint(self, checkpoint):
        self.sampler.load_state_dict(checkpoint["sampler"])


class Hooks:
    """For a module that changes itself as each epoch starts, and monitors the epoch's means."""

    monitor = "mean"

    def setup(self, stage):
        self.error = torchmetrics.MeanMetric()
        self.starts = 0

    def on_train_epoch_start(self):
        # No checkpoint holds these.
        self.net[2].p = 0.1 * self.current_epoch + torch.rand(()).item() / 10
        if self.current_epoch == 1:
            self.net[1].eval().requires_grad_(False)
        # A checkpoint holds these, so they must not be done twice.
        self.starts += 1
        self.average += self.starts
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

    def on_save_checkpoint(self, checkpoint):
        checkpoint["starts"] = self.starts

    def on_load_checkpoint(self, checkpoint):
        self.starts = checkpoint.pop("starts")

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.error(loss.detach())
        self.log("mean", loss, on_epoch=True, on_step=False, sync_dist=True, batch_size=1)
        self.log("error", self.error, on_epoch=True, on_step=False, batch_size=1)
        return loss

    def on_train_epoch_end(self):
        metrics = self.trainer.callback_metrics
        self.average += metrics["mean"] + metrics["error"]


class Manual:
    """For a module that accumulates its gradients itself, also across the end of an epoch."""

    def setup(self, stage):
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        if self.trainer.fit_loop.total_batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class Reloading:
    """For a module whose data depends on the epoch in which it is asked for."""

    def train_dataloader(self):
        return DataLoader(random.sample(rows(), ROWS - 4 * self.current_epoch), BATCH)


class Meter:
    total = 0.0


class Averaging:
    """For a callback with no `state_dict`, all of whose state ends up in the weights."""

    def __init__(self):
        self.best = None
        self.is_warming_up = False
        self.recent = collections.deque(maxlen=3)
        self.log_file = open(os.devnull, "w")  # noqa: SIM115

    def start(self, net):
        self.first = net[0].weight.detach().clone()
        self.average = copy.deepcopy(net)

    def epoch(self, data):
        self.meter = Meter()
        data.levels.append(len(data.levels))

    @torch.no_grad()
    def step(self, net, data):
        self.average[0].weight.lerp_(net[0].weight, 0.5)
        self.best = max(self.best or 0, net[0].weight.sum().abs().item())
        self.recent.append(net[0].bias.clone())
        self.meter.total += self.best
        net[0].bias += self.meter.total / 1000
        net[2].p *= 0.5 if self.is_warming_up else 0.9
        self.is_warming_up = False
        data.scale += 0.1

    @torch.no_grad()
    def end(self, net):
        net[0].weight += self.average[0].weight + self.first + self.best
        net[0].bias += sum(self.recent)
        self.log_file.close()


class AveragingInLightning(Averaging, lightning.Callback):
    def on_train_start(self, trainer, module):
        self.start(module.net)
        self.is_warming_up = True

    def on_train_epoch_start(self, trainer, module):
        self.epoch(trainer.train_dataloader.dataset)

    def on_train_batch_end(self, trainer, module, *_):
        self.step(module.net, trainer.train_dataloader.dataset)

    def on_train_end(self, trainer, module):
        self.end(module.net)


class AveragingInHuggingFace(Averaging, transformers.TrainerCallback):
    def on_train_begin(self, *_, model, **__):
        self.start(model.net)

    def on_epoch_begin(self, *_, train_dataloader, **__):
        self.epoch(train_dataloader.dataset)

    def on_step_end(self, *_, model, train_dataloader, **__):
        self.step(model.net, train_dataloader.dataset)

    def on_train_end(self, *_, model, **__):
        self.end(model.net)


DEADLINES = []


class Lazy(transformers.TrainerCallback):
    """A callback that makes its file, its deadline and its copy of the model as it needs them."""

    def __init__(self):
        self.is_set_up = False
        self.average = None
        self.rows = []

    def on_train_begin(self, *_, **__):
        self.deadline = time.time() + 1000
        DEADLINES.append(self.deadline)
        self.began = datetime.datetime.now()

    def set_up(self):
        self.file = open(os.devnull, "w")  # noqa: SIM115
        self.writer = csv.writer(self.file)
        self.is_set_up = True

    @torch.no_grad()
    def on_step_end(self, *_, model, **__):
        assert self.deadline == DEADLINES[-1]
        if not self.is_set_up:
            self.set_up()
        now = datetime.datetime.now()
        self.rows.append({"at": now, "after": now - self.began})
        self.writer.writerow(self.rows[-1].values())
        if self.average is None:
            self.average = copy.deepcopy(model.net).eval().requires_grad_(False)
        self.average[0].weight.lerp_(model.net[0].weight, 0.5)

    @torch.no_grad()
    def on_train_end(self, *_, model, **__):
        flags = self.average.training + self.average[0].weight.requires_grad
        model.net[0].weight += self.average[0].weight * len(self.rows) + flags


best = scorer = is_ready = scratch = average = None
sums = []


def note_best(score):
    global best
    best = max(best or 0, score)
    note_best.calls += 1


class Sharing:
    """For a callback that holds its state in globals and in its class, and sets things up once."""

    count = 0

    def __init__(self):
        """Start as a new process would."""
        global best, scorer, is_ready, scratch, average
        best = scorer = is_ready = scratch = average = None
        Sharing.count = note_best.calls = 0
        sums.clear()
        self.has_hook = False

    def set_up(self, net):
        global scorer, is_ready, scratch, average
        if not is_ready:
            scorer, is_ready = nn.L1Loss(), True
        if scratch is None:
            scratch = tempfile.mkdtemp(dir=".")
        if average is None:
            average = copy.deepcopy(net[0])
        if not self.has_hook:
            net[0].bias.register_hook(lambda gradient: gradient / 2)
            self.has_hook = True

    @torch.no_grad()
    def step(self, net):
        Sharing.count += 1
        note_best(scorer(net[0].bias, 0 * net[0].bias).item() / Sharing.count)
        sums.append(net[0].bias.sum().item())
        average.bias += sums[-1]

    @torch.no_grad()
    def end(self, net):
        if scratch:
            os.rmdir(scratch)
        net[0].bias += best + sum(sums) + Sharing.count + note_best.calls + average.bias


class SharingInLightning(Sharing, lightning.Callback):
    def on_train_batch_start(self, trainer, module, *_):
        self.set_up(module.net)

    def on_train_batch_end(self, trainer, module, *_):
        self.step(module.net)

    def on_train_end(self, trainer, module):
        self.end(module.net)


class SharingInHuggingFace(Sharing, transformers.TrainerCallback):
    def on_step_begin(self, *_, model, **__):
        self.set_up(model.net)

    def on_step_end(self, *_, model, **__):
        self.step(model.net)

    def on_train_end(self, *_, model, **__):
        self.end(model.net)


def with_closures(folder, spy=nothing, **options):
    """Train with a metric and a callback whose state is in this function's variables."""
    evaluations, scale, is_asked = 0, 1.0, False
    history, covered, state = [], set(), {"steps": 0, "is_asked": False}

    def count_evaluation(weight, predictions):
        nonlocal evaluations
        evaluations += weight
        return {}

    def ask(*_):
        nonlocal is_asked
        is_asked = state["is_asked"] = callback.is_asked = True

    def note(step):
        history.append(step * scale)
        covered.add(step % 5)

    class Callback(transformers.TrainerCallback):
        is_asked = False

        def on_step_begin(self, args, progress, control, **_):
            nonlocal scale
            if progress.global_step == 1:
                scale = 0.5

        def on_step_end(self, args, progress, control, **_):
            note(progress.global_step)
            state["steps"] += 1

        def on_train_end(self, *_, **__):
            history.append([is_asked, state["is_asked"], self.is_asked])

    callback = Callback()
    before = signal.signal(signal.SIGUSR1, ask)
    try:
        weights, steps = hugging_face(
            folder,
            spy,
            others=lambda: [callback],
            functions=lambda: {"compute_metrics": functools.partial(count_evaluation, 1)},
            eval_strategy="steps",
            eval_steps=2,
            **options,
        )
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert evaluations
    return (weights, evaluations, history, covered, state["steps"]), steps


class Curriculum(torch.utils.data.Dataset):
    """A data set that a callback makes harder, and that fills a large cache."""

    def __init__(self):
        self.scale = 1.0
        self.levels = []
        self.cache = {}

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = rows()[index], torch.zeros(2**19)
        row, _ = self.cache[index]
        return {**row, "inputs": row["inputs"] ** 2 * self.scale + row["inputs"] * sum(self.levels)}


class Skipping(IterableDataset):
    """A stream whose way through its rows depends on what a callback sets."""

    def __init__(self):
        self.scale = 1.0
        self.levels = []

    def __iter__(self):
        index = 0
        for _ in range(12):
            index += round(self.scale * 10) % 3 + len(self.levels)
            yield rows()[index % ROWS]


class Gathering:
    """For a module that gathers each rank's own losses in an epoch."""

    def setup(self, stage):
        self.losses = []
        self.register_buffer("total", torch.zeros(()), persistent=False)

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.losses.append(loss.detach())
        self.total += 0.1
        return loss * len(self.losses) * self.losses[0] + loss.square() * self.total.item()

    def on_train_epoch_end(self):
        self.losses.clear()


class Iterating:
    """For a module that moves an iterator on, which no checkpoint can hold."""

    def setup(self, stage):
        self.factors = (1 / number for number in range(1, 100))

    def training_step(self, batch):
        return super().training_step(batch) * next(self.factors)


def with_lightning(
    folder,
    spy=nothing,
    *,
    is_plain=False,
    ends_at=None,
    loader=shuffled,
    saves=None,
    mixin=None,
    others=list,
    pl=lightning,
    **options,
):
    """Train from the folder's last checkpoint. Return the state, and the steps that this took."""
    steps, note_step, spy = out_of_reach(spy)
    has_step = steps.__contains__

    class Module(pl.LightningModule):
        monitor = "score"

        def __init__(self):
            super().__init__()
            self.net = network()
            self.register_buffer("average", torch.zeros(2))

        def training_step(self, batch):
            if not has_step(self.global_step + 1):
                note_step(self.global_step + 1)
                spy("step", self.global_step + 1)
            return nn.functional.mse_loss(self.net(batch["inputs"]), batch["labels"])

        def on_train_batch_end(self, *_):
            self.trainer.should_stop |= self.global_step == ends_at
            if not saves:  # Lightning's own checkpoints within an epoch come before this hook.
                self.average.lerp_(self.net[-1].bias.detach(), 0.1)

        def validation_step(self, batch):
            spy("evaluation", self.global_step)
            self.log("score", 1.0, batch_size=1)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=0.1)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
            if not self.automatic_optimization:
                return optimizer
            chosen = {"scheduler": plateau, "monitor": self.monitor}
            return {"optimizer": optimizer, "lr_scheduler": chosen}

    usual = {
        "accelerator": "cpu",
        "strategy": "ddp",
        "devices": dist.get_world_size(),
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "max_epochs": 3,
        "accumulate_grad_batches": 2,
        "default_root_dir": folder,
    }
    kind = ModelCheckpoint if pl is lightning else pl.callbacks.ModelCheckpoint
    callbacks = [kind(folder, **(saves or {"save_top_k": 0})), *others()]
    if not is_plain:
        callbacks.append(for_lightning.StopTogether())
    module = type("Module", (mixin, Module), {})() if mixin else Module()
    random.seed(0)
    trainer = pl.Trainer(callbacks=callbacks, **{**usual, **options})
    spy("before")
    trainer.fit(module, loader(), DataLoader(rows()[:4], BATCH), ckpt_path="last")
    return state_of(module), steps


def job(train, folder, spy=nothing, **options):
    """Train in a world of its own, and return the result, or the exit code of a stop."""
    try:
        with runs.anew(), pglife.stage("train", stop_on=["SIGTERM", "SIGUSR1"]):
            return train(folder, spy, **options)
    except pglife.Stopped as stop:
        return stop.code


def job_with_a_time_limit(train, last_step):
    """Train in a stage with records, under a callback whose time is up after this step."""

    def is_late(step):
        return time.time() > deadlines[step >= last_step]

    class ForHuggingFace(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if is_late(state.global_step):
                control.should_training_stop = control.should_save = True

    class ForLightning(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            if is_late(trainer.global_step):
                trainer.should_stop = True

    def fit():
        folder = str(pglife.current().folder)
        if train is hugging_face:
            return train(folder, others=lambda: [ForHuggingFace()])
        return train(folder, others=lambda: [ForLightning()], saves={"save_last": True})

    deadlines = float("inf"), 0
    with runs.anew():
        transformers.set_seed(0)
        return pglife.stage("fit", resume="run", ignore=["last_step"])(fit)()


def job_that_converges_in_time(train, limit):
    """Train in a stage with records, under a callback that ends it at a limit or after step 2.

    Return whether the stage has run.
    """

    class Deciding:
        def __init__(self):
            self.start = time.time()

        def is_over(self, step):
            return time.time() - self.start > limit or step >= 2

    class ForHuggingFace(Deciding, transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if self.is_over(state.global_step):
                control.should_training_stop = True

    class ForLightning(Deciding, lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            if self.is_over(trainer.global_step):
                trainer.should_stop = True

    def fit():
        callback = ForHuggingFace() if train is hugging_face else ForLightning()
        train(str(pglife.current().folder), others=lambda: [callback])
        return time.monotonic()

    began = time.monotonic()
    with runs.anew():
        transformers.set_seed(0)
        return pglife.stage("fit", resume=f"run-{limit}")(fit)() > began
