"""A pool of ranks, as the pytest process sees it. ``rank.py`` is the other side.

Starting ranks takes seconds, so they stay alive between tests. The pool sends them orders, such as
"run" for a test, and each rank answers with events, the last of which is "done".
"""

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
from pglife._pytest.forks import ForkedRanks
from pglife._spawn.children import Children, Message
from pglife._text import duration, name_ranks, printable
from pglife._torch.imports import SLOW

_STARTING = 300.0  # seconds for the ranks to import torch on a loaded machine, and to collect
_ENDING = 60.0  # seconds for a rank to exit, since one that is killed loses its coverage
_STREAMS = ("stdout", "stderr")


class BrokenPool(Exception):
    """A rank has died or hangs, so the pool is of no more use."""


class Pool:
    """The ranks for the tests of one size. Their output and stack dumps go to ``folder``."""

    def __init__(self, config: pytest.Config, size: int, folder: Path) -> None:
        self.size = size
        self._folder = folder
        self._config = config
        self.inbox: list[tuple[int, Message]] = []  # what each rank has sent since the last order
        # The ranks hold the fixtures of these nodes of pytest's, the outermost first.
        self.nodes: Sequence[object] = ()
        self.has_ranks = True
        self._has_imported = False
        self.dead: list[int] = []  # the ranks that have ended
        self._cleanup = contextlib.ExitStack()
        self._readers = []
        outputs = None
        if config.getoption("capture", "no") != "no":
            paths = [[folder / f"{name}{rank}" for name in _STREAMS] for rank in range(size)]
            hold = self._cleanup.enter_context
            outputs = [[hold(path.open("ab")) for path in pair] for pair in paths]
            self._readers = [[hold(path.open("rb")) for path in pair] for pair in paths]
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("COV_CORE_")
        }
        # `_children` run the tests. They are the `_parents` themselves until those have forked.
        self._children = self._parents = Children(
            rank_module.__name__,
            size,
            environment={**environment, "PYTHONUNBUFFERED": "1"},
            outputs=outputs,
            directory=str(config.invocation_params.dir),
        )

    def start(self, files: Sequence[str], *, may_fork: bool) -> None:
        """Wait until the ranks have collected ``files`` and met.

        If ``may_fork``, and if it is safe, the first processes stay as parents, and their forks are
        the ranks.
        """
        plugins = self._config.pluginmanager
        arguments = [*map(str, self._config.invocation_params.args)]
        at = arguments.index("--") if "--" in arguments else len(arguments)
        added = ["--capture=no"]
        if plugins.has_plugin("pytest_cov"):
            added.append("--no-cov")
        arguments[at:at] = added
        order = {
            "arguments": arguments,
            "files": files,
            "path": sys.path,
            "folder": str(self._folder),
            "coverage": _coverage_settings(),
        }
        self._parents.guard()
        self._children.send(order)
        self.until_all_sent("collected", _STARTING)
        if may_fork and all(message["can fork"] for _, message in self.messages("collected")):
            self.renew()
        else:
            self.send(do="serve")
            self.until_all_sent("ready", _STARTING)

    def renew(self) -> None:
        """Fork new ranks, and wait until they have met."""
        folder = Path(tempfile.mkdtemp(prefix="ranks", dir=self._folder))
        for path in self._folder.glob("stacks*"):
            os.truncate(path, 0)
        try:
            self._children = ForkedRanks(self._parents, {"folder": str(folder)})
        except (EOFError, OSError) as error:
            raise BrokenPool(f"a rank could not be started: {error!r}") from None
        self.inbox = []
        self.has_ranks = True
        self.dead = []
        self.until_all_sent("ready", _STARTING)

    @property
    def can_renew(self) -> bool:
        """This is true if the ranks are forks, and all their parents are alive."""
        is_forked = self._children is not self._parents
        return is_forked and all(each.poll() is None for each in self._parents.processes)

    def preload_slow_imports(self) -> None:
        """Have the parents import torch's slow module for later forks, once a test needs it."""
        if self._has_imported:
            return
        if any(message["slow"] for _, message in self.messages("done")) and self.can_renew:
            self._has_imported = True
            self._parents.send({"do": "import", "module": SLOW})

    def send(self, **order: object) -> None:
        """Send every rank an order, and forget their answers to the last one."""
        self.inbox = []
        self._children.send(order)

    def messages(self, event: str) -> list[tuple[int, Message]]:
        """Return the inbox's messages for this event, each with its rank."""
        return [(rank, message) for rank, message in self.inbox if message["event"] == event]

    def all_sent(self, event: str) -> bool:
        return len(self.messages(event)) == self.size

    def until_all_sent(self, event: str, seconds: float) -> None:
        """Wait for up to ``seconds`` for every rank to send this event, as ``until`` does."""
        self.until(lambda: self.all_sent(event), time.monotonic(), lambda: seconds)

    def until(self, done: Callable[[], bool], began: float, limit: Callable[[], float]) -> None:
        """Fill the inbox until ``done()`` is true.

        This raises ``BrokenPool`` after a death, or ``limit()`` seconds after ``began``. The limit
        may change during the wait.
        """
        while not done():
            left = began + limit() - time.monotonic()
            if left <= 0:
                finished = {rank for rank, _ in self.messages("done")}
                late = [rank for rank in range(self.size) if rank not in finished]
                raise BrokenPool(
                    f"{name_ranks(late)} did not finish within {duration(limit())}. If the test is "
                    f"only slow, raise its `deadline`.\n\n{self._stacks(late)}"
                )
            # What was sent before a death is read first, to put the death in the right phase.
            has_received = self._receive(0 if self.dead else left)
            if self.dead and not has_received:
                codes = {rank: self._children.processes[rank].returncode for rank in self.dead}
                deaths = (f"rank {rank} {describe_exit(code)}" for rank, code in codes.items())
                raise BrokenPool(", ".join(deaths))

    def _receive(self, seconds: float) -> bool:
        """Note the messages and deaths that come within ``seconds``, and return whether any did."""
        heard = list(self._children.listen(seconds))
        self.inbox += [(rank, message) for rank, message, _ in heard if message is not None]
        self.dead += [rank for rank, message, _ in heard if message is None]
        return bool(heard)

    def is_alive(self) -> bool:
        return self.has_ranks and all(each.poll() is None for each in self._children.processes)

    def output(self) -> list[tuple[int, str, str]]:
        """Return the rank, stream and text of whatever has been written since the last call."""
        written = []
        for rank, pair in enumerate(self._readers):
            for name, reader in zip(_STREAMS, pair, strict=True):
                data = reader.read()
                if data:
                    text = printable(data.decode(errors="replace"), sys.maxsize)
                    written.append((rank, name, text))
        return written

    def dismiss(self, *, gently: bool, is_last: bool = False) -> None:
        """End the ranks, but not their parents.

        With ``gently``, they first leave their world and save their coverage. With ``is_last``, no
        fork will follow, so they also end their pytest sessions.
        """
        if not self.has_ranks:
            return
        self.has_ranks = False
        try:
            if gently:
                self.send(do="stop", last=is_last or self._children is self._parents)
        finally:
            self._children.close(_ENDING if gently else 0)

    def close(self, *, gently: bool) -> None:
        """End the ranks and their parents, and close the files."""
        with self._cleanup:
            if self._children is not self._parents:
                self._cleanup.callback(self._parents.close)
            self.dismiss(gently=gently, is_last=True)

    def _stacks(self, ranks: list[int]) -> str:
        """Ask these ranks for their stacks, and return them as text."""
        paths = {rank: self._folder / f"stacks{rank}" for rank in ranks}
        for rank, path in paths.items():
            if path.exists():  # Otherwise the rank has no handler yet, and would be killed.
                self._children.processes[rank].send_signal(rank_module.STACK_SIGNAL)
        return stack_dumps.describe(stack_dumps.collect(paths))


def _coverage_settings() -> dict[str, Any] | None:
    """Return this process's coverage settings, if it combines the data files of several."""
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
