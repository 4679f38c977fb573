"""One small two-rank DDP test, under pglife and under the usual ways, each in a pytest run."""

import collections
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import heading, row, show, sized, spread  # isort: skip

BODY = """
import pytest, torch, torch.distributed as dist
# Left to DDP, this import pins the group, whose threads can then abort the process as it exits.
import torch.distributed.nn.functional

def body():
    net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    net(torch.ones(4)).sum().backward()
    assert net.module.bias.grad.sum() == 4

def with_a_group(rank, path):
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
    body()
    dist.barrier()
    dist.destroy_process_group()
"""
TORCH = "from torch.testing._internal import common_distributed as common\n"
METHODS = "for number in range({count}): setattr(Test, f'test_{{number}}', Test.check)"

WAYS = {
    "pglife": (
        sized(300, 5),
        """
@pytest.mark.parametrize("number", range({count}))
def test(pglife_stage, number):
    body()
""",
    ),
    "`mp.spawn`": (
        3,
        """
@pytest.mark.parametrize("number", range({count}))
def test(tmp_path, number):
    torch.multiprocessing.spawn(with_a_group, (tmp_path / "store",), 2)
""",
    ),
    "`MultiProcessTestCase`": (
        3,
        TORCH
        + """
class Test(common.MultiProcessTestCase):
    world_size = 2
    def setUp(self):
        super().setUp()
        self._spawn_processes()
    def check(self):
        with_a_group(self.rank, self.file_name)
"""
        + METHODS,
    ),
    "`MultiProcContinuousTest`": (
        sized(300, 5),
        TORCH
        + """
class Test(common.MultiProcContinuousTest):
    world_size = 2
    @classmethod
    def backend_str(cls):
        return "gloo"
    def check(self):
        body()
"""
        + METHODS,
    ),
}

# What the class would cost under the scheduling policy that pglife gives its ranks.
WAYS["The same under `SCHED_BATCH`"] = (
    sized(300, 5),
    "import os; os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))\n"
    + WAYS["`MultiProcContinuousTest`"][1],
)

CLOCK = """
import os, time, pytest

@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol():
    began = time.perf_counter()
    result = yield
    if os.getppid() == {benchmark}:  # and not in a rank
        with open("seconds", "a") as file:
            print(time.perf_counter() - began, file=file)
    return result
"""


def seconds_of_each_test(count: int, source: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text(BODY + source.format(count=count))
        Path(folder, "conftest.py").write_text(CLOCK.format(benchmark=os.getpid()))
        command = [sys.executable, "-m", "pytest", "-q"]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
        if run.returncode or "skipped" in run.stdout:
            raise RuntimeError(run.stdout[-3000:])
        return [*map(float, Path(folder, "seconds").read_text().split())]


AFTER_A_FAILURE = """
@pytest.mark.parametrize("number", range({count}))
def test(pglife_stage, number):
    body()
    if number == 0:
        time.sleep(3)  # as the tests before a failure would take
    elif number % 2:
        pytest.xfail("on purpose")
"""


def after_a_failure() -> None:
    """A failed test's teardown, which ends its ranks, counts with the test after it."""
    seconds = seconds_of_each_test(sized(20, 4), f"import time{AFTER_A_FAILURE}")
    pairs = [sum(seconds[start : start + 2]) for start in range(1, len(seconds) - 1, 2)]
    times = f"{show(statistics.median(seconds[2::2]))}, and {show(statistics.median(pairs))}"
    print(f"\nThe next test after a failed one, and the two together: {times}")


def main() -> None:
    """Each turn is one pytest run of each way. The last test, which ends a pool, is left out."""
    first, later = collections.defaultdict(list), collections.defaultdict(list)
    for turn in range(sized(3, 1)):
        for name, (count, source) in [*WAYS.items()][:: 1 if turn % 2 else -1]:
            if count > 3 or turn < 2:
                seconds = seconds_of_each_test(count, source)
                first[name].append(seconds[0])
                later[name].append(statistics.median(seconds[1:-1]))
    heading("Way", "First test", "Each later test", "Against pglife (quartiles)")
    for name in WAYS:
        ratios = [theirs / ours for theirs, ours in zip(later[name], later["pglife"], strict=False)]
        times = (show(statistics.median(each[name])) for each in (first, later))
        row(name, *times, "" if name == "pglife" else spread(ratios))
    after_a_failure()


if __name__ == "__main__":
    main()
