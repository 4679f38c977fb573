"""pglife is a harmless guest: scripts end as they do alone, and signals and hooks stay theirs."""

import faulthandler
import multiprocessing
import os
import pickle
import re
import signal
import sys
import threading
import time
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import pglife
from pglife import UsageError
from tests.multiproc.test_protect import protected
from tests.support import healthy, leaks, training
from tests.support.runs import SPIES, ask_to_stop, stopped
from tests.support.training import caught, runtime_here, total

# torch's own log lines have a time, and name its client's attempts to connect.
_LOGGED = re.compile(r"(\[rank\d\]:)?\[[EW]\d+ |Exception raised from|frame #|<omitting|$")
_REPORT = re.compile(r"=+ pglife =+\n.*?\n=+(\npglife: this failed at [^\n]*)?", re.DOTALL)


def ending_of(process):
    code = process.wait()
    path = process._stem.with_suffix(".result")
    result = pickle.loads(path.read_bytes()) if path.exists() else "none"
    return code, result, process.output


@pytest.mark.parametrize("name", healthy.PROGRAMS)
def test_a_healthy_program_ends_as_it_does_alone(jobs, name):
    if training.RELEASE < (2, 9) and name.endswith(("in_a_calls_options", "that_is_set_later")):
        pytest.skip("this torch ignores that timeout, so the program hangs alone too")

    def start(wrap, folder):
        def program():
            os.chdir(folder)
            return healthy.PROGRAMS[name]()

        (jobs.folder / folder).mkdir()
        return jobs.start(wrap(program), tidy=False, GLOO_SOCKET_IFNAME="lo")

    def comparable(code, result, output):
        if "has_left" in name:  # Its ranks get the report of the error that they catch.
            output = _REPORT.sub("", output)
        lines = (line for line in output.splitlines() if "has waited" not in line)
        return code, result, [line for line in lines if not _LOGGED.match(line)]

    both = start(lambda program: protected(program, int), "plain"), start(protected, "protected")
    alone, guarded = ([comparable(*ending_of(each)) for each in job] for job in both)
    assert {code for code, _, _ in alone} <= {0, 7}, alone
    assert guarded == alone


def test_a_long_timeout_is_left_alone_only_where_the_script_catches_it(jobs):
    def program():
        dist.init_process_group("gloo")
        side = dist.new_group(timeout=healthy.timedelta(minutes=5))
        total(group=side) if dist.get_rank() else total()

    job = jobs.start(protected(program), tidy=False)
    assert (job.wait(), "ranks wait for each other" in job.output) == ([1, 1], True)


def test_a_new_group_that_times_out_uncaught_names_the_late_rank(jobs):
    def program():
        dist.init_process_group("gloo")
        if dist.get_rank():
            leaks.until(lambda: runtime_here().job.failure, "the failure")
        dist.new_group(timeout=healthy.timedelta(seconds=0.5))

    job = jobs.start(protected(program), tidy=False)
    assert job.wait() == [1, 1]
    assert "Rank 1 did not get there in time" in job.output


def test_a_backend_in_python_works_in_a_stage(jobs):
    def program():
        with pglife.stage("outer"):
            group = healthy.new_group_in_python()
            with pglife.stage("inner"):
                return group.name(), total()

    assert jobs.run(program) == [("InPython", 2)] * 2


def test_a_log_line_does_not_list_a_watching_thread(jobs):
    def program():
        with pglife.stage("train", stop_on="USR1"):
            ask_to_stop(signal.SIGUSR1)  # The liveness thread logs that.
            leaks.until(lambda: runtime_here().job.has_spread, "the log line")
            return [each.name for each in threading.enumerate() if "reaper" not in each.name]

    assert jobs.run(program, 1) == [["MainThread"]]


def test_another_threads_outer_group_stays_registered(jobs):
    def program():
        def beat():
            while not done.is_set():
                try:
                    dist.broadcast(torch.ones(1), src=0, group=side)
                except Exception as error:
                    errors.append(error)

        sys.setswitchinterval(1e-5)
        with pglife.world():
            side, errors, done = dist.new_group([0]), [], threading.Event()
            (thread := threading.Thread(target=beat)).start()
            for _ in range(20):
                pglife.stage("a", share=True)(total)()
            done.set()
            thread.join(60)
        return errors

    assert jobs.run(program, 1) == [[]]


@pytest.mark.parametrize("is_protected", [False, True])
def test_a_hook_that_exits_still_shows_the_traceback(jobs, is_protected):
    def hook(*error):
        traceback.print_exception(*error)
        os._exit(5)

    def fail():
        if dist.get_rank() == 1:
            raise ValueError("the real error")
        total()

    def program():
        sys.excepthook = hook
        if is_protected:
            pglife.protect()
            dist.init_process_group("gloo")
        fail() if is_protected else pglife.stage(fail)()

    job = jobs.start(program, tidy=False)
    assert job.wait()[1] == 5
    assert "[rank1]: ValueError: the real error" in job[1].output


# Signals


def test_sigterm_to_a_child_that_was_just_forked_stops_only_that(jobs):
    def program():
        codes = set()
        with pglife.stage("train", stop_on="TERM") as stage:
            for _ in stage.lockstep(range(15)):
                child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
                child.start()
                child.terminate()
                child.join(60)
                codes.add(child.exitcode)
        return codes

    assert jobs.run(program, 1) == [{-signal.SIGTERM}]


@pytest.mark.parametrize("when", ["before", "inside"])
def test_faulthandlers_signal_is_no_request_to_stop(jobs, when):
    def program():
        def dump():
            size = os.path.getsize("stacks")
            signal.raise_signal(signal.SIGUSR1)
            return os.path.getsize("stacks") > size

        with open("stacks", "w") as stacks:
            if when == "before":
                faulthandler.register(signal.SIGUSR1, stacks, all_threads=False)
            with pglife.world(), pglife.stage("train", resume="run", ignore=SPIES) as stage:
                if when == "inside":
                    faulthandler.register(signal.SIGUSR1, stacks, all_threads=False)
                seen = dump(), list(stage.lockstep(range(3)))
            return *seen, dump()

    assert jobs.run(program, 1) == [(True, [0, 1, 2], True)]


def test_a_signal_that_the_script_handles_is_left_out_of_the_default(jobs):
    def program():
        flag = []
        signal.signal(signal.SIGUSR2, lambda *_: flag.append("heard"))
        with pglife.stage("train", resume="run", ignore=SPIES) as stage:
            signal.raise_signal(signal.SIGUSR2)
            return flag, list(stage.lockstep(range(3)))

    assert jobs.run(program, 1) == [(["heard"], [0, 1, 2])]


def test_sigterm_stops_and_still_dumps_the_stacks(jobs):
    def train():
        with pglife.world(), pglife.stage("train", resume="run", ignore=SPIES) as stage:
            ask_to_stop()
            leaks.until(lambda: runtime_here().job.has_spread, "the liveness thread")
            list(stage.lockstep(range(3)))

    def program():
        faulthandler.register(signal.SIGTERM)
        code = stopped(train).code
        ask_to_stop()
        return code

    (rank,) = jobs.start(program, 1)
    assert (rank.result, rank.output.count(" in program")) == (143, 2)


@pytest.mark.parametrize("where", ["in a stage", "after the world"])
def test_sigterm_that_nothing_takes_up_ends_the_job(jobs, where):
    def program():
        with pglife.world(grace=0.5), pglife.stage("train", stop_on="TERM") as stage:
            if stage.rank == 1:
                ask_to_stop()
            leaks.until(lambda: runtime_here().job.has_spread, "the signal")
            if where == "in a stage":
                total() if stage.rank == 0 else time.sleep(3600)
        time.sleep(3600)

    job = jobs.start(program, 3, tidy=False)
    assert job.wait() == [143] * 3, job.output
    assert job.output.count("because the job got SIGTERM") == 3


@pytest.mark.parametrize("reason", ["a loop", "a save", "a handler"])
def test_sigterm_waits_for_a_rank_that_has_a_reason(jobs, reason):
    def work():
        ask_to_stop()
        time.sleep(1.5)

    class Slow:
        def __reduce__(self):
            work()
            return int, ()

    def run():
        if reason == "a handler" and os.environ["RANK"] == "1":
            signal.signal(signal.SIGTERM, lambda *_: None)
        with pglife.world(grace=0.3):
            with pglife.stage("train", ranks=[1], stop_on="TERM") as stage:
                if stage.member and reason == "a loop":
                    for _ in stage.lockstep(range(2)):
                        work()
                elif stage.member:
                    torch.save(Slow(), "saved") if reason == "a save" else work()
            pglife.stage("next")(total)()

    assert jobs.run(lambda: stopped(run).code) == [143, 143]


@pytest.mark.parametrize(("when", "code"), [("in the last stage", 0), ("after it", 143)])
def test_the_exit_code_of_a_job_that_ends_before_it_can_stop(jobs, when, code):
    def hear():
        ask_to_stop()
        leaks.until(lambda: runtime_here().job.has_spread, "the signal")

    def program():
        with pglife.stage("prepare", stop_on="TERM"):
            if when == "in the last stage":
                hear()
        if when == "after it":
            hear()

    assert jobs.start(program, 1, tidy=False).wait() == [code]


def test_a_function_that_is_given_its_callers_frame_is_no_handler(jobs):
    def check(item, frame):
        raise ValueError(item)

    def program():
        found = pglife.map(lambda n: n or check(n, sys._getframe()), [0, 1], return_exceptions=True)
        return found[0].type, found[1]

    assert jobs.run(program, 1) == [("ValueError", 1)]


@pytest.mark.parametrize("wait", ["a barrier", "a step", "an item", "a future", "the meeting"])
def test_an_alarm_ends_a_wait(jobs, wait):
    def ring(*_):
        raise TimeoutError("the alarm's")

    def body():
        stage = pglife.current()
        if stage.rank < stage.size - 1:
            leaks.until(stage.check, "the failure")
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        if wait == "a future":
            stage.wait_for(torch.futures.Future())
        elif wait == "an item":
            list(stage.lockstep(map(time.sleep, [3600])))
        else:
            stage.barrier() if wait == "a barrier" else stage.any(True)

    def program():
        signal.signal(signal.SIGALRM, ring)
        if wait == "the meeting":
            signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pglife.world(grace=0.5):
            return caught(pglife.stage(body))

    if wait == "the meeting":
        found = jobs.run(lambda: caught(program), 1, WORLD_SIZE=2)
    else:
        found = jobs.run(program, 1 if wait == "an item" else 2)
    assert repr(found[-1]) == repr(TimeoutError("the alarm's"))


# Samplers

three = pytest.mark.pglife(world_size=3)


def rows_in(loader, ranks):
    read = pglife.stage("evaluate", ranks=ranks, share=True)(lambda: len(list(loader)))
    try:
        return read()
    except (UsageError, pglife.PeerFailedError) as error:
        return str(error)


class Own(DistributedSampler):
    def __iter__(self):
        return iter(range(self.rank, 9, self.num_replicas))


@three
@pytest.mark.parametrize("kind", [DistributedSampler, Own])
def test_a_sampler_of_another_stage_is_refused(kind):
    with pglife.stage("train"):
        loader = DataLoader(range(9), sampler=kind(range(9)))
    assert f"{kind.__name__} was built in stage 'train', as rank 0 of 3" in rows_in(loader, [0])
    assert (rows_in(loader, [0, 1, 2]), rows_in(loader, [2, 1, 0])) == (3, 3)


@three
def test_a_copy_of_a_sampler_is_refused_as_the_sampler_is():
    with pglife.stage("train"):
        sampler = pickle.loads(pickle.dumps(DistributedSampler(range(9))))
        given = DistributedSampler(range(9), num_replicas=3, rank=dist.get_rank())
    with pglife.stage("later"):
        DistributedSampler(range(9))  # It has the same numbers as both.
    assert "was built in stage 'train', as rank 1 of 3" in rows_in(sampler, [1])
    assert rows_in(pickle.loads(pickle.dumps(given)), [1]) == 3


@three
def test_a_sampler_with_its_own_numbers_is_left_alone():
    assert rows_in(DistributedSampler(range(9), num_replicas=3, rank=0), [1]) == 3


def test_a_sampler_from_before_an_adopted_world_is_refused(jobs):
    def program():
        dist.init_process_group("gloo")
        sampler = DistributedSampler(range(8))
        found = rows_in(sampler, [0, 1]), "built in stage 'world'" in rows_in(sampler, [1])
        dist.destroy_process_group()
        return found

    assert jobs.run(program, tidy=False) == [(4, True)] * 2
