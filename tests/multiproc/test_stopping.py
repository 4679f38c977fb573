"""One signal to any one rank stops them all after the same step, with healthy groups."""

import asyncio
import json
import multiprocessing
import os
import pickle
import re
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import pglife
from pglife import PeerLostError, Stopped, UsageError
from pglife._os.processes import parent_of
from tests.support import leaks
from tests.support.runs import SPIES, anew, ask_to_stop, stopped
from tests.support.training import caught, runtime_here, total


@pytest.mark.parametrize("who", [0, 2])
def test_all_stop_after_the_same_step_and_can_save_through_their_groups(jobs, who):
    def program():
        with pglife.stage("train", stop_on="SIGUSR1") as s:
            try:
                for step in (loop := s.lockstep(range(100))):
                    if (step, s.rank) == (4, who):
                        ask_to_stop(signal.SIGUSR1)
            except Stopped as error:
                print(loop.index, total(), error.signal.name, error.code)
                raise

    job = jobs.start(program, 3, tidy=False)
    assert job.wait() == [138] * 3
    assert job.output.count("4 3.0 SIGUSR1 138") == 3
    assert "Traceback" not in job.output


def test_a_signal_to_a_non_member_stops_the_members_and_every_later_stage(jobs):
    def program():
        @pglife.stage("train", ranks=[0], share=True, retries=3, stop_on=[signal.SIGTERM])
        def train():
            print("inside", flush=True)
            for _ in pglife.current().lockstep(range(10**9)):
                pass

        first = stopped(train)
        return first.signal, stopped(pglife.stage("next")(lambda: os._exit(9))).signal, total()

    job = jobs.start(program)
    job[0].await_text("inside")
    job[1].signal(signal.SIGTERM)
    assert job.results == [(signal.SIGTERM, signal.SIGTERM, 2)] * 2
    assert job.output.count("inside") == 1
    assert "rank 1 got SIGTERM, so the job stops at its next step or stage" in job.output


def test_a_body_that_completes_has_finished(jobs):
    def run(ran):
        with anew():
            pglife.stage("a", resume="run", ignore=SPIES)(
                lambda: ran.append("a") or ask_to_stop()
            )()
            pglife.stage("b")(lambda: ran.append("b"))()
        return ran

    def program():
        stopped(lambda: run(first))
        return first, run([])

    first = []
    assert jobs.run(program) == [(["a"], ["b"])] * 2


def test_the_parts_of_a_split_stop_together(jobs):
    def run(steps):
        with pglife.stage("rl", stop_on="TERM"), pglife.split("parts", {"a": [0], "b": [1]}) as s:
            for step in s.parent.lockstep(range(50)):
                steps.append(step)
                if (step, s.part) == (2, "b"):
                    ask_to_stop()

    steps = []
    assert jobs.run(lambda: (stopped(lambda: run(steps)).code, steps)) == [(143, [0, 1, 2])] * 2


def test_a_stateful_loader_has_given_no_batch_that_was_dropped(jobs):
    def program():
        from torchdata.stateful_dataloader import StatefulDataLoader

        loader, seen = StatefulDataLoader(range(9), None), []
        with pglife.stage("train", stop_on="TERM") as s:
            try:
                for item in s.lockstep(loader):
                    seen.append(item)
                    if (item, s.rank) == (2, 0):
                        ask_to_stop()
            except Stopped:
                loader.load_state_dict(loader.state_dict())
                return seen + list(loader)

    assert jobs.run(program) == [list(range(9))] * 2


@pytest.mark.parametrize("when", ["before", "inside"])
def test_the_users_handler_still_runs_and_stays(jobs, when):
    def program():
        heard = []

        def handler(number, frame):
            heard.append(number)

        def run():
            with pglife.world(), pglife.stage("train", stop_on=["TERM", "USR2"]) as s:
                if when == "inside":
                    signal.signal(signal.SIGUSR2, handler)
                ask_to_stop(signal.SIGUSR2)
                for _ in s.lockstep(range(10**9)):
                    pass

        if when == "before":
            signal.signal(signal.SIGUSR2, handler)
        assert stopped(run).signal == signal.SIGUSR2
        assert signal.getsignal(signal.SIGUSR2) is handler
        return heard, signal.getsignal(signal.SIGTERM)

    assert jobs.run(program) == [([signal.SIGUSR2], signal.SIG_DFL)] * 2


@pytest.mark.parametrize("options", [{}, {"resume": "run", "stop_on": ()}])
def test_otherwise_a_signal_kills_and_is_named(jobs, options):
    def program():
        def run():
            with pglife.stage("train", **options) as s:
                s.barrier()
                if s.rank == 1:
                    ask_to_stop()
                s.barrier()

        return caught(run)

    job = jobs.start(program)
    error = job[0].result  # and only then is the other reaped
    assert job.wait() == [0, -signal.SIGTERM]
    assert type(error) is PeerLostError
    assert "it was killed by SIGTERM" in str(error)
    assert "crash" not in str(error)


def test_with_a_rank_lost_a_signal_ends_one_that_is_busy(jobs):
    def program():
        with pglife.stage("train", resume="run", ignore=SPIES) as s:
            s.barrier()
            print("inside", flush=True)
            time.sleep(3600)

    job = jobs.start(program, tidy=False)
    job.await_text("inside")
    job[1].signal(signal.SIGKILL)
    job[0].signal(signal.SIGTERM)
    assert job.wait() == [1, -signal.SIGKILL]
    assert "lost rank 1" in job.output
    assert "rank 0 exits, because it got SIGTERM" in job.output
    assert Path(re.search(r"The report is in (.*)", job.output)[1]).exists()


@pytest.mark.parametrize(
    ("way", "method"),
    [("stop_on", "fork"), ("handler", "fork"), ("stateful", "fork"), ("stop_on", "spawn")],
)
def test_loader_workers_survive_a_signal_unless_their_rank_sent_it(jobs, way, method):
    def program():
        from torchdata.stateful_dataloader import StatefulDataLoader

        if way == "handler":
            signal.signal(signal.SIGTERM, lambda *_: None)
        kind = StatefulDataLoader if way == "stateful" else DataLoader
        with pglife.stage("train", stop_on=None if way == "handler" else ["TERM", "USR1"]):
            items = iter(kind(range(9), None, num_workers=1, multiprocessing_context=method))
            (worker,) = multiprocessing.active_children()
            print(f"worker {worker.pid}.", flush=True)
            leaks.until(Path("sent").exists, "the signals")
            found = [next(items) for _ in range(8)]
            worker.terminate()
            worker.join(60)
        return found, worker.exitcode

    (rank,) = jobs.start(program, 1, tidy=False)
    rank.await_text("worker")
    for number in [signal.SIGTERM, signal.SIGUSR1][: 1 if way == "handler" else 2]:
        os.kill(int(re.search(r"worker (\d+)\.", rank.output)[1]), number)
    (jobs.folder / "sent").touch()
    assert rank.result == (list(range(8)), 0)


def test_a_fork_servers_workers_survive_too_and_its_other_children_do_not(jobs):
    def program():
        context = multiprocessing.get_context("forkserver")
        with pglife.stage("train", stop_on="TERM"):
            items = iter(DataLoader(range(9), None, num_workers=1, multiprocessing_context=context))
            found = [next(items)]
            (worker,) = multiprocessing.active_children()
            other = context.Process(target=time.sleep, args=[60])
            other.start()
            server = parent_of(worker.pid)
            print(f"signal {server} {worker.pid}.", flush=True)
            leaks.until(Path("sent").exists, "the signals")
            found += [next(items) for _ in range(7)]
            for each in worker, other:
                each.terminate()
                each.join(30)
            return found, leaks.is_alive(server), worker.exitcode, other.exitcode

    (rank,) = jobs.start(program, 1, tidy=False)
    rank.await_text("signal")
    server, worker = map(int, re.search(r"signal (\d+) (\d+)\.", rank.output).groups())
    os.kill(server, signal.SIGTERM)
    os.kill(worker, signal.SIGTERM)
    (jobs.folder / "sent").touch()
    assert rank.result == (list(range(8)), True, -signal.SIGTERM, -signal.SIGTERM)
    leaks.until(lambda: not leaks.is_alive(server), "the server to end with its client")


def test_a_worker_survives_an_earlier_fork_server_and_ends_with_its_rank(jobs):
    def program():
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])
        (early := context.Process(target=time.sleep, args=[60])).start()
        with pglife.stage("train", stop_on="TERM"):
            items = iter(DataLoader(range(9), None, num_workers=1, multiprocessing_context=context))
            found = [next(items)]
            (worker,) = set(multiprocessing.active_children()) - {early}
            pids = early.pid, parent_of(early.pid), parent_of(worker.pid), worker.pid
            print(f"signal {json.dumps(pids)}", flush=True)
            leaks.until(Path("sent").exists, "the signals")
            print("loaded", found + [next(items) for _ in range(7)], flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    (rank,) = jobs.start(program, 1, tidy=False)
    rank.await_text("signal")
    pids = json.loads(re.search(r"signal (.*)", rank.output)[1])
    for pid in pids:
        os.kill(pid, signal.SIGTERM)
    leaks.until(lambda: not any(map(leaks.is_alive, pids[:2])), "the first server to die")
    assert all(map(leaks.is_alive, pids[2:]))
    (jobs.folder / "sent").touch()
    assert rank.wait() == -signal.SIGKILL, rank.output
    assert f"loaded {list(range(8))}" in rank.output
    leaks.until(lambda: not any(map(leaks.is_alive, pids)), "the worker and its server to end")


def test_a_loop_takes_back_a_signal_that_asyncio_has_reset(jobs):
    async def serve():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, print)

    def train():
        with pglife.stage("train", stop_on="TERM") as stage:
            asyncio.run(serve())
            for _ in stage.lockstep(range(3)):
                ask_to_stop()

    assert jobs.run(lambda: stopped(train).code, 1, tidy=False) == [128 + signal.SIGTERM]


def test_another_forked_child_can_still_be_terminated(jobs):
    def program():
        with pglife.stage("train", resume="run", ignore=SPIES):
            fork = multiprocessing.get_context("fork")
            child = fork.Process(target=lambda: Path("up").touch() or time.sleep(3600))
            child.start()
            leaks.until(Path("up").exists, "the child")
            child.terminate()
            child.join(60)
        return child.exitcode, runtime_here().job.stop_signal

    assert jobs.run(program, 1) == [(-signal.SIGTERM, 0)]


def stop_in_spawn():
    with pglife.stage("train", stop_on="TERM") as s:
        ask_to_stop()
        list(s.lockstep(range(3)))


def test_spawn_raises_stopped(jobs):
    code = f"import pglife, {__name__} as m; pglife.spawn(m.stop_in_spawn, 1)"
    process = jobs.command([sys.executable, "-c", code])
    assert process.wait() == 143, process.output


def test_a_thread_cannot_be_given_stop_on(jobs):
    def program():
        found, stage = [], pglife.stage("a", stop_on="TERM")(torch.ones)
        thread = threading.Thread(target=lambda: found.append(caught(stage)))
        thread.start()
        thread.join(60)
        return found[0], dist.get_world_size()

    ((error, _),) = jobs.run(program, 1)
    assert type(error) is UsageError
    assert "only the main one" in str(error)


def test_stopped_pickles():
    copy = pickle.loads(pickle.dumps(Stopped(10)))
    assert (type(copy), copy.signal, copy.code) == (Stopped, signal.SIGUSR1, 138)
