"""``python benchmarks`` runs them all, and ``python benchmarks/cost.py`` one."""

import gc
import importlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

NAMES = (
    "testing",
    "cost",
    "hot_path",
    "diagnosing",
    "faults",
    "protecting",
    "resuming",
    "saving",
    "teams",
    "scale",
    "peer",
)
# How many interpreters a benchmark starts, and how many each of those starts at most.
CHILDREN = {"testing": (6, 6), "cost": (1, 4)}


def command_of(name: str) -> list[str]:
    return [sys.executable, str(Path(__file__).with_name(f"{name}.py")), *sys.argv[1:]]


def run(name: str) -> None:
    subprocess.run(command_of(name), check=True)


def run_quickly() -> None:
    """The figures mean nothing, so the benchmarks may share the cores and one import of torch."""
    gc.disable()
    importlib.import_module("measuring")
    importlib.import_module("torch.testing._internal.common_distributed")
    sys.path.append(str(Path(__file__).parents[1]))
    spares = importlib.import_module("tests.support.spares")
    gc.freeze()
    gc.enable()
    if not (command := spares.stand_by(len(NAMES))):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(run, NAMES))
        return
    for count in CHILDREN.get(Path(command[1]).stem, ()):
        if not (of_a_child := spares.stand_by(count)):
            break
        command = of_a_child
    spares.run(command)


if "--quick" in sys.argv:
    run_quickly()
else:
    for each in NAMES:
        run(each)
