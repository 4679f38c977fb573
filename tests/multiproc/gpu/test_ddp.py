"""DDP over a module that is split over a rank's two GPUs, and FSDP2 in a stage."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import pglife
from pglife._torch import names, relay
from pglife._torch.adapters.nccl import kind_of
from tests.support import leaks, mistakes, training
from tests.support.accelerators import IS_NCCL2, NCCL, compute, on, outcome
from tests.support.runs import anew, ask_to_stop, stopped
from tests.support.training import assert_close, weights

TINY_BUCKETS = {"bucket_cap_mb": 1e-5}  # one for each parameter, once they have been rebuilt


class Halves(nn.Module):
    def __init__(self, first, second, seed=0, spare=False):
        super().__init__()
        torch.manual_seed(seed)
        self.first = nn.Linear(4, 8).to(first)
        self.second = nn.Linear(8, 2).to(second)
        self.spare = nn.Linear(2, 2).to(second) if spare else None
        self.register_buffer("near", torch.rand(8).to(first))
        self.register_buffer("far", torch.rand(2).to(second))

    def forward(self, inputs):
        hidden = (self.first(inputs.to(self.near.device)) + self.near).tanh()
        return self.second(hidden.to(self.far.device)) + self.far


def backward(net, batch, rows=slice(None), scale=1.0):
    inputs, targets = (each[rows] for each in batch)
    outputs = net(inputs)
    loss = nn.functional.mse_loss(outputs, targets.to(outputs.device))
    (loss * scale).backward()


def train(net, rank=0, size=1, steps=training.STEPS, before_step=lambda: None):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for batch in training.batches()[:steps]:
        before_step()
        optimizer.zero_grad(set_to_none=False)
        backward(net, batch, slice(rank, None, size))
        optimizer.step()
    return weights(net)


def alone(**options):
    return train(Halves("cpu", "cpu", **options))


def on_two_devices(program, **options):
    return pglife.world(devices_per_rank=2, **options)(program)


@on(NCCL)
def test_a_module_on_two_gpus_reaches_the_weights_of_one_process(accelerator):
    accelerator.need(4)

    def wrapped(stage, order=(0, 1), spare=False, **options):
        # Only the initial sync gives the other rank the first one's parameters and buffers.
        devices = [stage.devices[each] for each in order]
        net = stage.ddp(Halves(*devices, seed=stage.rank, spare=spare), **TINY_BUCKETS, **options)
        assert type(net) is DistributedDataParallel
        assert net.process_group is dist.group.WORLD
        return net

    def with_options(**options):
        return lambda stage: train(wrapped(stage, **options), stage.rank, 2)

    def by_hand(stage):
        net = DistributedDataParallel(Halves(*stage.devices, seed=stage.rank))
        return train(net, stage.rank, 2)

    def with_drifting_buffers(stage):
        net = wrapped(stage)
        return train(net, stage.rank, 2, before_step=lambda: net.module.far.add_(stage.rank))

    def with_a_hook(stage):
        net = wrapped(stage)
        devices = set()

        def hook(group, bucket):
            def note(future):
                assert future.value().device == bucket.buffer().device
                devices.add(future.value().device)
                return future.value()

            return default_hooks.allreduce_hook(group, bucket).then(note)

        net.register_comm_hook(None, hook)
        reached = train(net, stage.rank, 2)
        assert devices == set(stage.devices)
        return reached

    def accumulating(stage):
        net = wrapped(stage)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for batch in training.batches():
            optimizer.zero_grad()
            with net.no_sync():
                backward(net, batch, slice(stage.rank, None, 4), scale=0.5)
            backward(net, batch, slice(stage.rank + 2, None, 4), scale=0.5)
            optimizer.step()
        return weights(net)

    def joining(stage):
        # Both ranks see whole batches, so the average is one process's gradient to the end.
        net = wrapped(stage, order=(1, 0), spare=True, find_unused_parameters=True)
        with net.join(divide_by_initial_world_size=False):
            train(net, steps=training.STEPS if stage.rank else 2)
        return weights(net)

    def with_a_slow_device(index):
        def case(stage):
            net = wrapped(stage)

            def delay(gradient):
                with torch.cuda.device(stage.devices[index]):
                    compute(0.03 * (1 + stage.rank))

            net.module.second.weight.register_hook(delay)
            return train(net, stage.rank, 2)

        return case

    cases = {
        "plain": with_options(),
        "second device first": with_options(order=(1, 0)),
        "wholly on the second device": with_options(order=(1, 1)),
        "static graph": with_options(static_graph=True),
        "bucket views": with_options(gradient_as_bucket_view=True),
        "spare layer": with_options(order=(1, 0), spare=True, find_unused_parameters=True),
        "spare layer and join": joining,
        "by hand": by_hand,
        "buffers": with_drifting_buffers,
        "hook": with_a_hook,
        "no_sync": accumulating,
        "slow first device": with_a_slow_device(0),
        "slow second device": with_a_slow_device(1),
    }

    def program():
        reached = {}
        for name, case in cases.items():
            with pglife.stage(name, reuse=True) as stage:
                reached[name] = case(stage)
        return reached

    for reached in accelerator.run(on_two_devices(program)):
        assert list(reached) == list(cases)
        for name, found in reached.items():
            print(name)  # which names the case if it fails
            assert_close(found, alone(spare="spare" in name))


@on(NCCL)
def test_collectives_on_the_second_gpu_give_what_they_give_on_the_first(accelerator):
    accelerator.need(4)

    def collectives(rank, device):
        def own(size=2):
            return torch.arange(size, dtype=torch.float32, device=device) + 10 * (rank + 1)

        found = {name: own() for name in ("sum", "later", "broadcast", "reduce", "scattered")}
        dist.all_reduce(found["sum"])
        work = dist.all_reduce(found["later"], dist.ReduceOp.MAX, async_op=True)
        work.wait()
        assert work.get_future().value()[0].data_ptr() == found["later"].data_ptr()
        dist.broadcast(found["broadcast"], 1)
        dist.reduce(found["reduce"], 0)
        dist.reduce_scatter(found["scattered"], [own(), 2 * own()])
        gathered = [own(), own()]
        dist.all_gather(gathered, own())
        found["gathered"] = torch.cat(gathered)
        found["exchanged"] = own()
        dist.all_to_all_single(found["exchanged"], own())
        with torch.inference_mode():
            found["inference"] = own()
            dist.all_reduce(found["inference"])
        return {name: each.tolist() for name, each in found.items()}

    def program():
        with pglife.stage("train") as stage:
            return [collectives(stage.rank, each) for each in stage.devices]

    for first, second in accelerator.run(on_two_devices(program)):
        assert first["sum"] == [30, 32]
        assert second == first


@on(NCCL)
def test_a_wrapper_on_two_gpus_is_retired_and_leaves_nothing(accelerator):
    accelerator.need(4)

    def used(devices):
        leaks.await_freeing()
        gc.collect()
        return [torch.cuda.memory_allocated(each) for each in devices], leaks.resources()[1]

    def program():
        levels = []
        with pglife.world(devices_per_rank=2) as root:
            module = Halves(*root.devices)
            for _ in range(3):
                with pglife.stage("train") as stage:
                    net = stage.ddp(module)
                    train(net, stage.rank, 2)
                levels.append(used(root.devices))
            with torch.no_grad():
                assert net(torch.ones(4)).device == root.devices[1]
            refusal = outcome(lambda: train(net))
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        assert not has_kernel("c10d::allreduce_", "BackendSelect")
        return levels, refusal

    for levels, refusal in accelerator.run(program):
        assert levels[1] == levels[2]
        assert isinstance(refusal, pglife.UsageError)


@on(NCCL)
def test_failures_on_the_second_gpu_are_reported(accelerator):
    accelerator.need(4)

    def raising(stage, net):
        train(net, stage.rank, 2)
        if stage.rank == 1:
            raise OSError("disk")
        train(net, stage.rank, 2)

    def stuck_in_a_backward(stage, net):
        train(net, stage.rank, 2)
        outputs = net(torch.ones(4))
        if stage.rank == 0:
            outputs.sum().backward()
            net.module.second.weight.grad.sum().item()
        stage.barrier()

    def stuck_in_a_collective(stage, net):
        if stage.rank == 0:
            value = torch.ones(1, device=stage.devices[1])
            dist.all_reduce(value, async_op=True).wait()
            value.item()
        stage.barrier()

    def attempt(body):
        with pglife.stage("train") as stage:
            body(stage, stage.ddp(Halves(stage.devices[1], stage.devices[1])))

    def program():
        bodies = raising, stuck_in_a_backward, stuck_in_a_collective
        errors = [outcome(lambda body=body: attempt(body)) for body in bodies]
        with pglife.stage("next") as stage:
            return errors, train(stage.ddp(Halves(*stage.devices)), stage.rank, 2)

    for (raised, in_backward, in_collective), reached in accelerator.run(on_two_devices(program)):
        assert pglife.caused_by(raised, OSError)
        assert isinstance(in_backward, pglife.DeadlockError)
        assert "backward" in str(in_backward)
        assert isinstance(in_collective, pglife.DeadlockError)
        assert "all_reduce" in str(in_collective)
        assert_close(reached, alone())


@on(NCCL)
def test_strict_compares_the_replicas_on_both_gpus(accelerator):
    accelerator.need(4)

    def attempt(drift):
        with pglife.stage("train") as stage:
            net = stage.ddp(Halves(*stage.devices))
            net.module.second.bias.data.add_(drift * stage.rank)
            return train(net, stage.rank, 2)

    def program():
        return attempt(0), outcome(lambda: attempt(1))

    for reached, error in accelerator.run(on_two_devices(program, strict=True)):
        assert_close(reached, alone())
        assert "second.bias" in str(error)


@on(NCCL)
def test_a_module_on_two_gpus_is_resumed_and_skipped(accelerator):
    accelerator.need(4)

    @pglife.stage("train", resume="run")
    def fit(module):
        stage = pglife.current()
        for name, device in zip(("first", "second"), stage.devices, strict=True):
            getattr(module, name).to(device)
        module.near = module.near.to(stage.devices[0])
        module.far = module.far.to(stage.devices[1])
        net = stage.ddp(module)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        keep = {"net": net, "optimizer": optimizer}
        for batch in (loop := stage.lockstep(training.batches(), keep=keep)):
            print("training")
            optimizer.zero_grad()
            backward(net, batch, slice(stage.rank, None, 2))
            optimizer.step()
            if loop.index == 1:
                ask_to_stop()

    def run():
        with anew(devices_per_rank=2):
            fit(module := Halves("cpu", "cpu"))
            devices = pglife.current().devices
            places = [devices.index(each.device) for each in module.state_dict().values()]
            return weights(module), places

    def program():
        stopped(run)
        return run(), run()

    job = accelerator.start(program)
    for resumed, skipped in job.results:
        assert_close(resumed[0], alone())
        assert resumed[1] == [0, 1, 0, 0, 1, 1]
        assert skipped == resumed
    assert job[0].output.count("training\n") == training.STEPS


@on(NCCL)
def test_transfer_between_modules_on_two_gpus(accelerator):
    accelerator.need(4)

    def program():
        with pglife.split("rl", {"actor": [0], "learner": [1]}) as stage:
            if stage.part == "learner":
                net = stage.ddp(Halves(*stage.devices))
                train(net)
            else:
                net = Halves(*reversed(stage.devices), seed=1)
            stage.transfer(net, source="learner")
            return weights(net)

    for reached in accelerator.run(on_two_devices(program)):
        assert_close(reached, alone())


@on(NCCL)
def test_fsdp2_in_two_stages(accelerator):
    def program():
        reached = []
        for seed in range(2):
            with pglife.stage("train") as stage:
                net = fully_shard(training.model(seed).to(stage.device))
                optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
                for batch in training.batches(seed):
                    optimizer.zero_grad()
                    backward(
                        net, [each.to(stage.device) for each in batch], slice(stage.rank, None, 2)
                    )
                    optimizer.step()
                whole = [each.full_tensor().flatten() for each in net.parameters()]
                reached.append(torch.cat(whole).tolist())
        return reached

    for reached in accelerator.run(program):
        assert_close(reached, [training.alone(0), training.alone(1)])


@on(NCCL)
def test_what_only_some_ranks_use_under_fsdp2_is_named(accelerator):
    def train_experts(is_sharded_alone):
        device = pglife.current().device
        model = mistakes.Experts().to(device)
        for each in model.experts if is_sharded_alone else ():
            fully_shard(each)
        mistakes.train_experts(fully_shard(model), device)

    def program():
        # On the old NCCL, only the timeout ends the first mistake.
        timeouts = {False: 40 if IS_NCCL2 else 10, True: 40}
        stages = {e: pglife.stage("train", timeout=timeouts[e])(train_experts) for e in timeouts}
        return [str(training.caught(stage, each)) for each, stage in stages.items()]

    for parameters, module in accelerator.run(program, tidy=False):
        assert "experts.1.weight, experts.1.bias got no gradient on rank 1" in parameters
        assert "experts.1 ran on other ranks in a step, but not on rank 1" in module


@on(NCCL)
def test_torch_has_the_names_that_the_relay_uses(accelerator):
    if kind_of("nccl").serves_one_device:
        operators = (f"torch:ops.c10d.{name}.default._schema" for name in relay.OPERATORS)
        assert names.missing([*relay.NEEDED, *operators]) == []
    else:
        pytest.skip("the old NCCL serves every device")
