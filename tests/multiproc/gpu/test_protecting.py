"""``pglife run`` before a script that uses NCCL."""

import json
import sys
from pathlib import Path

import pytest

from tests.support.accelerators import NCCL, on
from tests.support.jobs import PROGRAMS, ROOT, Job, by_hand, free_port, script

SCRIPT = PROGRAMS / "unedited_on_gpus.py"


@on(NCCL)
@pytest.mark.extended
def test_a_healthy_script_gives_what_it_gives_in_plain_torch(accelerator):
    jobs = accelerator.jobs
    size = min(2, accelerator.devices)

    def results(name):
        paths = (jobs.folder / f"{name}{rank}.json" for rank in range(size))
        return [json.loads(path.read_text()) for path in paths]

    port = free_port()
    command = [Path(sys.executable).with_name("pglife"), "run", SCRIPT, "protected"]
    protected = Job(
        jobs.command(command, **by_hand(rank, size, port), LOCAL_RANK=rank) for rank in range(size)
    )
    assert protected.wait() == [0] * size, protected.output
    assert "pglife" not in protected.output.replace(str(ROOT), "").replace(sys.prefix, "")
    accelerator.run(script(SCRIPT, "plain"), size, tidy=False)

    for found, expected in zip(results("protected"), results("plain"), strict=True):
        assert found["is_protected"]
        assert found["losses"] == expected["losses"]
        assert found["weights"] == expected["weights"]
