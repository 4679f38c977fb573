import os

import pytest
import torch.distributed as dist

from tests.programs.plugin.notes import note


def test_launched(pglife_stage, tmp_path):
    note(f"{os.environ['TORCHELASTIC_RUN_ID']} {tmp_path}")


def test_fails(pglife_stage):
    assert pglife_stage.rank == 0
    dist.barrier()


@pytest.mark.pglife(world_size=[1, 2, 3])
def test_sizes(pglife_stage):
    note(f"size {dist.get_world_size()}")
