"""``map``, ``share``, ``split`` and ``transfer`` on CUDA tensors."""

import collections
import os
import time

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import pglife
from pglife._teams.bridge import Bridge
from tests.support import training
from tests.support.accelerators import NCCL, compute, on, outcome
from tests.support.runs import anew
from tests.support.training import assert_close, weights

in_both_worlds = pytest.mark.parametrize("world", ["nccl", "gloo"])
PARTS = {"actor": [0], "learner": [1]}


def gpu():
    """Make the rank's GPU current, as a script would where the stage has none."""
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


@on(NCCL)
@in_both_worlds
def test_a_map_draws_alike_on_any_team_and_keeps_the_callers_state(accelerator, world):
    attempts = collections.Counter()

    def draw(item):
        attempts[item] += 1
        drawn = torch.rand(3, device=gpu())
        if attempts[item] == 1 and item == 20:
            raise OSError
        compute(0.02)
        return drawn + item

    def sweep(**options):
        with anew():
            torch.manual_seed(0)
            torch.rand(3, device=gpu())
            results = pglife.map(draw, [10, 20, 30], retries=1, **options)
            assert {each.device.type for each in results} == {"cpu"}
            return [each.tolist() for each in results], torch.rand(3, device=gpu()).tolist()

    def program():
        torch.manual_seed(0)
        without_a_map = [torch.rand(3, device=gpu()).tolist() for _ in range(2)][1]
        first = sweep(resume="run", ignore="attempts")
        attempts.clear()
        skipped = sweep(resume="run", ignore="attempts")
        assert not attempts
        return without_a_map, first, skipped, sweep(ranks_each=2)

    results = accelerator.run(program, PGLIFE_BACKEND=world)
    for without_a_map, first, skipped, in_one_team in results:
        assert first[1] == without_a_map
        assert first == skipped == in_one_team
    assert results[0] == results[1]


@on(NCCL)
@in_both_worlds
def test_a_shared_wrapper_arrives_on_the_cpu_and_works_there(accelerator, world):
    @pglife.stage("train", ranks=[0], share=True)
    def fit():
        net = pglife.current().ddp(training.model().to(gpu()))
        training.train(net, device=gpu())
        large = torch.zeros(2**16, device=gpu())
        compute(0.2)
        return net, large.add_(3)

    def program():
        net, large = fit()
        with torch.no_grad():
            outputs = net(torch.ones(4))
        return large.device.type, set(large.tolist()), weights(net), outputs.tolist()

    first, other = accelerator.run(program, PGLIFE_BACKEND=world)
    assert other[:2] == ("cpu", {3})
    assert_close(other[2], training.alone())
    assert_close(other[3], first[3])


@on(NCCL)
@pytest.mark.parametrize(("world", "kind"), [("nccl", "ddp"), ("gloo", "ddp"), ("nccl", "fsdp")])
def test_transfer_brings_each_version_of_the_weights(accelerator, world, kind):
    @pglife.split("rl", PARTS, share=True)
    def play():
        stage = pglife.current()
        torch.manual_seed(stage.job_rank)
        policy = nn.Linear(400, 400).to(gpu())  # whose weight is a broadcast of its own
        if stage.part == "learner":
            policy = stage.ddp(policy) if kind == "ddp" else fully_shard(policy)
        versions = []
        for _ in range(2):
            if stage.part == "learner":
                compute(0.1)
                with torch.no_grad():
                    for each in policy.parameters():
                        each.mul_(2)
            stage.transfer(policy, source="learner")
            parts = (getattr(each, "to_local", each.detach)() for each in policy.parameters())
            versions.append(torch.cat([each.detach().flatten() for each in parts]))
        return torch.stack(versions).cpu()

    torch.manual_seed(1)
    start = torch.tensor(weights(nn.Linear(400, 400)))
    for found in accelerator.run(lambda: play(), PGLIFE_BACKEND=world):
        assert torch.equal(found["actor"], torch.stack([2 * start, 4 * start]))
        assert torch.equal(found["learner"], found["actor"])


@on(NCCL)
def test_a_transfer_that_fails_leaves_no_garbage_in_the_weights(accelerator):
    def fail_at_the_next_broadcast():
        def start(*_):
            time.sleep(0.3)  # in which the actor queues its own
            raise OSError("the learner has failed")

        Bridge.start = start

    def program():
        state = {}

        def play():
            with pglife.split("rl", PARTS) as stage:
                state["weight"] = torch.full([400, 400], 1.0 + stage.job_rank, device=stage.device)
                stage.transfer(state, source="learner")
                if stage.part == "learner":
                    fail_at_the_next_broadcast()
                stage.transfer(state, source="learner")

        return outcome(play), set(state["weight"].flatten().tolist())

    for error, values in accelerator.run(program):
        assert pglife.caused_by(error, OSError)
        assert values == {2}
