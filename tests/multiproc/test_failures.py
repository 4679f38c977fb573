"""One rank's mistake stops every rank, with its cause, and the next stage works.

`gpu/test_aborts.py` runs these again on the emulator, and PGLIFE_BACKEND=nccl on three GPUs.
"""

import contextlib
import logging
import pickle
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import pglife
from pglife import (
    DeadlockError,
    PeerFailedError,
    StageMismatchError,
    StageTimeoutError,
    UsageError,
)
from pglife._core import steps
from pglife._torch.aborts.abort import Abort
from pglife._torch.following.hooks import has_hooks
from tests.support import leaks, training
from tests.support.training import caught, ones, total

pytestmark = pytest.mark.pglife(world_size=3)


@pytest.fixture(autouse=True)
def next_stage_works(pglife_stage):
    yield
    with pglife.stage("next"):
        assert total() == pglife_stage.size


def failure_of(body, name="train", **options):
    return caught(pglife.stage(name, **options)(lambda: body(pglife.current())))


def assert_blames(error, culprit, kind, text="", stage="train"):
    assert pglife.caused_by(error, kind)
    if pglife.current().job_rank == culprit:
        assert type(error) is kind
    else:
        assert type(error) is PeerFailedError, error
        assert (error.ranks, error.stage, error.type) == ((culprit,), stage, kind.__name__)
    assert text in str(error)


def spin_on_check(s):
    leaks.until(s.check, "the failure")


BLOCKED = {
    "backward": lambda s, net: net(ones(1, 4)).sum().backward(),
    "all_reduce": lambda s, net: total(),
    "async": lambda s, net: dist.all_reduce(ones(1), async_op=True).wait(),
    "recv": lambda s, net: dist.recv(ones(1), 1),
    "send": lambda s, net: dist.send(ones(1), 1),
    "objects": lambda s, net: dist.all_gather_object([None] * 3, 1),
    "new_group": lambda s, net: dist.new_group(),
    "barrier": lambda s, net: s.barrier(),
    "lockstep": lambda s, net: list(s.lockstep(range(3))),
    "nested": lambda s, net: pglife.stage("inner")(total)(),
    "check": lambda s, net: spin_on_check(s),
    "exit": lambda s, net: None,
}


@pytest.mark.parametrize("delay", [0, 0.1])
@pytest.mark.parametrize("where", BLOCKED)
def test_an_exception_reaches_ranks_wherever_they_wait(where, delay):
    mine = ValueError("bad batch")

    def body(s):
        net = s.ddp(training.model())
        if s.rank == 1:
            time.sleep(delay)
            raise mine
        BLOCKED[where](s, net)

    error = failure_of(body)
    assert_blames(error, 1, ValueError, "bad batch")
    assert not pglife.caused_by(error, OSError, PeerFailedError)
    if error is not mine:
        assert "raise mine" in error.traceback
        assert str(error).startswith("stage 'train' failed: rank 1 (")
        copy = pickle.loads(pickle.dumps(error))
        assert (vars(copy), str(copy)) == (vars(error), str(error))


def test_cleanup_that_syncs_in_finally_does_not_hide_the_cause():
    def body(s):
        try:
            if s.rank == 1:
                raise ValueError("bad batch")
            total()
        finally:
            dist.barrier()

    assert_blames(failure_of(body), 1, ValueError, "bad batch")


def test_a_swallowed_error_still_fails_the_stage():
    def body(s):
        if s.rank == 1:
            raise ValueError
        with contextlib.suppress(RuntimeError):
            total()

    assert_blames(failure_of(body), 1, ValueError)


def test_a_failing_exit_code_fails_the_stage():
    assert_blames(failure_of(lambda s: sys.exit(3) if s.rank == 0 else total()), 0, SystemExit)


def test_an_error_keeps_its_type_and_culprit_through_outer_stages():
    def body(s):
        with pglife.stage("middle", ranks=[2, 1]), pglife.stage("inner", ranks=[0]) as inner:
            if inner.member:
                raise KeyError("deep")

    assert_blames(failure_of(body), 2, KeyError, "deep", stage="inner")


def test_a_non_member_can_fail_a_stage():
    def body():
        with pglife.stage("train", ranks=[0, 1]) as s:
            if not s.member:
                raise ValueError
            dist.recv(ones(1), 1 - s.rank) if s.rank else spin_on_check(s)

    assert_blames(caught(body), 2, ValueError)


@pytest.mark.parametrize("other_part", ["nested", "parent"])
def test_one_part_fails_the_others(other_part):
    def body(s):
        with pglife.split("parts", {"a": [0], "b": [1, 2]}) as part:
            if part.part == "a":
                time.sleep(0.1)
                raise ValueError
            if other_part == "parent":
                total(group=s.group)
            with pglife.stage("nested") as nested:
                total() if nested.rank else spin_on_check(nested)

    assert_blames(failure_of(body), 0, ValueError, stage="parts")


def test_a_stage_whose_group_was_aborted_raises_at_its_next_use():
    def body(s):
        def inner(nested):
            if nested.rank == 0:
                time.sleep(0.2)
                raise ValueError
            total(group=s.group)

        failure_of(inner, "inner")
        total()

    assert pglife.caused_by(failure_of(body), ValueError)


class Awkward(Exception):
    def __init__(self):
        self.lock = threading.Lock()

    def __str__(self):
        raise RuntimeError("no text")


def raising(error, rank=0):
    def body(s):
        if s.rank == rank:
            raise error
        total()

    return body


def test_an_exception_that_cannot_be_pickled_or_printed(pglife_stage):
    error = failure_of(raising(Awkward()))
    assert pglife.caused_by(error, Awkward)
    assert pglife_stage.rank == 0 or "Awkward: <the exception cannot be printed>" in str(error)


def test_a_peers_text_is_cut_and_cannot_drive_the_terminal(pglife_stage):
    text = "\x1b[2J\x9b\r\u202e" + "x" * 10_000_000
    error = failure_of(raising(ValueError(text)))
    if pglife_stage.rank == 0:
        assert error.args == (text,)
        return
    for shown in (str(error), error.message, error.traceback):
        assert len(shown) < 20_000
        assert "characters cut" in shown
        assert "\\x1b[2J" in shown
        assert not set(shown) & set("\x1b\x9b\r\u202e")


def test_a_rank_that_is_writing_a_checkpoint_finishes_before_any_leaves(tmp_path):
    def body(s):
        if s.rank == 1:
            raise ValueError
        if s.rank == 0:
            time.sleep(1)
            (tmp_path / "checkpoint").write_text("whole")
        total()

    assert_blames(failure_of(body), 1, ValueError)
    assert (tmp_path / "checkpoint").read_text() == "whole"


def assert_report(error, kind, ranks, *texts):
    assert type(error) is kind, error
    assert error.ranks == ranks, error
    assert pglife.caused_by(error, kind)
    for text in texts:
        assert text in " ".join(str(error).split()), error


def test_uneven_batches_are_a_deadlock_with_both_lines():
    def body(s):
        net = s.ddp(training.model())
        for _ in range(10 if s.rank == 0 else 20):
            net(ones(1, 4)).sum().backward()
            ones(1).item()  # On a device, a rank would otherwise run ahead, and out of its loop.
        dist.barrier()

    texts = "rank 0 barrier test_failures.py:", "ranks 1-2 all_reduce, backward", "lockstep"
    # On a device, a backward's all-reduce has no line, and the rank blocks at a later one.
    lines = ["dist.barrier()"] + [".backward()"] * ones(1).is_cpu
    assert_report(failure_of(body), DeadlockError, (0,), *texts, *lines)


def test_waiting_for_a_rank_that_has_left_is_a_deadlock():
    error = failure_of(lambda s: s.rank == 2 or total())
    assert_report(error, DeadlockError, (2,), "rank 2 finished", "dist.all_reduce(tensor")


def test_validating_alone_through_batch_norm_points_to_module():
    if not (ones(1).is_cpu or has_hooks()):
        pytest.xfail("without hooks, nothing says which call queued the broadcast")

    def body(s):
        net = s.ddp(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
        net(torch.randn(3, 4).to(s.device)).sum().backward()
        if s.rank == 0:
            with torch.no_grad():
                net.eval()(torch.randn(3, 4).to(s.device))
        dist.barrier()

    # On a device, the root of a broadcast does not wait, and has left the forward.
    said = "model.module" if ones(1).is_cpu else "net.eval()("
    assert_report(failure_of(body), DeadlockError, (0,), said)


def test_a_cycle_of_receives_is_a_deadlock():
    error = failure_of(lambda s: dist.recv(ones(1), (s.rank + 1) % 3))
    assert_report(error, DeadlockError, (0, 1, 2), "rank 2 recv from rank 0", "isend")


def test_waits_on_two_groups_are_a_deadlock():
    def body(s):
        other = dist.new_group()
        total(group=other)  # the old NCCL connects here, which nothing can interrupt
        total(group=other if s.rank == 1 else None)

    assert type(failure_of(body)) is DeadlockError


def test_a_store_barrier_against_a_collective_is_a_deadlock():
    error = failure_of(lambda s: s.barrier("save") if s.rank == 0 else total())
    assert_report(error, DeadlockError, (0,), "rank 0 barrier 'save'")


MISMATCHES = {
    "name": (lambda odd: pglife.stage("b" if odd else "a"), "stage('a')", "stage('b')"),
    "ranks": (lambda odd: pglife.stage("a", ranks=[odd]), "ranks=[0]", "ranks=[1]"),
    "timeout": (lambda odd: pglife.stage("a", timeout=50 + odd), "timeout=50", "timeout=51"),
    "group": (lambda odd: pglife.group([odd, 2]), "ranks=[0, 2]", "ranks=[1, 2]"),
    "kind": (lambda odd: pglife.group() if odd else pglife.stage("a"), "group()", "stage('a')"),
}


@pytest.mark.parametrize("case", MISMATCHES)
def test_ranks_that_differ_are_shown_both_sides(pglife_stage, case):
    block, *sides = MISMATCHES[case]
    with pytest.raises(StageMismatchError) as raised, block(int(pglife_stage.rank == 1)):
        pytest.fail("the body ran")
    assert all(side in str(raised.value) for side in sides)
    assert 1 in raised.value.ranks


def test_different_subgroups_in_one_new_group_call():
    error = failure_of(lambda s: dist.new_group([0, 1] if s.rank == 0 else [1, 2]))
    assert type(error) is StageMismatchError
    assert all(side in str(error) for side in ("[0, 1]", "[1, 2]"))


def test_the_last_to_come_to_new_group_does_not_connect_to_a_rank_that_withdrew(
    monkeypatch, tmp_path
):
    sign = steps.sign

    def rank_1_last(job, barrier, *arguments, **options):
        if "/group/" not in barrier.key:
            return sign(job, barrier, *arguments, **options)
        if job.rank == 1:
            (tmp_path / "coming").touch()
            assert job.store.wait(barrier.result, 30)
        result = sign(job, barrier, *arguments, **options)
        (tmp_path / "signed").touch()
        return result

    def body(s):
        if s.rank == 0:
            leaks.until(lambda: len(list(tmp_path.iterdir())) == 2, "ranks 1 and 2", 30)
            raise ValueError("before the group")
        dist.new_group([1, 2], backend="gloo")

    with monkeypatch.context() as patch:
        patch.setattr(steps, "sign", rank_1_last)
        assert_blames(failure_of(body), 0, ValueError, "before the group")
    pglife.current().barrier()  # the failure has not spread to the stage around


def test_barriers_of_different_names():
    error = failure_of(lambda s: s.barrier("save" if s.rank else "load"))
    assert type(error) is StageMismatchError
    assert all(side in str(error) for side in ("'save'", "'load'"))


def test_a_rank_that_skips_a_nested_stage():
    error = failure_of(lambda s: s.rank == 1 or pglife.stage("inner")(total)())
    assert_report(error, StageMismatchError, (1,), "rank 1 left", "stage('inner')")


LATE = {
    "collective": ({"timeout": 3}, lambda s: total(), "waited 3 s in all_reduce"),
    "exit": ({"timeout": 3}, lambda s: None, "waited 3 s for rank 2"),
    "barrier": ({}, lambda s: s.barrier(timeout=3), "waited 3 s for rank 2"),
    "deadline": ({"deadline": 3}, lambda s: total(), "deadline of 3 s"),
}


@pytest.mark.parametrize("case", LATE)
def test_a_timeout_says_where_each_rank_was(case):
    options, wait, cause = LATE[case]
    error = failure_of(lambda s: spin_on_check(s) if s.rank == 2 else wait(s), **options)
    assert_report(error, StageTimeoutError, (2,), cause, "rank 2 running", "ranks 0-1")


def test_a_retry_runs_again_on_every_rank(pglife_stage, caplog):
    attempts = []

    @pglife.stage("flaky", retries=2, retry_on=OSError)
    def flaky():
        s = pglife.current()
        attempts.append(s.attempt)
        if s.rank == s.attempt < 3:
            raise ConnectionError("disk")
        return total()

    with caplog.at_level(logging.WARNING, "pglife"):
        assert flaky() == 3
    assert attempts == [1, 2, 3]
    assert sum("starting attempt" in line for line in caplog.messages) == 2 * (
        pglife_stage.rank == 0
    )


def test_a_retry_follows_an_abort_that_is_slow(monkeypatch):
    run_abort = Abort._abort

    def slowly(abort):
        time.sleep(0.5)  # as on a loaded host
        run_abort(abort)

    monkeypatch.setattr(Abort, "_abort", slowly)

    @pglife.stage("flaky", retries=1)
    def flaky():
        s = pglife.current()
        if s.rank == s.attempt == 1:
            time.sleep(0.2)  # until the others are blocked
            raise OSError
        return total(), s.attempt

    assert flaky() == (3, 2)


@pytest.mark.parametrize(
    ("error", "attempts"), [(OSError(), 3), (ValueError(), 1), (UsageError("x"), 1)]
)
def test_what_is_retried(error, attempts):
    seen = []
    body = raising(error)
    outcome = failure_of(
        lambda s: seen.append(1) or body(s), retries=2, retry_on=(OSError, UsageError)
    )
    assert_blames(outcome, 0, type(error))
    assert len(seen) == attempts


def test_a_second_culprit_can_veto_the_retry(pglife_stage):
    seen = []

    def body(s):
        seen.append(s.attempt)
        if s.rank == 0:
            raise OSError("first")
        if s.rank == 1:
            caught(spin_on_check, s)
            raise ValueError("second")
        total()

    error = failure_of(body, retries=3, retry_on=OSError)
    assert type(error) is [OSError, ValueError, PeerFailedError][pglife_stage.rank]
    assert pglife.caused_by(error, OSError)
    assert seen == [1]


def test_a_failure_that_costs_a_group_is_retried_by_the_stage_that_owns_it():
    seen = []

    @pglife.stage("inner", retries=1)
    def inner(outer):
        s = pglife.current()
        seen.append((outer.attempt, s.attempt))
        if s.rank == outer.attempt == 1:
            s.barrier()
            raise OSError
        work = dist.all_reduce(value := ones(1), group=outer.group, async_op=True)
        s.barrier()
        work.wait()
        return value.item()

    assert pglife.stage("outer", retries=1)(lambda: inner(pglife.current()))() == 3
    assert seen == [(1, 1), (2, 1)]


def test_a_mismatch_is_not_retried():
    seen = []
    error = failure_of(lambda s: seen.append(1) or s.barrier(str(s.rank)), retries=2)
    assert (type(error), seen) == (StageMismatchError, [1])


def test_trials_go_on_after_some_fail():
    scores = {}
    for trial in range(6):
        try:
            with pglife.stage(f"trial {trial}") as s:
                if trial % 2 and s.rank == trial % 3:
                    raise torch.OutOfMemoryError
                score = total(trial)
            scores[trial] = score
        except Exception as error:
            assert pglife.caused_by(error, torch.OutOfMemoryError)
    assert scores == {0: 0, 2: 6, 4: 12}
