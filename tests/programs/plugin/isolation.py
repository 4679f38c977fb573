import os
import time

import pytest

from tests.programs.plugin.notes import note

pytestmark = pytest.mark.pglife(world_size=1)


def test_first():
    note(os.getpid())


@pytest.mark.pglife(isolate=True)
def test_isolated():
    note(os.getpid())


def test_third():
    note(os.getpid())


@pytest.mark.timeout(1, func_only=True)
def test_timeout():
    time.sleep(100)
