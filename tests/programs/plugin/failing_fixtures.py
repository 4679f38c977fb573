import pytest
import torch.distributed as dist


@pytest.fixture(scope="module")
def bad_setup():
    assert dist.get_rank() == 0, "in setup"


@pytest.fixture(scope="class")
def bad_teardown():
    yield
    assert dist.get_rank() == 0, "in teardown"


class TestClass:
    def test_teardown(self, pglife_stage, bad_teardown): ...


def test_setup(pglife_stage, bad_setup):
    dist.barrier()
