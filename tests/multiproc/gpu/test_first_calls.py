"""NCCL connects inside a first call, and blocks the host there until the peers have come."""

import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import pglife
from pglife import DeadlockError, StageTimeoutError
from pglife._torch.following.hooks import has_hooks
from tests.support import leaks, training
from tests.support.accelerators import (
    IS_NCCL2,
    NCCL,
    await_failure,
    both_ways,
    emulator_only,
    exchange,
    in_stage,
    on,
)
from tests.support.training import ones, total

pytestmark = on(NCCL)


def transfer(s, group=None):
    (dist.send if s.rank else dist.recv)(value := ones(1), 1 - s.rank, group)
    return value.item()


def the_other_way(s):
    (dist.recv if s.rank else dist.send)(value := ones(1), 1 - s.rank)
    return value.item()


def wrap(s, group):
    return bool(
        torch.nn.parallel.DistributedDataParallel(training.model().cuda(), process_group=group)
    )


# What every rank does first, and the call that only some then come to.
CALLS = {
    "collective": (lambda s: None, lambda s, _: total()),
    "on a new group": (lambda s: dist.new_group(), lambda s, group: total(group=group)),
    "on the world's group": (lambda s: None, lambda s, _: total(group=s.parent.group)),
    "DDP on a new group": (lambda s: dist.new_group(), wrap),
    "transfer": (lambda s: None, transfer),
    "transfer the other way": (transfer, lambda s, _: the_other_way(s)),
    "batch": (lambda s: None, lambda s, _: exchange(s, ones(1)).item()),
}


def skip_what_no_hook_sees(call):
    if call.startswith("DDP") and not has_hooks():
        pytest.skip("without hooks, nothing sees a first call that C++ makes")


@pytest.mark.parametrize("call", CALLS)
def test_an_exception_before_a_first_call_is_retried(accelerator, call):
    skip_what_no_hook_sees(call)
    prepare, first_call = CALLS[call]
    # NCCL2 is inside its call by then, so the failure costs the world's group.
    is_retried = not (IS_NCCL2 and call == "on the world's group")

    @pglife.stage("train", retries=1)
    def train():
        s = pglife.current()
        prepared = prepare(s)
        if (s.rank, s.attempt) == (0, 1):
            leaks.until(Path("calling").exists, "rank 1")
            time.sleep(0.3)
            raise FileNotFoundError("no data set")
        Path("calling").touch()
        assert first_call(s, prepared)
        return s.attempt

    if is_retried:
        assert accelerator.run(train) == [2, 2]
    else:
        errors = accelerator.run(lambda: training.caught(train), tidy=False)
        assert all(pglife.caused_by(each, FileNotFoundError) for each in errors)


@pytest.mark.parametrize("call", ["collective", "on a new group", "transfer"])
def test_a_first_call_times_out(accelerator, call):
    prepare, first_call = CALLS[call]

    def body(s):
        prepared = prepare(s)
        await_failure(s) if s.rank == 0 else first_call(s, prepared)

    for error in accelerator.failures(body, stage={"timeout": accelerator.timeout}):
        assert (type(error), error.ranks) == (StageTimeoutError, (0,)), error


def test_first_receives_that_wait_for_each_other_are_a_deadlock(accelerator):
    errors = accelerator.failures(lambda s: dist.recv(ones(1), (s.rank + 1) % 3), 3)
    for error in errors:
        assert type(error) is DeadlockError, error
        assert "recv from rank 1" in str(error)


@emulator_only
def test_a_later_call_that_connects_times_out(accelerator):
    def body(s):
        total()
        await_failure(s) if s.rank == 0 else dist.broadcast(ones(1), 0)

    errors = accelerator.failures(
        body, stage={"timeout": accelerator.timeout}, EMULATOR_SEVERAL_ALGORITHMS=1
    )
    assert [(type(each), each.ranks) for each in errors] == [(StageTimeoutError, (0,))] * 2


@emulator_only
def test_where_nothing_ends_a_first_call_the_rank_exits_with_the_report(accelerator):
    def body(s):
        transfer(s)
        if s.rank == 0:
            time.sleep(0.5)
            raise FileNotFoundError("no data set")
        the_other_way(s)

    job = accelerator.start(in_stage(body, grace=1), tidy=False, EMULATOR_ABORT_ENDS_CONNECTING=0)
    assert job.wait() == [1, 1]
    assert "FileNotFoundError: no data set" in job[1].output
    assert "rank 1 exits, because it is still inside" in job[1].output


@both_ways
def test_first_calls_that_ranks_come_to_late_are_healthy(accelerator):
    def body(s):
        group = dist.new_group()
        results = []
        for call in (
            lambda: transfer(s, group),
            lambda: total(group=group),
            lambda: exchange(s, ones(1)).item(),
            lambda: the_other_way(s),
            lambda: total(group=s.parent.group),
        ):
            time.sleep(0.2 * (s.rank == len(results) % 2))
            results.append(call())
        return results

    assert accelerator.run(in_stage(body)) == [[1, 2, 1, 1, 2]] * 2


def test_a_protected_script_is_told_of_an_exception_before_its_first_collective(accelerator):
    def program():
        pglife.protect()
        torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
        dist.init_process_group("nccl")
        if dist.get_rank() == 0:
            time.sleep(0.5)
            raise FileNotFoundError("no data set")
        total()

    job = accelerator.start(program, tidy=False)
    assert job.wait(3 * accelerator.timeout + 20) == [1, 1]
    assert job.output.count("pglife.PeerFailedError") >= 1, job.output


def test_a_report_numbers_collectives_as_the_user_does(accelerator):
    """pglife's own first collective does not count."""
    if accelerator.is_real:
        pytest.skip("NCCL may pair different collectives up, and give garbage")

    def body(s):
        total()
        dist.broadcast(value := ones(9), 0)
        dist.all_reduce(value) if s.rank else dist.all_gather([ones(1), ones(1)], ones(1))
        torch.cuda.synchronize()

    for error in accelerator.failures(body):
        assert "(number 3 of the" in str(error), error
