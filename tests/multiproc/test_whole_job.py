"""Code with its own init and destroy runs inside a stage."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import destroy_process_group, init_process_group
from torch.nn.parallel import DistributedDataParallel

import pglife
from pglife import UsageError
from tests.support import leaks, training
from tests.support.training import total

pytestmark = pytest.mark.pglife(world_size=3, timeout=30)


def main(seed=0):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    init_process_group("gloo", rank=rank, world_size=size, init_method="tcp://127.0.0.1:1")
    training.dawdle()
    weights = training.train(DistributedDataParallel(training.model(seed)), rank, size, seed)
    destroy_process_group()
    assert not dist.is_initialized()
    return weights


@pytest.mark.parametrize("ranks", [None, [2, 0], [1]], ids=str)
@pytest.mark.parametrize("reuse", [False, True])
def test_an_old_main_runs_several_times_in_each_of_two_stages(ranks, reuse):
    for _ in range(2):
        with pglife.stage("old", ranks=ranks, reuse=reuse) as s:
            for seed in range(3 * s.member):
                training.assert_close(main(seed), training.alone(seed))
    assert total() == 3


def test_a_second_init_joins_the_same_group():
    with pglife.stage("old") as s:
        for _ in range(2):
            dist.init_process_group()
            assert dist.group.WORLD is s.group
        dist.destroy_process_group()
        dist.init_process_group("cpu:gloo")
        assert (dist.group.WORLD is s.group, total(), total(group=dist.new_group())) == (True, 3, 3)


def test_outer_groups_work_after_a_destroy_and_an_init():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    sharded = distribute_tensor(torch.arange(3.0), init_device_mesh("cpu", (3,)), [Shard(0)])
    with pglife.stage("old") as s:
        main()
        dist.init_process_group("gloo")
        assert (total(group=s.parent.group), dist.get_rank(s.parent.group)) == (3, s.rank)
        assert sharded.full_tensor().tolist() == [0, 1, 2]


def test_many_rounds_in_one_stage_stay_flat():
    with pglife.stage("old"):
        counts = []
        for _ in range(12):
            dist.init_process_group("gloo")
            assert total() == 3
            counts.append(leaks.resources())
            dist.destroy_process_group()
    assert counts[-1] == counts[3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"world_size": 3}, "world_size=3, but in stage 'pair' this is rank . of 2"),
        ({"init_method": "env://?rank=5"}, "asks for rank=5 and world_size=2, but"),
        ({"backend": "nccl"}, "backend is 'gloo'. Give the stage backend='nccl'"),
        ({"device_id": torch.device("cuda", 1)}, "this rank's device is cpu"),
    ],
    ids=["size", "rank", "backend", "device"],
)
def test_an_init_that_does_not_fit_is_refused(arguments, message):
    with pglife.stage("pair", ranks=[0, 1]) as s:
        with pytest.raises(UsageError, match=message if s.member else "not a member"):
            dist.init_process_group(**arguments)
        if s.member:
            assert total() == 2
        else:
            with pytest.raises(UsageError, match="not a member"):
                dist.destroy_process_group()


@pytest.mark.skipif(training.RELEASE == (2, 8), reason="its gloo keeps a group's first timeout")
def test_the_scripts_timeout_bounds_its_collectives():
    with pytest.raises(pglife.StageTimeoutError), pglife.stage("old") as s:
        dist.init_process_group("gloo", timeout=timedelta(milliseconds=200))
        deadline = time.monotonic() + 20
        while s.rank == 0 and time.monotonic() < deadline:
            s.check()
            time.sleep(0.01)
        total()


def test_a_rank_that_raises_between_two_inits_stops_the_others():
    with pytest.raises((KeyError, pglife.PeerFailedError)) as caught, pglife.stage("old") as s:
        main()
        if s.rank == 1:
            raise KeyError("between")
        main()
    assert pglife.caused_by(caught.value, KeyError)
    assert total() == 3
