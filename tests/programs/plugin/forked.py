import os
import random
import tempfile
import threading
from pathlib import Path

import pytest

COLLECTOR, FOLDER, SEEN = os.getpid(), tempfile.TemporaryDirectory(), []
random.seed(0)
if Path("a thread").read_text():
    threading.Thread(target=threading.Event().wait, daemon=True).start()


@pytest.mark.parametrize("end", ["raises", "dies", "passes"])
def test_it_starts_as_it_was_collected(pglife_stage, tmp_path, end):
    assert (SEEN, os.listdir(tmp_path), os.listdir(FOLDER.name)) == ([], [], [])
    pglife_stage.barrier()
    SEEN.append((tmp_path / "file").touch())
    if pglife_stage.rank == 0:
        with open("notes", "a") as notes:
            print(COLLECTOR, os.getpid(), random.random(), file=notes)
        assert end != "raises"
        if end == "dies":
            os._exit(3)


def test_a_pass_keeps_its_ranks(pglife_stage):
    assert SEEN
