"""The runner under ``torchrun -m pytest``, where every rank runs pytest and there is no pool."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import attrs
import pytest
import torch.distributed as dist

from pglife._errors import PglifeError
from pglife._options.options import Request, WorldOptions
from pglife._pytest import marker
from pglife._pytest.staging import StagingRunner, world_is_whole
from pglife._world.process import process


class LaunchedRunner(StagingRunner):
    """This plugin runs each distributed test on the first ``world_size`` launched ranks."""

    def __init__(self, config: pytest.Config) -> None:
        super().__init__()
        self._cleanup = contextlib.ExitStack()
        self._opened = False
        config.add_cleanup(self._cleanup.close)

    def request_for(self, item: pytest.Function) -> Request:
        chosen = marker.options_of(item)
        size = self._open_world()
        if chosen.world_size > size:
            raise marker.skipped(
                f"needs {chosen.world_size} ranks, and the launcher started {size}"
            )
        ranks = tuple(range(chosen.world_size))
        return attrs.evolve(super().request_for(item), ranks=ranks, deadline=chosen.deadline)

    def begin(self, item: pytest.Function) -> None:
        super().begin(item)
        if dist.get_rank() >= marker.options_of(item).world_size:
            # A spare rank runs no fixture and no test. It waits, and shares the outcome.
            vars(item).update(setup=lambda: self.enter(item), runtest=lambda: self.leave(item))

    def _open_world(self) -> int:
        """Make sure that a sound world is open, and return its size.

        Ranks cannot be replaced here, but a broken world can.
        """
        if self._opened and not world_is_whole():
            self._close_world()
        if process.runtime is None:
            backend = None if dist.is_initialized() else "gloo"
            process.open(WorldOptions(backend=backend), implicit=True)
        if not self._opened:
            self._opened = True
            folder = [tempfile.mkdtemp(prefix="pglife-tests-") if dist.get_rank() == 0 else ""]
            self._cleanup.callback(shutil.rmtree, folder[0], ignore_errors=True)
            self._cleanup.callback(self._close_world)
            dist.broadcast_object_list(folder)
            self.folder = Path(folder[0])
        return dist.get_world_size()

    def _close_world(self) -> None:
        self._opened = False
        with contextlib.suppress(PglifeError):
            process.shut_down()
