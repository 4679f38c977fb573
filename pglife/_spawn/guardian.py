"""A process that ends what a local job's ranks have started, if their parent is killed.

The kernel then kills the ranks, but not their children. The parent itself kills this process at
the job's ordinary end. It is a new interpreter, since a fork would hold the parent's memory.
"""

import json
import os
import sys
import time

from pglife._os.processes import descendants, start_of
from pglife._spawn import strays
from pglife._timing import timing


def main() -> None:
    """Wait for the parent's death, and then end the job's processes."""
    job, parent, ranks = json.loads(sys.argv.pop())
    # A process with an environment of its own lacks the job's mark, and is known only by descent.
    known = {pid: start_of(pid) for pid in ranks}
    listed = time.monotonic()
    while os.getppid() == parent:
        if time.monotonic() - listed > timing.guardian_census:
            known = strays.living(known)
            roots = [pid for pid in ranks if pid in known]
            known |= {pid: start_of(pid) for root in roots for pid in descendants(root)}
            listed = time.monotonic()
        time.sleep(timing.guardian_tick)
    strays.end(job, known)
