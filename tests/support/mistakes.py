"""Programs that each make one mistake. `tests/stored/write_mistakes.py` records their evidence.

Each runs on two ranks, unless it says otherwise. One that takes `s` runs in a stage, and any other
as a protected script, between its init and its exit.
"""

import contextlib
import inspect
import resource
import threading

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import pglife

MISTAKES = {}


def mistake(program=None, *, size=2):
    if program is None:
        return lambda program: mistake(program, size=size)
    MISTAKES[program.__name__] = program, size
    return program


def run(program):
    if inspect.signature(program).parameters:
        with pglife.stage("train") as stage:
            return program(stage)
    pglife.protect()
    dist.init_process_group("gloo")
    return program()


def one(count=1):
    return torch.ones(count)


def replicated(**options):
    return DistributedDataParallel(nn.Linear(4, 1), **options)


def with_buffers():
    return DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))


def fewer_on_rank_1(count=3):
    return range(count - (dist.get_rank() == 1))


# Single calls


@mistake
def collective_in_a_branch():
    if dist.get_rank() == 0:
        dist.all_reduce(one())
    dist.barrier()


@mistake
def different_calls():
    [dist.barrier, lambda: dist.all_reduce(one())][dist.get_rank()]()


@mistake
def different_roots(s):
    dist.broadcast(one(), 1 - s.rank)


@mistake
def different_tags(s):
    dist.recv(one(), 0, tag=2) if s.rank else dist.send(one(), 1, tag=1)


@mistake
def missing_send(s):
    if s.rank == 0:
        dist.recv(one(), 1)


@mistake
def both_receive(s):
    dist.recv(one(), 1 - s.rank)


@mistake
def two_threads(s):
    def log():
        with contextlib.suppress(RuntimeError):
            dist.barrier()

    for _ in fewer_on_rank_1(2):
        dist.all_reduce(one())
    (thread := threading.Thread(target=log, name="logger")).start()
    thread.join(60)


@mistake
def lone_full_tensor(s):
    weight = sharded(nn.Linear(4, 4)).weight
    if s.rank == 0:
        weight.full_tensor()


@mistake
def lone_transfer(s):
    with pglife.split("parts", {"actor": [0], "learner": [1]}) as part:
        if part.part == "learner":
            part.transfer(nn.Linear(2, 2), source="learner")


@mistake
def lone_any(s):
    for step in s.lockstep(range(5)):
        if (step, s.rank) == (2, 1):
            s.any(False)


# Loops


@mistake
def uneven_batches():
    model = replicated()
    for _ in fewer_on_rank_1():
        model(one(4)).sum().backward()
    dist.barrier()


@mistake
def uneven_batches_with_buffers(s):
    model = with_buffers()
    for _ in fewer_on_rank_1(4):
        model(torch.randn(2, 4)).sum().backward()


@mistake
def uneven_batches_averaged_by_hand(s):
    model = nn.Linear(4, 1)
    for _ in fewer_on_rank_1():
        model(one(4)).sum().backward()
        dist.all_reduce(model.weight.grad)


@mistake
def uneven_inference():
    for _ in fewer_on_rank_1():
        dist.all_gather([one(), one()], one())
    dist.barrier()


@mistake
def uneven_sharded_inference(s):
    model = sharded(nn.Linear(4, 4), reshard_after_forward=True)
    with torch.no_grad():
        for _ in fewer_on_rank_1():
            model(one(4))


@mistake
def lone_evaluation_without_eval():
    def run(train):
        for _ in range(3):
            with torch.set_grad_enabled(train):
                loss = model(torch.randn(8, 4)).sum()
            if train:
                loss.backward()

    model = with_buffers()
    run(True)
    if dist.get_rank() == 0:
        run(False)
    dist.destroy_process_group()


@mistake
def lone_evaluation_without_a_branch(s):
    model = with_buffers()
    with torch.no_grad():
        for _ in range(3 * (s.rank == 0)):
            model(torch.randn(8, 4))


@mistake
def lone_sharded_forward(s):
    model = sharded(nn.Linear(4, 4))
    if s.rank == 0:
        for _ in range(3):
            model(one(4))


@mistake
def skipped_backward(s):
    model = replicated()
    for step in s.lockstep(range(5)):
        loss = model(one(4)).sum()
        if (step, s.rank) != (3, 1):
            loss.backward()


@mistake
def lone_save_in_a_loop(s):
    model = replicated()
    for step in range(5):
        model(one(4)).sum().backward()
        if (step, s.rank) == (3, 1):
            dist.barrier()


@mistake(size=3)
def extra_backward(s):
    model = replicated()
    for step in s.lockstep(range(5)):
        with contextlib.nullcontext() if (step, s.rank) == (3, 0) else model.no_sync():
            model(one(4)).sum().backward()


@mistake
def break_in_a_step(s):
    model = replicated()
    for step in s.lockstep(range(5)):
        if (step, s.rank) == (3, 1):
            break
        model(one(4)).sum().backward()


@mistake
def barrier_under_join(s):
    model = replicated()
    with model.join():
        for _ in fewer_on_rank_1(4):
            model(one(4)).sum().backward()
            dist.barrier()


# DDP


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, rows, how):
        hidden = self.body(rows)
        if how == "checkpoint":
            return checkpoint(self.head, hidden, use_reentrant=True)
        return self.head(hidden) if how == "head" else hidden


@mistake
def unused_head_on_one_rank(s):
    model = DistributedDataParallel(Branches())
    model(one(4), "head" if s.rank else "body").sum().backward()
    dist.barrier()


@mistake
def unused_head():
    model = DistributedDataParallel(Branches())
    for _ in range(2):
        model(one(4), "body").sum().backward()


@mistake
def reentrant_checkpoint():
    model = DistributedDataParallel(Branches(), find_unused_parameters=True)
    model(one(4), "checkpoint").sum().backward()


@mistake
def error_in_a_backward():
    def run_out(*_):
        raise MemoryError("no room for this gradient")

    model = DistributedDataParallel(Branches())
    model.module.body.weight.register_hook(run_out)
    model(one(4), "head").sum().backward()


# FSDP2 and pipelines


def sharded(module, **options):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    return fully_shard(module, mesh=mesh, **options)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 8)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, rows, chosen):
        return sum(self.experts[each](self.gate(rows)) for each in chosen)


def train_experts(model, device="cpu"):
    for step in range(4):
        chosen = [0, 2] if (step, dist.get_rank()) == (2, 1) else [0, 1, 2]
        model(torch.randn(4, 8, device=device), chosen).sum().backward()
        model.zero_grad()


@mistake
def idle_expert():
    train_experts(sharded(Experts()))


@mistake
def idle_expert_sharded_alone():
    model = Experts()
    for each in model.experts:
        sharded(each)
    train_experts(sharded(model))


def pipeline(lengths):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    stage = PipelineStage(nn.Linear(8, 8), dist.get_rank(), 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 2, loss_fn=lambda out, goal: (out.mean(1) - goal).sum())
    for length in lengths:
        if dist.get_rank() == 0:
            schedule.step(torch.randn(4, length, 8))
        else:
            schedule.step(target=torch.randn(4, 8))
    dist.barrier()


@mistake
def longer_batch_in_a_pipeline():
    pipeline([6, 6, 9])


@mistake
def shorter_batch_in_a_pipeline():
    pipeline([6, 6, 4])


@mistake
def longer_send(s):
    for length in (2, 2, 5):
        dist.recv(one(2), 0) if s.rank else dist.send(one(length), 1)
    dist.barrier()


@mistake
def shorter_batch_in_a_gather():
    batch = one(4 - 2 * dist.get_rank())
    dist.all_gather([batch.clone(), batch.clone()], batch)


# Groups


@mistake
def early_destroy():
    dist.destroy_process_group()
    dist.barrier()


@mistake
def early_destroy_in_a_stage(s):
    dist.destroy_process_group()
    dist.barrier()


@mistake
def destroyed_subgroup():
    group = dist.new_group()
    dist.destroy_process_group(group)
    dist.get_rank(group)


@mistake
def group_per_epoch():
    resource.setrlimit(resource.RLIMIT_NOFILE, (160, 160))
    for _ in range(200):
        dist.barrier(dist.new_group())


# Trainers


def hugging_face(callbacks=(), rows=None):
    from transformers import Trainer, TrainingArguments

    class Net(nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    quiet = {"report_to": [], "disable_tqdm": True}
    arguments = TrainingArguments("out", use_cpu=True, ddp_backend="gloo", max_steps=20, **quiet)
    rows = rows or [{"x": one(4)}] * 400
    trainer = Trainer(Net(4, 1), arguments, train_dataset=rows, callbacks=list(callbacks))
    trainer.train()
    trainer.save_model()


@mistake
def trainer_stops_on_one_rank():
    from transformers import TrainerCallback

    class TimeIsUp(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step >= 5 - args.process_index:
                control.should_training_stop = control.should_save = True

    hugging_face([TimeIsUp()])


@mistake
def trainer_saves_on_one_rank():
    from transformers import TrainerCallback

    class TimeToSave(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = (state.global_step, args.process_index) == (4, 1)

    hugging_face([TimeToSave()])


def lightning(on_validation=lambda module: None, rows=16, **options):
    import lightning

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def validation_step(self, batch):
            self.log("loss", 1.0, sync_dist=True)
            on_validation(self)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    data = torch.utils.data.DataLoader(torch.randn(rows, 4), 4)
    quiet = {"enable_model_summary": False, "enable_progress_bar": False, "logger": False}
    options |= {"max_epochs": 1, "num_sanity_val_steps": 0, "use_distributed_sampler": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **options, **quiet)
    trainer.fit(Net(), data, data)


@mistake
def key_logged_on_one_rank():
    def log_dogs(module):
        if module.global_rank == 1:
            module.log("dogs", 20.0, sync_dist=True)

    lightning(log_dogs)


@mistake
def uneven_batches_in_lightning():
    lightning(rows=16 - 4 * dist.get_rank(), limit_val_batches=0)
