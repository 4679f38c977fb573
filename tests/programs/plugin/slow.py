import os
import time

from tests.programs.plugin.notes import note


def test_slow(pglife_stage):
    note(os.getpid())
    time.sleep(100)
