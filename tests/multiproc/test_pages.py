"""The ways of a large job, on five ranks with two on a page."""

import contextlib
import os
import signal

import pytest
import torch
import torch.distributed as dist

import pglife
from pglife._core import pages
from pglife._diagnostics import folds
from pglife._rendezvous import summaries
from pglife._store import clients
from pglife._store.fallback import TorchStore
from tests.multiproc.test_meeting import has_come
from tests.support import leaks
from tests.support.counts import keys_before_each
from tests.support.training import caught, total

SIZE = 5


def in_pages(program):
    def paged():
        pages.RANKS = 2
        return program()

    return paged


def raises():
    if dist.get_rank() == 3:
        raise OSError("mine")
    total()


def deadlocks():
    dist.broadcast(torch.ones(1), 0) if dist.get_rank() == 3 else total()


@pytest.mark.parametrize("client", ["ours", "torch's"])
def test_each_fault_names_its_rank_and_the_next_stage_works(jobs, client):
    def program():
        read, decode = [], folds.decode
        folds.decode = lambda data: read.append(data) or decode(data)
        if client == "torch's":
            clients.client = TorchStore
        errors = [caught(pglife.stage("a")(body)) for body in (raises, deadlocks)]
        return errors, pglife.stage("b")(total)(), bool(read)

    errors, totals, folded = zip(*jobs.run(in_pages(program), SIZE), strict=True)
    assert totals == (SIZE,) * SIZE and any(folded)
    for rank, (raised, stuck) in enumerate(errors):
        assert type(raised) is OSError if rank == 3 else raised.ranks == (3,)
        assert type(stuck) is pglife.DeadlockError and stuck.ranks == (3,)
        assert "ranks 0-2, 4" in str(stuck)


def test_a_page_whose_first_rank_is_stopped_is_still_in_the_report(jobs):
    def train():
        with pglife.world(grace=2), pglife.stage("train") as s:
            total()
            if s.rank == 2:
                signal.raise_signal(signal.SIGSTOP)
            s.barrier(timeout=3)

    job = jobs.start(in_pages(lambda: caught(train)), SIZE, tidy=False)
    for rank in (0, 1, 3, 4):
        error = job[rank].result
        assert (type(error), error.ranks) == (pglife.StageTimeoutError, (2,))
        assert "ranks 0-1, 3-4" in str(error)
    job[2].signal(signal.SIGCONT)
    assert isinstance(job[2].result, pglife.StageError)


def test_all_that_came_in_time_meet_though_a_pages_first_rank_is_silent(jobs):
    def program():
        if os.environ["RANK"] == "2":
            summaries.offered = lambda *_: contextlib.nullcontext()
        if os.environ["RANK"] == "4":  # it comes last, and has little patience
            leaks.until(lambda: has_come(int(os.environ["MASTER_PORT"]), 4), "the others")
            os.environ["PGLIFE_RENDEZVOUS_TIMEOUT"] = "1"
        return pglife.stage("a")(total)()

    assert jobs.run(in_pages(program), SIZE, tidy=False) == [SIZE] * SIZE


def test_a_world_leaves_no_key(jobs):
    def deadlock():
        with pglife.world():
            assert type(caught(pglife.stage("a")(deadlocks))) is pglife.DeadlockError

    def program():
        return keys_before_each(deadlock)

    variables = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_FR_BUFFER_SIZE": 2000}  # for torch 2.8
    for counts in jobs.run(in_pages(program), SIZE, tidy=False, **variables):
        assert len(set(counts)) == 1
