"""Inside the test's cluster: submits job.sh, and interrupts it in each way that SLURM has."""

import subprocess
from pathlib import Path

from tests.support.leaks import until


def ask(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=60).stdout


def output():
    return "".join(each.read_text() for each in Path().glob("slurm-*.out"))


def await_state(state):
    until(lambda: f"JobState={state} " in ask("scontrol", "show", "job", job), output, 120)


job = ask("sbatch", "--parsable", "job.sh").strip()
until(lambda: output().count("teacher step 5.") == 2, output, 120)
ask("scancel", "--signal=USR1", job)
await_state("PENDING")  # the script has asked for that
ask("scontrol", "update", f"JobId={job}", "StartTime=now")
await_state("COMPLETED")
print(output())
