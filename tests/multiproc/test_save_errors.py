"""A save that fails on one rank ends on all. torch 2.11 hung there with Python 3.13.16."""

from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint import CheckpointException, async_save
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import pglife
from pglife._torch import names
from pglife._torch.checkpoints import save_errors

WAYS = [
    AsyncCheckpointerType.THREAD,
    pytest.param(AsyncCheckpointerType.PROCESS, marks=pytest.mark.extended),  # It imports torch.
]


@pytest.mark.parametrize("way", WAYS, ids=lambda way: way.value)
def test_every_rank_learns_why_a_save_has_failed(jobs, way):
    (jobs.folder / "file").touch()

    def program():
        with pglife.stage("train") as stage:
            folder = Path("file/a" if stage.rank == 1 else "a")
            future = async_save(
                {"w": torch.ones(2)}, checkpoint_id=folder, async_checkpointer_type=way
            )
            error = future.exception(timeout=80)
        return type(error), str(error)

    for kind, text in jobs.run(program, tidy=False, GLOO_SOCKET_IFNAME="lo"):
        assert kind is CheckpointException
        assert "NotADirectoryError" in text


def test_torch_has_the_names_that_are_wrapped():
    serve = f"{save_errors.HELPER}.{save_errors.SERVE}"
    assert names.missing([save_errors.SUMMARISE, serve]) == []
