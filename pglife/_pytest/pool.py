"""In the pytest process: the ranks of one size, kept warm between tests."""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytest

from pglife._os.processes import describe_exit
from pglife._pytest import rank as rank_module
from pglife._pytest import stack_dumps
from pglife._pytest.forks import Forks
from pglife._spawn.children import Children, Message
from pglife._text import duration, name_ranks, printable
from pglife._torch.imports import SLOW

_STARTING = 300.0  # importing torch on a loaded machine, and collecting
_ENDING = 60.0  # a rank that is killed before it has ended loses its coverage
_STREAMS = ("stdout", "stderr")


class Broken(Exception):
    """A rank has died or hangs, so the pool is of no more use."""


class Pool:
    def __init__(self, config: pytest.Config, size: int, folder: Path) -> None:
        self.size, self._folder, self._config = size, folder, config
        self.inbox: list[tuple[int, Message]] = []
        self.nodes: Sequence[object] = ()  # those whose fixtures the ranks hold, outermost first
        self.has_ranks, self._has_imported = True, False
        self.dead: list[int] = []
        self._cleanup = contextlib.ExitStack()
        self._readers = []
        outputs = None
        if config.getoption("capture", "no") != "no":
            paths = [[folder / f"{name}{rank}" for name in _STREAMS] for rank in range(size)]
            keep = self._cleanup.enter_context
            outputs = [[keep(path.open("ab")) for path in pair] for pair in paths]
            self._readers = [[keep(path.open("rb")) for path in pair] for pair in paths]
        environment = {n: v for n, v in os.environ.items() if not n.startswith("COV_CORE_")}
        self._children = self._parents = Children(
            rank_module.__name__,
            size,
            environment={**environment, "PYTHONUNBUFFERED": "1"},
            outputs=outputs,
            directory=str(config.invocation_params.dir),
        )

    def start(self, files: Sequence[str], *, may_fork: bool) -> None:
        """Blocks until the ranks have collected ``files`` and met."""
        plugins = self._config.pluginmanager
        arguments = [*map(str, self._config.invocation_params.args)]
        at = arguments.index("--") if "--" in arguments else len(arguments)
        arguments[at:at] = ["--capture=no", *["--no-cov"] * plugins.has_plugin("pytest_cov")]
        order = {
            "arguments": arguments,
            "files": files,
            "path": sys.path,
            "folder": str(self._folder),
            "coverage": _coverage_settings(),
        }
        self._children.send(order)
        self.until(lambda: self.all_sent("collected"), time.monotonic(), lambda: _STARTING)
        if may_fork and all(said["can fork"] for _, said in self.messages("collected")):
            self.renew()
        else:
            self.send(do="serve")
            self.until(lambda: self.all_sent("ready"), time.monotonic(), lambda: _STARTING)

    def renew(self) -> None:
        """Fork new ranks, and wait until they have met."""
        folder = Path(tempfile.mkdtemp(prefix="ranks", dir=self._folder))
        for path in self._folder.glob("stacks*"):
            os.truncate(path, 0)
        try:
            self._children, self.inbox = Forks(self._parents, {"folder": str(folder)}), []
        except (EOFError, OSError) as error:
            raise Broken(f"a rank could not be started: {error!r}") from None
        self.has_ranks, self.dead = True, []
        self.until(lambda: self.all_sent("ready"), time.monotonic(), lambda: _STARTING)

    @property
    def can_renew(self) -> bool:
        is_forked = self._children is not self._parents
        return is_forked and all(each.poll() is None for each in self._parents.processes)

    def look_ahead(self) -> None:
        """Once a test has imported what is slow to, the parents do so for the next ranks."""
        is_due = not self._has_imported and any(said["slow"] for _, said in self.messages("done"))
        if is_due and self.can_renew:
            self._has_imported = True
            self._parents.send({"do": "import", "module": SLOW})

    def send(self, **order: object) -> None:
        self.inbox = []
        self._children.send(order)

    def messages(self, event: str) -> list[tuple[int, Message]]:
        return [(rank, message) for rank, message in self.inbox if message["event"] == event]

    def all_sent(self, event: str) -> bool:
        return len(self.messages(event)) == self.size

    def until(self, done: Callable[[], bool], began: float, limit: Callable[[], float]) -> None:
        """Fill the inbox until ``done``. Raises ``Broken`` after ``limit`` seconds or a death."""
        while not done():
            if (left := began + limit() - time.monotonic()) <= 0:
                finished = {rank for rank, _ in self.messages("done")}
                late = [rank for rank in range(self.size) if rank not in finished]
                raise Broken(
                    f"{name_ranks(late)} did not finish within {duration(limit())}. If the test is "
                    f"only slow, raise its `deadline`.\n\n{self._stacks(late)}"
                )
            # What was said before a death still counts, so that it falls in the right phase.
            if not self._hear(0 if self.dead else left) and self.dead:
                codes = {rank: self._children.processes[rank].returncode for rank in self.dead}
                raise Broken(", ".join(f"rank {r} {describe_exit(c)}" for r, c in codes.items()))

    def _hear(self, seconds: float) -> bool:
        heard = list(self._children.listen(seconds))
        self.inbox += [(rank, message) for rank, message, _ in heard if message is not None]
        self.dead += [rank for rank, message, _ in heard if message is None]
        return bool(heard)

    def is_alive(self) -> bool:
        return self.has_ranks and all(each.poll() is None for each in self._children.processes)

    def output(self) -> list[tuple[int, str, str]]:
        """What each rank has written to each stream since the last call."""
        return [
            (rank, name, printable(data.decode(errors="replace"), sys.maxsize))
            for rank, pair in enumerate(self._readers)
            for name, reader in zip(_STREAMS, pair, strict=True)
            if (data := reader.read())
        ]

    def dismiss(self, *, gently: bool, is_last: bool = False) -> None:
        """End the ranks. ``gently``: first let them leave the world, and save their coverage."""
        if not self.has_ranks:
            return
        self.has_ranks = False
        try:
            if gently:
                self.send(do="stop", last=is_last or self._children is self._parents)
        finally:
            self._children.close(_ENDING if gently else 0)

    def close(self, *, gently: bool) -> None:
        with self._cleanup:
            if self._children is not self._parents:
                self._cleanup.callback(self._parents.close)
            self.dismiss(gently=gently, is_last=True)

    def _stacks(self, ranks: list[int]) -> str:
        paths = {rank: self._folder / f"stacks{rank}" for rank in ranks}
        for rank, path in paths.items():
            if path.exists():  # else the signal would kill it
                self._children.processes[rank].send_signal(rank_module.STACK_SIGNAL)
        return stack_dumps.describe(stack_dumps.collect(paths))


def _coverage_settings() -> dict[str, Any] | None:
    """Those of this process's measurement, if it is one that combines several data files."""
    coverage = sys.modules.get("coverage")
    current = coverage and coverage.Coverage.current()
    if not current or not current.get_option("run:parallel"):
        return None
    names = ("source", "source_pkgs", "branch")
    return {
        **{name: current.get_option(f"run:{name}") for name in names},
        "data_file": os.path.abspath(current.get_option("run:data_file")),
        "config_file": current.config.config_file or False,
    }
