"""Records what each test costs, and sums a record up.

`pytest --costs=FILE` writes a line for each test, with its wall time and the CPU time of the
worker, its zygotes and their descendants. `python -m tests.support.costs FILE` prints the
largest sums.

A test also pays for any zygote or pool that it is the first to need. A process that outlives its
parent leaves the tree, and is not counted.
"""

import collections
import contextlib
import json
import os
import sys
import time
from pathlib import Path

import pytest

from tests.support import leaks, sharing
from tests.support.pools import IS_POOLED_RANK


def pytest_addoption(parser):
    parser.addoption("--costs", metavar="FILE", help="record each test's wall and CPU time there")


def pytest_configure(config):
    name = config.getoption("costs")
    if not name or IS_POOLED_RANK:
        return
    path = config.invocation_params.dir / name
    if not hasattr(config, "workerinput"):
        path.write_text("")
    config.pluginmanager.register(Recorder(path))


class Recorder:
    def __init__(self, path):
        self._path = path

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        began = time.monotonic()
        used = cpu_time()
        result = yield
        cost = {
            "test": item.nodeid,
            "wall": round(time.monotonic() - began, 2),
            "cpu": round(max(0, cpu_time() - used), 2),
        }
        with self._path.open("a") as file:
            file.write(json.dumps(cost) + "\n")
        return result


def cpu_time():
    return sum(map(cpu_time_of_tree, [os.getpid(), *sharing.pids]))


def cpu_time_of_tree(pid):
    """Return the seconds that a process and its descendants, living or reaped, have used."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        ticks = sum(map(int, fields[11:15]))  # utime, stime, cutime and cstime
        return ticks / os.sysconf("SC_CLK_TCK") + sum(map(cpu_time_of_tree, leaks.children(pid)))
    return 0.0


def print_sums(costs, title, name_of, most):
    groups = collections.defaultdict(list)
    for cost in costs:
        groups[name_of(cost["test"])].append(cost)
    rows = [
        (sum(each["cpu"] for each in group), sum(each["wall"] for each in group), len(group), name)
        for name, group in groups.items()
    ]
    print(f"\n{'CPU s':>8} {'wall s':>8} {'tests':>6}  {title}")
    for cpu, wall, count, name in sorted(rows, reverse=True)[:most]:
        print(f"{cpu:8.1f} {wall:8.1f} {count:6}  {name}")


if __name__ == "__main__":
    costs = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
    print_sums(costs, "function", lambda test: test.partition("[")[0], most=40)
    print_sums(costs, "file", lambda test: test.partition("::")[0], most=None)
    print_sums(costs, "", lambda test: "in all", most=None)
