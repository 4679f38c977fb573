"""Nothing outlives its stage unnoticed."""

import copy
import functools
import io
import os
import subprocess

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import pglife
from pglife import UsageError
from pglife._torch import ended
from tests.support import leaks, training, workloads
from tests.support.jobs import PROGRAMS, torchrun
from tests.support.streams import Stream
from tests.support.training import total

ENDED = r"made in stage 'a', at test_outliving.py:\d+ .*Make it again.*sharded model"
USES = {
    "all_reduce": lambda group: total(group=group),
    "broadcast": lambda group: dist.broadcast(torch.ones(1), 0, group),
    "barrier": lambda group: dist.barrier(group),
    "send": lambda group: dist.send(torch.ones(1), 1 - dist.get_rank(), group),
    "objects": lambda group: dist.all_gather_object([None] * 3, 1, group),
    "get_rank": lambda group: dist.get_rank(group),
    "method": lambda group: group.allreduce([torch.ones(1)]),
    "ddp": lambda group: DistributedDataParallel(training.model(), process_group=group),
}


@pytest.mark.pglife(world_size=3, timeout=30)
@pytest.mark.parametrize("kind", ["default", "new", "reusable", "side"])
def test_a_group_of_an_ended_stage_refuses_every_use(kind):
    with pglife.stage("a", reuse=kind == "reusable") as s:
        if kind == "side":
            with pglife.group() as kept:
                pass
        else:
            kept = dist.new_group() if kind == "new" else s.group
    with pglife.stage("b", ranks=[0, 1]) as s:
        for use in USES.values() if s.member else ():
            with pytest.raises(UsageError, match=ENDED):
                use(kept)
    assert {kept: repr(kept)}[kept] == "<ProcessGroup of stage 'a', ended>"
    if kind == "reusable":
        with pglife.stage("c", reuse=True) as s:
            assert (s.group is kept, total(group=kept)) == (True, 3)


@pytest.mark.pglife(world_size=2, timeout=30)
@pytest.mark.parametrize("destroys", [False, True])
def test_a_mesh_a_dtensor_and_a_sharded_model_refuse_to_communicate(destroys):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    with pglife.stage("a"):
        mesh, net = workloads.mesh(), workloads.sharded_model(0)
        sharded = distribute_tensor(torch.arange(4.0), mesh, [Shard(0)])
        copied, rank = copy.deepcopy(sharded), dist.get_rank()
    with pglife.stage("b"):
        if destroys:
            dist.destroy_process_group()
            dist.init_process_group("gloo")
        for use in (
            sharded.full_tensor,
            copied.full_tensor,
            lambda: sharded.sum().redistribute(placements=[Replicate()]),
            lambda: distribute_tensor(torch.arange(4.0), mesh, [Shard(0)]),
            lambda: total(group=mesh.get_group()),
            lambda: net(torch.ones(4)),
        ):
            with pytest.raises(UsageError, match=r"made in stage 'a', at .*sharded model"):
                use()
        assert (sharded * 2).to_local().tolist() == [[0, 2], [4, 6]][rank]
        torch.save(net.state_dict(), io.BytesIO())


@pytest.mark.pglife(world_size=2, timeout=30)
def test_a_checkpoint_of_only_some_shards_is_refused(tmp_path):
    import torch.distributed.checkpoint as dcp

    def save(name, ranks):
        pglife.stage(name, ranks=ranks)(dcp.save)(net.state_dict(), checkpoint_id=tmp_path / name)

    def refused():
        with pytest.raises(pglife.PglifeError, match="shards of job rank 1. .* in stage 'a'"):
            save("half", [0])

    with pglife.stage("a"):
        net = workloads.sharded_model(0)
        refused()
    refused()
    save("whole", None)
    assert [each.name for each in tmp_path.iterdir()] == ["whole"]


@pytest.mark.pglife(world_size=2, timeout=30)
def test_ended_groups_that_are_still_held_have_no_threads_or_sockets():
    kept, counts = [], []
    for _ in range(8):
        with pglife.stage("a") as s:
            kept += [s.group, dist.new_group(), workloads.sharded_model(0)]
            kept[-1](torch.ones(4)).sum().backward()
        counts.append(leaks.resources())
    assert counts[-1] == counts[2]
    assert ended.release_backends(kept[0])


@pytest.mark.parametrize("kind", ["fork", "torchdata", "forkserver"])
def test_workers_have_the_numbers_of_each_stage(jobs, kind):
    if kind == "torchdata":
        pytest.importorskip("torchdata")

    def program():
        loader_class = DataLoader
        if kind == "torchdata":
            from torchdata.stateful_dataloader import StatefulDataLoader as loader_class
        is_forked, seen = kind != "forkserver", []
        context = torch.multiprocessing.get_context("fork" if is_forked else kind)
        context.set_forkserver_preload(["tests.support.streams"])
        options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context}
        loader = loader_class(Stream(by_variables=not is_forked), batch_size=None, **options)
        for ranks in (None, None, [1], [1, 0]):
            with pglife.stage("epoch", ranks=ranks) as s:
                seen.append(list(zip(*s.lockstep(loader), strict=True)) if s.member else [(), ()])
        return [list(each[0]) for each in seen], seen[0][1] == seen[1][1]

    even, odd = [0, 2, 4], [1, 3, 5]
    assert jobs.run(program, tidy=False, PYTHONPATH=os.getcwd()) == [
        ([even, even, [], odd], True),
        ([odd, odd, [*range(6)], even], True),
    ]


def test_an_optuna_sweep_with_a_stage_for_each_trial(jobs):
    pytest.importorskip("optuna_integration")

    def program():
        import optuna
        from optuna_integration import TorchDistributedTrial

        def objective(trial, ranks):
            with pglife.stage("trial", ranks=ranks):
                shared = TorchDistributedTrial(trial)
                rates.append(rate := shared.suggest_float("rate", 0, 1))
                return total(rate)

        rates = []
        with pglife.world() as world:
            study = optuna.create_study() if world.rank == 0 else None
            for ranks in (None, [0, 1], None):
                run = functools.partial(objective, ranks=ranks)
                study.optimize(run, n_trials=1) if study else run(None)
        return rates, study and [each.value for each in study.trials]

    (rates, values), (theirs, _) = jobs.run(program, tidy=False)
    assert (len(rates), theirs, values) == (3, rates, pytest.approx([2 * each for each in rates]))


def test_a_helper_with_its_ranks_variables_is_warned(jobs):
    output = jobs.output_of(torchrun(2, PROGRAMS / "starts_a_helper.py"), spares=2)
    assert output.count("was started by rank 1 of a running job") == 1
    assert "pglife.world(rank=0, world_size=1)" in output


def start_others(fails):
    import concurrent.futures
    import multiprocessing
    import time

    pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    pids = [pool.submit(os.getpid).result()]
    for options in ({"start_new_session": True}, {"env": {"PATH": os.environ["PATH"]}}):
        pids.append(subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 200"], **options).pid)
    with open(f"pids{dist.get_rank()}", "w") as file:
        print(*pids[: 2 if fails else 3], file=file)
    dist.barrier()
    if fails:
        os.kill(pids[2], 9)
        pool.submit(time.sleep, 200)
        os.kill(os.getpid(), 9)


@pytest.mark.parametrize("fails", [False, True])
def test_spawn_leaves_no_process_that_a_rank_started(jobs, fails):
    def program():
        spawn = functools.partial(pglife.spawn, start_others, 1, args=(fails,))
        return type(training.caught(spawn)).__name__ if fails else spawn()

    assert jobs.rank(program, tidy=False).result == ("PeerLostError" if fails else [None])
    pids = (jobs.folder / "pids0").read_text().split()
    assert (len(pids) > 1, [each for each in pids if leaks.is_alive(each)]) == (True, [])
