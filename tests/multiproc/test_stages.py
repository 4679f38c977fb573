"""Stages, subsets, splits and groups, on the plugin's ranks."""

import asyncio
import logging
import os
import sys
import threading
import time
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

import pglife
from pglife import UsageError
from tests.support import leaks, training
from tests.support.training import caught, total

pytestmark = pytest.mark.pglife(world_size=3)


def test_two_stages_reach_the_weights_of_one_process():
    training.check_two_stages([training.two_stages()] * 3, 3)


def test_a_stage_is_the_default_group(pglife_stage):
    with pglife.stage("a") as s:
        assert s is pglife.current()
        assert s.group is dist.group.WORLD is not pglife_stage.group
        assert (s.name, s.member, s.size, s.ranks, s.attempt) == ("a", True, 3, (0, 1, 2), 1)
        assert (s.parent, s.part, s.devices) == (pglife_stage, None, (torch.device("cpu"),))
        assert s.rank == s.job_rank == dist.get_rank()
    assert dist.group.WORLD is pglife_stage.group
    assert s.group is None
    with pytest.raises(UsageError, match="has ended"):
        s.barrier()


@pytest.mark.parametrize(
    "ranks",
    [lambda: [2, 0], lambda: iter((2, 0)), lambda: range(2, -1, -2), lambda: np.array([2, 0])],
    ids=["list", "iterator", "range", "array"],
)
def test_the_order_of_ranks_gives_the_new_numbers(pglife_stage, ranks):
    before = dict(os.environ)
    with pglife.stage("subset", ranks=ranks()) as s:
        assert (s.rank, s.ranks) == ({0: 1, 1: -1, 2: 0}[s.job_rank], (2, 0))
        if s.member:
            names = "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_RANK"
            assert [int(os.environ[name]) for name in names] == [s.rank, 2, 2, s.job_rank]
            assert (dist.get_rank(), total(s.job_rank)) == (s.rank, 2)
        with pglife.stage("inner", ranks=[1]) as inner:
            assert (inner.member, inner.ranks) == (s.job_rank == 0, (0,))
    assert dict(os.environ) == before


@pytest.mark.parametrize(
    "use",
    [
        lambda s: dist.get_rank(),
        lambda s: dist.get_world_size(),
        lambda s: dist.barrier(),
        lambda s: total(),
        lambda s: dist.new_group(),
        lambda s: torch.nn.parallel.DistributedDataParallel(training.model()),
        lambda s: torch.utils.data.DistributedSampler(range(4)),
        lambda s: s.barrier(),
        lambda s: s.ddp(training.model()),
        lambda s: s.lockstep([1]),
    ],
)
def test_a_non_member_cannot_use_the_default_group(use):
    with pglife.stage("subset", ranks=[0]) as s:
        if not s.member:
            with pytest.raises(UsageError, match="not a member of stage 'subset'"):
                use(s)
    assert total() == 3


def test_the_decorator_skips_non_members(pglife_stage):
    @pglife.stage("only", ranks=[1])
    def only(value):
        return value, dist.get_world_size()

    @pglife.stage
    def bare():
        return pglife.current().name

    assert only(5) == ((5, 1) if pglife_stage.rank == 1 else None)
    assert (bare(), bare(), bare.__name__) == ("bare", "bare", "bare")


def test_share_carries_100_megabytes():
    @pglife.stage("make", ranks=[2, 1], share=True)
    def make():
        return {"by": pglife.current().job_rank, "weight": torch.arange(25_000_000).int()}

    state = make()
    assert state["by"] == 2
    assert torch.equal(state["weight"], torch.arange(25_000_000).int())


def test_a_result_that_cannot_be_shared_fails_every_rank():
    error = caught(pglife.stage("lock", ranks=[0], share=True)(lambda: threading.Lock()))
    assert pglife.caused_by(error, UsageError)
    assert "cannot be pickled" in str(error)


def test_split_runs_parts_side_by_side(pglife_stage):
    def get_rank(group):  # the user's own, with the names of torch's
        return dist.get_group_rank(group, 0)

    def recv(group):
        return dist.get_global_rank(group, 0)

    with pglife.split("rl", {"actor": [2, 0], "learner": [1]}) as s:
        expected = {0: ("actor", 1, 2), 1: ("learner", 0, 1), 2: ("actor", 0, 2)}[s.job_rank]
        assert (s.part, dist.get_rank(), total()) == expected
        value = torch.tensor([s.job_rank + 10])
        dist.broadcast(value, group=s.parent.group, group_src=1)
        assert value.item() == 11
        assert dist.get_rank(s.parent.group) == s.job_rank
        with pytest.raises(UsageError, match="group_src"):
            dist.broadcast(value, src=1, group=s.parent.group)
        for function in (get_rank, recv):
            with pytest.raises(UsageError, match="group_src"):
                function(s.parent.group)
        if s.job_rank == 1:
            dist.send(value + 1, group=s.parent.group, group_dst=2)
        if s.job_rank == 2:
            dist.recv(value, group=s.parent.group, group_src=1)
            assert value.item() == 12


def test_a_rank_in_no_part_is_a_non_member():
    with pglife.split("two", {"a": [0], "b": [1]}) as s:
        assert (s.member, s.part) == [(True, "a"), (True, "b"), (False, None)][s.job_rank]


def test_a_group_is_a_side_channel_while_ddp_runs():
    with pglife.stage("train", timeout=77) as s:
        net = s.ddp(training.model())
        with pglife.group([2, 0]) as side:
            assert dist.group.WORLD is s.group
            reached = training.train(net, s.rank, s.size)
            if s.rank == 1:
                assert side == dist.GroupMember.NON_GROUP_MEMBER
            else:
                assert total(s.rank, side) == 2
                assert side._get_backend(s.device).options._timeout == timedelta(seconds=77)
            s.barrier("between")
        training.assert_close(reached, training.alone())


def test_a_barrier_waits_for_every_member(pglife_stage, tmp_path):
    for number in range(5):
        training.dawdle()
        (tmp_path / f"{number}-{pglife_stage.rank}").touch()
        pglife_stage.barrier()
        assert len(list(tmp_path.glob(f"{number}-*"))) == 3


def test_reuse_keeps_only_a_healthy_group():
    def group_of(**options):
        with pglife.stage("again", **options) as s:
            assert total() == 3
            return s.group

    first = group_of(reuse=True)
    assert group_of(reuse=True) is first
    assert group_of() is not first
    assert group_of(reuse=True, timeout=99) is not first
    with pytest.raises(ValueError), pglife.stage("again", reuse=True):
        raise ValueError
    assert group_of(reuse=True) is not first


def test_reuse_drops_a_group_with_a_stray_send():
    with pglife.stage("first", reuse=True) as s:
        first = s.group
        if s.rank == 0:
            dist.isend(torch.ones(1), 1)
    with pglife.stage("second", reuse=True) as s:
        assert s.group is not first


def test_destroying_the_default_group_ends_only_that_stage(pglife_stage):
    outer = dist.new_group([0, 1, 2])
    with pglife.stage("library"):
        assert total() == 3
        dist.destroy_process_group()
        assert not dist.is_initialized()
    assert total() == total(group=outer) == 3
    with pglife.stage("next"):
        assert total() == 3


def test_an_outer_wrapper_trains_in_a_nested_stage_of_the_same_ranks(pglife_stage):
    net = pglife_stage.ddp(training.model())
    with pglife.stage("inner") as s:
        training.assert_close(training.train(net, s.rank, s.size), training.alone())


def test_exit_drains_work_that_nobody_waited_for():
    value = torch.ones(1)
    with pglife.stage("async") as s:
        time.sleep(0.1 * (s.rank == 0))
        dist.all_reduce(value, async_op=True)
    assert value.item() == 3


@pytest.mark.parametrize(
    "name", ["", "a/b", "exit/result", "a b\n", "étape 段階 🙂", "\0", "\ud800"]
)
def test_any_string_is_a_name(name):
    with pglife.stage(name) as s, pglife.stage(name):
        s.barrier(name)
        assert (s.name, total()) == (name, 3)


def test_return_break_and_a_clean_exit_are_success(pglife_stage):
    def body():
        for _ in range(1):
            with pglife.stage("ways out") as s:
                if s.rank == 0:
                    return "returned"
                if s.rank == 1:
                    break
                sys.exit(0)
        return "broke"

    if pglife_stage.rank == 2:
        assert caught(body).code == 0
    else:
        assert body() == ["returned", "broke"][pglife_stage.rank]
    assert total() == 3


BAD = {
    "ranks=\\[3\\] holds 3, which is out of range.*0 to 2": lambda: pglife.stage("x", ranks=[3]),
    "holds -1, which is out of range": lambda: pglife.stage("x", ranks=[-1]),
    "holds rank 1 twice. Name each": lambda: pglife.stage("x", ranks=[1, 1]),
    "ranks=\\[\\] is empty. Name": lambda: pglife.stage("x", ranks=[]),
    "holds 0.5, which is not an integer": lambda: pglife.stage("x", ranks=[0.5]),
    "ranks=0 is no iterable": lambda: pglife.stage("x", ranks=0),
    "'a' and 'b' overlap: both hold rank 1": lambda: pglife.split("x", {"a": [1], "b": [0, 1]}),
    "parts\\['a'\\]=\\[7\\] holds 7": lambda: pglife.split("x", {"a": [7]}),
    "timeout=-1 is not a positive": lambda: pglife.stage("x", timeout=-1),
    "timeout=0 is not a positive": lambda: pglife.group(timeout=0),
    "deadline=nan is not a positive": lambda: pglife.stage("x", deadline=float("nan")),
    "timeout='soon' is not a duration": lambda: pglife.stage("x", timeout="soon"),
    "backend='glue' is not a backend.*'gloo'": lambda: pglife.stage("x", backend="glue"),
    "backend='mpi' is not available": lambda: pglife.stage("x", backend="mpi"),
    "name=5 is not a string": lambda: pglife.stage(5),
    "retries=-1 is not a whole number": lambda: pglife.stage("x", retries=-1),
    "retry_on='OSError' is no exception type": lambda: pglife.stage("x", retry_on="OSError"),
    "retries=1.*Use pglife.stage as a decorator": lambda: pglife.stage("x", retries=1),
    "share=True.*Use pglife.stage as a decorator": lambda: pglife.stage("x", share=True),
    "world\\(world_size=9\\) conflicts": lambda: pglife.world(world_size=9),
    "already been entered": lambda: pglife.current(),
}


@pytest.mark.parametrize("message", BAD, ids=range(len(BAD)))
def test_bad_input_is_named_and_creates_nothing(message):
    groups = set(dist.distributed_c10d._world.pg_map)
    with pytest.raises(UsageError, match=message), BAD[message]():
        pytest.fail("the body ran")
    assert set(dist.distributed_c10d._world.pg_map) == groups
    with pglife.stage("next", backend=" Gloo ", timeout=timedelta(minutes=1)):
        assert total() == 3


def test_generators_and_coroutines_cannot_be_decorated():
    def generator():
        yield

    async def coroutine():
        await asyncio.sleep(0)

    for function in (generator, coroutine):
        with pytest.raises(UsageError, match="generator or coroutine"):
            pglife.stage("x")(function)


def test_stages_end_in_reverse_order_and_open_once():
    outer, inner = pglife.stage("outer"), pglife.stage("inner")
    with outer:
        with pytest.raises(UsageError, match="already open"):
            outer.__enter__()
        with inner, pytest.raises(UsageError, match="reverse order"):
            outer.__exit__(None, None, None)
    with outer:
        assert total() == 3


def test_a_second_thread_cannot_open_a_stage():
    errors = []
    thread = threading.Thread(target=lambda: errors.append(caught(pglife.stage("x").__enter__)))
    thread.start()
    thread.join(30)
    assert isinstance(errors[0], UsageError)
    assert "one thread at a time" in str(errors[0])


def test_a_world_inside_a_world_reuses_it(pglife_stage):
    with pglife.world(backend="gloo", world_size=3) as root:
        assert (root.parent, root.size) == (None, 3)
    assert total() == 3


def test_non_members_outwait_the_timeout_and_log(caplog, tmp_path):
    warned = tmp_path / "warned"

    def note_a_warning(record):
        if "has waited" in record.getMessage():
            warned.touch()
        return True

    with caplog.filtering(note_a_warning), pglife.stage("prepare", ranks=[0], timeout=3) as s:
        if s.member:
            leaks.until(warned.exists, "the warning")
    logged = [each.message for each in caplog.records if "has waited" in each.message]
    assert total(len(logged)) >= 1
    assert all(
        "in stage 'prepare'" in line and "rank 0" in line and "leaks.py" in line for line in logged
    )


def test_info_gives_one_line_for_each_stage(pglife_stage, caplog):
    with caplog.at_level(logging.INFO, "pglife"), pglife.stage('q"\x1b[2J') as s:
        time.sleep(0.5 * (s.rank == 1))
    assert len(caplog.messages) == (pglife_stage.rank == 0)
    for line in caplog.messages:
        assert line.startswith("pglife: stage 'q\"\\x1b[2J' finished in ")
        assert line.endswith("rank 1 was the slowest")


def test_stages_are_ranges_in_the_profiler():
    with torch.profiler.profile() as profile, pglife.stage("profiled"):
        total()
    assert "pglife.stage: profiled" in {each.name for each in profile.events()}


def test_a_subset_follows_a_group_that_leaves_a_rank_out():
    with pglife.stage("outer"):
        dist.new_group([0])
        with pglife.stage("evaluate", ranks=[1]) as s:
            assert not s.member or total() == 1
