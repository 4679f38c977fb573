"""Hangs in which no rank waits for another, and whether their warnings reach the user."""

import atexit
import ctypes
import json
import logging
import logging.config
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import pglife
from pglife._monitor.alerts import Alerts
from pglife._monitor.console import shown_local_ranks
from pglife._os import children, logs, sigterm_trap, stacks, threads
from pglife._os.signals import Action
from pglife._os.usage import Idleness
from tests.multiproc.test_delays import compute, first_warnings, sleep
from tests.multiproc.test_protect import start
from tests.support import leaks, timings, training
from tests.support.jobs import torchrun
from tests.support.training import caught, total

needs_a_thread_at_exit = pytest.mark.skipif(
    (3, 12) <= sys.version_info < (3, 12, 3), reason="this Python starts no thread as it exits"
)
UNTIL_SEEN = "for n in $(seq 90); do [ -e seen ] || sleep 1; done"


def await_output(job, text):
    leaks.until(lambda: text in job.output, lambda: job.output, 60)


def configure_logging():
    logging.config.dictConfig({"version": 1})


def test_every_rank_is_stuck_in_its_own_code_after_dict_config(jobs):
    def program():
        dist.init_process_group("gloo")
        configure_logging()
        total()
        subprocess.run(["sh", "-c", UNTIL_SEEN], check=True) if dist.get_rank() else sleep()
        total()

    job = start(jobs, program, PGLIFE_WARN_AFTER=2)
    await_output(job, "no rank is computing")
    found = next(each for each in first_warnings(job) if "no rank is computing" in each)
    assert re.match(r"rank . has stood still for .* in stage 'world'", found)
    assert re.search(r"rank 0 sleeping test_delays.py:\d+ time.sleep", found)
    assert re.search(r"rank 1 waiting for child process \d+ \(sh, \w+\) ", found)


def test_a_job_is_not_stuck_while_one_rank_computes(jobs):
    def program():
        with pglife.stage("train") as s:
            for _ in s.lockstep(range(1)):
                if s.rank:
                    threading.Timer(3, Path("seen").touch).start()
                compute() if s.rank else sleep()

    job = jobs.start(program, tidy=False, PGLIFE_WARN_AFTER=1)
    assert (job.wait(), "no rank" in job.output) == ([0, 0], False), job.output


def test_a_child_that_computes_is_work():
    idleness = Idleness(0.2)

    def look():
        idleness.look(threading.main_thread().ident, time.monotonic())
        return idleness.seconds

    def watch():
        leaks.until(lambda: look() > 0.3, "idleness")
        with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as child:
            try:
                resets.append(leaks.until(lambda: look() == 0, "the child to count"))
            finally:
                child.kill()

    resets = []
    threads.Thread("test", watch).join(150)
    assert resets == [True]


def join_a_process():
    process = multiprocessing.get_context("fork").Process(target=sleep)
    process.start()
    process.join()


def read_a_pipe():
    with subprocess.Popen(["sh", "-c", UNTIL_SEEN], stdout=subprocess.PIPE) as child:
        child.stdout.read()


def use_a_pool():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(sleep)


def test_each_way_to_wait_for_a_child(jobs):
    def program():
        def described(thread):
            return children.describe_wait(thread.ident, stacks.stack(thread.ident))

        found = []
        for wait in join_a_process, use_a_pool, read_a_pipe, lambda: os.system(UNTIL_SEEN):
            (thread := threading.Thread(target=wait)).start()
            found.append(leaks.until(lambda thread=thread: described(thread), "the child"))
        assert described(threading.current_thread()) == ""
        Path("seen").touch()
        return found

    (found,) = jobs.run(program, 1, tidy=False)
    assert len({re.fullmatch(r"waiting for child process (\d+) \(.*\)", e)[1] for e in found}) == 4


def fill_a_queue():
    sys.queue = multiprocessing.Queue()
    sys.queue.put(bytes(1_000_000))


EXITS = {
    "joining the thread that feeds a multiprocessing queue": fill_a_queue,
    "joining thread 'helper', which is sleeping at test_delays.py": lambda: threading.Thread(
        target=sleep, name="helper"
    ).start(),
    "waiting for child process": lambda: atexit.register(os.system, UNTIL_SEEN),
}


@pytest.mark.parametrize("doing", EXITS, ids=["queue", "thread", "handler"])
@needs_a_thread_at_exit
def test_a_hang_in_the_exit_and_a_signal_that_ends_it(jobs, doing):
    def program():
        pglife.protect()
        dist.init_process_group("gloo")
        dist.destroy_process_group()
        EXITS[doing]()

    job = jobs.start(program, 1, tidy=False, PGLIFE_WARN_AFTER=0.5)
    await_output(job, "has been stuck in Python's exit")
    job[0].signal(signal.SIGTERM)
    assert (job.wait(), doing in job.output) == ([-signal.SIGTERM], True)
    (jobs.folder / "seen").touch()
    assert "rank 0 got SIGTERM while it was stuck" in job.output


@needs_a_thread_at_exit
def test_a_hang_once_no_python_thread_can_run(jobs):
    def program():
        timings.assign({"interpreter_exit": 0.5})
        with pglife.stage("train"):
            atexit.register(ctypes.PyDLL(None).pause)

    job = jobs.start(program, 1, tidy=False, PGLIFE_WARN_AFTER=0.5)
    await_output(job, "is exiting, and has been in native code")
    job[0].signal(signal.SIGKILL)
    assert job.wait() == [-signal.SIGKILL]


@pytest.mark.parametrize("is_handled", [False, True])
def test_a_signal_finds_the_job_stuck(jobs, is_handled):
    def program():
        if is_handled:
            signal.signal(signal.SIGTERM, lambda *_: print("handled", flush=True))
        give = Alerts.give
        Alerts.give = lambda *call: (print("event", call[1], *call[3], flush=True), give(*call))
        with pglife.stage("Schüler 学") as s:
            total()
            print("training", flush=True)
            sleep() if s.rank else None
            total()

    job = jobs.start(program, PGLIFE_WARN_AFTER=2, PGLIFE_TRACE="trace.json")
    trace = jobs.folder / "trace.json"
    await_output(job, "(all_reduce) for")
    leaks.until(lambda: re.search(b'all_reduce.*"unfinished', trace.read_bytes()), "the wait")
    job[0].signal(signal.SIGTERM)
    await_output(job, "rank 0 got SIGTERM while it was stuck. At the last look, rank 0 has")
    assert "event signal 1" in job.output
    if is_handled:
        (jobs.folder / "seen").touch()
        assert (job.wait(), "handled" in job.output) == ([0, 0], True)
    else:
        job[1].signal(signal.SIGTERM)
        assert job.wait() == [-signal.SIGTERM] * 2
    text = trace.read_text(encoding="utf-8")
    own = [each for each in json.loads(text)["traceEvents"] if each.get("tid") == 2]
    (stage,) = (each for each in own if each["name"] == "Schüler 学")
    assert ("Schüler 学" in text, "unfinished" in stage["args"]) == (True, not is_handled)


@pytest.mark.parametrize("holds_the_gil", [True, False])
def test_the_trap_never_keeps_sigterm_from_killing(jobs, holds_the_gil):
    def program():
        timings.assign({"last_word": 0.3})
        if not holds_the_gil:  # As in disk wait, the signal stays pending.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        sigterm_trap.install(lambda: os._exit(7))
        ctypes.PyDLL(None).kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)

    expected = -signal.SIGTERM if holds_the_gil else 7
    assert jobs.start(program, 1, tidy=False).wait() == [expected]


def test_the_trap_leaves_signals_as_it_found_them(jobs):
    def program():
        sigterm_trap.install(print)
        assert Action.of(signal.SIGTERM).address
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        if not (child := os.fork()):
            time.sleep(60)
        os.kill(child, signal.SIGTERM)
        assert os.waitpid(child, 0)[1] == signal.SIGTERM
        sigterm_trap.install(print)
        signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
        sigterm_trap.remove()
        signal.raise_signal(signal.SIGTERM)
        return heard

    heard = []
    assert jobs.run(program, 1) == [[True]]


def test_a_log_handler_that_blocks(capfd):
    handler = logging.StreamHandler()
    logs.logger.addHandler(handler)
    try:
        with handler.lock:
            logs.warn_in_time("pglife: stuck")
            assert capfd.readouterr().err == "pglife: stuck\n"
        leaks.until(lambda: not leaks.unlisted_threads(), "the handler")
    finally:
        logs.logger.removeHandler(handler)


def test_the_user_can_still_disable_the_logger(monkeypatch):
    monkeypatch.setattr(logs.logger, "disabled", True)
    assert not logs.logger.isEnabledFor(logging.WARNING)


def test_which_ranks_torchrun_shows():
    assert shown_local_ranks(b"torchrun\0--local_ranks_filter=0,3\0a.py\0", "") == {0, 3}
    assert shown_local_ranks(b"torchrun\0--local-ranks-filter\x007\0a.py\0", "1") == {7}
    assert shown_local_ranks(b"torchrun\0a.py\0", "1") == {1}
    assert shown_local_ranks(b"torchrun\0a.py\0", "") == set()


@pytest.mark.extended
def test_a_warning_gets_past_torchruns_filter(jobs):
    (jobs.folder / "train.py").write_text(
        "import ctypes, os, time, pglife\n"
        "with pglife.stage('train') as s:\n"
        "    s.barrier()\n"
        "    while s.rank == 0 and not os.path.exists('first'):\n"
        "        time.sleep(0.1)\n"
        "    s.barrier()\n"
        "    if s.rank == 0:\n"
        f"        ctypes.PyDLL(None).system({UNTIL_SEEN.encode()!r})\n"
    )
    command = torchrun(2, "--tee=3", "train.py")
    job = jobs.command(command, spares=2, PET_LOCAL_RANKS_FILTER=0, PGLIFE_WARN_AFTER=1)
    job.await_text("[default0]:pglife: rank 1 has waited")
    (jobs.folder / "first").touch()
    job.await_text("holding the GIL")
    (jobs.folder / "seen").touch()
    assert job.wait() == 0


@pytest.mark.pglife(world_size=2)
def test_a_comm_hook_that_waits_is_part_of_a_proof():
    def hook(state, bucket):
        dist.all_reduce(bucket.buffer())
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    @pglife.stage("train", timeout=40)
    def train():
        s = pglife.current()
        net = s.ddp(training.model())
        net.register_comm_hook(None, hook)
        for _ in range(2 + s.rank):
            net(torch.ones(2, 4)).sum().backward()
        dist.barrier()

    assert type(caught(train)) is pglife.DeadlockError


@pytest.mark.pglife(world_size=2)
def test_a_non_member_is_never_the_slowest(caplog):
    with caplog.at_level(logging.INFO, "pglife"), pglife.stage("alone", ranks=[0]) as s:
        time.sleep(0 if s.member else 0.3)
    assert total(len(caplog.messages)) == 1
    assert not any("rank 1" in each for each in caplog.messages)
