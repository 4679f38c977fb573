"""Records of CUDA tensors, in a world on NCCL and in one on gloo."""

import os
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import pglife
from pglife._torch import seeding
from tests.support import leaks
from tests.support.accelerators import NCCL, compute, on, outcome
from tests.support.runs import SPIES, anew, ask_to_stop, records_in, stopped
from tests.support.training import companion, runtime_here

in_both_worlds = pytest.mark.parametrize("world", ["nccl", "gloo"])


def gpu():
    """The rank's GPU, as a script would choose it where the stage has none."""
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def train_with_dropout(folder, wrap, stop_at=None):
    """Return what the run ends with, and the steps that it took."""
    with anew(), pglife.stage("train", resume=folder, ignore=[SPIES, "steps"]) as stage:
        torch.manual_seed(stage.rank)
        layers = nn.Linear(4, 16), nn.Dropout(0.5), nn.Linear(16, 2)
        model = wrap(stage, nn.Sequential(*layers).to(gpu()))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        totals = {}
        keep = {"model": model, "optimizer": optimizer, "totals": totals}
        steps = []
        for step in stage.lockstep(range(6), keep=keep):
            optimizer.zero_grad()
            losses = model(torch.randn(8, 4, device=gpu())).square().mean(0)
            losses.sum().backward()
            optimizer.step()
            totals["losses"] = losses.detach() + totals.get("losses", 0)
            steps.append(step)
            if step == stop_at:
                ask_to_stop()
        parts = [getattr(each, "to_local", each.detach)() for each in model.parameters()]
        ending = [*parts, totals["losses"], torch.rand(2, device=gpu())]
        return [each.tolist() for each in ending], steps


@on(NCCL)
@pytest.mark.parametrize(("world", "kind"), [("nccl", "ddp"), ("gloo", "ddp"), ("nccl", "fsdp")])
def test_a_resumed_loop_with_dropout_equals_an_uninterrupted_one(accelerator, world, kind):
    def wrap(stage, module):
        return stage.ddp(module) if kind == "ddp" else fully_shard(module)

    def program():
        whole = train_with_dropout("whole", wrap)
        stopped(lambda: train_with_dropout("parts", wrap, stop_at=2))
        return whole, train_with_dropout("parts", wrap)

    for (expected, _), (found, steps) in accelerator.run(program, PGLIFE_BACKEND=world):
        assert steps in ([3, 4, 5], [4, 5])
        assert found == expected


@on(NCCL)
@in_both_worlds
def test_a_new_process_skips_a_stage_and_has_its_tensors_on_the_gpu(accelerator, world):
    @pglife.stage("train", resume="run", ignore=SPIES)
    def train(argument):
        print("training")
        argument.to(gpu())
        wrapper = pglife.current().ddp(nn.Linear(2, 2).to(gpu()))
        return wrapper, torch.rand(3, device=gpu())

    def program():
        torch.manual_seed(0)  # which torch puts off, and which must not undo the record's state
        with pglife.world():
            wrapper, drawn = train(argument := nn.Linear(2, 2))
            with torch.no_grad():
                found = [drawn, argument.weight, wrapper(torch.ones(2))]
            found.append(torch.rand(3, device=gpu()))
            assert [each.device for each in found] == [gpu()] * 4
            return [each.tolist() for each in found]

    first = accelerator.run(program, PGLIFE_BACKEND=world)
    again = accelerator.start(program, PGLIFE_BACKEND=world)
    assert again.results == first
    assert "training" not in again.output


@on(NCCL)
def test_the_gpu_of_a_gloo_rank_follows_its_local_rank(accelerator):
    accelerator.need(2)

    @pglife.stage("train", resume="run")
    def train():
        print("training")
        torch.manual_seed(0)
        return nn.Linear(2, 2).to(gpu()), gpu(), torch.rand(2, device=gpu())

    def program():
        with pglife.world(backend="gloo"):
            model, device, drawn = train()
            assert model.weight.device == device == drawn.device == gpu()
            return torch.rand(2, device=gpu()).tolist()

    first = accelerator.run(program)
    moved = accelerator.start(program, each=lambda rank: {"LOCAL_RANK": 1 - rank})
    assert moved.results == first
    assert "training" not in moved.output


@on(NCCL)
def test_a_skip_repeats_a_seed_and_does_not_initialise_cuda(accelerator):
    @pglife.stage("prepare", resume="run", ignore=SPIES)
    def prepare():
        torch.manual_seed(7)
        counts = {"steps": 0}
        for _ in pglife.current().lockstep(range(2), keep={"counts": counts}):
            counts["steps"] += 1
        return torch.ones(2)

    def program():
        with pglife.world(backend="gloo"):
            prepare()
            pglife.map(abs, [1, 2])
            assert not torch.cuda.is_initialized()
            assert seeding.pending_seeds() == [("manual_seed_all", 7)]
            return torch.cuda.initial_seed()

    assert [accelerator.run(program, 1) for _ in range(2)] == [[7], [7]]


@on(NCCL)
@in_both_worlds
def test_the_record_of_a_loop_that_was_left_waits_for_its_copies(accelerator, world):
    def run():
        with anew(), pglife.stage("train", resume="run", ignore=SPIES) as stage:
            torch.cuda.set_device(gpu())
            value = torch.zeros(1000, device=gpu())
            for _ in stage.lockstep(range(3), keep={"value": value}):
                compute(0.5)
                value.add_(7)
                break
        return set(value.tolist())

    assert accelerator.run(lambda: [run(), run()], 1, PGLIFE_BACKEND=world) == [[{7}, {7}]]


@on(NCCL)
@pytest.mark.parametrize("timeout_comes", ["during the copy", "before the copy"])
def test_no_record_is_written_after_a_timeout(accelerator, timeout_comes):
    def await_a_fault_that_only_this_thread_sees():
        """As if pglife's watcher were slower than the rank, which it can be."""
        groups = runtime_here().job.scopes[-1].groups
        fault = groups.fault
        main = threading.main_thread()
        groups.fault = lambda: fault() if threading.current_thread() is main else None
        leaks.until(fault, "the timeout")

    def train():
        with pglife.stage(
            "train", resume="run", ignore=SPIES, timeout=accelerator.timeout
        ) as stage:
            groups = dist.new_group(), dist.new_group()
            value = torch.zeros(4, device=stage.device)
            for each in groups:
                dist.all_reduce(value, group=each)
            for _ in stage.lockstep(range(1), keep={"value": value}):
                work = dist.all_reduce(value, group=groups[stage.rank], async_op=True)
                if timeout_comes == "during the copy":
                    work.wait()
                else:
                    await_a_fault_that_only_this_thread_sees()

    def program():
        with companion():  # with which no deadlock can be proven
            return outcome(train)

    for error in accelerator.run(program):
        assert isinstance(error, pglife.StageTimeoutError)
    assert records_in(accelerator.jobs.folder / "run") == []
