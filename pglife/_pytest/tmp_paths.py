"""``tmp_path`` and ``tmp_path_factory`` in a distributed test."""

import collections
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from pglife._pytest import marker


class SharedTmpPath:
    """Registered in ranks only, before collection."""

    def __init__(self) -> None:
        self.runner: Any = None  # while a distributed test runs
        self.made = collections.Counter[str]()  # in that test, by name
        self.is_own = False  # pytest is making a `tmp_path` for this rank

    def pytest_addhooks(self, pluginmanager: pytest.PytestPluginManager) -> None:
        """pytest warns of a method that is a session's fixture, so that one is the module's."""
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
        """In a distributed test, one folder for all ranks."""
        runner = request.config.pluginmanager.get_plugin(marker.RUNNER)
        shared = runner and marker.is_distributed(request.node)
        return runner.shared_folder(request.node) if runner and shared else tmp_path


@pytest.fixture(name="tmp_path_factory", scope="session")
def _tmp_path_factory(
    pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory
) -> pytest.TempPathFactory:
    """In a distributed test, the same folders for all ranks."""
    plugins = pytestconfig.pluginmanager.get_plugins()
    return _Factory(next(p for p in plugins if isinstance(p, SharedTmpPath)), tmp_path_factory)


class _Factory(pytest.TempPathFactory):  # type: ignore[misc]
    def __init__(self, plugin: SharedTmpPath, own: pytest.TempPathFactory) -> None:
        vars(self).update(vars(own))
        self._plugin, self._own = plugin, own

    def getbasetemp(self) -> Path:
        if not (runner := self._plugin.runner) or self._plugin.is_own:
            return self._own.getbasetemp()
        (base := Path(runner.folder, "shared").resolve()).mkdir(mode=0o700, exist_ok=True)
        return base

    def mktemp(self, basename: str, numbered: bool = True) -> Path:
        """Counted within a test, so that one rank's extra folder does not shift later tests'."""
        plugin = self._plugin
        if not plugin.runner or plugin.is_own:
            return self._own.mktemp(basename, numbered)
        name = self._ensure_relative_to_basetemp(basename)
        plugin.made[name] += 1
        suffix = f"{plugin.runner.tests}-{plugin.made[name]}" if numbered else ""
        (path := self.getbasetemp() / f"{name}{suffix}").mkdir(mode=0o700, exist_ok=True)
        return path
