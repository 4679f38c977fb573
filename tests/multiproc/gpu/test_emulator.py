"""The emulator itself: its complaints, controls and command, and the values that it gives."""

import ctypes
import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.emulator import controls
from tests.support import leaks
from tests.support.accelerators import NCCL, compute, emulator_only, on
from tests.support.jobs import ROOT, torchrun

pytestmark = [on(NCCL), emulator_only]


class UniqueId(ctypes.Structure):
    _fields_ = [("text", ctypes.c_char * 128)]


def library():
    return ctypes.CDLL(None)


def new_communicator(size=1):
    """Return rank 0 of a communicator, made without torch, whose locks would be in the way."""
    unique_id = UniqueId()
    handle = ctypes.c_void_p()
    library().ncclGetUniqueId(ctypes.byref(unique_id))
    assert library().ncclCommInitRank(ctypes.byref(handle), size, unique_id, 0) == 0
    return handle


def started(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def ends(thread, seconds=30):
    thread.join(seconds)
    return not thread.is_alive()


# Complaints


def use_a_freed_communicator():
    handle = new_communicator()
    library().ncclCommDestroy(handle)
    library().ncclCommAbort(handle)


def free_a_communicator_on_two_threads():
    os.environ["EMULATOR_FREE_MS"] = "1000"
    handle = new_communicator()
    threads = [started(library().ncclCommAbort, handle) for _ in range(2)]
    assert all(ends(each) for each in threads)


def free_an_event_twice():
    event = ctypes.c_void_p()
    library().cudaEventCreate(ctypes.byref(event))
    library().cudaEventDestroy(event)
    library().cudaEventDestroy(event)


def call_a_missing_function():
    library().cudaProfilerStart()


def run_an_op_that_has_no_cpu_kernel():
    torch.batch_norm_stats(torch.ones(2, 2, device="cuda"), 1e-5)


def query_a_stream_during_a_capture():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        library().cudaStreamQuery(None)
        with pytest.raises(RuntimeError, match="during capture"):
            graph.capture_end()
    torch.kept_graph = graph  # Some releases cannot free a graph whose capture has failed.


def index_out_of_range():
    values = torch.ones(2, device="cuda")
    index = torch.tensor([5], device="cuda")
    compute(1)
    values.index_select(0, index)
    with pytest.raises(RuntimeError, match="device-side assert"):
        torch.cuda.synchronize()


MISUSES = {
    "use after free of communicator": use_a_freed_communicator,
    "double free of communicator": free_a_communicator_on_two_threads,
    "double free of an event": free_an_event_twice,
    "missing function cudaProfilerStart": call_a_missing_function,
    "skipped kernel": run_an_op_that_has_no_cpu_kernel,
    "cudaStreamQuery spoilt a capture": query_a_stream_during_a_capture,
    "failed kernel": index_out_of_range,
}


@pytest.mark.parametrize("text", MISUSES)
def test_a_misuse_is_a_complaint(accelerator, text):
    job = accelerator.start(MISUSES[text], 1, tidy=False)
    assert job.results == [None]
    complaints = accelerator.take_complaints()
    assert any(each.startswith(f"emulator: {text}") for each in complaints), complaints
    assert all(each in job.output for each in complaints)


INNER_TESTS = """
import sys

from tests.support.accelerators import NCCL, emulator_only, on

pytestmark = [on(NCCL), emulator_only]
MISUSE = "import ctypes; ctypes.CDLL(None).cudaProfilerStart()"

def test_healthy(accelerator):
    accelerator.run(lambda: None, 1)

def test_rank(accelerator):
    accelerator.run(lambda: exec(MISUSE), 1)

def test_warm_command(accelerator):
    accelerator.jobs.output_of([sys.executable, "-c", MISUSE], spares=0)

def test_silenced_child_of_a_cold_command(accelerator):
    script = '"$0" -c "$1" 2> /dev/null; true'
    accelerator.jobs.output_of(["sh", "-c", script, sys.executable, MISUSE])
"""


def test_a_complaint_from_any_process_fails_its_test(accelerator, emulated_zygote, pytester):
    class SharedZygote:
        @pytest.fixture(scope="session", name="emulated_zygote")
        def zygote(self):
            return emulated_zygote

    class Plugins:
        def pytest_sessionstart(self, session):
            # The fixture that is registered last wins.
            session.config.pluginmanager.register(SharedZygote())

    pytester.makeini("[pytest]\nmarkers = gpu")
    pytester.makepyfile(INNER_TESTS)
    fixtures = sys.modules["tests.support.accelerator_fixtures"]
    folders = pytester.path / "folders"
    options = "-p", "no:timeout", "-p", "no:pglife", f"--basetemp={folders}"
    run = pytester.inline_run(*options, plugins=[fixtures, Plugins()])
    passed, skipped, failed = run.listoutcomes()
    assert ([each.head_line for each in passed], skipped) == (["test_healthy[nccl]"], [])
    assert [each.when for each in failed] == ["call"] * 3
    assert all("missing function cudaProfilerStart" in each.longreprtext for each in failed)
    assert {each.stem for each in folders.glob("*/*")} == {"process0"}


def test_a_killed_jobs_shared_memory_is_in_the_folder_that_goes_with_the_test(accelerator):
    job = accelerator.start(lambda: new_communicator(size=2), 1)
    leaks.until(lambda: list(accelerator.emulator_folder.glob("communicator-*")), "the file")
    job[0].signal(signal.SIGKILL)
    assert job.wait() == [-signal.SIGKILL]


# Controls


def test_the_counts_follow_what_is_alive(accelerator):
    def counts():
        return controls.contexts(), controls.events(), controls.communicators(), controls.aborts()

    def program():
        assert not controls.is_initialised()
        before = counts()
        torch.cuda.set_device(2)
        event = torch.cuda.Event()
        event.record()
        handle = new_communicator()
        during = counts()
        del event
        library().ncclCommAbort(handle)
        return before, during, counts()

    assert accelerator.run(program, 1) == [(([], 0, 0, 0), ([2], 1, 1, 0), ([2], 0, 0, 1))]


def test_poison_is_sticky(accelerator):
    def program():
        value = torch.ones(1, device="cuda")
        controls.poison()
        for call in (value.item, value.neg, torch.cuda.synchronize):
            with pytest.raises(RuntimeError, match="device-side assert"):
                call()

    accelerator.run(program, 1)


def test_the_faults_hold_until_they_are_lifted(accelerator):
    def program():
        controls.make_connecting_hang()
        connecting = started(new_communicator)
        assert not ends(connecting, 0.2)
        controls.make_connecting_hang(False)
        assert ends(connecting)

        controls.make_aborts_hang()
        aborting = started(library().ncclCommAbort, new_communicator())
        assert not ends(aborting, 0.2)
        controls.make_aborts_hang(False)
        assert ends(aborting)

        controls.make_aborts_wait_for_each_other(2)
        aborting = started(library().ncclCommAbort, new_communicator())
        assert not ends(aborting, 0.2)
        assert library().ncclCommAbort(new_communicator()) == 0
        assert ends(aborting)

        handle = new_communicator()
        controls.make_abort_fail()
        assert library().ncclCommAbort(handle) != 0
        assert library().ncclCommAbort(handle) == 0

    accelerator.run(program, 1)


def test_a_sync_can_hold_the_gil(accelerator):
    def program():
        ticks = []
        is_over = threading.Event()

        def tick():
            while not is_over.wait(0.01):
                ticks.append(time.monotonic())

        thread = started(tick)
        before = time.monotonic()
        compute(1)
        controls.synchronize_holding_the_gil()
        assert time.monotonic() >= before + 1
        is_over.set()
        assert ends(thread)
        return [each for each in ticks if before + 0.5 < each < before + 1]

    assert accelerator.run(program, 1) == [[]]


# Commands

SCRIPT = """
import os, torch, torch.distributed as dist
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
value = torch.ones(1, device="cuda")
dist.all_reduce(value)
print(f"{value.item()} on {value.device}")
dist.destroy_process_group()
"""


def test_torchrun_runs_on_the_emulator(accelerator):
    (accelerator.jobs.folder / "script.py").write_text(SCRIPT)
    output = accelerator.jobs.output_of(torchrun(2, "script.py"), spares=2)
    assert "2.0 on cuda:0" in output
    assert "2.0 on cuda:1" in output


@pytest.fixture
def temporary():
    """A folder whose path, unlike a test's own, is short enough for a communicator's id."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


def start_command(accelerator, temporary, program, **variables):
    return accelerator.jobs.command(
        [sys.executable, "-m", "tests.emulator", sys.executable, "-c", program],
        cold=True,
        cwd=ROOT,
        TMPDIR=temporary,
        LD_PRELOAD="",
        LD_LIBRARY_PATH="",
        **variables,
    )


@pytest.mark.parametrize(
    ("statement", "code"),
    [
        ("assert cuda.cudaSetDevice(3) == 0 and cuda.cudaSetDevice(4) != 0", 0),
        ("raise SystemExit(7)", 7),
        ("cuda.cudaProfilerStart()", 1),
    ],
)
def test_the_command_exits_as_its_child_does_or_with_1(accelerator, temporary, statement, code):
    program = f"import ctypes; cuda = ctypes.CDLL(None); {statement}"
    command = start_command(accelerator, temporary, program)
    assert command.wait() == code, command.output
    assert not list(temporary.iterdir())


RANK_BY_HAND = """
import ctypes, os, time
nccl = ctypes.CDLL(None)
class Id(ctypes.Structure):
    _fields_ = [("text", ctypes.c_char * 128)]
made = Id(os.environ["ID"].encode())
rank = 1 if made.text else 0
if rank == 0:
    nccl.ncclGetUniqueId(ctypes.byref(made))
    print(made.text.decode(), flush=True)
nccl.cudaSetDevice(rank)
assert nccl.ncclCommInitRank(ctypes.byref(ctypes.c_void_p()), 2, made, rank) == 0
"""


def test_ranks_of_separate_commands_meet(accelerator, temporary):
    first = start_command(accelerator, temporary, RANK_BY_HAND, ID="")
    first.await_text("communicator-")
    second = start_command(accelerator, temporary, RANK_BY_HAND, ID=first.output)
    assert (first.wait(), second.wait()) == (0, 0)


def test_a_killed_command_leaves_no_file(accelerator, temporary):
    command = start_command(accelerator, temporary, RANK_BY_HAND, ID="")
    leaks.until(lambda: list(temporary.glob("*/communicator-*")), "the file")
    os.killpg(command.pid, signal.SIGKILL)
    assert command.wait() == -signal.SIGKILL
    leaks.until(lambda: not list(temporary.iterdir()), "the folder to go")


# Values


def test_every_collective_gives_what_arithmetic_gives(accelerator):
    def program():
        rank = int(os.environ["RANK"])
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64):
            # The larger size fills a ring several times.
            for length in (3, 300_000):
                check_collectives(rank, dtype, length)
        dist.destroy_process_group()

    accelerator.run(program, 3, tidy=False)


def check_collectives(rank, dtype, length):
    inputs = torch.randint(1, 6, (3, length), generator=torch.Generator().manual_seed(0)).to(dtype)
    shares = inputs.view(3, 3, -1)

    def own():
        return inputs[rank].cuda()

    def require(found, expected):
        torch.testing.assert_close(found.cpu(), expected.to(dtype))

    reductions = {"SUM": inputs.sum(0), "PRODUCT": inputs.prod(0)}
    reductions |= {"MAX": inputs.amax(0), "MIN": inputs.amin(0)}
    if dtype.is_floating_point:
        reductions["AVG"] = inputs.mean(0)
    for name, expected in reductions.items():
        value = own()
        dist.all_reduce(value, getattr(dist.ReduceOp, name))
        require(value, expected)
    if dtype == torch.float32:
        value = own()
        dist.all_reduce(value, dist._make_nccl_premul_sum(0.5))
        require(value, inputs.sum(0) / 2)

    value = own()
    dist.broadcast(value, 2)
    require(value, inputs[2])

    value = own()
    dist.reduce(value, 1)
    require(value, inputs.sum(0) if rank == 1 else inputs[rank])

    gathered = [torch.empty_like(value) for _ in range(3)]
    dist.all_gather(gathered, own())
    require(torch.stack(gathered), inputs)

    gathered = [torch.empty_like(value) for _ in range(3)]
    dist.gather(own(), gathered if rank == 0 else None, 0)
    if rank == 0:
        require(torch.stack(gathered), inputs)

    share = value.new_empty(length // 3)
    dist.reduce_scatter(share, list(own().chunk(3)))
    require(share, shares.sum(0)[rank])

    dist.all_to_all_single(value, own())
    require(value, shares[:, rank].flatten())


def test_ops_give_the_cpus_values_also_behind_a_busy_stream(accelerator):
    def gradients(device, is_busy):
        torch.manual_seed(0)
        layers = [torch.nn.Embedding(9, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 9)]
        model = torch.nn.Sequential(*layers).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        tokens = torch.randint(9, (16,)).to(device)
        if is_busy:
            compute(2)
        for _ in range(2):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(tokens), tokens).backward()
            optimizer.step()
        if is_busy:
            assert not torch.cuda.current_stream().query(), "the host did not run ahead"
        return [each.grad.cpu() for each in model.parameters()]

    def program():
        for is_busy in (False, True):
            torch.testing.assert_close(gradients("cuda", is_busy), gradients("cpu", False))

    accelerator.run(program, 1, tidy=False)


def test_random_ops_use_the_cuda_generator(accelerator):
    def draw():
        dropped = torch.nn.functional.dropout(torch.ones(64, device="cuda"))
        return dropped.tolist(), torch.randn(4, device="cuda").tolist()

    def program():
        on_cpu = torch.get_rng_state()
        on_gpu = torch.cuda.get_rng_state()
        first = draw()
        second = draw()
        torch.cuda.set_rng_state(on_gpu)
        assert draw() == first
        assert first[0] != second[0] and first[1] != second[1]
        assert torch.equal(torch.get_rng_state(), on_cpu)

    accelerator.run(program, 1)
