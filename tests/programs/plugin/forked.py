import atexit
import os
import random
import tempfile
import threading
from pathlib import Path

import pytest

COLLECTOR, FOLDER, SEEN = os.getpid(), tempfile.TemporaryDirectory(), []
random.seed(0)
HELD = {
    "nothing": lambda: None,
    "a thread": lambda: threading.Thread(target=threading.Event().wait, daemon=True).start(),
    "a file": lambda: open("holds"),  # noqa: SIM115
}[Path("holds").read_text()]()


@pytest.mark.parametrize("end", ["raises", "dies", "passes"])
def test_it_starts_as_it_was_collected(pglife_stage, tmp_path, end):
    assert (SEEN, os.listdir(tmp_path), os.listdir(FOLDER.name)) == ([], [], [])
    pglife_stage.barrier()
    SEEN.append((tmp_path / "file").touch())
    if pglife_stage.rank == 0:
        SEEN.append(notes := open("notes", "a"))  # noqa: SIM115
        print(COLLECTOR, os.getpid(), random.random(), file=notes, flush=end == "dies")
        atexit.register(Path(f"exit after it {end}").touch)
        assert end != "raises"
        if end == "dies":
            os._exit(3)


def test_a_pass_keeps_its_ranks(pglife_stage):
    assert SEEN
