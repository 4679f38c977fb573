"""``python benchmarks`` runs them all, and ``python benchmarks/cost.py`` one."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

NAMES = (
    "testing",
    "cost",
    "diagnosing",
    "faults",
    "protecting",
    "resuming",
    "teams",
    "scale",
    "peer",
)


def run(name: str) -> None:
    script = Path(__file__).with_name(f"{name}.py")
    subprocess.run([sys.executable, script, *sys.argv[1:]], check=True)


if "--quick" in sys.argv:  # whose figures mean nothing, so they may share the cores
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, NAMES))
else:
    for each in NAMES:
        run(each)
