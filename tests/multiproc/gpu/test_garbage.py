"""No value that an abort has spoilt reaches the user's code or a file."""

import contextlib
import gc
import os
import random
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import pglife
from pglife import PeerFailedError, StageTimeoutError, UsageError
from pglife._timing import timing
from pglife._torch.aborts.quarantine import Quarantine
from pglife._torch.following.hooks import has_hooks
from tests.support import leaks, training
from tests.support.accelerators import (
    NCCL,
    await_failure,
    both_ways,
    compute,
    emulator_only,
    in_stage,
    on,
    outcome,
)
from tests.support.training import caught, ones, total

pytestmark = on(NCCL)


def stuck_value(s):
    """Rank 0 raises, once the others have queued an all-reduce that it will never join."""
    total()
    if s.rank == 0:
        for rank in range(1, s.size):
            leaks.until(Path(f"queued{rank}").exists, f"rank {rank}")
        raise ValueError("bad batch")
    dist.all_reduce(value := ones(1))
    Path(f"queued{s.rank}").touch()
    return value


def assert_nothing_was_read(accelerator, errors):
    assert [type(each) for each in errors] == [ValueError] + [PeerFailedError] * len(errors[1:])
    assert not (accelerator.jobs.folder / "read").exists()


def branch(value):
    if value > 0:
        Path("read").touch()


def after_the_abort(value):
    caught(await_failure, pglife.current())
    leaks.await_freeing()
    return value.item()


def polling(value):
    event = torch.cuda.current_stream().record_event()
    leaks.until(event.query, "the event")
    return value.item()


def swallowing_the_error(value):
    with contextlib.suppress(Exception):
        value.item()
    return value.item()


def through_pinned_memory(value):
    copy = torch.empty(1, pin_memory=True).copy_(value, non_blocking=True)
    caught(await_failure, pglife.current())
    with contextlib.suppress(Exception):
        torch.cuda.synchronize()
    return copy.tolist()


def from_a_full_queue(value):
    for _ in range(5000):
        value = value + 1
    return value.item()


def from_a_slow_chain(value):
    """The thread makes a new tensor sooner than the rank can list them all."""
    for _ in range(700):
        time.sleep(0.005)
        value = value + 1
    return value.item()


def moving_on_during_the_checksums(value):
    """A call that is only slow looks blocked, and then returns a tensor that nobody has seen."""
    is_reading, has_moved = threading.Event(), threading.Event()
    read = Quarantine.read

    def read_slowly(*arguments):
        is_reading.set()
        has_moved.wait(30)
        read(*arguments)

    def slow_call():
        with torch._C.DisableTorchFunctionSubclass():
            is_reading.wait(30)
            return value + 1

    with mock.patch.object(Quarantine, "read", read_slowly):
        later = slow_call()
        has_moved.set()
        return later.item()


READS = {
    "item": lambda value: value.item(),
    "float": lambda value: float(value),
    "to": lambda value: value.to("cpu", copy=True),
    "print": lambda value: f"{value}",
    "branch": branch,
    "after the abort": after_the_abort,
    "polling": polling,
    "swallowing the error": swallowing_the_error,
    "through pinned memory": through_pinned_memory,
    "from a full queue": from_a_full_queue,
    "from a slow chain": from_a_slow_chain,
    "moving on during the checksums": moving_on_during_the_checksums,
}


@pytest.mark.parametrize("read", READS)
def test_a_rank_raises_before_it_reads_garbage(accelerator, read):
    def body(s):
        READS[read](stuck_value(s))
        Path("read").touch()

    assert_nothing_was_read(accelerator, accelerator.failures(body))


@pytest.mark.parametrize("retries", [0, 1])
def test_a_call_that_raises_by_itself_on_garbage_is_no_second_failure(accelerator, retries):
    def body(s):
        if s.attempt == 1:
            int(stuck_value(s) * torch.nan)
        return total()

    if retries:
        train = pglife.stage("train", retries=1)(lambda: body(pglife.current()))
        assert accelerator.run(train) == [2, 2]
    else:
        assert_nothing_was_read(accelerator, accelerator.failures(body))


def test_another_thread_raises_too(accelerator):
    def body(s):
        value = stuck_value(s)

        def read():
            with contextlib.suppress(PeerFailedError):
                Path("read").write_text(str(value.tolist()))

        thread = threading.Thread(target=read)
        thread.start()
        thread.join(60)

    assert_nothing_was_read(accelerator, accelerator.failures(body))


def test_a_sync_in_an_unknown_library_ends_after_grace(accelerator):
    def body(s):
        library_call = stuck_value(s).item
        library_call()
        Path("read").touch()

    errors = accelerator.run(lambda: caught(in_stage(body, grace=2)), tidy=False)
    assert_nothing_was_read(accelerator, errors)


def test_a_statement_that_would_write_before_it_can_raise_ends_the_rank(accelerator):
    def body(s):
        value = stuck_value(s)
        with open("log", "w", buffering=1) as log:
            log.write("loss %f\n" % value)  # noqa: UP031

    job = accelerator.start(in_stage(body), tidy=False)
    assert job.wait() == [1, 1]
    assert "ValueError: bad batch" in job[1].output
    assert "would go on to write garbage" in job[1].output
    assert (accelerator.jobs.folder / "log").read_text() == ""


@both_ways
def test_one_victims_abort_gives_no_garbage_to_another(accelerator):
    def body(s):
        value = stuck_value(s)
        if s.rank == 2:  # It is slow to shield itself, since it lets this save finish first.
            threading.Thread(target=torch.save, args=(Slow(2.5), "slow.pt")).start()
        Path("read").write_text(str(value.tolist()))

    assert_nothing_was_read(accelerator, accelerator.failures(body, 3))


def test_a_timeout_releases_no_garbage_while_pglifes_threads_are_late(accelerator):
    """torch's watchdog notices first, and must not abort."""

    def body(s):
        total()
        if s.rank == 0:
            await_failure(s)
        timing.watcher_tick = accelerator.timeout + 2
        Path("read").write_text(str(total()))

    errors = accelerator.failures(body, stage={"timeout": accelerator.timeout})
    assert [type(each) for each in errors] == [StageTimeoutError] * 2
    assert not (accelerator.jobs.folder / "read").exists()


def test_a_signal_handler_still_runs(accelerator):
    def body(s):
        signal.signal(signal.SIGUSR1, lambda *_: Path("handled").touch())
        total()
        if s.rank == 0:
            leaks.until(Path("signalled").exists, "the signal")
            raise ValueError
        dist.all_reduce(value := ones(1))
        print("queued")
        Path("read").write_text(str(value.item()))

    job = accelerator.start(lambda: outcome(in_stage(body)))
    job[1].await_text("queued")
    time.sleep(0.3)
    job[1].signal(signal.SIGUSR1)
    (accelerator.jobs.folder / "signalled").touch()
    assert_nothing_was_read(accelerator, job.results)
    assert (accelerator.jobs.folder / "handled").exists()


# Good data


class Slow:
    """Takes this long to save."""

    def __init__(self, seconds):
        self.seconds = seconds

    def __reduce__(self):
        time.sleep(self.seconds)
        return str, ("whole",)


def test_a_save_of_good_data_finishes(accelerator):
    def body(s):
        good = ones(3)
        total()
        if s.rank == 0:
            leaks.until(Path("good.pt").exists, "the save")
            raise ValueError
        dist.all_reduce(ones(1), async_op=True)
        torch.save([Slow(2.5), good], "good.pt")
        time.sleep(0.5)
        torch.save(good + 1, "later.pt")

    errors = accelerator.failures(body)
    assert [type(each) for each in errors] == [ValueError, PeerFailedError]
    text, good = torch.load(accelerator.jobs.folder / "good.pt", "cpu", weights_only=False)
    assert (text, good.tolist()) == ("whole", [1, 1, 1])
    assert torch.load(accelerator.jobs.folder / "later.pt", "cpu").tolist() == [2, 2, 2]


class LateWriter(dcp.FileSystemWriter):
    """Writes once the device's default stream is stuck."""

    def write_data(self, plan, planner):
        leaks.until(Path("queued1").exists, "rank 1")
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
        return super().write_data(plan, planner)


def test_an_asynchronous_save_of_good_data_finishes(accelerator):
    def body(s):
        dcp.async_save({"good": ones(3)}, storage_writer=LateWriter("good"))
        stuck_value(s).item()

    errors = accelerator.failures(body)
    assert [type(each) for each in errors] == [ValueError, PeerFailedError]
    state = {"good": torch.zeros(3)}
    dcp.load(state, checkpoint_id=accelerator.jobs.folder / "good", no_dist=True)
    assert state["good"].tolist() == [1, 1, 1]


def test_a_checkpoint_that_meets_the_failure_ends_the_stage_with_the_stages_error(accelerator):
    def body(s):
        dcp.save({"value": stuck_value(s)}, checkpoint_id="bad", no_dist=True)
        Path("read").touch()

    assert_nothing_was_read(accelerator, accelerator.failures(body))


def test_a_wait_for_the_devices_own_computing_is_left_alone(accelerator):
    def body(s):
        dist.all_reduce(value := ones(1))
        if s.rank == 0:
            raise ValueError
        compute(3)
        Path("result").write_text(str(value.item()))

    accelerator.failures(body)
    assert (accelerator.jobs.folder / "result").read_text() == "2.0"


def test_the_culprits_last_collectives_finish_so_that_it_can_save(accelerator):
    def program():
        values = []

        def body(s):
            total()
            time.sleep(1.5 * s.rank)  # so rank 0 raises before its peer has launched this
            values.append(ones(1))
            dist.all_reduce(values[0])
            if s.rank == 0:
                raise ValueError

        outcome(in_stage(body))
        return values[0].item()

    assert accelerator.run(program) == [2, 2]


# Tensors that outlive the failure


def step(net, optimizer):
    optimizer.zero_grad()
    net(ones(3, 4)).square().mean().backward()
    optimizer.step()


def train_until_rank_0_raises(s, model, optimizer):
    """Rank 1 has then queued a step of its optimizer behind an all-reduce that never ends."""
    net = s.ddp(model)
    for _ in range(2):
        step(net, optimizer)
    if s.rank == 0:
        leaks.until(Path("stepped").exists, "rank 1")
        raise ValueError("bad batch")
    step(net, optimizer)
    Path("stepped").touch()
    torch.cuda.synchronize()


def test_spoilt_weights_refuse_use_until_they_are_loaded_again(accelerator):
    def program():
        with pglife.world() as root:
            model, teacher = training.model().to(root.device), training.model(1).to(root.device)
            optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
            torch.save(model.state_dict(), path := f"model{root.rank}.pt")
            inputs = ones(4)
            expected = model(inputs).tolist(), teacher(inputs).tolist()
            outcome(in_stage(lambda s: train_until_rank_0_raises(s, model, optimizer)))
        if root.rank == 0:
            return model(inputs).isfinite().all().item()
        uses = {
            "forward": lambda: model(inputs),
            "copy": lambda: model[0].weight.cpu(),
            "save": lambda: torch.save(model.state_dict(), path),
            "save of the module": lambda: torch.save(model, path),
            "save of the optimizer": lambda: torch.save(optimizer.state_dict(), path),
        }
        for name, use in uses.items():
            error = caught(use)
            assert type(error) is UsageError, (name, error)
            assert all(each in str(error) for each in ("garbage", "bad batch", "Load a checkpoint"))
        assert [each.grad for each in model.parameters()] == [None] * 4
        model.load_state_dict(torch.load(path))
        assert {type(each) for each in (*model.parameters(), *teacher.parameters())} == {
            nn.Parameter
        }
        return (model(inputs).tolist(), teacher(inputs).tolist()) == expected

    assert accelerator.run(program) == [True, True]


def test_a_write_to_one_element_of_a_large_tensor_is_found(accelerator):
    def body(s, history):
        history[300] = stuck_value(s)[0]
        torch.cuda.synchronize()

    def program():
        with pglife.world() as root:
            # Garbage may well be zero, and would then change nothing in a tensor of zeros.
            history, untouched = torch.full((2, 2_000_000), -4.0, device=root.device)
            outcome(in_stage(lambda s: body(s, history)))
        assert untouched.sum() == -8_000_000
        return type(caught(history.sum)) if root.rank else history.sum().item()

    assert accelerator.run(program) == [-8_000_000, UsageError]


def test_a_gradient_scaler_starts_its_step_afresh(accelerator):
    def train(s, model, scaler, optimizer, fails):
        net = s.ddp(model)
        for number in range(3):
            if fails and (number, s.rank) == (2, 0):
                leaks.until(Path("unscaled").exists, "rank 1")
                raise ValueError
            optimizer.zero_grad()
            scaler.scale(net(ones(3, 4)).square().mean()).backward()
            if number == 2:
                Path("unscaled").touch()
            scaler.step(optimizer)
            scaler.update()

    def run(device, fails):
        model, scaler = training.model().to(device), torch.amp.GradScaler(init_scale=4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if fails:
            fresh = scaler.state_dict()
            outcome(in_stage(lambda s: train(s, model, scaler, optimizer, True)))
            model.load_state_dict(training.model().state_dict())
            scaler.load_state_dict(fresh)
        in_stage(lambda s: train(s, model, scaler, optimizer, False))()
        return training.weights(model)

    def program():
        with pglife.world() as root:
            return run(root.device, True), run(root.device, False)

    for recovered, healthy in accelerator.run(program):
        assert recovered == healthy


@pytest.mark.parametrize("keeps", [False, True])
def test_a_retry_never_trains_on_spoilt_weights(accelerator, keeps):
    def run(fails):
        @pglife.stage("train", retries=1, resume=f"run-{fails}")
        def train(model):
            s = pglife.current()
            net, optimizer = s.ddp(model), torch.optim.SGD(model.parameters(), 0.1)
            options = {"keep": {"model": model}, "save_every": 0.001} if keeps else {}
            for number in s.lockstep(range(6), **options):
                if fails and (s.attempt, number, s.rank) == (1, 4, 1):
                    leaks.until(Path("stepped").exists, "rank 0")
                    raise OSError
                step(net, optimizer)
                if fails and number == 4:
                    Path("stepped").touch()
                torch.cuda.synchronize()
                time.sleep(0.05)
            return training.weights(model)

        return train(training.model())

    if keeps:
        for retried, healthy in accelerator.run(lambda: (run(True), run(False))):
            assert retried == healthy
    else:
        for error in accelerator.run(lambda: outcome(lambda: run(True))):
            assert pglife.caused_by(error, UsageError)
            assert "holds garbage" in str(error)


def test_a_protected_scripts_finally_does_not_empty_its_checkpoint(accelerator):
    """In plain torch that code never runs, since the rank hangs until the watchdog ends it."""

    def program():
        pglife.protect()
        torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
        dist.init_process_group("nccl")
        total()
        ones(1).add_(1)  # A GPU loads a kernel at its first use, and that waits for queued work.
        if dist.get_rank() == 0:
            leaks.until(Path("model").exists, "rank 1")
            raise ValueError("bad batch")
        dist.all_reduce(value := ones(1))
        value += 1
        Path("model").write_text("good")
        try:
            value.item()
        finally:
            with open("model", "w") as file:
                file.write(str(value.item()))

    job = accelerator.start(program, tidy=False)
    assert job.wait() == [1, 1]
    assert job.output.count("pglife.PeerFailedError") == 1, job.output
    assert (accelerator.jobs.folder / "model").read_text() == "good"


def test_tensors_that_the_user_has_frozen_are_found(accelerator):
    def body(s):
        value = stuck_value(s)
        gc.unfreeze = gc.whole_unfreeze
        gc.freeze()
        after_the_abort(value)
        Path("read").touch()

    assert_nothing_was_read(accelerator, accelerator.failures(body))


@pytest.mark.skipif(not has_hooks(), reason="without hooks, such a rank is ended")
def test_a_failure_while_ddp_rebuilds_its_buckets(accelerator):
    """There C++ reads a count from the device, and goes on to use it."""

    def body(s):
        net = s.ddp(training.model())
        net(ones(3, 4)).sum().backward()
        if s.rank == 0:
            time.sleep(0.5)
            raise ValueError("bad batch")
        net(ones(3, 4))
        Path("read").touch()

    assert_nothing_was_read(accelerator, accelerator.failures(body))


# Faults at random instants

STEPS = 40


def train_and_save(rank, device, folder):
    """Every rank saves after every step, in turn straight to its file and through a copy."""
    net = DistributedDataParallel(training.model().to(device))
    optimizer = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)
    inputs = torch.full((3, 4), rank + 1.0, device=device)
    print("training")
    try:
        for number in range(STEPS):
            optimizer.zero_grad()
            net(inputs).square().mean().backward()
            optimizer.step()
            state = net.module.state_dict()
            if number % 2:
                state = {name: each.cpu() for name, each in state.items()}
            torch.save(state, f"{folder}/{rank}.new")
            os.replace(f"{folder}/{rank}.new", f"{folder}/{rank}-{number}.pt")
            time.sleep(0.01)
        time.sleep(0.5)
    finally:
        torch.save(net.module.state_dict(), f"{folder}/{rank}-last.pt")


def saved_in(folder):
    def values(path):
        return [each.flatten().tolist() for each in torch.load(path, "cpu").values()]

    return {path.stem: values(path) for path in folder.glob("*.pt")}


def start_training(accelerator, how, name, size):
    (accelerator.jobs.folder / name).mkdir()

    def fail(*_):
        raise ValueError("bad batch")

    def plainly():
        if how == "protected":
            pglife.protect()
        torch.cuda.set_device(index := int(os.environ["RANK"]) % torch.cuda.device_count())
        dist.init_process_group("nccl")
        train_and_save(dist.get_rank(), torch.device("cuda", index), name)
        dist.destroy_process_group()

    def program():
        signal.signal(signal.SIGUSR1, fail)
        plainly() if how != "stage" else in_stage(
            lambda s: train_and_save(s.rank, s.device, name)
        )()

    # A protected script keeps torch's watchdog, which waits 15 s before it ends the process.
    return accelerator.start(program, size, tidy=False, TORCH_FR_WAIT_TIMEOUT_DUMP_MILSEC=2000)


@both_ways
@pytest.mark.parametrize("how", ["stage", "protected"])
@pytest.mark.extended
def test_faults_at_random_instants_spoil_no_checkpoint(accelerator, how, way):
    """GARBAGE_SEEDS sets how many faults this tries."""
    size, folder = 3, accelerator.jobs.folder
    assert start_training(accelerator, "plain", "healthy", size).wait() == [0] * size
    healthy = saved_in(folder / "healthy")
    for seed in range(int(os.environ.get("GARBAGE_SEEDS", 3))):
        draws = random.Random(f"{how} {way} {seed}")
        job = start_training(accelerator, how, f"seed{seed}", size)
        leaks.until((folder / f"seed{seed}/0-{draws.randrange(STEPS // 2)}.pt").exists, "a step")
        time.sleep(draws.uniform(0, 0.02))
        fault = signal.SIGKILL, signal.SIGUSR1, signal.SIGINT
        job[culprit := draws.randrange(size)].signal(fault[seed % 3])
        assert all(job.wait()), (seed, job.output)
        assert f"rank {culprit} (" in job.output, (seed, job.output)
        saved = saved_in(folder / f"seed{seed}")
        assert saved
        for name, values in saved.items():
            if not name.endswith("last"):
                assert values == healthy[name], (seed, name, job.output)
            # An exception in the optimizer's step leaves some tensors a step ahead of the others.
            for index, tensor in enumerate(values):
                known = [each[index] for each in healthy.values()]
                assert tensor in known, (seed, name, job.output)


@emulator_only
def test_plain_torch_would_save_garbage_after_an_abort(accelerator):
    """Or the tests above would show nothing."""

    def program():
        torch.cuda.set_device(rank := int(os.environ["RANK"]))
        dist.init_process_group("nccl")
        total()
        value = ones(1)
        if rank == 1:
            dist.all_reduce(value)
        dist.group.WORLD.abort()
        return value.item()

    first, second = accelerator.run(program, tidy=False)
    assert (first, second in (1, 2)) == (1, False)
