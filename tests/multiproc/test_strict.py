"""``strict``: calls that differ are stopped before they start, and those that may differ pass."""

import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.fsdp import fully_shard

import pglife
from pglife import StageMismatchError, UsageError
from pglife._core import ops
from pglife._rendezvous.values import Variables
from pglife._torch.following.hooks import has_hooks
from tests.multiproc.test_protect import report_of, start
from tests.support import training, waits
from tests.support.training import caught, total
from tests.support.waits import one

strictly = pytest.mark.pglife(world_size=3, strict=True)


def report(body, ranks):
    error = caught(pglife.stage("train", timeout=25)(lambda: body(pglife.current())))
    assert (type(error), error.ranks) == (StageMismatchError, ranks), error
    assert total() == 3
    return re.sub(" +", " ", str(error)).split("\n")


def gathered(batch):
    dist.all_gather([torch.empty_like(batch) for _ in range(3)], batch)


MISTAKES = {
    "sizes": (lambda odd: gathered(torch.ones(4 - odd, 8)), "all_gather(float32[3, 8])"),
    "shapes": (
        lambda odd: dist.all_reduce(torch.ones(2 + odd, 3 - odd)),
        "(float32[3, 2], op=SUM)",
    ),
    "dtypes": (lambda odd: dist.broadcast(one().int() if odd else one(), 0), "(int32[1], src=0)"),
    "roots": (lambda odd: dist.reduce(one(), int(odd)), "reduce(float32[1], dst=1, op=SUM)"),
    "reduce ops": (
        lambda odd: dist.all_reduce(one(), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM),
        "op=MAX)",
    ),
    "collectives": (lambda odd: dist.barrier() if odd else total(), "barrier()"),
    "sizes of parts": (
        lambda odd: dist.all_to_all_single(one(3 + 3 * odd), one(3 + 3 * odd)),
        "[6])",
    ),
}


@strictly
@pytest.mark.parametrize("odd", [0, 2])
@pytest.mark.parametrize("term", MISTAKES)
def test_the_odd_rank_comes_first(term, odd):
    call, shown = MISTAKES[term]
    cause, first, second, _ = report(lambda s: call(s.rank == odd), (odd,))
    assert cause.endswith(f"different {term.removesuffix(' of parts')}")
    assert (first.startswith(f" rank {odd} "), shown in first) == (True, True), first
    assert ("test_strict.py:" in first, second.startswith(" ranks ")) == (True, True)


@strictly
def test_a_call_from_cpp_is_compared_where_torch_has_hooks():
    if not has_hooks():
        pytest.skip("this torch has none")
    lines = report(lambda s: functional.all_gather_tensor(one(1 + (s.rank == 1)), 0, s.group), (1,))
    assert "all_gather(float32[2])" in lines[1]


@pytest.mark.real_timings
@strictly
@pytest.mark.filterwarnings("ignore:.* is deprecated", "ignore:Implicitly cleaning up")
def test_every_healthy_call_passes(pglife_stage):
    """In one stage, so that each has to leave the ranks' numbers in step for the next."""
    with pglife.stage("all") as s:
        for prepare in waits.WAITS.values():
            prepare(s)()
    assert "different sizes" in report(lambda s: gathered(one(1 + (s.rank == 1))), (1,))[0]


@strictly
def test_calls_that_may_rightly_differ(pglife_stage):
    s = pglife_stage
    received = torch.zeros(6)
    dist.all_to_all_single(received, one(3 * (s.rank + 1)), [1, 2, 3], [s.rank + 1] * 3)
    dist.all_gather_object(objects := [None] * 3, "x" * 100 * s.rank)
    dist.all_reduce(sparse := torch.eye(3)[s.rank].to_sparse())
    assert (received.sum(), len(objects[2]), sparse.sum()) == (6, 200, 3)
    if s.rank == 0:  # it waits for nobody
        work = dist.all_reduce(one(), async_op=True)
    s.barrier()
    work.wait() if s.rank == 0 else total()


@strictly
def test_join_with_unused_parameters(pglife_stage):
    """A rank that has joined launches from Python what the others launch from C++."""
    net = pglife_stage.ddp(training.model(), find_unused_parameters=True)
    with net.join():
        for _ in range(2 + pglife_stage.rank):
            net(torch.ones(1, 4)).sum().backward()
    assert total() == 3


@strictly
def test_its_keys_do_not_grow(pglife_stage):
    def keys():
        for _ in range(50):
            total()
        pglife_stage.barrier()
        count = training.runtime_here().job.store.ask(ops.count_keys())
        pglife_stage.barrier()
        return count

    assert abs(keys() - keys()) < 10


def train(s, rate, net=None):
    net = net or s.ddp(training.model())
    groups = [
        {"params": net.module[0].parameters()},
        {"params": net.module[2].parameters(), "lr": rate},
    ]
    training.train(net, s.rank, 3, optimizer=torch.optim.SGD(groups, lr=0))
    return net


@strictly
@pytest.mark.parametrize("kept", ["wrapper", "module", "nothing"])
def test_replicas_that_have_drifted(kept):
    def body(s):
        net = train(s, 0.2 if s.rank == 1 else 0.1)
        net.requires_grad_(False)  # as a teacher would be
        held.append({"wrapper": net, "module": net.module}.get(kept))

    held = []
    lines = report(body, (1,))
    assert lines[0].endswith("differ, first in parameter '2.weight'")
    assert (lines[1].startswith(" rank 1 "), "learning rate" in lines[-1]) == (True, True)


@strictly
def test_replicas_that_agree_or_need_not(pglife_stage):
    with pglife.stage("train") as s:
        net = train(s, 0.1)
        again = train(s, 0.1, s.ddp(train(s, 0.1).module))
        normed = s.ddp(nn.BatchNorm1d(4))
        normed(torch.randn(3, 4) + s.rank).sum().backward()
    assert training.weights(net) != training.weights(again)


CHANGES = {
    "best weights": lambda s, net: s.rank or net.load_state_dict(training.model(1).state_dict()),
    "export": lambda s, net: s.rank or net.half(),
    "sharding": lambda s, net: fully_shard(net, mesh=waits.mesh(s)),
}


@strictly
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_training_is_no_drift(change):
    with pglife.stage("train") as s:
        net = train(s, 0.1)
        CHANGES[change](s, net.module)
    assert total() == 3


@pytest.mark.pglife(world_size=3)
def test_it_is_off_by_default(pglife_stage):
    with pglife.stage("train") as s:
        dist.all_reduce(torch.ones(2, 3) if s.rank else torch.ones(3, 2))
        dist.all_gather_object(found := [None] * 3, training.weights(train(s, 0.1 * s.rank)))
    assert found[0] != found[1]


@pytest.mark.parametrize("mistake", ["sizes", "rates"])
def test_under_protection(jobs, mistake):
    def program():
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        net = nn.parallel.DistributedDataParallel(training.model())
        training.train(
            net, rank, 3, optimizer=torch.optim.SGD(net.parameters(), lr=0.1 + (rank == 1))
        )
        gathered(one(1 + (rank == 1 and mistake == "sizes")))
        dist.destroy_process_group()

    job = start(jobs, program, 3, PGLIFE_STRICT=" True\r")
    assert (set(job.wait()) - {0}, "StageMismatchError" in report_of(job)) == ({1}, True)


def test_an_argument_beats_the_variable(jobs):
    def program():
        with pglife.world(strict=False):
            dist.all_reduce(torch.ones(2, 3) if dist.get_rank() else torch.ones(3, 2))
            with (
                pytest.raises(UsageError, match="strict=True. conflicts"),
                pglife.world(strict=True),
            ):
                pass
        with pytest.raises(StageMismatchError), pglife.world():
            dist.all_reduce(torch.ones(2, 3) if dist.get_rank() else torch.ones(3, 2))
        return True

    assert jobs.run(program, PGLIFE_STRICT=1) == [True, True]


@pytest.mark.parametrize(
    ("text", "value"),
    [("1", True), ("'ON'", True), (" yes\r", True), ("", False), ("False", False)],
)
def test_the_variable_as_people_type_it(text, value):
    assert Variables({"PGLIFE_STRICT": text}).flag("PGLIFE_STRICT") is value


def test_values_that_are_neither_on_nor_off():
    with pytest.raises(UsageError, match="PGLIFE_STRICT='2' is neither on nor off. Give 1 or 0"):
        Variables({"PGLIFE_STRICT": "2"}).flag("PGLIFE_STRICT")
    with pytest.raises(UsageError, match="strict='no'"):
        pglife.world(strict="no")
    with pytest.raises(UsageError, match="warn_after=0 "):
        pglife.world(warn_after=0)
