"""``Stage.ddp``, ``Stage.lockstep`` and wrappers whose stage has ended."""

import contextlib
import copy
import io
import logging
import pickle
import re
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import pglife
from pglife import UsageError
from tests.support import training
from tests.support.training import caught, total

pytestmark = pytest.mark.pglife(world_size=3)


def step(net):
    net(torch.ones(2, 4)).sum().backward()


def test_ddp_gives_a_real_wrapper(pglife_stage):
    net = pglife_stage.ddp(training.model(), bucket_cap_mb=1)
    assert (type(net), net.device_ids) == (DistributedDataParallel, None)
    training.assert_close(training.train(net, pglife_stage.rank, 3), training.alone())
    with pytest.raises(UsageError, match="already wrapped"):
        pglife_stage.ddp(net)


ODD = {
    "shape": (lambda: nn.Linear(4, 9), "parameter weight: [9, 4]"),
    "count": (lambda: nn.Linear(4, 8, bias=False), "no more tensors"),
    "dtype": (lambda: nn.Linear(4, 8).double(), "float64"),
    "frozen": (lambda: nn.Linear(4, 8).requires_grad_(False), "frozen"),
}


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("difference", ODD)
def test_models_that_differ_are_told_where(difference, first):
    build, text = ODD[difference]
    with pytest.raises(pglife.StageMismatchError) as raised, pglife.stage("wrap") as s:
        time.sleep(0.05 * (s.rank != first))
        s.ddp(build() if s.rank == 1 else nn.Linear(4, 8))
    assert text in str(raised.value)
    assert 1 in raised.value.ranks


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.head = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, inputs, skip):
        return self.trunk(inputs) if skip else self.head(self.trunk(inputs))


@pytest.mark.parametrize(("skippers", "steps"), [({1}, 1), ({1}, 3), ({0, 1, 2}, 3)], ids=str)
@pytest.mark.parametrize("plain", [False, True])
def test_parameters_without_a_gradient_are_named(plain, skippers, steps):
    @pglife.stage("train")
    def train(**options):
        wrap = DistributedDataParallel if plain else pglife.current().ddp
        net = wrap(Branching(), **options)
        for _ in range(steps):
            net(torch.ones(2, 4), dist.get_rank() in skippers).sum().backward()

    error = caught(train)
    assert "find_unused_parameters" in str(error)
    if not plain or isinstance(error, pglife.PglifeError):
        assert "head.weight, head.bias" in str(error)
    train(find_unused_parameters=True)


def test_a_last_backward_that_was_never_averaged_fails_the_stage():
    with pytest.raises(RuntimeError, match="head.weight, head.bias") as raised:  # noqa: SIM117
        with pglife.stage("train") as s:
            net = s.ddp(Branching())
            net(torch.ones(2, 4), skip=True).sum().backward()
    assert pglife.caused_by(raised.value, UsageError)


INPUTS = {
    "list": lambda n: list(range(n)),
    "generator": lambda n: (each for each in range(n)),
    "loader": lambda n: DataLoader(range(n)),
}


@pytest.mark.parametrize("lengths", [(10, 20, 15), (4, 4, 4), (3, 0, 3), (0, 0, 0)], ids=str)
@pytest.mark.parametrize("kind", INPUTS)
def test_lockstep_stops_with_the_shortest(pglife_stage, caplog, kind, lengths):
    net, mine = pglife_stage.ddp(training.model()), lengths[pglife_stage.rank]
    batches = pglife_stage.lockstep(INPUTS[kind](mine))
    if kind == "generator":
        with pytest.raises(TypeError, match="no len"):
            len(batches)
    else:
        assert len(batches) == min(lengths)
    seen = []
    with caplog.at_level(logging.WARNING, "pglife"):
        for batch in batches:
            step(net)
            seen.append(int(batch))
    dist.barrier()
    assert seen == list(range(min(lengths)))
    dropped = "the rest" if kind == "generator" else mine - min(lengths)
    assert [f"drops {dropped} of" in line for line in caplog.messages] == [True] * (
        mine > len(seen)
    )


@pytest.mark.parametrize("leaver", [0, 2])
@pytest.mark.parametrize("then", ["collective", "barrier", "stage", "loop", "exit"])
def test_a_break_on_one_rank_ends_the_loop_on_all(leaver, then):
    with pglife.stage("train") as s:
        net, steps = s.ddp(training.model()), 0
        # Where the iterator is kept, the break is seen at the next pglife call.
        kept = None if then == "collective" else iter(s.lockstep(range(10)))
        for number in kept or s.lockstep(range(10)):
            step(net)
            steps += 1
            if s.rank == leaver and number == 3:
                break
        {
            "collective": total,
            "barrier": s.barrier,
            "stage": pglife.stage("next")(total),
            "loop": lambda: list(s.lockstep(range(2))),
            "exit": lambda: None,
        }[then]()
    assert steps == 4


def test_lockstep_with_accumulation_and_nested_loops(pglife_stage):
    net, inner = pglife_stage.ddp(training.model()), 0
    for number in pglife_stage.lockstep(range(5 + pglife_stage.rank)):
        with net.no_sync() if number % 2 == 0 else contextlib.nullcontext():
            step(net)
        inner += len(list(pglife_stage.lockstep(range(2 + pglife_stage.rank))))
        pglife_stage.barrier()
    assert (number, inner) == (4, 10)


def test_lockstep_with_persistent_workers():
    with pglife.stage("train") as s:
        loader = DataLoader(range(4 + 2 * s.rank), num_workers=1, persistent_workers=True)
        batches = s.lockstep(loader)
        epochs = [[total(batch) for batch in batches] for _ in range(3)]
    threads = loader._iterator._index_queues[0]._thread
    loader._iterator._shutdown_workers()
    threads.join(30)
    assert epochs == [[0, 3, 6, 9]] * 3


def test_lockstep_refuses_what_is_not_iterable(pglife_stage):
    with pytest.raises(UsageError, match="5 is not iterable"):
        pglife_stage.lockstep(5)


class Subclass(DistributedDataParallel):
    def greet(self):
        return "hello"


@pytest.fixture(params=["pglife", "plain", "subclass"])
def retired(request):
    with pglife.stage("teacher") as s:
        wrap = {"pglife": s.ddp, "plain": DistributedDataParallel, "subclass": Subclass}
        net = wrap[request.param](nn.Sequential(training.model(), nn.BatchNorm1d(2)))
        step(net)
    return net.eval()


def test_an_old_wrapper_runs_forward_alone_and_copies(retired, pglife_stage):
    assert retired.process_group is retired.reducer is None
    if pglife_stage.rank == 0:
        file, inputs = io.BytesIO(), torch.ones(2, 4)
        torch.save(retired, file)
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        for net in (retired, copy.deepcopy(retired), loaded):
            assert torch.equal(net(inputs), retired.module(inputs))
            assert net.state_dict().keys() == {f"module.{n}" for n in retired.module.state_dict()}
            assert isinstance(net, type(retired))


def test_pickles_of_old_wrappers_name_one_function_of_pglife(retired):
    """Users store these, so that name must keep working."""
    names = re.findall(rb"c(pglife[\w.]*)\n(\w+)\n", pickle.dumps(retired, protocol=2))
    assert names == [(b"pglife._torch.wrappers", b"_blank")]


def test_training_through_an_old_wrapper_says_to_wrap_again(retired):
    with pytest.raises(UsageError, match=r"stage 'teacher', which has ended.*wrap it again"):
        step(retired)


def test_a_frozen_teacher_passes_gradients_to_its_input(retired):
    inputs = torch.ones(2, 4, requires_grad=True)
    (expected,) = torch.autograd.grad(retired(inputs).sum(), inputs)
    retired.requires_grad_(False)
    retired(inputs).sum().backward()
    assert torch.equal(inputs.grad, expected)


def test_the_same_module_trains_in_stage_after_stage():
    module, reference, kept = training.model(), training.model(), []
    for seed in range(3):
        with pglife.stage("again") as s:
            kept.append(s.ddp(kept[-1] if seed == 2 else module))
            reached = training.train(kept[-1], s.rank, s.size, seed)
        training.assert_close(reached, training.train(reference, seed=seed))
