import pytest

from tests.support.oracle import Oracle


@pytest.fixture
def oracle(jobs):
    jobs.has_teardown = False  # These tests are many, and are about what a later run finds.
    return Oracle(jobs)
