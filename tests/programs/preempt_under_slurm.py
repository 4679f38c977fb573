"""Inside the test's cluster: submits job.sh, signals it, and waits for its second run to end."""

import subprocess
import time
from pathlib import Path

from tests.support.leaks import until


def ask(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=60).stdout


def output():
    return "".join(each.read_text() for each in Path().glob("slurm-*.out"))


def state():
    time.sleep(0.3)  # to ask without a pause would keep the controller busy
    return ask("scontrol", "show", "job", job)


job = ask("sbatch", "--parsable", "job.sh").strip()
until(lambda: output().count("teacher step 5.") == 2, output, 120)
ask("scancel", "--signal=USR1", job)
until(lambda: "JobState=COMPLETED" in state(), lambda: state() + output(), 150)
assert "Restarts=1" in state()
print(output())
