"""Kills, stops, Ctrl-C and uncaught errors: jobs of their own."""

import asyncio
import ctypes
import gc
import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import pglife
from pglife._core import leaving, steps
from tests.support import leaks, training
from tests.support.counts import assert_flat, settled_counts
from tests.support.jobs import PROGRAMS, torchrun
from tests.support.launchers import MPIRUN, mpirun
from tests.support.training import caught, total

DEATHS = {
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfault": lambda: ctypes.string_at(0),
    "os._exit": lambda: os._exit(0),
}


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("death", DEATHS)
def test_a_dead_rank_is_named(jobs, death, victim):
    die = DEATHS[death]

    @pglife.stage("train", retries=2)
    def train():
        assert pglife.current().attempt == 1
        total()
        if dist.get_rank() == victim:
            die()
        total() if dist.get_rank() != 1 else dist.recv(torch.ones(1), 3)

    job = jobs.start(lambda: (caught(train), caught(train)), 4)
    for survivor in job[:victim] + job[victim + 1 :]:
        for error in survivor.result:
            assert (type(error), error.ranks) == (pglife.PeerLostError, (victim,))
            assert f"rank {victim} ({os.uname().nodename}, pid {job[victim].pid})" in str(error)
    job.wait()


@pytest.mark.parametrize("victim", [0, 1])
def test_loader_workers_do_not_hide_a_death(jobs, victim):
    def train():
        with pglife.stage("train") as s:
            loader = torch.utils.data.DataLoader(range(8), num_workers=1)
            assert len(list(loader)) == 8  # a worker that ends runs none of pglife's cleanup
            if not (worker := os.fork()):
                time.sleep(100)  # keeps gloo's sockets open
                os._exit(0)
            Path(f"worker{s.rank}").write_text(str(worker))
            total()
            if s.rank == victim:
                os._exit(9)
            total()

    job = jobs.start(lambda: caught(train), tidy=False)
    try:
        error = job[1 - victim].result
    finally:
        for path in jobs.folder.glob("worker*"):
            os.kill(int(path.read_text()), signal.SIGKILL)
    assert (type(error), error.ranks) == (pglife.PeerLostError, (victim,))
    job.wait()


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("size", [1, 3])
def test_a_death_while_a_group_connects(jobs, victim, size):
    def train():
        from pglife._store.adapter import GroupStore

        with pglife.world() as root:
            if root.rank == victim:
                GroupStore.set = lambda *_: os._exit(9)  # gloo is about to publish its address
            with pglife.stage("train", ranks=[victim] if size == 1 else None):
                pass

    job = jobs.start(lambda: caught(train), 3)
    for survivor in job[:victim] + job[victim + 1 :]:
        assert (type(survivor.result), survivor.result.ranks) == (pglife.PeerLostError, (victim,))
    job.wait()


@pytest.mark.whole_exit
def test_a_receive_from_any_rank_ends_too(jobs):
    def train():
        with pglife.stage("train") as s:
            if s.rank == 0:
                assert dist.recv(torch.ones(1)) == 1
                dist.recv(torch.ones(1))
            dist.send(torch.ones(1), 0)
            time.sleep(0.2)
            raise ValueError

    job = jobs.start(lambda: (type(caught(train)), total()), tidy=False)
    assert job.results == [(pglife.PeerFailedError, 2), (ValueError, 2)]
    assert job.output == ""


@pytest.mark.real_timings
@pytest.mark.parametrize("stopped", [0, 1])
def test_a_rank_that_is_stopped_and_resumed_is_no_error(jobs, stopped):
    def program():
        with pglife.stage("train") as s:
            print("inside")
            if s.rank == stopped:
                leaks.until(Path("resumed").exists, "the resume")
            return total()

    job = jobs.start(program, 3)
    job.await_text("inside")
    job[stopped].signal(signal.SIGSTOP)
    time.sleep(3)  # the length of the stop
    job[stopped].signal(signal.SIGCONT)
    (jobs.folder / "resumed").touch()
    assert job.results == [3] * 3


def test_a_timeout_holds_when_the_stores_host_is_frozen(jobs):
    def train():
        with pglife.world(grace=2), pglife.stage("train", timeout=3) as s:
            total()
            if s.rank == 0:
                os.kill(os.getpid(), signal.SIGSTOP)
            total()

    job = jobs.start(lambda: caught(train), tidy=False)
    error = job[1].result
    assert (type(error), error.ranks) == (pglife.StageTimeoutError, (0,))
    job[0].signal(signal.SIGCONT)
    assert isinstance(job[0].result, pglife.StageError)


def test_a_rank_that_gave_up_on_a_frozen_store_is_not_blamed_for_leaving(jobs):
    def train():
        with pglife.world(grace=2), pglife.stage("train") as s:
            total()
            print("inside")
            leaks.until(Path("frozen").exists, "the freeze")
            if s.rank == 2:
                s.barrier(timeout=1)
            leaks.until(s.check, "the failure")

    # Rank 4 is no neighbour of rank 2, and hears from rank 3.
    job = jobs.start(lambda: caught(train), 5, tidy=False)
    job.await_text("inside")
    job[0].signal(signal.SIGSTOP)
    (jobs.folder / "frozen").touch()
    errors = [each.result for each in job[1:]]
    job[0].signal(signal.SIGCONT)
    assert isinstance(job[0].result, pglife.StageError)
    assert [(type(each), each.ranks) for each in errors] == [(pglife.StageTimeoutError, (0,))] * 4


WAITS = {
    "collective": lambda s, net: total(),
    "backward": lambda s, net: net(torch.ones(1, 4)).sum().backward(),
    "barrier": lambda s, net: s.barrier(),
    "exit": lambda s, net: None,
}


@pytest.mark.parametrize("where", WAITS)
@pytest.mark.parametrize("whom", ["all", "one"])
def test_ctrl_c_ends_a_wait(jobs, where, whom):
    wait = WAITS[where]

    def program():
        asyncio.run(asyncio.sleep(0))
        with pglife.stage("train") as s:
            net = s.ddp(training.model())
            if s.rank == 0:
                time.sleep(0.3)
                print("the others wait")
                leaks.until(s.check, "the failure")
            wait(s, net)

    job = jobs.start(program, 3, tidy=False)
    job[0].await_text("the others wait")
    for each in job if whom == "all" else job[1:2]:
        each.signal(signal.SIGINT)
    assert all(job.wait())
    assert job[1].code == -signal.SIGINT
    assert job[1].shown.endswith("KeyboardInterrupt"), job.output
    assert all("KeyboardInterrupt" in each.output for each in job)


def test_ctrl_c_while_a_backward_computes_and_then_blocks(jobs):
    def program():
        with pglife.stage("train") as s:
            net = s.ddp(training.model())
            if s.rank == 0:
                leaks.until(s.check, "the failure")
            value = net(torch.ones(1, 4)).sum() * torch.eye(1500)
            loss = (value @ value @ value @ value).sum()
            print("backward")
            loss.backward()

    job = jobs.start(program, tidy=False)
    job[1].await_text("backward")
    job[1].signal(signal.SIGINT)
    assert job.wait() == [1, -signal.SIGINT]
    assert "KeyboardInterrupt" in job[0].output


@pytest.mark.whole_exit
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_handler_can_save_through_collectives(jobs, number):
    def program():
        def save(*_):
            print("saved", total())
            sys.exit(0)

        signal.signal(number, save)
        with pglife.stage("train"):
            print("inside")
            leaks.until(lambda: False, "the signal")

    job = jobs.start(program, tidy=False)
    job.await_text("inside")
    for each in job:
        each.signal(number)
    assert job.wait() == [0, 0]
    assert [each.output for each in job] == ["inside\nsaved 2.0"] * 2


def test_asyncio_still_hears_its_signals(jobs):
    async def main():
        heard = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, heard.set)
        with pglife.world(), pglife.stage("train"):
            os.kill(os.getpid(), signal.SIGUSR1)
            return await asyncio.wait_for(heard.wait(), 30)

    assert jobs.rank(lambda: asyncio.run(main())).result


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("where", ["inside", "between"])
def test_uncaught_there_is_one_full_report(jobs, culprit, where):
    def program():
        with pglife.stage("a") as s:
            if s.rank == culprit and where == "inside":
                raise ValueError("bad batch")
            total()
        if s.rank == culprit:
            raise ValueError("bad batch")
        with pglife.stage("b"):
            total()

    job = jobs.start(program, 4, tidy=False)
    assert job.wait() == [1] * 4
    assert job.output.count("Traceback") == 1
    assert job.pop(culprit).shown.endswith("ValueError: bad batch")
    for each in job:
        pattern = rf"\[rank\d\]: pglife.PeerFailedError: .* rank {culprit} .* bad batch .*report\)"
        assert re.fullmatch(pattern, each.output)


def test_a_failure_while_others_still_connect_is_silent_and_harmless(jobs):
    def program():
        for number in range(40):
            with pytest.raises((ValueError, pglife.PeerFailedError)), pglife.stage("a") as s:
                if s.rank == number % 4:
                    raise ValueError
        return total()

    job = jobs.start(program, 4)
    assert (job.results, job.output) == ([4] * 4, "")


def test_a_rank_that_returns_between_stages(jobs):
    def program():
        with pglife.stage("a") as s:
            pass
        if s.rank == 0:
            with pglife.stage("b"):
                total()

    job = jobs.start(program, tidy=False)
    assert job.wait() == [1, 1]
    assert all("StageMismatchError" in each.output for each in job)
    assert "rank 1 left the job" in job.output


@pytest.mark.whole_exit
def test_an_error_after_the_last_stage_fails_every_rank(jobs):
    def program():
        with pglife.stage("a") as s:
            pass
        if s.rank == 1:
            raise ValueError("late")

    job = jobs.start(program, tidy=False)
    assert job.wait() == [1, 1]
    assert "PeerFailedError" in job[0].output


def hear_of_the_failure_first(module):
    """Hold this rank's next wait in ``module`` until its barrier is over and the job has failed."""
    wait = module.wait

    def held(job, scope, barrier, *arguments, **options):
        module.wait = wait
        Path("waiting").touch()
        assert job.store.wait(barrier.result, 60)
        Path("met").touch()
        leaks.until(lambda: job.failure, "the failure", 60)
        return wait(job, scope, barrier, *arguments, **options)

    module.wait = held


@pytest.mark.parametrize("tidy", [False, True], ids=["exit", "shutdown"])
def test_an_error_heard_while_leaving_the_last_stage_still_fails_the_rank(jobs, tidy):
    def program():
        with pglife.stage("a") as s:
            if s.rank == 0:
                hear_of_the_failure_first(leaving)
            else:
                leaks.until(Path("waiting").exists, "rank 0", 60)
        print("the stage succeeded")
        if s.rank == 1:
            raise ValueError("late")

    job = jobs.start(program, tidy=tidy)
    assert job.wait() == [1, 1], job.output
    assert "the stage succeeded" in job[0].output
    assert "PeerFailedError" in job[0].output


def test_an_error_heard_while_making_a_last_group_still_fails_the_rank(jobs):
    def program():
        with pglife.stage("a") as s:
            pass
        if s.rank == 0:
            hear_of_the_failure_first(steps)
        else:
            leaks.until(Path("waiting" if s.rank == 1 else "met").exists, "rank 0", 60)
        if s.rank == 2:
            raise ValueError("late")
        dist.new_group([0, 1])

    job = jobs.start(program, 3, tidy=False)
    assert job.wait() == [1, 1, 1], job.output
    assert "PeerFailedError" in job[0].output


@pytest.mark.parametrize(
    ("thread", "step"), [("watcher", "_look"), ("watcher", "_serve"), ("liveness", "_handle")]
)
def test_a_fault_in_one_of_pglifes_threads_fails_the_job(jobs, thread, step):
    def program():
        with pglife.stage("train") as s:
            if s.rank == 1:
                setattr(getattr(training.runtime_here(), thread), step, None)
                leaks.until(s.check, "the failure")
            total()

    job = jobs.start(program, tidy=False)
    assert job.wait() == [1, 1]
    assert all(f"pglife's own {thread} thread raised TypeError" in each.output for each in job)
    assert job[1].output.count(f"the {thread} thread of rank 1 raised") == 1


@pytest.mark.extended
def test_200_failed_stages_leave_threads_and_descriptors_flat(jobs):
    def fail(number):
        with pglife.stage("trial") as s:
            net = s.ddp(torch.nn.Linear(2, 2))
            if s.rank == number % 2:
                raise ValueError
            net(torch.ones(1, 2)).sum().backward()

    def program():
        gc.disable()
        counts = []
        for number in range(1, 201):
            assert pglife.caused_by(caught(fail, number), ValueError)
            if number in (20, 200):
                counts.append(settled_counts())
            print(f"did {number}.")
        return counts

    job = jobs.start(program).follow(f"did {number}." for number in range(1, 201))
    for early, late in job.results:
        assert_flat(early, late)


def test_torchrun_names_the_culprit_as_the_root_cause(jobs):
    launcher = jobs.command(torchrun(2, PROGRAMS / "slow_culprit.py"))
    assert launcher.wait() == 1
    summary = launcher.output.partition("Root Cause")[2]
    assert re.search(r"rank\s+: 1 ", summary)
    assert "ValueError: bad batch" in summary


@pytest.mark.parametrize(
    "name", ["torchrun", *(pytest.param(each, marks=pytest.mark.extended) for each in MPIRUN)]
)
def test_ranks_exit_when_their_launcher_dies(jobs, name):
    library = (
        "PyDLL" if name == "mpirun.mpich" else "CDLL"
    )  # Only hydra ends one that keeps the GIL.
    command = torchrun(2) if name == "torchrun" else [*mpirun(name), "-np", "2", sys.executable]
    launcher = jobs.command([*command, PROGRAMS / "sleep_in_c.py", library])
    for rank in range(2):
        launcher.await_text(f"of rank {rank}")
    launcher.signal(signal.SIGKILL)
    launcher.wait()
    pids = re.findall(r"pid (\d+) of", launcher.output)
    leaks.until(lambda: not any(map(leaks.is_alive, pids)), "the ranks to exit", 30)


def test_a_job_outlives_the_shell_that_started_it(jobs):
    def program():
        shell = os.getpid()
        if os.fork():
            leaks.until(Path("inside").exists, "the stage")
            os._exit(0)
        with pglife.stage("train"):
            Path("inside").touch()
            leaks.until(lambda: os.getppid() != shell, "the shell's end")
            time.sleep(1.5)  # longer than a rank takes to notice a dead launcher
        pglife.shutdown()
        Path("finished").touch()
        os._exit(0)

    assert jobs.rank(program).wait() == 0
    leaks.until((jobs.folder / "finished").exists, "the job's end")
