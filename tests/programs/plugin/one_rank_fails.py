import sys

import pytest
import torch.distributed as dist

from tests.programs.plugin.notes import note


@pytest.fixture(scope="module", autouse=True)
def module():
    yield
    note("down")


def test_fails(pglife_stage):
    print("hello from", pglife_stage.rank)
    sys.poison = True
    if pglife_stage.rank == 0:
        pytest.skip("outranked")
    assert [pglife_stage.rank] == [0]


def test_clean(pglife_stage):
    assert not hasattr(sys, "poison")


@pytest.mark.xfail(raises=KeyError, strict=True)
def test_expected(pglife_stage):
    if pglife_stage.rank:
        raise KeyError
    dist.barrier()
