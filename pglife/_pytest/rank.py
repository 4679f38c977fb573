"""A rank in a pool: a pytest session of its own, which runs the tests that it is sent.

``pool.py`` starts it, and is the other end of its channel.
"""

import contextlib
import faulthandler
import gc
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import pytest

from pglife._errors import PglifeError
from pglife._pytest import forks, marker, results
from pglife._pytest.tmp_paths import SharedTmpPath
from pglife._rendezvous.placement import Placement
from pglife._spawn.children import Channel, Message, join_parent
from pglife._torch.imports import SLOW

if TYPE_CHECKING:
    from pglife._pytest.staging import StagingRunner

# A real-time signal, which no test is likely to use, asks for the stacks.
STACK_SIGNAL = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2
GRACE = 10.0  # the `grace` of the pool's world, in seconds

# These options switch off what only the pytest process should do: choosing tests, starting workers,
# writing reports and debugging.
_OVERRIDES: dict[str, object] = {
    **dict.fromkeys(("lf", "failedfirst", "newfirst", "cacheclear", "usepdb", "trace"), False),
    **dict.fromkeys(("stepwise", "stepwise_skip", "stepwise_reset", "distload"), False),
    **dict.fromkeys(("xmlpath", "report_log", "htmlpath", "pastebin", "numprocesses"), None),
    "log_file": os.devnull,
    "dist": "no",
    "tx": [],
    "maxfail": 0,
}
_UNWANTED_PLUGINS = ("lfplugin", "nfplugin", "timeout")


def main() -> None:
    """Run pytest with the arguments that the pool sends. This is the rank's entry point."""
    placement, channel = join_parent()
    order, _ = channel.receive()
    _avoid_preemption()
    sys.path[:] = order["path"]
    with (
        open(Path(order["folder"], f"stacks{placement.rank}"), "a") as stacks,
        contextlib.ExitStack() as ending,
    ):
        ending.enter_context(_covered(order["coverage"]))
        faulthandler.register(STACK_SIGNAL, stacks)
        # This imports torch, which must wait until the process is sure to die with its parent.
        from pglife._pytest.staging import StagingRunner

        plugins = [PooledRank(placement, channel, order, StagingRunner(), ending), SharedTmpPath()]
        code = pytest.main(order["arguments"], plugins)
    forks.flush_files()
    gc.freeze()  # Otherwise the interpreter's last collection takes half a second.
    sys.exit(code)


def _avoid_preemption() -> None:
    """Have no thread preempt the one that woke it, which stalls gloo where cores are few."""
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@contextlib.contextmanager
def _covered(settings: dict[str, Any] | None) -> Iterator[None]:
    """Measure coverage into a data file beside the pytest process's, which combines them."""
    if settings is None:
        yield
        return
    import coverage

    measurement = coverage.Coverage(data_suffix=True, **settings)
    measurement.set_option("run:disable_warnings", ["no-data-collected", "module-not-imported"])
    measurement.start()
    try:
        yield
    finally:
        measurement.stop()
        measurement.save()


class PooledRank:
    """The plugin that makes a pytest session follow the pool's orders, and report to the pool."""

    def __init__(
        self,
        placement: Placement,
        channel: Channel,
        order: Message,
        staging: "StagingRunner",
        ending: contextlib.ExitStack,
    ) -> None:
        self._ending = ending  # Closing this saves the coverage.
        self._resources_at_start = forks.resources()
        self._placement = placement
        self._channel = channel
        self._order = order
        self._staging = staging
        staging.folder = Path(order["folder"])
        self._items: dict[str, pytest.Item] = {}  # the collected tests, by address
        self._problems: list[str] = []  # the errors of the collection
        self._running: pytest.Item | None = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        """Collect only the pool's files, and switch off what a rank must not do."""
        vars(config.option).update(_OVERRIDES)
        config.option.basetemp = str(self._staging.folder / f"rank{self._placement.rank}")
        config.args = self._order["files"]
        config.option.pyargs = False
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None, None, None]:
        """Silence the terminal, and register the runner that puts a stage around each test."""
        plugins = session.config.pluginmanager
        for name in filter(plugins.has_plugin, _UNWANTED_PLUGINS):
            plugins.unregister(name=name)
        if plugins.has_plugin("terminalreporter"):
            null = open(os.devnull, "w")  # noqa: SIM115
            session.config.add_cleanup(null.close)
            session.config.get_terminal_writer()._file = null
        plugins.register(self._staging, marker.RUNNER)
        return (yield)

    def pytest_internalerror(self, excrepr: object) -> None:
        print(excrepr, file=sys.stderr)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items[marker.address(item)] = item

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._problems.append(str(report.longrepr))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        """Meet the other ranks, and follow the pool's orders in place of pytest's own loop."""
        from pglife._options.options import WorldOptions
        from pglife._pytest.staging import world_is_whole
        from pglife._world.opening import Assignment
        from pglife._world.process import process

        # A fork is safe only if the collection has started no thread, opened no file, and so on.
        can_fork = forks.resources() <= self._resources_at_start
        self._channel.send({"event": "collected", "can fork": can_fork})
        process.assigned = Assignment(self._become_a_rank(), WorldOptions(grace=GRACE))
        process.open(WorldOptions(backend="gloo"), implicit=False)
        self._channel.send({"event": "ready"})
        while True:
            order, _ = self._channel.receive()
            if order["do"] == "stop":
                break
            if order["do"] == "run":
                problem = self._run(order["test"])
            else:
                problem = _tear_down_fixtures(session, order["depth"])
            sys.stdout.flush()
            state = {"problem": problem, "whole": world_is_whole(), "slow": SLOW in sys.modules}
            self._channel.send({"event": "done", **state})
        with contextlib.suppress(PglifeError):
            process.close(None)
        if not order["last"]:  # What the session has set up must stay for the next fork.
            self._ending.close()
            forks.leave()
        return True

    def _become_a_rank(self) -> Placement:
        """Return the placement of the process that runs tests: this one, or each of its forks."""
        import torch

        self._channel, order = forks.serve(self._channel)
        if order["do"] != "fork":
            return self._placement
        self._staging.folder = Path(order["folder"])
        # After a fork torch replaces its pool at first use, which autograd's threads race to do.
        torch.set_num_threads(torch.get_num_threads())
        return attrs.evolve(self._placement, job=order["job"])

    def _run(self, address: str) -> str:
        """Run one test. Return why it could not be run, or an empty string."""
        item = self._items.get(address)
        if item is None:
            return "\n".join(self._problems) or (
                "it did not collect this test. Its name or parameters differ from one process to "
                "the next: give them in a fixed order, with fixed ids."
            )
        self._running = item
        # Naming its parent as the next item makes pytest tear down only the test's own fixtures.
        item.ihook.pytest_runtest_protocol(item=item, nextitem=item.parent)
        self._running = None
        return ""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Mark a report that only echoes another rank's failure."""
        from pglife._pytest.staging import is_victim

        report = yield
        vars(report)["victim"] = bool(call.excinfo and is_victim(call.excinfo.value))
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Send the pool each report that says something, and tell it when setup has passed."""
        is_subtest = type(report) is not pytest.TestReport
        if not self._running or (is_subtest and not report.failed):
            return
        if not results.is_plain_pass(report):
            config = self._running.config
            data = config.hook.pytest_report_to_serializable(config=config, report=report)
            self._channel.send({"event": "report", "report": data})
        if report.when == "setup" and report.passed:
            self._channel.send({"event": "set up"})

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            each = warning_message
            details = [each.category.__name__, str(each.message), each.filename, each.lineno]
            self._channel.send({"event": "warning", "warning": details})


def _tear_down_fixtures(session: pytest.Session, depth: int) -> str:
    """Tear down the fixtures of all but the outermost ``depth`` nodes.

    Return the traceback of any error in that, or an empty string.
    """
    state = session._setupstate
    staying = list(state.stack)[:depth]
    innermost: Any = staying[-1] if staying else None
    try:
        state.teardown_exact(innermost)
    except KeyboardInterrupt:
        raise
    except BaseException:
        return traceback.format_exc()
    return ""
