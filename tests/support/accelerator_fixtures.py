"""The pytest plugin with the ``accelerator`` fixture, which chooses where a test's jobs run."""

import importlib
import os
import shutil

import pytest

from tests.emulator import build, environment
from tests.support import sharing
from tests.support.accelerators import ANY, Accelerator, real_gpus
from tests.support.jobs import Jobs

if os.environ.get("PGLIFE_BACKEND") == ANY:
    importlib.import_module("tests.model.toy")


def pytest_configure(config):
    config.addinivalue_line("markers", "emulator_only: uses the emulator even if there is a GPU")
    config.addinivalue_line("markers", "real_gpu_only: needs what the emulator cannot compute")
    config.addinivalue_line("markers", "whole_gpu: another test on the same GPU would disturb it")


def _backend_of(item):
    return item.callspec.params["backend"]


def _is_emulated(item):
    if _backend_of(item) == ANY:
        return False
    return not real_gpus() or item.get_closest_marker("emulator_only") is not None


def _zygote_name(item):
    if _backend_of(item) == ANY:
        return "toy_zygote"
    return "emulated_zygote" if _is_emulated(item) else "zygote"


def _reason_to_skip(item):
    if _backend_of(item) == ANY:
        repeats_itself = item.callspec.params.get("way") == "other"
        return "only the emulator has two ways" if repeats_itself else None
    if not _is_emulated(item):
        return None
    if item.get_closest_marker("real_gpu_only"):
        return "needs a real GPU"
    return build.obstacle() and f"needs a GPU or the emulator, but {build.obstacle()}"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Start only the zygote that the test needs, and before the check for leaks counts."""
    if "accelerator" not in getattr(item, "fixturenames", ()):
        return
    if reason := _reason_to_skip(item):
        pytest.skip(reason)
    item.fixturenames = [_zygote_name(item), *item.fixturenames]


def _require_no_complaints(accelerator):
    if complaints := accelerator.take_complaints():
        pytest.fail("\n".join(["The emulator complained:", *complaints]), pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Fail the test itself on a complaint, whatever else has happened in it."""
    try:
        return (yield)
    finally:
        if accelerator := getattr(item, "funcargs", {}).get("accelerator"):
            _require_no_complaints(accelerator)


@pytest.fixture(scope="session")
def toy_zygote():
    zygote = sharing.zygote("tests.model.toy")
    yield zygote
    zygote.close()


@pytest.fixture(scope="session")
def emulated_zygote():
    zygote = sharing.zygote("tests.emulator.preload", variables=environment.loader_variables())
    yield zygote
    zygote.close()


@pytest.fixture
def way():
    """How the emulator's guesses go. ``both_ways`` puts a parameter in this fixture's place."""
    return environment.chosen_way()


@pytest.fixture
def accelerator(request, backend, way, tmp_path):
    """Starts jobs on ``backend``, with which the test is parametrised."""
    is_emulated = _is_emulated(request.node)
    jobs = Jobs(request.getfixturevalue(_zygote_name(request.node)), tmp_path)
    jobs.obey_markers_of(request.node)
    accelerator = Accelerator(jobs, backend, way if is_emulated else None)
    accelerator.emulator_folder.mkdir()
    jobs.variables.update(environment.file_variables(accelerator.emulator_folder))
    jobs.variables["CUDA_MODULE_LOADING"] = "LAZY"  # Older releases set it, which is no leak.
    if is_emulated:
        jobs.variables.update(environment.loader_variables())
        jobs.variables.update(environment.guesses(way))
    elif accelerator.is_real:
        # NCCL's monitor, RAS, keeps its sockets for good, which would count as a leak.
        jobs.variables.update(NCCL_RAS_ENABLE=0, NCCL_SOCKET_IFNAME="lo")
    try:
        with jobs:
            yield accelerator
        _require_no_complaints(accelerator)  # A process may have outlived the test's body.
    finally:
        shutil.rmtree(accelerator.emulator_folder)
