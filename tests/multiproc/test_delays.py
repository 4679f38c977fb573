"""Warnings that nobody asked for: of a job that stands still, and of a slow rank."""

import ctypes
import itertools
import json
import logging
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import pglife
from pglife._monitor import condition
from pglife._timing import timing
from tests.multiproc.test_protect import start
from tests.multiproc.test_races import once
from tests.support import leaks, training
from tests.support.training import total

three = pytest.mark.pglife(world_size=3)


def until_seen():
    leaks.until(Path("seen").exists, "the test to have seen it")


def compute():
    while not os.path.exists("seen"):
        sum(range(100_000))


def hold_the_gil():
    ctypes.PyDLL(None).system(b"for n in $(seq 900); do [ -e seen ] || sleep 0.1; done")


def sleep():
    while not os.path.exists("seen"):
        time.sleep(1)


def load():
    def collate(batch):
        sleep() if batch == [1] else None

    forks = {"num_workers": 2, "multiprocessing_context": "fork"}
    list(torch.utils.data.DataLoader([0, 1], collate_fn=collate, **forks))


def first_warnings(job, count=1):
    """Ends the job's stall once it has given so many."""
    leaks.until(lambda: job.output.count("pglife: ") >= count, lambda: job.output, 60)
    for each in job:
        each.signal(signal.SIGCONT)
    (Path(job[0]._stem).parent / "seen").touch()
    assert not any(job.wait()), job.output
    return [re.sub(" +", " ", each) for each in job.output.split("pglife: ")[1:]]


LATE = {
    "computing test_delays.py": compute,
    r"sleeping test_delays.py:\d+ time.sleep": sleep,
    "holding the GIL": hold_the_gil,
    "stopped$": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    r"waiting for DataLoader worker 1 \(pid \d+, sleeping, test_delays.py:\d+ time.sleep": load,
}


@pytest.mark.parametrize("doing", LATE, ids=[each[:8] for each in LATE])
def test_the_report_says_what_the_late_rank_is_doing(jobs, doing):
    def program():
        with pglife.stage("train") as s:
            total()
            LATE[doing]() if s.rank == 2 else dist.recv(torch.ones(1), s.rank + 1)
            s.rank and dist.send(torch.ones(1), s.rank - 1)

    found = first_warnings(jobs.start(program, 3, PGLIFE_WARN_AFTER="2s"))
    cause, row = next(each for each in found if "'train'" in each).strip().split("\n")
    assert re.fullmatch(
        r"rank [01] has waited .* in stage 'train' \(recv from rank .\) for:", cause
    )
    assert re.match(f" rank 2 {doing}", row), row


def test_a_rank_that_is_slow_to_say_what_it_does_is_not_said_to_hold_the_gil(jobs):
    def program():
        with pglife.stage("train") as s:
            if s.rank:
                once(condition, "of", before=lambda: time.sleep(1.2 * timing.slow_rank_answers))
                sleep()
            total()

    found = first_warnings(jobs.start(program, PGLIFE_WARN_AFTER="2s"))
    assert re.search("rank 1 (sleeping|computing) test_delays.py", found[0]), found


def test_one_rank_reports_for_all_at_growing_intervals(jobs):
    def program():
        with pglife.world(), pglife.stage("train") as s:
            total()
            print("training", flush=True)
            until_seen() if s.rank == 3 else time.sleep(0.4 * s.rank)
            total()

    job = jobs.start(program, 4, PGLIFE_WARN_AFTER=1.5)
    job.await_text("training")
    before = job.output.count("pglife: ")  # a busy machine can make the start slow
    found = [each for each in first_warnings(job, before + 3) if "(all_reduce)" in each]
    reporters, waited = zip(
        *(re.match(r"rank (.) has waited (\S+)", e).groups() for e in found), strict=True
    )
    assert len(set(reporters)) == 1
    assert all(float(b) > 1.5 * float(a) for a, b in itertools.pairwise(waited)), waited


def test_a_stopped_rank_that_hosts_the_store(jobs):
    def program():
        with pglife.stage("train") as s:
            total()
            s.barrier()
            dist.recv(torch.ones(1), 1) if s.rank == 0 else None
            if s.rank == 1:
                os.kill(training.runtime_here().job.members[0].pid, signal.SIGSTOP)
                dist.send(torch.ones(1), 0)
            total()

    found = first_warnings(jobs.start(program, 3, PGLIFE_WARN_AFTER=2))
    assert re.search(r"rank 0 \(.*\), which hosts the job's store, is stopped\.", found[0])


def test_every_rank_stands_still_in_a_lockstep_loop(jobs):
    def program():
        with pglife.stage("train") as s:
            for step in s.lockstep(range(3)):
                if step == 1:
                    sleep()

    found = first_warnings(jobs.start(program, 3, PGLIFE_WARN_AFTER=2))
    assert found[0].startswith("no rank has finished a lockstep step of stage 'train' for ")
    assert " ranks 0-2 sleeping test_delays.py" in found[0]


def test_a_cycle_that_a_thread_may_end_is_only_logged(jobs):
    def program():
        def later():
            until_seen()
            dist.send(torch.ones(1), 1)

        with pglife.stage("train") as s:
            total()
            if s.rank == 0:
                (thread := threading.Thread(target=later, name="helper", daemon=True)).start()
            dist.recv(torch.ones(1), 1 - s.rank)
            dist.send(torch.ones(1), 0) if s.rank else thread.join(30)

    found = first_warnings(jobs.start(program, PGLIFE_WARN_AFTER=2))
    assert (
        "Ranks 0-1 wait for each other. That is a deadlock, unless thread 'helper' at" in found[0]
    )


def test_a_protected_script_is_warned_too(jobs):
    def program():
        dist.init_process_group("gloo")
        load() if dist.get_rank() else None
        total()

    found = first_warnings(start(jobs, program, PGLIFE_WARN_AFTER=2))
    assert re.search(r"rank 1 waiting for DataLoader worker 1 \(pid \d+, sleeping\)", found[0])


# Slow ranks


def train(s, delay, steps=30, paced=iter):
    net = s.ddp(training.model())
    for step in paced(range(steps)):
        time.sleep(delay(step))
        net(torch.ones(4)).sum().backward()


def warnings_of(caplog, run):
    with caplog.at_level(logging.INFO, "pglife"), pglife.stage("train") as s:
        run(s)
    dist.all_gather_object(found := [None] * 3, caplog.messages)
    return [line for lines in found for line in lines]


@three
@pytest.mark.parametrize(("slow", "is_paced"), [(2, False), (0, True)])
def test_a_slow_rank_is_named_once(caplog, slow, is_paced):
    def run(s):
        train(s, lambda _: 0.2 * (s.rank == slow), paced=s.lockstep if is_paced else iter)
        time.sleep(0.3 * (s.rank == 1))  # so that another is the last to leave

    warning, end = warnings_of(caplog, run)
    share = re.search(
        rf"rank {slow} \(.+\) keeps the others waiting for (\d+)% of the time", warning
    )
    assert (int(share[1]) > 20, warning.endswith("time.sleep(delay(step))")) == (True, True)
    assert end.endswith(f"rank {slow} was the slowest")


HEALTHY = {
    "equally slow": lambda rank, step: 0.1,
    "in turns": lambda rank, step: 0.1 * (step % 3 == rank),
    "late once": lambda rank, step: 2 if (rank, step) == (1, 0) else 0.05,
}


@three
@pytest.mark.real_timings
@pytest.mark.parametrize("case", HEALTHY)
def test_no_rank_is_named(caplog, case):
    (end,) = warnings_of(caplog, lambda s: train(s, lambda step: HEALTHY[case](s.rank, step)))
    assert "finished in" in end


def test_status_and_the_timeline_show_the_waits(jobs):
    def program():
        with pglife.stage("train") as s:
            print(os.environ["MASTER_PORT"], "is up", flush=True)
            net = s.ddp(training.model())
            for _ in range(900):
                time.sleep(0.2 * (s.rank == 1))
                net(torch.ones(4)).sum().backward()
                if total(Path("seen").exists()):
                    break

    job = jobs.start(program, PGLIFE_WARN_AFTER=4, PGLIFE_TRACE="trace.json")
    leaks.until(lambda: "keeps the others" in job.output, lambda: job.output, 60)
    port = re.search(r"(\d+) is up", job.output)[1]
    status = [sys.executable, "-m", "pglife", "status", f"127.0.0.1:{port}"]
    text, (data,) = jobs.output_of(status), json.loads(jobs.output_of([*status, "--json"]))["jobs"]
    (jobs.folder / "seen").touch()
    assert (job.wait(), job.output.count("keeps the others")) == ([0, 0], 1)
    assert re.search(r"other ranks: rank 1 \d+%; rank 0 \d+%\n  rank 1 .* keeps the others", text)
    waiting = [each["share_waiting"] for each in data["ranks"]]
    assert (data["slow"][0]["ranks"], waiting[0] > waiting[1] + 0.2) == ([1], True)
    events = json.loads((jobs.folder / "trace.json").read_text())["traceEvents"]
    waits = [each for each in events if each["name"] == "wait: a collective" and each["dur"] > 5e4]
    assert sum(each["tid"] == 2 for each in waits) > 5
