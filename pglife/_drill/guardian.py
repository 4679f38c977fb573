"""A process that cleans up after a drill which is itself killed, as by a CI job's time limit.

The drill's command has a session of its own, so a SIGKILL for the drill's process group misses it.
"""

import contextlib
import os
import shutil
import signal
from collections.abc import Iterator
from pathlib import Path

from pglife._spawn import strays


@contextlib.contextmanager
def guarding(job: str, scratch: Path) -> Iterator[None]:
    """If this process dies within the block, end the job's processes and delete the folder."""
    reading, writing = os.pipe()
    pid = os.fork()
    if not pid:
        try:
            os.setsid()
            os.close(writing)
            os.read(reading, 1)  # This returns once the drill's end of the pipe has closed.
            strays.end(job, {})
            shutil.rmtree(scratch, ignore_errors=True)
        finally:
            os._exit(0)
    os.close(reading)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.close(writing)
