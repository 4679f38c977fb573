"""``tmp_path`` in a distributed test."""

from pathlib import Path

import pytest

from pglife._pytest import marker


class SharedTmpPath:
    """Registered in ranks only, before collection."""

    @pytest.fixture(name="tmp_path")
    def _tmp_path(self, request: pytest.FixtureRequest, tmp_path: Path) -> Path:
        """In a distributed test, one folder for all ranks."""
        runner = request.config.pluginmanager.get_plugin(marker.RUNNER)
        shared = runner and marker.is_distributed(request.node)
        return runner.shared_folder(request.node) if runner and shared else tmp_path
