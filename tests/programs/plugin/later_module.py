import os

from tests.programs.plugin.notes import note


def test_later(pglife_stage):
    note("next module")
    note(f"pid {os.getpid()}")
