"""Saves through the default group well after its launcher has died, and then never ends."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import pglife
from tests.support import leaks

launcher = os.getppid()


def outlive_launcher():
    Path(f"pid{stage.rank}").write_text(str(os.getpid()))
    os.write(1, f"ready {stage.rank}\n".encode())
    leaks.until(lambda: os.getppid() != launcher, "its death")
    time.sleep(2)  # longer than a rank takes to notice


class Slow(dcp.FileSystemWriter):
    def write_data(self, *args):
        outlive_launcher()
        return super().write_data(*args)


signal.signal(signal.SIGUSR1, lambda *_: outlive_launcher())
is_signalled = sys.argv[1] == "signal"
with pglife.world(grace=6 if is_signalled else 3600), pglife.stage("train") as stage:
    if is_signalled:
        os.kill(os.getpid(), signal.SIGUSR1)
    state = {f"rank{stage.rank}": torch.full([2], 1.0 + stage.rank)}
    dcp.save(state, storage_writer=(dcp.FileSystemWriter if is_signalled else Slow)("a"))
    time.sleep(3600)
