"""One small two-rank DDP test, under pglife and under the usual ways, each in a pytest run."""

import statistics
import subprocess
import sys
import tempfile
import xml.etree.ElementTree as ET
from pathlib import Path

from measuring import heading, row, show  # isort: skip

BODY = """
import pytest, torch, torch.distributed as dist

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
        200,
        """
@pytest.mark.parametrize("number", range({count}))
def test(pglife_stage, number):
    body()
""",
    ),
    "`mp.spawn`": (
        4,
        """
@pytest.mark.parametrize("number", range({count}))
def test(tmp_path, number):
    torch.multiprocessing.spawn(with_a_group, (tmp_path / "store",), 2)
""",
    ),
    "`MultiProcessTestCase`": (
        4,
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
        200,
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


def seconds_of_each_test(count: int, source: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text(BODY + source.format(count=count))
        command = [sys.executable, "-m", "pytest", "-q", "--junitxml=junit.xml"]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
        if run.returncode or f"{count} passed" not in run.stdout:
            raise RuntimeError(run.stdout[-3000:])
        cases = ET.parse(Path(folder, "junit.xml")).iter("testcase")
        return [float(case.attrib["time"]) for case in cases]


def main() -> None:
    heading("Way", "First test", "Each later test (quartiles)", "Against pglife")
    ours = None
    for name, (count, source) in WAYS.items():
        first, *later = seconds_of_each_test(count, source)
        low, warm, high = statistics.quantiles(later, method="inclusive")
        ours = ours or warm
        row(name, show(first), f"{show(warm)} ({show(low)}-{show(high)})", f"{warm / ours:.3g}x")


if __name__ == "__main__":
    main()
