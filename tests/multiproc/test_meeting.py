"""When ranks come late, twice, or not at all, and when the port is not theirs."""

import contextlib
import gc
import os
import random
import signal
import time
import weakref
from pathlib import Path

import pytest
import torch.multiprocessing

import pglife
from pglife._cli import inquiry
from pglife._rendezvous.rendezvous import NotYet, Rendezvous
from tests.support import leaks, training
from tests.support.jobs import Job, by_hand, free_port, stranger
from tests.support.training import caught, check_two_stages, total, two_stages


def attempt():
    return caught(two_stages)


def refusal(process, *texts):
    error = process.result
    assert type(error) is pglife.RendezvousError, error
    assert all(text in str(error) for text in texts), error
    return error


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)], ids=str)
def test_ranks_start_in_any_order(jobs, order):
    port, job = free_port(), Job()
    for rank in order:
        job.append(jobs.rank(two_stages, by_hand(rank, 3, port)))
        time.sleep(0.5)  # the gap between their starts
    check_two_stages(job.results, 3)


def test_a_missing_rank_is_logged_and_named_on_every_rank(jobs):
    port = free_port()
    job = Job(
        jobs.rank(attempt, {**by_hand(rank, 4, port), "PGLIFE_RENDEZVOUS_TIMEOUT": "3s"})
        for rank in (0, 1, 3)
    )
    for each in job:
        error = refusal(each, "rank 2 of 4 did not come", f"127.0.0.1:{port}", "within 3 s")
        assert (error.ranks, error.address) == ((2,), f"127.0.0.1:{port}")
    assert "rank 2 did not come yet" in job[0].output


@pytest.mark.parametrize("reply", [None, b"", b"HTTP/1.1 400 Bad Request\r\n\r\n"], ids=str)
def test_the_timeout_holds_whatever_listens(jobs, reply):
    port = free_port()
    with contextlib.nullcontext() if reply is None else stranger(port, reply):
        rank = jobs.rank(attempt, {**by_hand(1, 2, port), "PGLIFE_RENDEZVOUS_TIMEOUT": 0.5})
        assert refusal(rank, "no store answers there").ranks == (0,)


def test_the_timeout_holds_when_the_store_is_frozen(jobs):
    port = free_port()
    host = jobs.rank(attempt, {**by_hand(0, 2, port), "PGLIFE_RENDEZVOUS_TIMEOUT": 2})
    host.await_text("rank 1 did not come yet")
    host.signal(signal.SIGSTOP)
    rank = jobs.rank(attempt, {**by_hand(1, 2, port), "PGLIFE_RENDEZVOUS_TIMEOUT": 0.5})
    refusal(rank, "it does not answer")
    host.signal(signal.SIGCONT)
    refusal(host, "rank 1 of 2 did not come")


@pytest.mark.parametrize(
    ("second", "text"), [((1, 3), "rank 1 is claimed twice"), ((2, 4), "has world size 4")]
)
def test_what_cannot_heal_fails_at_once(jobs, second, text):
    port = free_port()
    first = [jobs.rank(attempt, by_hand(rank, 3, port)) for rank in (0, 1)]
    leaks.until(lambda: has_come(port, 2), "ranks 0 and 1")
    for each in (*first, jobs.rank(attempt, by_hand(*second, port))):
        refusal(each, text)


def has_come(port, count):
    with contextlib.suppress(pglife.UsageError):
        return len(inquiry.job_at(f"127.0.0.1:{port}").members) == count


def summing(value):
    def program(*_):
        with pglife.stage("a"):
            print("inside")
            leaks.until(Path("go").exists, "the other job")
            return total(value)

    return program


def test_a_job_that_cannot_be_told_from_the_first_is_refused_whole(jobs):
    port = free_port()
    first = jobs.start(summing(1), MASTER_PORT=port)
    first.await_text("inside")
    for each in jobs.start(attempt, MASTER_PORT=port):
        refusal(each, "claimed twice", "PGLIFE_JOB_ID")
    (jobs.folder / "go").touch()
    assert (first.results, first.output) == ([2, 2], "inside\ninside")


def test_jobs_with_ids_share_a_port(jobs):
    port = free_port()
    both = [jobs.start(summing(n), MASTER_PORT=port, PGLIFE_JOB_ID=n) for n in (1, 10)]
    for job in both:
        job.await_text("inside")
    (jobs.folder / "go").touch()
    assert [job.results for job in both] == [[2, 2], [20, 20]]


def test_one_mp_spawn_script_started_twice(jobs):
    def script(value):
        def worker(rank):
            with pglife.world(rank=rank, world_size=2):
                assert summing(value)() == 2 * value

        return lambda: torch.multiprocessing.start_processes(worker, nprocs=2, start_method="fork")

    variables = {"MASTER_ADDR": "localhost", "MASTER_PORT": free_port()}
    both = Job(jobs.rank(script(value), variables, tidy=False) for value in (1, 10))
    leaks.until(lambda: both.output.count("inside") == 4, lambda: both.output)
    (jobs.folder / "go").touch()
    assert both.wait() == [0, 0], both.output


def test_a_port_that_another_program_holds(jobs):
    port = free_port()
    with stranger(port, b"HTTP/1.1 400 Bad Request\r\n\r\n"):
        check_two_stages(jobs.run(two_stages, MASTER_PORT=port, PGLIFE_JOB_ID=os.getpid()), 2)
        unknown = jobs.start(attempt, MASTER_PORT=port, PGLIFE_RENDEZVOUS_TIMEOUT=0.5)
        refusal(unknown[0], f"another program holds port {port}", "PGLIFE_JOB_ID")
        refusal(unknown[1], "not a torch store")


def test_a_rank_that_had_to_try_again_keeps_nothing_of_its_caller(jobs):
    def train():
        held = weakref.ref(model := training.model())
        with pglife.stage("train"):
            model.eval()
        return held

    def program():
        gc.disable()
        if os.environ["RANK"] == "0":
            leaks.until(Path("refused").exists, "rank 1's first try")
        else:
            Rendezvous._log = lambda *_: Path("refused").touch()
        return train()() is None

    assert jobs.run(program) == [True, True]


def test_to_meet_leaves_the_users_random_state_alone(jobs):
    def program():
        if os.environ["RANK"] == "0":
            leaks.until(Path("refused").exists, "a try that fails")
        else:
            NotYet.__init__ = lambda *_, **__: Path("refused").touch()
        before = random.getstate()
        with pglife.stage("a"):
            return random.getstate() == before

    assert jobs.run(program) == [True, True]
