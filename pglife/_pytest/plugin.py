"""The hooks and the fixture that pytest loads in every project that has pglife.

The rest of the plugin is loaded only when a test needs it.
"""

import os
from typing import TYPE_CHECKING

import pytest

from pglife._errors import UsageError
from pglife._pytest import marker
from pglife._pytest.tmp_paths import SharedTmpPath
from pglife._rendezvous import pals
from pglife._rendezvous.locating import place
from pglife._rendezvous.placement import Ancestry

if TYPE_CHECKING:
    from pglife._api.handle import Stage


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "how long a pglife test may take, such as 90 or 5m (default: 60)"
    parser.addini(marker.DEADLINE_OPTION, text, default="60")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "pglife(world_size=2, backend='gloo', timeout=None, deadline=60, isolate=False): "
        "run the test on every rank, in a stage of its own",
    )
    if _is_launched():
        config.pluginmanager.register(SharedTmpPath())


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Run a test once for each size, if its marker lists several."""
    if sizes := marker.listed_sizes(metafunc.definition):
        if marker.FIXTURE not in metafunc.fixturenames:
            metafunc.fixturenames.append(marker.FIXTURE)
        ids = [f"world_size={size}" for size in sizes]
        metafunc.parametrize(marker.FIXTURE, sizes, indirect=True, ids=ids)


def pytest_collection_finish(session: pytest.Session) -> None:
    """Register a runner if any test is distributed. A pooled rank has one already."""
    plugins = session.config.pluginmanager
    if plugins.has_plugin(marker.RUNNER) or not any(map(marker.is_distributed, session.items)):
        return
    if _is_launched():
        from pglife._pytest.launched import LaunchedRunner

        plugins.register(LaunchedRunner(session.config), marker.RUNNER)
    else:
        from pglife._pytest.remote import RemoteRunner

        plugins.register(RemoteRunner(session), marker.RUNNER)


def _is_launched() -> bool:
    """Return whether pytest itself is one of several ranks, as under ``torchrun -m pytest``."""
    try:
        process = Ancestry(hydra_proxy=os.getppid(), pals_application=pals.read(os.environ))
        placement = place(os.environ, process)
    except UsageError:
        return False
    # Variables that were left in a shell must not make pytest wait for ranks that never come.
    return placement.size > 1 and placement.source != "env://" and not placement.warning


@pytest.fixture
def pglife_stage(request: pytest.FixtureRequest) -> "Stage":
    """The test's own ``pglife.Stage``. A test that uses it runs on every rank."""
    runner = request.config.pluginmanager.get_plugin(marker.RUNNER)
    if runner is None or not marker.is_distributed(request.node):
        pytest.fail(
            "pglife: pglife_stage was requested after the test had started in one process. Name "
            "it as an argument, or add @pytest.mark.pglife.",
            pytrace=False,
        )
    stage: Stage = runner.enter(request.node)
    return stage
