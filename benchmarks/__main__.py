"""``python benchmarks`` runs them all, and ``python benchmarks/cost.py`` one."""

import subprocess
import sys
from pathlib import Path

for name in ("cost", "diagnosing", "faults", "protecting", "resuming", "scale", "testing"):
    subprocess.run(
        [sys.executable, Path(__file__).with_name(f"{name}.py"), *sys.argv[1:]], check=True
    )
