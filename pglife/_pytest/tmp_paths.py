"""Makes ``tmp_path`` and ``tmp_path_factory`` give every rank of a test the same folders."""

import collections
import sys
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pglife._pytest import marker

if TYPE_CHECKING:
    from pglife._pytest.staging import StagingRunner


class SharedTmpPath:
    """This plugin overrides both fixtures. It is registered only in ranks, before collection."""

    def __init__(self) -> None:
        self.runner: StagingRunner | None = None  # This is set while a distributed test runs.
        self.made = collections.Counter[str]()  # the number of that test's folders, by name
        self.is_own = False  # This is true while pytest makes a `tmp_path` for this rank alone.

    def pytest_addhooks(self, pluginmanager: pytest.PytestPluginManager) -> None:
        """Register this module too, since pytest warns of a session's fixture that is a method."""
        pluginmanager.register(sys.modules[__name__])

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, object, object]:
        plugins = item.config.pluginmanager
        self.runner = plugins.get_plugin(marker.RUNNER) if marker.is_distributed(item) else None
        self.made.clear()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        self.is_own = fixturedef.argname == "tmp_path"
        try:
            return (yield)
        finally:
            self.is_own = False

    @pytest.fixture(name="tmp_path")
    def _tmp_path(self, request: pytest.FixtureRequest, tmp_path: Path) -> Path:
        """Return a temporary folder, which in a distributed test is the same on all ranks."""
        runner: StagingRunner | None = request.config.pluginmanager.get_plugin(marker.RUNNER)
        if runner and marker.is_distributed(request.node):
            return runner.shared_folder(request.node)
        return tmp_path


@pytest.fixture(name="tmp_path_factory", scope="session")
def _tmp_path_factory(
    pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory
) -> pytest.TempPathFactory:
    """Return a factory whose folders, in a distributed test, are the same on all ranks."""
    plugins = pytestconfig.pluginmanager.get_plugins()
    plugin = next(each for each in plugins if isinstance(each, SharedTmpPath))
    return _SharedFactory(plugin, tmp_path_factory)


class _SharedFactory(pytest.TempPathFactory):  # type: ignore[misc]
    """A factory of shared folders. Outside a distributed test it defers to the rank's ``own``."""

    def __init__(self, plugin: SharedTmpPath, own: pytest.TempPathFactory) -> None:
        vars(self).update(vars(own))
        self._plugin = plugin
        self._own = own

    def getbasetemp(self) -> Path:
        runner = self._plugin.runner
        if not runner or self._plugin.is_own:
            return self._own.getbasetemp()
        base = Path(runner.folder, "shared").resolve()
        base.mkdir(mode=0o700, exist_ok=True)
        return base

    def mktemp(self, basename: str, numbered: bool = True) -> Path:
        """Make a folder that has the same name on every rank.

        Folders are numbered within a test, so that one rank's extra folder does not shift those of
        later tests.
        """
        plugin = self._plugin
        if not plugin.runner or plugin.is_own:
            return self._own.mktemp(basename, numbered)
        name = self._ensure_relative_to_basetemp(basename)
        plugin.made[name] += 1
        suffix = f"{plugin.runner.tests}-{plugin.made[name]}" if numbered else ""
        path = self.getbasetemp() / f"{name}{suffix}"
        path.mkdir(mode=0o700, exist_ok=True)
        return path
