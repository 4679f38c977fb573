"""Input past a limit is refused at once, on every rank, and the job goes on."""

import contextlib
import os
import resource
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import pglife
from pglife import StageTimeoutError, UsageError
from pglife._groups import headroom
from pglife._store.adapter import GroupStore
from pglife._torch import creation
from tests.support import leaks
from tests.support.accelerators import outcome
from tests.support.training import caught, runtime_here, total

pooled = pytest.mark.pglife(world_size=3)


def next_stage():
    return pglife.stage("next")(total)()


def test_stages_nest_64_deep_and_no_deeper(jobs):
    def program():
        with contextlib.ExitStack() as stack:
            for _ in range(64):
                stack.enter_context(pglife.stage("deep"))
            return outcome(next_stage), outcome(pglife.group().__enter__), total()

    for *errors, size in jobs.run(program):
        assert size == 2
        assert all(type(e) is UsageError and "inside 64 other stages" in str(e) for e in errors)


def use_up_descriptors(stack, left=2):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, before)
    resource.setrlimit(resource.RLIMIT_NOFILE, (leaks.resources()[1] + left, before[1]))


def use_up_threads(stack):
    """Their stacks no longer fit. A limit on their number would not bind root."""
    over, before = threading.Event(), resource.getrlimit(resource.RLIMIT_AS)
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    stack.callback(resource.setrlimit, resource.RLIMIT_AS, before)
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**24, before[1]))
    with contextlib.suppress(RuntimeError):
        for _ in range(100):
            (thread := threading.Thread(target=over.wait)).start()
            stack.callback(thread.join)
    stack.callback(over.set)


MAKING = {
    "a stage": next_stage,
    "a side group": lambda: pglife.group().__enter__(),
    "new_group": dist.new_group,
}


@pytest.mark.parametrize("what", ["descriptors", "threads"])
def test_a_rank_that_cannot_make_another_group(jobs, what):
    def program():
        errors = []
        with pglife.world() as world:
            next_stage()
            for make in MAKING.values():
                with contextlib.ExitStack() as stack:
                    if world.rank == 1:
                        leaks.await_freeing()
                        {"descriptors": use_up_descriptors, "threads": use_up_threads}[what](stack)
                    errors.append(caught(make).with_traceback(None))
            return errors, next_stage()

    for errors, size in jobs.run(program, 3):
        assert size == 3 and list(map(type, errors)) == [UsageError] * 3
        assert all(f"job rank 1 would run out of {what}" in str(each) for each in errors)


@pytest.mark.parametrize("interfaces, debug", [("lo", "OFF"), ("lo,lo", "DETAIL")])
def test_a_group_is_made_or_refused_however_few_descriptors_are_left(jobs, interfaces, debug):
    """gloo would abort the process, also if another thread had just opened a file."""

    def make_with(left):
        really = headroom.shortage
        with contextlib.ExitStack() as stack:

            def check_and_then_open_files(*arguments):
                shortage = really(*arguments)
                for _ in range(0 if shortage else 3):
                    stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
                return shortage

            leaks.await_freeing()
            use_up_descriptors(stack, left)
            stack.callback(setattr, headroom, "shortage", really)
            headroom.shortage = check_and_then_open_files
            dist.new_group()

    @pglife.stage
    def train():
        dist.set_debug_level(getattr(dist.DebugLevel, debug))
        total()
        for left in range(4, 60):
            try:
                make_with(left)
            except UsageError as error:
                assert "run out of descriptors" in str(error)
            else:
                return left

    needed = {"OFF": 6, "DETAIL": 24}[debug]
    for left in jobs.run(train, 3, GLOO_SOCKET_IFNAME=interfaces):
        assert needed < left < needed + 20


def use_up_every_descriptor(stack):
    use_up_descriptors(stack)
    with contextlib.suppress(OSError):
        for _ in range(100):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))


def test_a_rank_with_no_descriptor_is_still_watched(jobs):
    @pglife.stage
    def train():
        with contextlib.ExitStack() as stack:
            if dist.get_rank() == 0:
                return total()
            use_up_every_descriptor(stack)
            for key in "ab":  # as two of its threads may be in the store at any moment
                stack.enter_context(runtime_here().job.store.watch(key)).arrived(0)
            return dist.barrier()

    for error in jobs.run(lambda: outcome(train)):
        assert type(error) is pglife.DeadlockError


def test_a_rank_with_no_descriptor_for_a_link(jobs):
    @pglife.stage
    def train():
        total()
        with contextlib.ExitStack() as stack:
            if dist.get_rank() == 1:
                use_up_every_descriptor(stack)
            pglife.current().any(True)

    for error in jobs.run(lambda: outcome(train)):
        assert pglife.caused_by(error, UsageError) and "ulimit -n" in str(error)


@pooled
def test_a_name_has_a_limit(pglife_stage):
    long = "x" * 10**7
    for call in (
        lambda: pglife.stage(long),
        lambda: pglife.split("a", {long: [0]}),
        lambda: pglife.map(abs, [1], name=long),
        lambda: pglife_stage.barrier(long),
    ):
        with pytest.raises(UsageError, match="has 10,000,000 characters, and the limit is 10,000"):
            call()
    assert pglife.stage("\N{SNOWMAN}" * 10_000)(total)() == 3


@pooled
def test_a_mask_is_not_taken_for_ranks():
    for mask in (torch.tensor([False, True]), np.array([False, True]), [False, True]):
        with pytest.raises(UsageError, match="not an integer.*for a mask its nonzero"):
            pglife.stage("a", ranks=mask)
    with pytest.raises(UsageError, match="retries=tensor.True. is not a whole number"):
        pglife.stage("a", retries=torch.tensor(True))
    with pglife.stage("a", ranks=torch.tensor([False, True]).nonzero()) as s:
        assert s.ranks == (1,)


@pooled
def test_no_message_recommends_a_backend_that_cannot_work():
    advice = str(caught(lambda: pglife.stage("a", backend="glue"))).partition("Use one of")[2]
    assert advice == " 'gloo'." or (torch.cuda.is_available() and "fake" not in advice)


@pooled
@pytest.mark.parametrize("timeout", [1e-9, 1e-3])
def test_a_tiny_timeout_fails_its_stage_and_not_the_world(timeout):
    @pglife.stage("hasty, very", timeout=timeout)
    def hasty():
        time.sleep(0.1 * dist.get_rank())
        return total()

    for _ in range(2):
        assert type(error := caught(hasty)) is StageTimeoutError and " 0 s" not in str(error)
        assert "entering" not in str(error) or "entering stage('hasty, very')" in str(error)
        assert next_stage() == 3


@pytest.mark.parametrize(("seconds", "to_connect"), [(0.001, 0.1), (5, 5)])
def test_gloo_gets_time_to_connect_and_then_the_groups_own_timeout(jobs, seconds, to_connect):
    def program():
        def spying(call, build, arguments):
            def spy(**options):
                given.append(options["timeout"].total_seconds())
                return build(**options)

            init(call, spy, arguments)

        init, given = creation.HelperCall.__init__, []
        with pglife.stage("a"):
            creation.HelperCall.__init__ = spying
            group = dist.new_group(timeout=timedelta(seconds=seconds))
            return given, creation.group_timeout(group, "gloo")

    assert jobs.run(program, 1) == [([to_connect], seconds)]


@pytest.mark.pglife(world_size=2)
def test_a_timeout_while_gloo_connects_is_the_stages_timeout(monkeypatch):
    def publish_and_stall(*args):
        publish(*args)
        leaks.until(lambda: runtime_here().job.failure, "its peer to give up")

    publish = GroupStore.set
    if dist.get_rank() == 1:
        monkeypatch.setattr(GroupStore, "set", publish_and_stall)
    for _ in range(8):  # their random ports decide which of them dials
        dist.barrier()
        assert type(caught(pglife.stage("hasty", timeout=0.05)(total))) is StageTimeoutError
    monkeypatch.undo()
    assert next_stage() == 2


def test_a_deadline_that_passes_while_the_stores_host_is_paused_is_retried(jobs):
    @pglife.stage("train", deadline=3, retries=1)
    def train():
        stage = pglife.current()
        total()
        if (stage.attempt, stage.rank) == (1, 0):
            print("pausing")
            os.kill(os.getpid(), signal.SIGSTOP)
        return total(), stage.attempt

    job = jobs.start(train)
    job[0].await_text("pausing")
    time.sleep(5.5)  # the pause itself
    job[0].signal(signal.SIGCONT)
    assert job.results == [(2, 2)] * 2
