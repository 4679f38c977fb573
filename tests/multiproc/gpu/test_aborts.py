"""What only a model of NCCL can be made to do, and the tests of failures again on the models."""

import ctypes
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import pglife
from tests.support import leaks
from tests.support.accelerators import (
    ANY,
    NCCL,
    await_failure,
    backend_of,
    in_stage,
    on,
    outcome,
    toy,
)
from tests.support.jobs import ALARMED, ROOT
from tests.support.training import caught, ones, runtime_here, total

models = on(ANY, NCCL)


@on(NCCL)
def test_the_tests_of_failures(accelerator):
    """On the model of this torch's own NCCL."""
    arguments = "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/multiproc/test_failures.py"
    variables = {"PGLIFE_BACKEND": accelerator.backend, "TMPDIR": accelerator.jobs.folder}
    output = accelerator.jobs.output_of(
        [sys.executable, *arguments], 280, cwd=ROOT, spares=6, **variables
    )
    assert "skipped" not in output


def stop_pglifes_threads():
    runtime = runtime_here()
    runtime.watcher.stop()
    runtime.liveness.stop()


@on(NCCL)
def test_the_model_kills_the_process_as_plain_torch_does(accelerator):
    """Or the tests of pglife's settings would show nothing."""

    def program():
        dist.init_process_group(accelerator.backend, timeout=timedelta(seconds=2))
        total()
        total() if dist.get_rank() == 0 else leaks.until(Path("over").exists, "rank 0")

    job = accelerator.start(program, tidy=False)
    assert job[0].wait() == -signal.SIGABRT
    assert "takes the process down" in job[0].output
    (accelerator.jobs.folder / "over").touch()
    job.wait()


@on(NCCL)
@pytest.mark.parametrize("obstacle", ["the GIL", "no threads"])
def test_a_timeout_needs_neither_the_gil_nor_pglifes_threads(accelerator, obstacle):
    def body(s):
        if s.rank == 1:
            await_failure(s)
        if obstacle == "no threads":
            stop_pglifes_threads()
        dist.all_reduce(ones(1))
        if obstacle == "the GIL":
            toy().synchronize_holding_the_gil()
        torch.accelerator.synchronize()

    for error in accelerator.run(lambda: caught(in_stage(body, timeout=2)), tidy=False):
        assert type(error) is pglife.StageTimeoutError, error
        assert 1 in error.ranks


@models
def test_holding_the_gil_past_every_limit_is_no_error(accelerator):
    def body(s):
        dist.all_reduce(value := ones(1), async_op=True).wait()
        ctypes.PyDLL(None).sleep(4)
        return value.item()

    assert accelerator.run(in_stage(body, timeout=2, grace=0.5)) == [2, 2]


def rank_0_fails(s, rank_1):
    total()
    if s.rank == 0:
        leaks.until(Path("ready").exists, "rank 1")
        raise ValueError("bad batch")
    toy().set_abort_hangs(True)
    dist.all_reduce(value := ones(1))
    Path("ready").touch()
    rank_1(s, value)


def hold_the_gil(s, value):
    caught(await_failure, s)
    toy().synchronize_holding_the_gil()


HUNG = {
    "item": (lambda s, value: value.item(), 1, "still inside a wait for its device"),
    "teardown": (lambda s, value: await_failure(s), 1, "still inside the teardown"),
    "unknown call": (lambda s, value: float(value), ALARMED, "the abort of its"),
    "the GIL": (hold_the_gil, ALARMED, "the abort of its"),
}


@models
@pytest.mark.parametrize("where", HUNG)
def test_a_hung_abort_ends_the_rank_with_the_cause(accelerator, where):
    block, code, text = HUNG[where]
    job = accelerator.start(
        in_stage(lambda s: rank_0_fails(s, block), timeout=3, grace=1), tidy=False
    )
    assert job.wait() == [1, code], job.output
    assert text in job[1].output
    assert "rank 0" in job[1].output.partition("ValueError: bad batch")[0]


@on(NCCL)
def test_a_hung_abort_does_not_end_a_rank_that_is_saving(accelerator):
    def save(s, value):
        for part in range(40):
            time.sleep(0.05)
            Path("checkpoint").write_text(str(part))
            time.sleep(0.05)

    job = accelerator.start(
        in_stage(lambda s: rank_0_fails(s, save), timeout=2, grace=0.5), tidy=False
    )
    assert job.wait() == [1, 1]
    assert (accelerator.jobs.folder / "checkpoint").read_text() == "39"


@models
def test_a_stuck_connect_at_entry_is_a_timeout(accelerator):
    def program():
        with pglife.world(grace=1):
            toy().set_connect_hangs(True)
            in_stage(lambda s: None, timeout=1)()

    for error in accelerator.run(lambda: caught(program), tidy=False):
        assert type(error) is pglife.StageTimeoutError
        assert "did not connect in 1 s" in str(error)


@on(ANY, NCCL)
@pytest.mark.parametrize(
    ("threads", "code", "text"),
    [(True, 1, "waited 1 s in connecting"), (False, ALARMED, "because connecting its")],
)
def test_a_stuck_connect_at_a_first_collective_ends_the_rank(accelerator, threads, code, text):
    def body(s):
        group = dist.new_group()
        toy().set_connect_hangs(True)
        if not threads:
            stop_pglifes_threads()
        total(group=group)

    job = accelerator.start(in_stage(body, timeout=1, grace=1), tidy=False)
    assert code in job.wait(), job.output
    assert all(job.wait())
    assert text in job.output


@on(NCCL)
def test_first_receives_that_wait_for_each_other_are_named(accelerator):
    def body(s):
        toy().set_connects_pairs(True)
        dist.recv(ones(1), (s.rank + 1) % 3)

    job = accelerator.start(in_stage(body, grace=1), 3, tidy=False)
    assert job.wait() == [1, 1, 1]
    assert all("DeadlockError" in each.output for each in job)


@models
def test_a_launch_that_raises_leaves_no_alarm_behind(accelerator):
    def body(s):
        with pytest.raises(ValueError, match="contiguous"):
            dist.send(ones(2, 2).t(), 1 - s.rank)
        time.sleep(3)
        return total()

    assert accelerator.run(in_stage(body, timeout=2, grace=0.5)) == [2, 2]


def rank_1_raises_while_rank_0_waits(s, group):
    if s.rank == 1:
        time.sleep(0.2)
        raise ValueError
    total(group=group)


@models
def test_groups_are_aborted_side_by_side(accelerator):
    def body(s):
        groups = [dist.new_group() for _ in range(2)]
        assert [total(group=each) for each in groups] == [2, 2]
        toy().set_aborts_wait_for_each_other(3)
        rank_1_raises_while_rank_0_waits(s, groups[0])

    assert all(pglife.caused_by(each, ValueError) for each in accelerator.failures(body))


@on(NCCL)
def test_one_backends_error_skips_no_other_abort(accelerator):
    def body(s):
        older, host = dist.new_group(), dist.new_group(backend="gloo")
        total(group=older)
        backend_of(dist.new_group()).abort_raises = True
        if s.rank == 0:
            dist.all_reduce(value := ones(1), group=older)
            caught(lambda: dist.all_reduce(torch.ones(1), group=host))
            value.item()
        time.sleep(0.2)
        raise ValueError

    job = accelerator.start(lambda: caught(in_stage(body)), tidy=False)
    assert all(pglife.caused_by(each, ValueError) for each in job.results)
    assert job.output.count("aborting a process group failed") == 2


@models
def test_a_group_made_after_the_abort_is_aborted_too(accelerator):
    aborted = []

    def body(s):
        # As when a failure comes while the next group is being made.
        runtime_here().job.scopes[-1].groups.abort("")
        aborted.append(leaks.until(backend_of(dist.new_group()).is_aborted, "the abort", 30))
        s.barrier()  # or a peer would hear of the failure before it had made the group
        raise ValueError  # a stage whose groups were aborted cannot count on success

    assert accelerator.run(lambda: outcome(in_stage(body)) and aborted) == [[True]] * 2


@models
def test_kept_groups_are_aborted_when_the_job_fails(accelerator):
    def program():
        with pytest.raises((ValueError, pglife.PeerFailedError)), pglife.world() as root:
            kept = in_stage(lambda s: backend_of(s.group), reuse=True)()
            with pytest.raises((OSError, pglife.PeerFailedError)), pglife.stage("other"):
                raise OSError
            assert not kept.is_aborted()
            root.barrier()
            if root.rank == 0:
                raise ValueError
        return kept.is_aborted()

    assert accelerator.run(program, tidy=False) == [True, True]


@models
def test_a_group_that_its_user_aborts_is_no_failure(accelerator):
    def body(s):
        total(group=(group := dist.new_group()))
        s.barrier()
        group.abort()
        time.sleep(0.5)  # for the watcher to look
        return total()

    assert accelerator.run(in_stage(body)) == [2, 2]


@on(NCCL)
def test_an_exception_inside_a_batch_never_lets_a_later_stage_join_it(accelerator):
    def body(s):
        dist.batch_isend_irecv([dist.P2POp(dist.isend, ones(2, 2).t(), 1 - s.rank)])

    def program():
        first = caught(in_stage(body))
        try:
            return first, in_stage(lambda s: total())()
        except pglife.StageError as error:
            return first, error

    for first, second in accelerator.run(program, tidy=False):
        assert pglife.caused_by(first, ValueError)
        is_old = accelerator.backend == "oldmodel"
        assert pglife.caused_by(second, ValueError) if is_old else second == 2


@models
def test_120_stages_leave_threads_and_descriptors_flat(accelerator):
    def program():
        counts = []
        for number in range(1, 121):
            with pglife.stage("round", timeout=60 + number):
                assert total(group=dist.new_group()) == 2
            if number in (20, 120):
                counts.append((*leaks.resources(), threading.active_count()))
        return counts

    for early, late in accelerator.run(program):
        assert all(after <= before + 8 for before, after in zip(early, late, strict=True))
