"""What must hold where calls only enqueue. Each test runs on the model, and on NCCL as `gpu`."""

import contextlib
import gc
import os
import signal
import time
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import pglife
from pglife import DeadlockError, PeerFailedError, StageTimeoutError
from pglife._store.client import Watch
from pglife._torch.following.hooks import has_hooks
from tests.emulator import controls
from tests.support import leaks, training
from tests.support.accelerators import (
    ANY,
    COUNTED,
    IS_NCCL2,
    NCCL,
    await_failure,
    backend_of,
    compute,
    everywhere,
    exchange,
    in_stage,
    on,
    outcome,
)
from tests.support.runs import anew, ask_to_stop, stopped
from tests.support.training import caught, ones, runtime_here, total

can_split = pytest.mark.skipif(not hasattr(dist, "shrink_group"), reason="needs a newer torch")


def assert_all(errors, kind, ranks, *texts):
    for error in errors:
        assert (type(error), getattr(error, "ranks", None)) == (kind, ranks), error
        assert all(text in " ".join(str(error).split()) for text in texts), error


def assert_first_rank_raised(errors):
    assert type(errors[0]) is ValueError, errors[0]
    assert_all(errors[1:], PeerFailedError, (0,), "ValueError")


@everywhere
def test_stages_and_a_subset_reach_the_weights_of_one_process(accelerator):
    def train(ranks):
        with pglife.stage("train", ranks=ranks) as s:
            if s.member:
                assert s.device.type != "cpu"
                assert s.group.bound_device_id == s.device
                return training.train(s.ddp(training.model()), s.rank, s.size, device=s.device)

    results = accelerator.run(lambda: [train(None), train([2, 1]), train(None)], 3)
    assert results[0].pop(1) is None
    for reached in (each for rank in results for each in rank):
        training.assert_close(reached, training.alone())


# A hang always ends

HANGS = {
    "item": lambda: total(),
    "synchronize": lambda: (dist.all_reduce(ones(1)), torch.accelerator.synchronize()),
    "barrier": lambda: dist.barrier(),
    "exit": lambda: dist.all_reduce(ones(1), async_op=True),
}


@everywhere
@pytest.mark.parametrize("hang", HANGS)
def test_a_timeout_ends_a_wait_for_the_device_with_the_recorder_off(accelerator, hang):
    def body(s):
        await_failure(s) if s.rank == 1 else HANGS[hang]()

    stage = {"timeout": accelerator.timeout}
    errors = accelerator.failures(body, stage=stage, TORCH_FR_BUFFER_SIZE=0)
    assert_all(errors, StageTimeoutError, (1,), "rank 1 running")


@everywhere
@pytest.mark.parametrize("batched", [False, True])
def test_a_timeout_ends_a_group_that_only_sends_and_receives(accelerator, batched):
    def receive(s, group):
        value, peer = ones(1), 1 - s.rank
        call = dist.isend if s.rank else dist.irecv
        batch = [dist.P2POp(call, value, peer, group)]
        (dist.batch_isend_irecv(batch)[0] if batched else call(value, peer, group)).wait()
        return value.item()

    def body(s):
        group = dist.new_group()
        assert receive(s, group) == 1
        await_failure(s) if s.rank == 1 else receive(s, group)

    errors = accelerator.failures(body, stage={"timeout": accelerator.timeout})
    assert_all(
        errors, StageTimeoutError, (1,), "waited", "in recv from rank 1", "rank 0 recv from rank 1"
    )


@everywhere
@pytest.mark.real_timings
def test_batched_and_coalesced_work_is_no_false_timeout(accelerator):
    def body(s):
        received, values = exchange(s, ones(1).fill_(s.rank)), [ones(1), ones(1)]
        with dist._coalescing_manager():
            for value in values:
                dist.all_reduce(value)
        torch.accelerator.synchronize()
        time.sleep(accelerator.timeout + 0.5)
        return received.item(), [value.item() for value in values], total()

    results = accelerator.run(in_stage(body, timeout=accelerator.timeout))
    assert results == [(1, [2, 2], 2), (0, [2, 2], 2)]


@on(NCCL)
@pytest.mark.skipif(not hasattr(dist.ProcessGroup, "set_timeout"), reason="needs a newer torch")
def test_a_timeout_that_the_user_raises_later_is_honoured(accelerator):
    def body(s):
        s.group.set_timeout(timedelta(seconds=80))
        time.sleep((accelerator.timeout + 1) * s.rank)
        return total()

    assert accelerator.run(in_stage(body, timeout=accelerator.timeout)) == [2, 2]


@everywhere
def test_a_killed_rank_is_named(accelerator):
    def body(s):
        total()
        if s.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        total()

    job = accelerator.start(lambda: caught(in_stage(body)), tidy=False)
    assert_all([job[0].result], pglife.PeerLostError, (1,))
    job.wait()


@everywhere
def test_ctrl_c_ends_a_wait_for_the_device(accelerator):
    def body(s):
        value = ones(1)
        if s.rank == 1:
            await_failure(s)
        dist.all_reduce(value)
        print("queued")
        value.item()

    job = accelerator.start(in_stage(body), tidy=False)
    job[0].await_text("queued")
    job[0].signal(signal.SIGINT)
    assert job.wait() == [-signal.SIGINT, 1]


# Deadlocks

WAITS = {
    "item": (lambda: total(), "all_reduce"),
    "synchronize": (HANGS["synchronize"], "all_reduce"),
    "barrier": (lambda: dist.barrier(), "barrier"),
}
MISTAKES = {
    "left": (lambda s: None, "finished"),
    "store barrier": (lambda s: s.barrier("save"), "barrier 'save'"),
    "other collective": (lambda s: (dist.broadcast(t := ones(9), 0), t.cpu()), "broadcast"),
}


@on(COUNTED, NCCL)
@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize("wait", WAITS)
def test_a_deadlock_is_proven_wherever_the_rank_blocks(accelerator, wait, mistake):
    if mistake == "other collective" and accelerator.is_real:
        pytest.skip("NCCL may pair different collectives up, and give garbage")
    (block, op), (err, other) = WAITS[wait], MISTAKES[mistake]
    for error in accelerator.failures(lambda s: err(s) if s.rank else block()):
        assert type(error) is DeadlockError, error
        report = " ".join(str(error).split())
        assert f"rank 0 {op} " in report
        assert f"rank 1 {other} " in report


def reduce_alone(s):
    if s.rank == 0:
        value = ones(1)
        dist.all_reduce(value)
        float(value)


@on(COUNTED, NCCL)
def test_a_rank_that_left_is_a_deadlock_also_for_a_wait_that_pglife_does_not_know(accelerator):
    errors = accelerator.failures(reduce_alone)
    assert_all(errors, DeadlockError, (1,), "dist.all_reduce(value)", "rank 1 finished")


@everywhere
def test_receives_that_wait_for_each_other_are_a_deadlock(accelerator):
    def body(s):
        (dist.send if s.rank else dist.recv)(value := ones(1), 1 - s.rank)
        dist.recv(value, 1 - s.rank)
        value.item()

    assert_all(accelerator.failures(body), DeadlockError, (0, 1), "rank 0 recv from rank 1")


def busy_with_the_device(value):
    work = dist.all_reduce(value, async_op=True)
    other = ones(1)
    compute(4)
    other.item()
    return work


def busy_with_items_on_the_cpu(value):
    dist.all_reduce(value)
    other, deadline = torch.ones(1), time.monotonic() + 4
    while time.monotonic() < deadline:
        other.item()


@on(COUNTED, NCCL)
@pytest.mark.parametrize("busy", [busy_with_the_device, busy_with_items_on_the_cpu])
@pytest.mark.real_timings
def test_queued_work_that_holds_nothing_up_is_no_deadlock(accelerator, busy):
    def body(s):
        value = ones(1)
        total()
        compute(0)  # A GPU loads a kernel at its first use, and that waits for queued work.
        work = busy(value) if s.rank == 0 else None
        s.barrier()
        if s.rank == 1:
            dist.all_reduce(value)
        if work:
            work.wait()
        return value.item()

    assert accelerator.run(in_stage(body)) == [2, 2]


# After a failure


@everywhere
@pytest.mark.parametrize("call", ["collective", "batch", "backward"])
def test_after_a_failure_the_next_collective_raises(accelerator, call):
    if (call, accelerator.backend) == ("backward", "anymodel") and not has_hooks():
        pytest.skip("without hooks, only the backend itself can refuse what C++ launches")

    def body(s):
        net = s.ddp(training.model())
        calls = {
            "collective": lambda: dist.all_reduce(ones(1)),
            "batch": lambda: exchange(s, ones(1)),
            "backward": lambda: net(ones(1, 4)).sum().backward(),
        }
        for _ in range(3):
            calls[call]()
        s.barrier()
        if s.rank == 0:
            raise ValueError
        caught(await_failure, s)
        if call == "backward" and not has_hooks():  # Until the abort, it is only queued.
            runtime_here().release.finish()
        leaks.await_freeing()
        for _ in range(2):
            with contextlib.suppress(RuntimeError):
                calls[call]()
                Path("trained on").touch()

    assert_first_rank_raised(accelerator.failures(body))
    assert not (accelerator.jobs.folder / "trained on").exists()


@everywhere
@pytest.mark.parametrize("cause", [ValueError, StageTimeoutError])
def test_an_error_from_garbage_is_not_the_readers_fault(accelerator, cause):
    def body(s):
        if s.rank == 0:
            leaks.until(Path("queued").exists, "rank 1")
            await_failure(s) if cause is StageTimeoutError else int("no number")
        dist.all_reduce(value := ones(1))
        Path("queued").touch()
        found = value.item()
        assert found == 2

    first, second = accelerator.failures(body, stage={"timeout": accelerator.timeout})
    assert (pglife.caused_by(first, cause), pglife.caused_by(second, cause)) == (True, True)
    assert second.ranks == (0,)


@everywhere
def test_a_retry_gives_the_right_sum(accelerator):
    @pglife.stage("flaky", retries=1)
    def flaky():
        s, group = pglife.current(), dist.new_group()
        total(group=group)
        if s.attempt == 1 and s.rank == 0:
            raise OSError
        return s.attempt, total(group=group), total()

    assert accelerator.run(flaky) == [(2, 2, 2)] * 2


@everywhere
def test_finished_work_keeps_no_tensor_alive(accelerator):
    def body(s):
        held = []
        for is_async in (False, True):
            value = ones(1)
            if work := dist.all_reduce(value, async_op=is_async):
                work.wait()
            held.append(weakref.ref(value.untyped_storage()))
            del value, work
        torch.accelerator.synchronize()
        # NCCL's watchdog has its own hold, until it has seen the end and another call has come.
        if not accelerator.is_model:
            leaks.until(lambda: total(not any(each() for each in held)) == 2, "the tensors")
        return [each() is None for each in held]

    assert accelerator.run(in_stage(body)) == [[True, True]] * 2


# Devices


def device_of_each_group():
    def used(group):
        dist.barrier(group)  # which has no tensor to go by
        return getattr(backend_of(group), "device", group.bound_device_id.index)

    with pglife.stage("reversed", ranks=[1, 0]) as s:
        assert torch.accelerator.current_device_index() == s.device.index
        assert total() == 2
        return [each.index for each in s.devices], used(s.group), used(dist.new_group())


@everywhere
def test_two_devices_for_each_rank(accelerator):
    accelerator.need(4)

    @pglife.world(devices_per_rank=2)
    def program():
        dist.barrier()
        return device_of_each_group()

    assert accelerator.run(program) == [([0, 1], 0, 0), ([2, 3], 2, 2)]


@everywhere
def test_one_visible_device_for_each_task(accelerator):
    accelerator.need(2)
    results = accelerator.run(device_of_each_group, each=lambda rank: {accelerator.visible: rank})
    assert results == [([0], 0, 0)] * 2


@everywhere
@pytest.mark.parametrize(("chosen", "expected"), [(None, [0, 1]), ([1, 0], [1, 0])])
def test_an_adopted_world_with_and_without_set_device(accelerator, chosen, expected):
    accelerator.need(2)

    def program():
        options = {}
        if chosen:
            torch.accelerator.set_device_index(index := chosen[int(os.environ["RANK"])])
            options = {
                "device_id": torch.device(torch.accelerator.current_accelerator().type, index)
            }
        dist.init_process_group(accelerator.backend, **options)
        found = device_of_each_group()
        dist.destroy_process_group()
        return found

    assert accelerator.run(program, tidy=False) == [([each], each, each) for each in expected]


@on(NCCL)
@pytest.mark.parametrize("world", ["own", "gloo"])
def test_a_shared_device_is_refused_on_every_rank(accelerator, world):
    def program():
        if os.environ["RANK"] == "1":  # it is slow to read the roster, on which rank 0 has acted
            arrived = Watch.arrived
            Watch.arrived = lambda *args: arrived(*args) and not time.sleep(0.3)
        with pglife.world(backend=None if world == "own" else world):
            return pglife.stage("train", backend=accelerator.backend)(total)()

    shared = {accelerator.visible: 0, "NCCL_HOSTID": ""}
    for error in accelerator.run(lambda: outcome(program), **shared):
        assert type(error) is pglife.UsageError
        assert "ranks 0-1 would share GPU" in str(error)


@on(NCCL)
def test_a_gloo_job_leaves_the_accelerator_alone_until_a_stage_asks(accelerator):
    def program():
        module = torch.get_device_module()
        with pglife.stage("cpu") as s:
            assert (s.device.type, total(), total(group=dist.new_group())) == ("cpu", 2, 2)
        before = module.is_initialized()
        with pglife.stage("device", backend=accelerator.backend, ranks=[1]) as s:
            assert not s.member or total() == 1
        return before, module.is_initialized()

    assert accelerator.run(program, PGLIFE_BACKEND="gloo") == [(False, False), (False, True)]


@on("anymodel")
def test_the_default_backend_is_the_accelerators(accelerator):
    program = in_stage(lambda s: (dist.get_backend(), str(s.device), total()))
    results = accelerator.run(program, PGLIFE_BACKEND="")
    assert results == [("anymodel", "toy:0", 2), ("anymodel", "toy:1", 2)]


# Other kinds of group


@everywhere
@pytest.mark.parametrize("blocked_on", ["cpu", "device"])
def test_a_mixed_backend(accelerator, blocked_on):
    def body(s):
        first, second = (torch.ones(1), ones(1))[:: 1 if s.rank else -1]  # each has its own order
        for work in [dist.all_reduce(each, async_op=True) for each in (first, second)]:
            work.wait()
        assert (first.item(), second.item()) == (2, 2)
        if s.rank == 0:
            time.sleep(0.2)
            raise ValueError
        dist.all_reduce(value := torch.ones(1) if blocked_on == "cpu" else ones(1))
        value.item()

    kind = "toy" if accelerator.is_model else "cuda"
    stage = {"backend": f"cpu:gloo,{kind}:{accelerator.backend}"}
    assert_first_rank_raised(accelerator.failures(body, stage=stage))


@everywhere
def test_torchs_debug_mode(accelerator):
    def body(s):
        assert hasattr(backend_of(s.group), "wrapped_pg")
        assert total() == 2
        if s.rank == 0:
            time.sleep(0.2)
            raise ValueError
        total()

    def program():
        dist.set_debug_level_from_env()
        return outcome(in_stage(body)), in_stage(lambda s: total())()

    results = accelerator.run(program, TORCH_DISTRIBUTED_DEBUG="DETAIL")
    assert_first_rank_raised([error for error, _ in results])
    assert [each for _, each in results] == [2, 2]


def skip_where_only_nccl_derives(accelerator):
    if accelerator.is_model and torch.__version__ < "2.12":
        pytest.skip("this torch cannot split or shrink a group of another backend")


@can_split
@everywhere
@pytest.mark.parametrize("how", ["split", "shrink"])
def test_a_derived_group_belongs_to_its_stage(accelerator, how):
    skip_where_only_nccl_derives(accelerator)

    def body(s):
        if how == "split":
            options = backend_of(s.group).options if accelerator.is_model else None
            group = dist.split_group(split_ranks=[[0, 1], [2]], pg_options=options)
        else:
            total(group=(whole := dist.new_group()))
            group = None if s.rank == 2 else dist.shrink_group([2], group=whole)
        if s.rank == 2:
            if how == "shrink":  # as the others have, whose destroy may wait for this one
                dist.destroy_process_group(whole)
            return
        assert total(group=group) == 2
        if s.rank == 0:
            time.sleep(0.2)
            raise ValueError
        total(group=group)

    assert_first_rank_raised(accelerator.failures(body, 3))


@can_split
@everywhere
def test_shrinking_a_stages_default_group_spares_the_outer_ones(accelerator):
    skip_where_only_nccl_derives(accelerator)

    def body(outer):
        with pglife.stage("inner") as s:
            if s.rank != 1:
                assert dist.shrink_group([1]) is s.group
                assert (total(), total(group=dist.new_group([0, 1]))) == (2, 2)
            else:
                dist.destroy_process_group()
        return total()

    assert accelerator.run(in_stage(body), 3) == [3] * 3


# Graphs


def capture(value, seconds=0):
    module = torch.get_device_module()
    graph = (getattr(module, "ToyGraph", None) or module.CUDAGraph)()
    dist.all_reduce(value)
    torch.accelerator.synchronize()
    with torch.Stream():
        graph.capture_begin()
        dist.all_reduce(value)
        time.sleep(seconds)
        graph.capture_end()
    return graph


@everywhere
@pytest.mark.real_timings
def test_a_capture_is_neither_spoilt_nor_timed(accelerator):
    def body(s):
        capture(ones(1), accelerator.timeout + 0.5)
        gc.collect()
        return total()

    job = accelerator.start(in_stage(body, timeout=accelerator.timeout))
    assert job.results == [2, 2]
    assert "pglife" not in job.output


@on(NCCL)
@pytest.mark.whole_exit
def test_a_live_graph_is_reset_as_its_stage_ends(accelerator):
    def body(s):
        torch.kept_graph = capture(value := ones(1))  # until the interpreter exits
        torch.kept_graph.replay()
        return value

    def communicators():
        return controls.communicators() if controls.is_loaded() else 0

    @pglife.world()
    def program():
        assert in_stage(lambda s: total())() == 2
        before = communicators()
        value = in_stage(body)()
        with pytest.raises(RuntimeError, match="capture"):
            torch.kept_graph.replay()
        leaks.until(lambda: communicators() <= before, "the communicator to be freed")
        return value.item()

    job = accelerator.start(program)
    assert job.results == [4, 4]
    assert "pglife" not in job.output


@on(ANY)
@pytest.mark.whole_exit
def test_a_graph_without_a_reset_costs_a_warning_and_not_the_job(accelerator):
    @pglife.world(grace=1)
    def program():
        torch.kept_graph = in_stage(lambda s: capture(ones(1)))()  # until the interpreter exits
        return in_stage(lambda s: total())()

    job = accelerator.start(program, tidy=False)
    assert job.results == [2, 2]
    assert job.output.count("A graph that captured the group") == 2


@on(NCCL)
def test_records_and_saves_of_tensors_on_the_device(accelerator):
    def run(number):
        @pglife.stage("train", resume="run", ignore="number")
        def train(given):
            s, state = pglife.current(), {"sum": torch.zeros(2, device=pglife.current().device)}
            model = s.ddp(given)
            for item in s.lockstep(range(4), keep={"model": model, "state": state}):
                state["sum"] = state["sum"] + item
                if (number, item) == (1, 1):
                    ask_to_stop()
            writer = dcp.FileSystemWriter("own")  # the default group has no backend for the CPU
            dcp.async_save({"sum": state["sum"].cpu()}, storage_writer=writer)
            return model, state["sum"]

        torch.manual_seed(1)
        with anew():
            model, found = train(given := torch.nn.Linear(2, 1))
            device = pglife.current().device
        assert (found.device, given.weight.device, model.device_ids) == (
            device,
            device,
            [device.index],
        )
        generator = torch.get_device_module(device).get_rng_state(device)
        return found.cpu().tolist(), given.weight.cpu().tolist(), generator.tolist()

    def program():
        stopped(lambda: run(1))
        return run(2), run(3)

    for resumed, skipped in accelerator.run(program, tidy=False):
        assert resumed == skipped
        assert resumed[0] == [6, 6]
        assert resumed[2][0] == 1
    assert (accelerator.jobs.folder / "own/.metadata").exists()


# Protected scripts


def as_a_plain_script(accelerator, body):
    def program():
        pglife.protect()
        dist.init_process_group(accelerator.backend)
        # Not the device that pglife would choose, but NCCL2 has by now chosen one for itself.
        shift = 0 if IS_NCCL2 and not accelerator.is_model else 1
        index = (dist.get_rank() + shift) % torch.accelerator.device_count()
        torch.accelerator.set_device_index(index)
        return body()

    return accelerator.start(program, tidy=False)


@on(ANY, NCCL)
@pytest.mark.whole_exit
def test_a_protected_script_keeps_its_own_devices(accelerator):
    def body():
        device = torch.accelerator.current_device_index()
        torchs_own = IS_NCCL2 and not accelerator.is_model and torch.device("cuda", device)
        sums = total(), total(group=dist.new_group())
        bound, after = dist.group.WORLD.bound_device_id, torch.accelerator.current_device_index()
        if dist.get_rank():
            dist.destroy_process_group()
        return sums, bound == (torchs_own or None), after == device

    job = as_a_plain_script(accelerator, body)
    assert (job.results, job.output) == ([((2, 2), True, True)] * 2, "")


@on(COUNTED, NCCL)
@pytest.mark.parametrize("ending", ["destroy", "exit"])
@pytest.mark.whole_exit
def test_a_protected_script_never_ends_well_on_garbage(accelerator, ending):
    def body():
        total()
        if dist.get_rank() == 0:
            total()
        if ending == "destroy":
            dist.destroy_process_group()

    job = as_a_plain_script(accelerator, body)
    assert job.wait() == [1, 0], job.output
    assert job.output.count("ranks wait for a rank that has left") == 1, job.output
