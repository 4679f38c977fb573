"""Opening, adopting and closing the world, and how a process then exits."""

import gc
import os
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import pglife
from tests.support import leaks, training
from tests.support.counts import assert_flat, keys_before_each, settled_counts
from tests.support.jobs import Job, free_port
from tests.support.training import caught, check_two_stages, total, two_stages


def test_one_process_with_no_variables(jobs):
    check_two_stages([jobs.rank(two_stages).result], 1)


def test_env_by_hand(jobs):
    check_two_stages(jobs.run(two_stages, 3), 3)


@pytest.mark.parametrize("scheme", ["tcp", "file"])
def test_explicit_arguments(jobs, tmp_path, scheme):
    url = f"tcp://127.0.0.1:{free_port()}" if scheme == "tcp" else f"file://{tmp_path}/meet"

    def program(rank):
        return pglife.world(rank=rank, world_size=2, init_method=url)(two_stages)

    check_two_stages(Job(jobs.rank(program(rank)) for rank in range(2)).results, 2)
    assert not list(tmp_path.glob("meet*"))


def test_worlds_follow_each_other_on_one_port(jobs):
    def program():
        kept, hooks = [], (sys.excepthook, dist.Work.wait, dist.ProcessGroup.allreduce)
        for _ in range(10):
            training.dawdle()
            with pglife.world() as root:
                kept.append(DistributedDataParallel(training.model()))
                reached = training.train(kept[-1], root.rank, root.size)
            training.assert_close(reached, training.alone())
            assert not dist.is_initialized()
            assert (sys.excepthook, dist.Work.wait, dist.ProcessGroup.allreduce) == hooks
        return len(kept)

    assert jobs.run(program, 3) == [10] * 3


def test_shutdown_is_safe_twice_and_a_new_world_can_follow(jobs):
    def program():
        assert "no world open" in str(caught(pglife.current))
        with pglife.stage("a"):
            assert "after the last stage" in str(caught(pglife.shutdown))
        assert (pglife.current().parent, total()) == (None, 2)
        pglife.shutdown()
        pglife.shutdown()
        assert not dist.is_initialized()
        with pglife.stage("b"):
            return total()

    assert jobs.run(program) == [2, 2]


@pytest.mark.parametrize("store", ["libuv", "classic", "file"])
def test_a_group_that_exists_is_adopted_and_left_as_found(jobs, tmp_path, store):
    def program():
        url = f"file://{tmp_path}/store" if store == "file" else "env://"
        dist.init_process_group("gloo", url, rank=int(os.environ["RANK"]), world_size=2)
        default, net = dist.group.WORLD, DistributedDataParallel(training.model())
        os.environ["WORLD_SIZE"] = "nonsense"
        for _ in range(2):
            with pglife.world() as root:
                assert root.group is default
                result = two_stages()
        assert dist.group.WORLD is default
        training.assert_close(training.train(net, dist.get_rank(), 2), training.alone())
        dist.barrier()
        del net
        dist.destroy_process_group()
        return result

    libuv = int(store != "classic")
    check_two_stages(jobs.run(program, tidy=False, USE_LIBUV=libuv, GLOO_SOCKET_IFNAME="lo"), 2)


def test_destroying_an_adopted_group_ends_the_implicit_world(jobs):
    def program():
        dist.init_process_group("gloo")
        result = two_stages()
        dist.destroy_process_group()
        assert "no world open" in str(caught(pglife.current))
        return result

    job = jobs.start(program, tidy=False, GLOO_SOCKET_IFNAME="lo")
    check_two_stages(job.results, 2)
    assert job.output == ""


@pytest.mark.whole_exit
@pytest.mark.parametrize("late", [0, 1])
def test_a_job_that_never_cleans_up_exits_silently(jobs, late):
    def program():
        result = two_stages()
        time.sleep(0.5 * (dist.get_rank() == late))
        return result

    job = jobs.start(program, 3, tidy=False)
    check_two_stages(job.results, 3)
    assert job.output == ""


@pytest.mark.extended
def test_300_stages_leave_threads_descriptors_and_keys_flat(jobs):
    def program():
        gc.disable()
        kept, counts = [], []
        for number in range(1, 301):
            with pglife.stage("round"):
                kept.append(DistributedDataParallel(torch.nn.Linear(2, 2)))
                kept[-1](torch.ones(1, 2)).sum().backward()
                assert total(group=dist.new_group()) == 2
                with pglife.stage("subset", ranks=[number % 2]):
                    pass
            if number in (20, 300):
                counts.append(settled_counts())
            print(f"did {number}.")
        return counts

    job = jobs.start(program).follow(f"did {number}." for number in range(1, 301))
    for early, late in job.results:
        assert_flat(early, late)
    assert [line for line in job.output.splitlines() if not line.startswith("did ")] == []


def test_a_world_leaves_no_key_in_a_store_that_outlives_it(jobs):
    def program():
        return keys_before_each(lambda: pglife.world()(two_stages)())

    for counts in jobs.run(program, tidy=False, GLOO_SOCKET_IFNAME="lo"):
        assert len(set(counts)) == 1


def test_a_job_on_one_host_listens_on_loopback_only(jobs):
    def program():
        with pglife.stage("a"):
            own, addresses = leaks.sockets(), set()
            for table in ("tcp", "tcp6"):
                with open(f"/proc/net/{table}") as lines:
                    rows = [line.split() for line in lines]
                listening = (row for row in rows if row[3] == "0A")
                addresses |= {r[1].split(":")[0] for r in listening if f"socket:[{r[9]}]" in own}
            return addresses

    assert jobs.run(program) == [{"0100007F"}] * 2


def test_an_argument_beats_a_variable(jobs):
    def program():
        found = []
        for options in ({}, {"timeout": 7}):
            with pglife.world(**options), pglife.stage("a") as s:
                found.append(s.group._get_backend(s.device).options._timeout.total_seconds())
        return found

    variables = {"PGLIFE_TIMEOUT": " '10m'\r", "PGLIFE_BACKEND": "Gloo", "RANK": ""}
    assert jobs.rank(program, variables).result == [600, 7]
