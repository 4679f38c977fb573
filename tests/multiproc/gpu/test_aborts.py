"""Aborts, shutdowns and last resorts, on NCCL and on the model of other backends."""

import ctypes
import gc
import os
import signal
import sys
import threading
import time
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import pglife
from pglife._torch.adapters import nccl
from tests.emulator import controls
from tests.support import leaks
from tests.support.accelerators import (
    ANY,
    IS_NCCL2,
    NCCL,
    await_failure,
    backend_of,
    both_ways,
    emulator_only,
    everywhere,
    in_stage,
    on,
    outcome,
    toy,
)
from tests.support.jobs import ALARMED, ROOT
from tests.support.training import RELEASE, caught, ones, runtime_here, total

refuses_strided_sends = pytest.mark.skipif(RELEASE < (2, 9), reason="this torch only warns of them")


def make_aborts_hang():
    controls.make_aborts_hang() if controls.is_loaded() else toy().set_abort_hangs(True)


def make_connecting_hang():
    controls.make_connecting_hang() if controls.is_loaded() else toy().set_connect_hangs(True)


def make_aborts_wait_for_each_other(count):
    if controls.is_loaded():
        controls.make_aborts_wait_for_each_other(count)
    else:
        toy().set_aborts_wait_for_each_other(count)


def synchronize_holding_the_gil():
    (controls if controls.is_loaded() else toy()).synchronize_holding_the_gil()


@on(NCCL)
@emulator_only
@pytest.mark.extended
def test_the_tests_of_failures(accelerator):
    arguments = "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/multiproc/test_failures.py"
    variables = {"PGLIFE_BACKEND": accelerator.backend, "TMPDIR": accelerator.jobs.folder}
    output = accelerator.jobs.output_of(
        [sys.executable, *arguments], 680, cwd=ROOT, spares=6, **variables
    )
    assert "skipped" not in output


def stop_pglifes_threads():
    runtime = runtime_here()
    runtime.watcher.stop()
    runtime.liveness.stop()


@on(NCCL)
def test_plain_torch_kills_the_process_at_a_timeout(accelerator):
    """Or the tests of pglife's settings would show nothing."""

    def program():
        torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
        dist.init_process_group("nccl", timeout=timedelta(seconds=accelerator.timeout))
        total()
        total() if dist.get_rank() == 0 else leaks.until(Path("over").exists, "rank 0")

    quickly = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 0, "TORCH_FR_BUFFER_SIZE": 0}
    job = accelerator.start(program, tidy=False, **quickly)
    assert job[0].wait() == -signal.SIGABRT
    (accelerator.jobs.folder / "over").touch()
    job.wait()


# When pglife's threads cannot run

OBSTACLES = {
    "the GIL": lambda value: synchronize_holding_the_gil(),
    "numpy": lambda value: value.numpy(force=True),
    "no threads": lambda value: (stop_pglifes_threads(), value.item()),
}


@on(NCCL)
@emulator_only
@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_a_timeout_needs_neither_the_gil_nor_pglifes_threads(accelerator, obstacle):
    def body(s):
        if s.rank == 1:
            leaks.until(Path("over").exists, "rank 0", 80)
        dist.all_reduce(value := ones(1))
        OBSTACLES[obstacle](value)
        Path("read").touch()

    job = accelerator.start(in_stage(body, timeout=3, grace=3), tidy=False)
    if obstacle == "numpy" and IS_NCCL2:  # which lets go of the GIL on newer releases
        assert job[0].wait() in (1, ALARMED)
    else:
        assert job[0].wait() == ALARMED
        assert "its device is stuck after the timeout of 3 s" in job[0].output
    assert not (accelerator.jobs.folder / "read").exists()
    (accelerator.jobs.folder / "over").touch()
    job.wait()


@on(NCCL)
def test_torch_save_waits_without_the_gil_and_leaves_the_old_file(accelerator):
    def body(s):
        total()
        if s.rank == 0:
            leaks.until(Path("model.pt").exists, "rank 1")
            time.sleep(0.5)
            raise ValueError
        torch.save({"sum": (value := ones(1))}, "model.pt")
        dist.all_reduce(value)
        torch.save({"sum": value}, "model.pt")

    assert all(pglife.caused_by(each, ValueError) for each in accelerator.failures(body))
    assert torch.load(accelerator.jobs.folder / "model.pt", "cpu")["sum"].item() == 1


@everywhere
@pytest.mark.real_timings
def test_holding_the_gil_past_every_limit_is_no_error(accelerator):
    def body(s):
        for _ in range(2):  # the last resort must be ready again after it has looked
            dist.all_reduce(value := ones(1), async_op=True).wait()
            ctypes.PyDLL(None).sleep(accelerator.timeout + 2)
        return value.item()

    assert accelerator.run(in_stage(body, timeout=accelerator.timeout, grace=1)) == [2, 2]


@everywhere
def test_a_rank_that_has_waited_for_longer_than_grace_is_retried(accelerator):
    @pglife.stage("train", retries=1)
    def train():
        s = pglife.current()
        total()
        if (s.rank, s.attempt) == (0, 1):
            time.sleep(grace + 2)
            raise OSError
        return total()

    grace = 10 if accelerator.is_real else 2
    assert accelerator.run(pglife.world(grace=grace)(train)) == [2, 2]


# Aborts that hang


def rank_0_fails(s, rank_1):
    total()
    if s.rank == 0:
        leaks.until(Path("ready").exists, "rank 1")
        raise ValueError("bad batch")
    make_aborts_hang()
    dist.all_reduce(value := ones(1))
    Path("ready").touch()
    rank_1(s, value)


def hold_the_gil(s, value):
    caught(await_failure, s)
    time.sleep(2.5)  # for the abort to begin
    synchronize_holding_the_gil()


def in_an_unknown_call(s, value):
    library_call = value.item
    library_call()


HUNG = {
    "item": (lambda s, value: value.item(), 1, "still inside a wait for its device"),
    "teardown": (lambda s, value: await_failure(s), 1, "still inside the teardown"),
    "unknown call": (in_an_unknown_call, ALARMED, "the abort of its"),
    "the GIL": (hold_the_gil, ALARMED, "is ended, because"),
}


@everywhere
@emulator_only
@pytest.mark.parametrize("where", HUNG)
@pytest.mark.extended
def test_a_hung_abort_ends_the_rank_with_the_cause(accelerator, where):
    block, code, text = HUNG[where]
    job = accelerator.start(
        in_stage(lambda s: rank_0_fails(s, block), timeout=3, grace=1), tidy=False
    )
    assert job.wait() == [1, code], job.output
    assert text in job[1].output
    assert "rank 0" in job[1].output.partition("ValueError: bad batch")[0]


@on(NCCL)
@emulator_only
def test_a_hung_abort_does_not_end_a_rank_that_is_saving(accelerator):
    def save(s, value):
        for part in range(50):
            time.sleep(0.05)
            Path("checkpoint").write_text(str(part))
            time.sleep(0.05)

    job = accelerator.start(
        in_stage(lambda s: rank_0_fails(s, save), timeout=3, grace=0.5), tidy=False
    )
    assert job.wait() == [1, 1]
    assert (accelerator.jobs.folder / "checkpoint").read_text() == "49"


@everywhere
@emulator_only
def test_a_stuck_connect_at_entry_is_a_timeout(accelerator):
    def program():
        with pglife.world(grace=1):
            make_connecting_hang()
            in_stage(lambda s: None, timeout=3)()

    for error in accelerator.run(lambda: caught(program), tidy=False):
        assert type(error) is pglife.StageTimeoutError
        assert "did not connect in 3 s" in str(error)


@everywhere
@emulator_only
@pytest.mark.parametrize(
    ("threads", "code", "text"),
    [(True, 1, "waited 3 s in connecting"), (False, ALARMED, "because connecting its")],
)
def test_a_stuck_connect_at_a_first_call_ends_the_rank(accelerator, threads, code, text):
    def body(s):
        group = dist.new_group()
        s.barrier()
        make_connecting_hang()
        if not threads:
            stop_pglifes_threads()
        (dist.send if s.rank else dist.recv)(ones(1), 1 - s.rank, group)

    job = accelerator.start(in_stage(body, timeout=3, grace=4), tidy=False)
    assert code in job.wait(), job.output
    assert all(job.wait())
    assert text in job.output


@everywhere
@refuses_strided_sends
def test_a_launch_that_raises_leaves_no_alarm_behind(accelerator):
    def body(s):
        with pytest.raises(ValueError, match="contiguous|dense"):
            dist.send(ones(4, 4)[::2, ::2], 1 - s.rank)
        time.sleep(accelerator.timeout + 1)
        return total()

    assert accelerator.run(in_stage(body, timeout=accelerator.timeout, grace=0.5)) == [2, 2]


# Several groups


def rank_1_raises_while_rank_0_waits(s, group):
    if s.rank == 1:
        time.sleep(0.2)
        raise ValueError
    total(group=group)


@everywhere
@emulator_only
def test_groups_are_aborted_side_by_side(accelerator):
    def body(s):
        groups = [dist.new_group() for _ in range(2)]
        assert [total(group=each) for each in groups] == [2, 2]
        make_aborts_wait_for_each_other(3)
        rank_1_raises_while_rank_0_waits(s, groups[0])

    assert all(pglife.caused_by(each, ValueError) for each in accelerator.failures(body))


@on(NCCL)
@emulator_only
def test_one_backends_error_skips_no_other_abort(accelerator):
    def body(s):
        older, host = dist.new_group(), dist.new_group(backend="gloo")
        total(group=older)
        total(group=dist.new_group())
        controls.make_abort_fail()
        if s.rank == 0:
            dist.all_reduce(value := ones(1), group=older)
            caught(lambda: dist.all_reduce(torch.ones(1), group=host))
            value.item()
        time.sleep(0.2)
        raise ValueError

    job = accelerator.start(lambda: caught(in_stage(body)), tidy=False)
    assert all(pglife.caused_by(each, ValueError) for each in job.results)
    assert job.output.count("aborting a process group failed") == 2


@on(ANY)
def test_a_group_made_after_the_abort_is_aborted_too(accelerator):
    def body(s):
        # As when a failure comes while the next group is being made.
        runtime_here().job.scopes[-1].groups.abort("")
        backends.append(backend_of(dist.new_group()))
        s.barrier()  # or a peer would hear of the failure before it had made the group
        raise ValueError  # a stage whose groups were aborted cannot count on success

    backends = []
    program = lambda: outcome(in_stage(body)) and backends.pop().is_aborted()  # noqa: E731
    assert accelerator.run(program) == [True] * 2


@everywhere
@emulator_only
def test_kept_groups_are_aborted_when_the_job_fails(accelerator):
    def is_freed(backend):
        return controls.communicators() == 0 if controls.is_loaded() else backend.is_aborted()

    def program():
        with pytest.raises((ValueError, pglife.PeerFailedError)), pglife.world() as root:
            kept = in_stage(lambda s: backend_of(s.group), reuse=True)()
            with pytest.raises((OSError, pglife.PeerFailedError)), pglife.stage("other"):
                raise OSError
            assert not is_freed(kept)
            assert in_stage(lambda s: backend_of(s.group) is kept and total(), reuse=True)() == 2
            root.barrier()
            if root.rank == 0:
                raise ValueError
        return is_freed(kept)

    assert accelerator.run(program, tidy=False) == [True, True]


@everywhere
def test_a_group_that_its_user_aborts_is_no_failure(accelerator):
    def body(s):
        total(group=(group := dist.new_group()))
        s.barrier()
        group.abort()
        time.sleep(0.5)  # for the watcher to look
        return total()

    assert accelerator.run(in_stage(body)) == [2, 2]


@on(NCCL)
@refuses_strided_sends
def test_an_exception_inside_a_batch_never_lets_a_later_stage_join_it(accelerator):
    def body(s):
        dist.batch_isend_irecv([dist.P2POp(dist.isend, ones(4, 4)[::2, ::2], 1 - s.rank)])

    def program():
        first = caught(in_stage(body))
        try:
            return first, in_stage(lambda s: total())()
        except pglife.StageError as error:
            return first, error

    for first, second in accelerator.run(program, tidy=False):
        assert pglife.caused_by(first, ValueError)
        assert second == 2 if IS_NCCL2 else pglife.caused_by(second, ValueError)


# An abort never meets a shutdown


@on(NCCL)
@emulator_only
@pytest.mark.parametrize("destroy_waits", [0, 1])
@pytest.mark.parametrize("blocking", [0, 1])
@pytest.mark.whole_exit
def test_a_destroy_that_meets_a_collective_frees_nothing_twice(
    accelerator, blocking, destroy_waits
):
    """The emulator complains of a double free, which fails the test."""

    def program():
        pglife.protect()
        torch.cuda.set_device((rank := int(os.environ["RANK"])) % torch.cuda.device_count())
        dist.init_process_group("nccl")
        for _ in range(2 - rank):
            total()
        dist.destroy_process_group()

    variables = {"TORCH_NCCL_BLOCKING_WAIT": blocking, "EMULATOR_FREE_MS": 300}
    variables |= {"EMULATOR_DESTROY_WAITS": destroy_waits, "EMULATOR_PEER_LOSS_IS_ERROR": 0}
    job = accelerator.start(program, tidy=False, **variables)
    assert job.wait() == [1, 0], job.output
    assert job.output.count("pglife.DeadlockError") == 1, job.output
    assert "aborting a process group failed" not in job.output


@on(NCCL)
@pytest.mark.parametrize("cause", [ValueError, pglife.StageTimeoutError])
def test_a_blocking_wait_ends_and_frees_nothing_twice(accelerator, cause):
    def body(s):
        total()
        if s.rank == 0:
            time.sleep(0.5)
            await_failure(s) if cause is pglife.StageTimeoutError else int("no number")
        Path("read").write_text(str(total()))

    variables = {"TORCH_NCCL_BLOCKING_WAIT": 1, "EMULATOR_FREE_MS": 300}
    errors = accelerator.failures(body, stage={"timeout": accelerator.timeout}, **variables)
    assert all(pglife.caused_by(each, cause) for each in errors), errors
    assert not (accelerator.jobs.folder / "read").exists()


@on(NCCL)
def test_a_destroy_that_waits_for_stuck_work_ends_with_the_failure(accelerator):
    def body(s):
        total(group=(group := dist.new_group()))
        if s.rank == 0:
            time.sleep(0.5)
            raise ValueError
        dist.all_reduce(value := ones(1), group=group)
        dist.destroy_process_group(group)
        Path("read").write_text(str(value.item()))

    assert all(pglife.caused_by(each, ValueError) for each in accelerator.failures(body))
    assert not (accelerator.jobs.folder / "read").exists()


# Graphs


def captured(value):
    dist.all_reduce(value)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(value)
    graph.replay()
    assert value.item() == 4
    return graph


@on(NCCL)
@both_ways
def test_the_next_stage_starts_after_a_failure_with_a_graph(accelerator):
    def program():
        graphs = []

        def body(s):
            graphs.append(captured(value := ones(1)))
            if s.rank == 0:
                leaks.until(Path("replayed").exists, "rank 1")
                raise ValueError
            graphs[0].replay()
            Path("replayed").touch()
            Path("read").write_text(str(value.item()))

        error = outcome(in_stage(body))
        with pglife.stage("next"):
            with pytest.raises(pglife.UsageError, match="Capture it again"):
                graphs[0].replay()
            return pglife.caused_by(error, ValueError), total()

    assert accelerator.run(program) == [(True, 2)] * 2
    assert not (accelerator.jobs.folder / "read").exists()


@on(NCCL)
def test_a_replay_that_waits_for_a_peer_times_out(accelerator):
    def body(s):
        graph = captured(value := ones(1))
        await_failure(s) if s.rank == 0 else (graph.replay(), value.item())

    for error in accelerator.failures(body, stage={"timeout": accelerator.timeout}):
        assert (type(error), error.ranks) == (pglife.StageTimeoutError, (0,))
        assert "graph replay" in str(error)


# Leaks


@everywhere
@pytest.mark.extended
@emulator_only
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


@on(NCCL)
@emulator_only
@pytest.mark.parametrize("fails", [False, True])
def test_stages_leave_no_event_communicator_or_warning(accelerator, fails):
    def body(s):
        dist.all_reduce(ones(1), async_op=True).wait()
        total()
        if fails:
            s.barrier()
            raise ValueError

    def counts_after(stages):
        for _ in range(stages):
            outcome(in_stage(body)) if fails else in_stage(body)()
        leaks.await_freeing()
        gc.collect()
        return controls.events(), controls.communicators(), controls.contexts()

    job = accelerator.start(lambda: (counts_after(3), counts_after(8)))
    for rank, (early, late) in enumerate(job.results):
        assert late[0] <= early[0] + 2
        assert late[1:] == (early[1], [rank])
    assert job.output == ""


@on(NCCL)
@pytest.mark.skipif(not IS_NCCL2, reason="only NCCL2's groups share a mutex")
@pytest.mark.parametrize("stuck", ["parent", "child"])
@pytest.mark.parametrize("kind", [pglife.PeerFailedError, pglife.StageTimeoutError])
def test_the_abort_of_an_idle_group_does_not_hold_up_that_of_its_stuck_relative(
    accelerator, stuck, kind
):
    """A split group has its parent's mutex, which an abort holds while it waits for the device."""

    def body(s):
        groups = {"parent": s.group, "child": dist.split_group(split_ranks=[[0, 1]])}
        assert total(group=groups["child"]) == 2
        stuck_backend = weakref.ref(backend_of(groups[stuck]))
        abort = nccl.Nccl2.abort

        def abort_the_idle_one_first(self, group, backend, device):
            if backend is stuck_backend():
                time.sleep(0.3)
            abort(self, group, backend, device)

        nccl.Nccl2.abort = abort_the_idle_one_first
        if s.rank == 1:
            dist.set_timeout(
                timedelta(seconds=1 if kind is pglife.StageTimeoutError else 90), groups[stuck]
            )
            dist.all_reduce(value := ones(1), group=groups[stuck])
            Path("queued").touch()
            value.item()
        leaks.until(Path("queued").exists, "the other rank's call")
        if kind is pglife.StageTimeoutError:
            await_failure(s)
        raise ValueError

    assert type(accelerator.failures(body, stage={"grace": 10})[1]) is kind
