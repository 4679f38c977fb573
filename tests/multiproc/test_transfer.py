"""``Stage.transfer``, between every kind of model."""

import copy
import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import pglife
from pglife import DeadlockError, PeerFailedError, StageMismatchError, UsageError
from pglife._teams import buckets
from pglife._teams.bridge import Bridge
from tests.support import leaks
from tests.support.accelerators import everywhere, outcome
from tests.support.training import caught, total

pooled = pytest.mark.pglife(world_size=4)
HALVES = {"learner": [2, 0], "actor": [1, 3]}


class Net(nn.Module):
    """Its sizes divide by no number of ranks, and its head is tied."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(11, 7), nn.Linear(7, 11, bias=False)
        self.module = nn.Sequential(nn.Linear(7, 13), nn.Linear(13, 7), nn.BatchNorm1d(7))
        self.scale = nn.Parameter(torch.rand(1))
        self.head.weight = self.embed.weight
        self.module(torch.rand(3, 7))
        self.module[2].num_batches_tracked += seed
        self.register_buffer("cache", torch.rand(seed + 1), persistent=False)

    def forward(self, tokens):
        return self.head(self.module(self.embed(tokens))) * self.scale


def tensor_parallel(net, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    return parallelize_module(
        net, mesh, {"module.0": ColwiseParallel(), "module.1": RowwiseParallel()}
    )


def sharded(net, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(net.module, mesh=mesh)
    return fully_shard(net, mesh=mesh)


def wrapped_inside(net):
    net.module = torch.compile(checkpoint_wrapper(net.module), backend="eager")
    return net


KINDS = {
    "plain": lambda net: net,
    "ddp": lambda net: pglife.current().ddp(net),
    "compiled": lambda net: torch.compile(
        pglife.current().ddp(wrapped_inside(net)), backend="eager"
    ),
    "fsdp": sharded,
    "tp": tensor_parallel,
}


def whole(model):
    found = [
        *model.parameters(),
        *(each for each in model.buffers() if each.dim() != 1 or len(each) == 7),
    ]
    return [
        (each.full_tensor() if isinstance(each, DTensor) else each).detach().clone()
        for each in found
    ]


def require_equal(model, expected):
    for mine, theirs in zip(whole(model), whole(expected), strict=True):
        assert torch.equal(mine, theirs.to(mine.dtype))


@pooled
@pytest.mark.parametrize("source", KINDS)
@pytest.mark.parametrize(
    ("parts", "bucket"),
    [(HALVES, buckets.BUCKET), ({"learner": [3], "actor": [0, 1, 2]}, 40)],
    ids=["halves", "small buckets"],
)
def test_from_each_kind_to_each_kind_and_back(source, parts, bucket, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET", bucket)
    with pglife.split("rl", parts) as s:
        for receiver in KINDS:
            is_learner = s.part == "learner"
            model = KINDS[source if is_learner else receiver](Net(1 if is_learner else 2))
            s.transfer(model, source="learner")
            require_equal(model, Net(1))
            for each in model.parameters():
                each.data.mul_(0 if is_learner else 2)
            s.transfer(model, source="actor")
            for each in model.parameters():
                each.data.div_(2)
            require_equal(model, Net(1))


def test_shards_of_shards(jobs):
    def two_ways(net):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        net.module[0], net.module[1] = nn.Linear(7, 12), nn.Linear(12, 7)
        return sharded(tensor_parallel(net, mesh["tp"]), mesh["dp"])

    def program():
        with pglife.split("rl", {"four": range(4), "one": [4]}) as s:
            model = Net(s.job_rank // 4)
            if s.part == "four":
                model = two_ways(model)
            else:
                model.module[0], model.module[1] = nn.Linear(7, 12), nn.Linear(12, 7)
            found = [whole(model)]
            s.transfer(model, source="four")
            found.append(whole(model))
            for each in model.parameters():
                each.data.mul_(1 if s.part == "four" else 3)
            s.transfer(model, source="one")
            return [[each.tolist() for each in state] for state in (*found, whole(model))]

    four, *_, one = jobs.run(program, 5)
    assert one[0] != four[0] == four[1] == one[1] != one[2] == four[2]


@pooled
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_receiver_keeps_its_dtype_and_its_memory(dtype):
    with pglife.split("rl", HALVES) as s:
        model = sharded(Net(1)) if s.part == "learner" else Net(2).to(dtype)
        before = [(each.dtype, each.data_ptr()) for each in model.parameters()]
        s.transfer(model, source="learner", to="actor")
        require_equal(model, Net(1))
        assert before == [(each.dtype, each.data_ptr()) for each in model.parameters()]


@pooled
@pytest.mark.parametrize("given", ["the module", "its parts", "an old state dict"])
def test_a_sharded_actor_that_has_run_a_forward_uses_the_new_weights(given):
    tokens = torch.arange(5)
    with pglife.split("rl", HALVES) as s, torch.no_grad():
        model = Net(1) if s.part == "learner" else fully_shard(Net(2), reshard_after_forward=False)
        model.eval()(tokens)  # at which torch 2.8 moves uneven shards
        old = model.state_dict()
        parts = {**dict(model.named_children()), "scale": model.scale}
        state = {"the module": model, "its parts": parts}.get(given, old)
        model(tokens)
        s.transfer(state, source="learner")
        assert torch.equal(model(tokens), Net(1).eval()(tokens))
        if s.part == "actor":
            with pytest.raises(UsageError, match="a copy that FSDP gathers"):
                s.transfer(dict(model.named_parameters()), source="learner")


@pooled
def test_an_actor_under_autocast_uses_the_new_weights():
    with pglife.split("rl", HALVES) as s, torch.autocast("cpu"):
        nn.init.constant_((model := nn.Linear(1, 1, bias=False)).weight, s.part == "learner")
        model(torch.ones(1))
        s.transfer(model, source="learner")
        assert model(torch.ones(1)).item() == 1


@pooled
def test_large_odd_and_untied_tensors():
    def make(seed):
        torch.manual_seed(seed)
        large = torch.rand(400, 400)
        return {
            "large": large,
            "alias": large if seed == 1 else torch.rand(400, 400),
            "turned": torch.rand(500, 300).t() if seed == 1 else torch.rand(300, 500),
            "images": torch.rand(8, 3, 99, 99).to(memory_format=torch.channels_last),
            "more": {0: torch.rand(3) > 0.5, "step": torch.tensor(seed), "none": torch.ones(0, 2)},
            "net": nn.Linear(2, 2),
        }

    with pglife.split("rl", HALVES) as s:
        with torch.inference_mode(s.job_rank == 3):
            state = make(1 if s.part == "learner" else 2)
        s.transfer(state, source="learner")
    expected = make(1)
    torch.testing.assert_close(state.pop("net").state_dict(), expected.pop("net").state_dict())
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


@pooled
def test_autograd_sees_the_change_on_a_receiver_and_none_on_the_source():
    with pglife.split("rl", HALVES) as s:
        model = nn.Linear(400, 400)
        loss = model(torch.ones(400, requires_grad=True)).sum()
        s.transfer(model, source="learner")
        if s.part == "learner":
            loss.backward()
        else:
            assert "modified by an inplace operation" in str(caught(loss.backward))


@pooled
def test_later_calls_reuse_the_plan_until_a_tensor_changes(monkeypatch):
    planned, real = [], Bridge.pass_bytes
    monkeypatch.setattr(Bridge, "pass_bytes", lambda *a: planned.append(1) or real(*a))
    with pglife.split("rl", {"learner": [0], "actor": [1], "judge": [2], "idle": [3]}) as s:
        a, b = {"a": torch.zeros(2)}, {"b": torch.zeros(3)}
        for step in range(1, 5):
            if s.part == "learner":
                a["a"] += 1
                b["b"] = torch.full([3], step, dtype=torch.half if step == 4 else torch.float)
            with pglife.stage("inside") as inner:
                inner.parent.transfer(a, source="learner", to=["actor", "judge"])
            s.transfer(b, source="learner", to={"actor"})
        dist.destroy_process_group()
        s.transfer(a, source="learner", to=["judge", "actor"])
    expected = {"learner": (4, 4, 3), "actor": (4, 4, 3), "judge": (4, 0, 1), "idle": (0, 0, 0)}
    assert (a["a"][0], b["b"][0], len(planned)) == expected[s.part]


DIFFERENT = {
    "'w' is not the same.*float\\[3\\]": lambda: {"a": torch.ones(2), "w": torch.ones(3)},
    "'v' is not the same.*no such tensor": lambda: {"a": torch.ones(2), "v": torch.ones(2)},
    "'w' is not the same.*int64": lambda: {"a": torch.ones(2), "w": torch.ones(2).long()},
    "'a' and 'w' are two tensors in the source": lambda: dict.fromkeys("aw", torch.ones(2)),
}


@pooled
@pytest.mark.parametrize("message", DIFFERENT)
@pytest.mark.parametrize("after_a_good_one", [False, True])
def test_a_difference_is_named_before_anything_is_overwritten(
    pglife_stage, message, after_a_good_one
):
    state = {"a": torch.ones(2), "w": torch.ones(2)}
    if pglife_stage.rank in HALVES["learner"]:
        state = {"a": torch.zeros(2), "w": torch.zeros(2)}
    elif pglife_stage.rank == 3:
        state = DIFFERENT[message]()
    before = copy.deepcopy(state)
    with (
        pytest.raises(StageMismatchError, match=f"(?s){message}") as raised,
        pglife.split("rl", HALVES) as s,
    ):
        if after_a_good_one:
            s.transfer({"a": torch.ones(2), "w": torch.ones(2)}, source="learner")
        s.transfer(state, source="learner")
    assert 3 in raised.value.ranks
    torch.testing.assert_close(state, before)


@pooled
def test_shards_that_do_not_make_up_the_tensor_are_refused():
    with (
        pytest.raises(StageMismatchError, match="do not make up the tensor 'w'"),
        pglife.split("rl", HALVES) as s,
    ):
        mesh, tensor = init_device_mesh("cpu", (2,)), torch.ones(4)
        is_sharded = s.part == "learner" and s.rank == 0
        local = distribute_tensor(tensor, mesh, [Shard(0)])
        s.transfer({"w": local if is_sharded else tensor}, source="learner")


@pooled
def test_bad_arguments(pglife_stage):
    class Converting(nn.Linear):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            destination["weight"] = self.weight.t()

    def refuses(message, state, **options):
        with pytest.raises(UsageError, match=message):
            s.transfer(state, **{"source": "learner", **options})

    with pytest.raises(UsageError, match="which has no parts"):
        pglife_stage.transfer({}, source="a")
    with pglife.split("rl", HALVES) as s:
        good, mesh = {"w": torch.ones(2)}, init_device_mesh("cpu", (2,))
        refuses("source='Learner' does not name a part.*'learner', 'actor'", good, source="Learner")
        refuses("source=0 is not a string", good, source=0)
        refuses(r"to=\[\] does not name", good, to=[])
        refuses("holds the source", good, to=["actor", "learner"])
        refuses("was given a Tensor", good["w"])
        refuses("holds no tensor", nn.ReLU())
        refuses("'step', which is a int", {**good, "step": 3})
        refuses("no memory yet", nn.Linear(2, 2, device="meta"))
        refuses("no memory yet", nn.LazyLinear(2))
        refuses("sparse", {"w": torch.ones(2).to_sparse()})
        if s.part == "actor":
            refuses("is expanded", {"w": torch.ones(1).expand(2)})
            refuses("no parameter or buffer to write into", Converting(2, 2))
        s.transfer(good, source="learner")
    with pytest.raises(Exception) as raised, pglife.split("rl", HALVES) as s:
        mesh = init_device_mesh("cpu", (2,))
        s.transfer({"w": DTensor.from_local(good["w"], mesh, [Partial()])}, source="learner")
    assert pglife.caused_by(raised.value, UsageError) and "Redistribute" in str(raised.value)


def goes_wrong(mistake):
    def body():
        with pglife.split("rl", HALVES) as s:
            state = {"w": torch.ones(2)}
            s.transfer(state, source="learner")
            mistake(s, state)

    return caught(body)


@pooled
@pytest.mark.parametrize("part", HALVES)
def test_a_missing_call_is_a_deadlock(part):
    error = goes_wrong(lambda s, state: s.part != part and s.transfer(state, source="learner"))
    assert type(error) is DeadlockError and error.ranks == tuple(sorted(HALVES[part]))
    assert "did not call transfer()" in str(error) and "test_transfer.py" in str(error)


@pooled
def test_parts_that_name_different_sources():
    error = goes_wrong(lambda s, state: s.transfer(state, source=s.part))
    assert type(error) is DeadlockError and "the same `source` and `to`" in str(error)
    assert "transfer(source='actor', to=['learner'])" in str(error)


@pooled
@pytest.mark.parametrize("rank", [2, 3])
def test_a_failure_in_the_middle_is_reported_like_any_other(pglife_stage, monkeypatch, rank):
    def mistake(s, state):
        if s.job_rank == rank:
            monkeypatch.setattr(Bridge, "start", lambda *_: 1 / 0)
        s.transfer(state, source="learner")

    error = goes_wrong(mistake)
    assert type(error) is (ZeroDivisionError if pglife_stage.rank == rank else PeerFailedError)
    assert total() == 4


@pooled
def test_a_split_frees_its_transfers_group():
    before = leaks.resources()[0]
    with pglife.split("rl", HALVES) as s:
        s.transfer({"w": torch.ones(2)}, source="learner")
    assert leaks.resources()[0] <= before


def test_a_rank_that_dies_in_a_transfer(jobs):
    def program():
        with pglife.world(strict=True), pglife.split("rl", {"a": [0], "b": [1, 2]}) as s:
            s.transfer(state := {"w": torch.ones(2)}, source="b")
            if s.job_rank == 1:
                Bridge.start = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            s.transfer(state, source="b")

    job = jobs.start(lambda: outcome(program), 3, tidy=False)
    assert [(type(job[n].result), job[n].result.ranks) for n in (0, 2)] == [
        (pglife.PeerLostError, (1,))
    ] * 2
    assert job[1].wait() == -signal.SIGKILL


@everywhere
def test_on_an_accelerator(accelerator):
    def program():
        with pglife.split("rl", {"learner": [1], "actor": [0]}) as s:
            state = {"large": torch.ones(200_000), "small": torch.ones(3)}
            state = {name: (each * s.job_rank).to(s.device) for name, each in state.items()}
            state["host"] = torch.full([2], float(s.job_rank))
            used, real = [], Bridge.start
            Bridge.start = lambda *a: used.append(a[1].device) or real(*a)
            s.transfer(state, source="learner")
            return set(used) == {s.device}, [each.cpu().sum().item() for each in state.values()]

    assert accelerator.run(program) == [(True, [200_000, 3, 2])] * 2
