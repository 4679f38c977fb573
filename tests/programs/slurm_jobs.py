"""Inside the test's cluster: starts each kind of job, and waits for it."""

import subprocess
import sys
from pathlib import Path

from tests.support.leaks import until

TASK = f"{sys.executable} {Path(__file__).with_name('slurm_task.py')}"


def run(command):
    done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=200)
    print(command, done.returncode, done.stdout, done.stderr, sep="\n")
    return done.stdout.strip()


run(f"srun --nodes=2 --ntasks=4 {TASK} uneven:die")
run(f"sbatch --output=alone.out --ntasks=2 --wrap '{TASK} alone'")
step = f'srun --overlap {TASK} step%d:"step?.jsonl" &'
run(f"sbatch --nodes=2 --ntasks=2 --wrap '{step % 0} {step % 1} wait'")
until(lambda: Path("step1.jsonl").exists() and Path("step0.jsonl").exists(), "the steps", 90)
run(f"sbatch --array=0-1 --nodes=2 --ntasks=2 --wrap 'srun {TASK} \"array:array?.jsonl\"'")
job = run(f"sbatch --parsable --ntasks=2 --wrap 'srun {TASK} cancelled:loop'")
until(Path("cancelled loops").exists, "the loop", 90)
run(f"scancel {job}")
until(lambda: not subprocess.check_output("sleep 0.3; squeue -h", shell=True), "the jobs", 100)
