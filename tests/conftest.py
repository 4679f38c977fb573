import contextlib
import functools
import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from pglife._pytest import marker
from tests.emulator import controls
from tests.support import leaks, sharing, timings
from tests.support.accelerators import real_gpus
from tests.support.jobs import NO_GPUS, Jobs
from tests.support.pools import WarmChildren

pytest_plugins = ["pytester", "tests.support.accelerator_fixtures", "tests.support.costs"]
collect_ignore = ["slow"]  # unless it is named, as scripts/test-slow does

LIBRARIES = (
    *("torchmetrics", "accelerate", "transformers.trainer", "lightning"),
    *("transformers.models.gpt2.modeling_gpt2", "tests.support.trainers"),
    *("sklearn.datasets", "sklearn.ensemble", "sklearn.model_selection"),
)

os.environ["RES_OPTIONS"] = "attempts:0"  # torch looks no names up

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.pluginmanager.register(sharing)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("extended"):
            item.add_marker(pytest.mark.timeout(700))
    # A worker starts a pool for each size that it meets, so each rare size goes to one worker.
    for item in filter(marker.is_distributed, items):
        size = marker.given(item).get("world_size", 2)
        if size != 3:  # Most pooled tests have three ranks, so every worker runs some of those.
            item.add_marker(pytest.mark.xdist_group(f"pool-of-{size}"))


def pytest_collection_finish(session):
    from pglife._pytest import pool  # which must come after tests.support.pools

    gc.freeze()  # so that no later collection walks through torch's modules
    pooled = filter(marker.is_distributed, session.items)
    if not (any(map(may_use_gpus, pooled)) and (real_gpus() or controls.is_loaded())):
        pool.Children = functools.partial(WarmChildren, shared_zygote, NO_GPUS)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Start only the zygote that the test needs, and before the check for leaks counts."""
    if "jobs" in getattr(item, "fixturenames", ()):
        item.fixturenames = [zygote_name(item), *item.fixturenames]


def zygote_name(item):
    return "library_zygote" if item.get_closest_marker("libraries") else "zygote"


def pytest_report_header():
    return f"torch {torch.__version__}"


def may_use_gpus(item):
    return bool(item.get_closest_marker("gpu") or os.environ.get("PGLIFE_BACKEND"))


def pytest_unconfigure():
    if shared_zygote.cache_info().currsize:
        shared_zygote().close()


@functools.cache
def shared_zygote():
    """The pools need it too, and they are started outside any fixture."""
    return sharing.zygote()


@pytest.fixture(scope="session")
def zygote():
    return shared_zygote()


@pytest.fixture(scope="session")
def library_zygote():
    zygote = sharing.zygote(*LIBRARIES)
    yield zygote
    zygote.close()


@pytest.fixture
def jobs(request, tmp_path):
    with Jobs(request.getfixturevalue(zygote_name(request.node)), tmp_path) as jobs:
        jobs.obey_markers_of(request.node)
        if not may_use_gpus(request.node):
            jobs.variables.update(NO_GPUS)
        yield jobs


@pytest.fixture(autouse=True)
def hidden_gpus(request):
    """On a host with a GPU, the processes that a test starts would otherwise choose NCCL."""
    with pytest.MonkeyPatch.context() as patch:
        if not may_use_gpus(request.node):
            for name, value in NO_GPUS.items():
                patch.setenv(name, value)
        yield


@pytest.fixture(autouse=True)
def quick_timings(request):
    timings.assign(timings.PATIENT)
    is_multiproc = "multiproc" in request.node.nodeid.split("/")
    is_quick = is_multiproc and not request.node.get_closest_marker("real_timings")
    with timings.quickened() if is_quick else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def no_leaks(request, hidden_gpus):
    """In a pooled rank the world's own sockets and threads come and go, and are not the test's."""
    before = leaks.census()
    yield
    if "pglife_stage" in request.fixturenames:
        leaks.require_none(before, ("processes", "variables"))
        started = leaks.census()["threads"] - before["threads"]
        lasting = "pglife-reaper", "pglife-abort", "pglife-warm-up"
        lasting += "pglife-trap", "pglife-warning", "pglife-advice"  # These are the world's.
        assert all(each.name in lasting for each in started), started
    else:
        leaks.require_none(before)
