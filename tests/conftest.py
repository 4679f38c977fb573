import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import leaks
from tests.support.jobs import Jobs, Zygote

pytest_plugins = ["pytester", "tests.support.accelerator_fixtures", "tests.support.costs"]
collect_ignore = ["slow"]  # unless it is named, as scripts/test-slow does

os.environ["RES_OPTIONS"] = "attempts:0"  # torch looks no names up

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share processes which are slow to start go to the same xdist worker."""
    for item in items:
        if item.path.name == "test_waits.py":  # they are many, and mostly wait
            item.add_marker(pytest.mark.xdist_group("waits"))
        elif item.get_closest_marker("pglife"):
            item.add_marker(pytest.mark.xdist_group("pool"))
        elif item.path.name == "test_libraries.py":
            item.add_marker(pytest.mark.xdist_group("libraries"))


@pytest.fixture(scope="session")
def zygote():
    zygote = Zygote()
    yield zygote
    zygote.close()


@pytest.fixture
def jobs(zygote, tmp_path):
    with Jobs(zygote, tmp_path) as jobs:
        yield jobs


@pytest.fixture(autouse=True)
def no_leaks(request):
    """In a pooled rank the world's own sockets and threads come and go, and are not the test's."""
    before = leaks.census()
    yield
    if "pglife_stage" in request.fixturenames:
        leaks.require_none(before, ("processes", "variables"))
        started = leaks.census()["threads"] - before["threads"]
        assert all(each.name in ("pglife-reaper", "pglife-abort") for each in started), started
    else:
        leaks.require_none(before)
