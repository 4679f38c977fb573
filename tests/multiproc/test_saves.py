"""No checkpoint that plain torch would complete is lost."""

import concurrent.futures
import importlib
import signal
import socket
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import async_save
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import pglife
from pglife import PeerFailedError, StageTimeoutError, UsageError
from pglife._torch.checkpoints import saves
from tests.support import leaks
from tests.support.jobs import PROGRAMS, torchrun
from tests.support.training import caught, runtime_here, total

HOUR = 3600


class Held(dcp.FileSystemWriter):
    """Writes only once its condition is true."""

    def __init__(self, path, until):
        super().__init__(path)
        self._until = until

    def write_data(self, *args):
        leaks.until(self._until, "leave to write")
        return super().write_data(*args)


def is_waiting():
    waits = runtime_here().job.waits.values()
    return any(each.doing == "waiting for its background work" for each in list(waits))


def own():
    return {f"rank{dist.get_rank()}": torch.full([2], 1.0 + dist.get_rank())}


def saved(path):
    reader = dcp.FileSystemReader(path)
    state = {name: torch.zeros(2) for name in reader.read_metadata().state_dict_metadata}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(state, storage_reader=reader, no_dist=True)
    return sorted(each[0].item() for each in state.values())


def tidily(program):
    """torch does not join the thread of a save."""

    def run():
        result = program()
        for thread in threading.enumerate():
            if "Executor" in thread.name:
                thread.join(60)
        return result

    return run


@pytest.mark.whole_exit
@pytest.mark.parametrize("group", ["none", "new", "block", "default"])
def test_the_exit_waits_for_a_save(jobs, group):
    def program():
        with pglife.stage("train"), pglife.group() if group == "block" else open(__file__) as block:
            groups = {
                "new": dist.new_group,
                "block": lambda: block,
                "default": lambda: dist.group.WORLD,
            }
            chosen = groups[group]() if group in groups else None
            future = async_save(own(), storage_writer=Held("a", is_waiting), process_group=chosen)
        return future.done(), pglife.stage("next")(total)()

    assert jobs.run(tidily(program)) == [(True, 2)] * 2
    assert saved(jobs.folder / "a") == [1, 2]


def test_saves_with_no_group_run_beside_training_and_each_other(jobs):
    def program():
        with pglife.stage("train"):
            futures = [async_save(own(), checkpoint_id=name) for name in "abc"]
            for _ in range(10**5):
                done = torch.tensor(all(each.done() for each in futures)).long()
                dist.all_reduce(done)
                if done == 2:
                    return True

    assert jobs.run(tidily(program)) == [True, True]
    assert [saved(jobs.folder / name) for name in "abc"] == [[1, 2]] * 3


@pytest.mark.parametrize("is_adopted", [False, True])
def test_a_stage_inside_waits_for_the_saves_around_it(jobs, is_adopted):
    def program():
        if is_adopted:
            dist.init_process_group("gloo")
        with pglife.world():
            async_save(own(), storage_writer=Held("a", is_waiting))
            pglife.stage("evaluate", ranks=[1])(total)()
        groups = dist.get_pg_count() and len(dist.distributed_c10d._world.pg_map)
        if is_adopted:
            dist.barrier()
            dist.destroy_process_group()
        return groups

    results = jobs.run(tidily(program), tidy=not is_adopted, GLOO_SOCKET_IFNAME="lo")
    assert results == [int(is_adopted)] * 2
    assert saved(jobs.folder / "a") == [1, 2]


@pytest.mark.parametrize("is_handled", [False, True])
def test_the_error_of_a_save_fails_the_stage_unless_the_user_has_taken_it(jobs, is_handled):
    def program():
        try:
            with pglife.stage("train") as s:
                future = async_save(own(), storage_writer=Held("a", lambda: 1 / (1 - s.rank)))
                if is_handled:
                    assert future.exception()
        except BaseException as error:
            return pglife.caused_by(error, dcp.CheckpointException) and "ZeroDivision" in str(error)

    assert jobs.run(tidily(program), tidy=False) == [None if is_handled else True] * 2


def test_a_save_in_flight_outlives_a_failure(jobs):
    def program():
        @pglife.stage("train")
        def train():
            job = runtime_here().job
            async_save(own(), storage_writer=Held("a", lambda: job.failure))
            if total() and dist.get_rank():
                raise OSError
            total()

        return type(caught(train)), Path("a/.metadata").exists()

    assert jobs.run(tidily(program)) == [(PeerFailedError, True), (OSError, True)]
    assert saved(jobs.folder / "a") == [1, 2]


def test_a_save_that_a_failed_rank_never_began_holds_nobody(jobs):
    def program():
        @pglife.stage("train")
        def train():
            async_save(own(), checkpoint_id="a").result()
            if dist.get_rank() == 0:
                async_save(own(), checkpoint_id="b")
            if total() and dist.get_rank():
                raise OSError

        with pglife.world(grace=HOUR):
            return type(caught(train))

    assert jobs.run(tidily(program), tidy=False) == [PeerFailedError, OSError]


@pytest.mark.extended
def test_the_process_based_checkpointer_in_stages_of_different_ranks(jobs):
    def take_its_port(init):
        def intrude(self, pg_init_info):
            with socket.socket() as stranger, pytest.raises(OSError, match="in use"):
                stranger.bind(("127.0.0.1", pg_init_info.tcp_store_master_port))
            init(self, pg_init_info)

        return intrude

    def program():
        helper = importlib.import_module(saves._PROCESS)._AsyncCheckpointProcess
        helper.__init__ = take_its_port(helper.__init__)
        for name, ranks in (("a", [1]), ("b", [1, 0])):
            with pglife.stage(name, ranks=ranks) as s:
                if s.member:
                    way = AsyncCheckpointerType.PROCESS
                    async_save(own(), checkpoint_id=name, async_checkpointer_type=way)
        return len(torch.multiprocessing.active_children())

    assert jobs.run(tidily(program), tidy=False, spares=2, GLOO_SOCKET_IFNAME="lo") == [0, 0]
    assert [saved(jobs.folder / name) for name in "ab"] == [[1], [1, 2]]


def test_a_save_is_followed_when_its_package_is_first_imported_in_the_stage(jobs):
    output = jobs.output_of([sys.executable, PROGRAMS / "late_import.py"], cold=True)
    assert output.endswith("done")


@pytest.mark.parametrize("kind", [concurrent.futures.Future, torch.futures.Future])
@pytest.mark.parametrize("fails", [False, True])
def test_wait_for(jobs, kind, fails):
    def program():
        future = kind()

        def work():
            leaks.until(is_waiting, "the exit")
            future.set_exception(OSError("upload")) if fails else future.set_result(1)

        try:
            with pglife.stage("train") as s:
                if s.rank == 1:
                    threading.Thread(target=work, name="Executor").start()
                    assert s.wait_for(future) is future
        except Exception as error:
            return pglife.caused_by(error, OSError), "upload" in str(error)
        return future.done()

    assert jobs.run(tidily(program)) == ([(True, True)] * 2 if fails else [False, True])


def test_a_future_that_never_ends_and_what_is_no_future(jobs):
    def program():
        def run(future):
            with pglife.stage("train", deadline=3) as s:
                s.wait_for(future)

        with pglife.world(grace=0.3):
            return caught(lambda: run(concurrent.futures.Future())), caught(lambda: run(print))

    ((late, wrong),) = jobs.run(program, 1)
    assert type(late) is StageTimeoutError
    assert "waiting for its background work" in str(late)
    assert type(wrong) is UsageError


@pytest.mark.parametrize("reason", ["signal", "save"])
def test_ranks_finish_a_checkpoint_when_their_launcher_dies_first(jobs, reason):
    launcher = jobs.command(torchrun(2, PROGRAMS / "outlive_launcher.py", reason))
    pids = []
    for rank in range(2):
        launcher.await_text(f"ready {rank}")
        pids.append(int((jobs.folder / f"pid{rank}").read_text()))
    launcher.signal(signal.SIGKILL)
    launcher.wait()
    leaks.until(lambda: not any(map(leaks.is_alive, pids)), lambda: launcher.output)
    assert saved(jobs.folder / "a") == [1, 2]
    assert launcher.output.count("left to save, because its launcher has died") == 2
    assert launcher.output.count("exits, because its launcher has died") == 2
