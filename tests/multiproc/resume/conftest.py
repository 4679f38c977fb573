import pytest

from tests.support.oracle import Oracle


@pytest.fixture
def oracle(jobs):
    return Oracle(jobs)
