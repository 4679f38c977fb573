"""A pooled rank: a pytest session of its own, which runs the tests that it is sent."""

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
    from pglife._pytest.staging import Staging

# A real-time signal, which no test is likely to use, asks for the stacks.
STACK_SIGNAL = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2
GRACE = 10.0

# What the pytest process alone does: choosing tests, starting workers, writing reports, debugging.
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
    placement, channel = join_parent()
    order, _ = channel.receive()
    _take_turns()
    sys.path[:] = order["path"]
    with (
        open(Path(order["folder"], f"stacks{placement.rank}"), "a") as stacks,
        contextlib.ExitStack() as ending,
    ):
        ending.enter_context(_covered(order["coverage"]))
        faulthandler.register(STACK_SIGNAL, stacks)
        from pglife._pytest.staging import Staging  # after join_parent, as it imports torch

        plugins = [Rank(placement, channel, order, Staging(), ending), SharedTmpPath()]
        code = pytest.main(order["arguments"], plugins)
    forks.flush_files()
    gc.freeze()  # or the interpreter's last collection takes half a second
    sys.exit(code)


def _take_turns() -> None:
    """Have no thread preempt the one that woke it. Where cores are few, that stalls gloo."""
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@contextlib.contextmanager
def _covered(settings: dict[str, Any] | None) -> Iterator[None]:
    """Write a data file beside the pytest process's, which combines them."""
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


class Rank:
    def __init__(
        self,
        placement: Placement,
        channel: Channel,
        order: Message,
        staging: "Staging",
        ending: contextlib.ExitStack,
    ) -> None:
        self._ending, self._held = ending, forks.holdings()
        self._placement, self._channel, self._order = placement, channel, order
        self._staging, staging.folder = staging, Path(order["folder"])
        self._items: dict[str, pytest.Item] = {}
        self._problems: list[str] = []
        self._running: pytest.Item | None = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        vars(config.option).update(_OVERRIDES)
        config.option.basetemp = str(self._staging.folder / f"rank{self._placement.rank}")
        config.args = self._order["files"]
        config.option.pyargs = False
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None, None, None]:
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
        from pglife._options.options import WorldOptions
        from pglife._pytest.staging import world_is_whole
        from pglife._world.opening import Assignment
        from pglife._world.process import process

        self._channel.send({"event": "collected", "can fork": forks.holdings() <= self._held})
        process.assigned = Assignment(self._become_a_rank(), WorldOptions(grace=GRACE))
        process.open(WorldOptions(backend="gloo"), implicit=False)
        self._channel.send({"event": "ready"})
        while (order := self._channel.receive()[0])["do"] != "stop":
            is_test = order["do"] == "run"
            problem = self._run(order["test"]) if is_test else _release(session, order)
            sys.stdout.flush()
            said = {"problem": problem, "whole": world_is_whole(), "slow": SLOW in sys.modules}
            self._channel.send({"event": "done", **said})
        with contextlib.suppress(PglifeError):
            process.close(None)
        if not order["last"]:  # what the session has set up must stay, for the next fork
            self._ending.close()
            forks.leave()
        return True

    def _become_a_rank(self) -> Placement:
        import torch

        self._channel, order = forks.serve(self._channel)
        if order["do"] != "fork":
            return self._placement
        self._staging.folder = Path(order["folder"])
        # After a fork torch replaces its pool at first use, which autograd's threads race to do.
        torch.set_num_threads(torch.get_num_threads())
        return attrs.evolve(self._placement, job=order["job"])

    def _run(self, address: str) -> str:
        if (item := self._items.get(address)) is None:
            return "\n".join(self._problems) or (
                "it did not collect this test. Its name or parameters differ from one process to "
                "the next: give them in a fixed order, with fixed ids."
            )
        self._running = item
        # With the parent for the next item, only the test's own fixtures are torn down.
        item.ihook.pytest_runtest_protocol(item=item, nextitem=item.parent)
        self._running = None
        return ""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        from pglife._pytest.staging import is_victim

        report = yield
        vars(report)["victim"] = bool(call.excinfo and is_victim(call.excinfo.value))
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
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


def _release(session: pytest.Session, order: Message) -> str:
    """Tear down the fixtures of all but the outermost ``depth`` nodes."""
    state = session._setupstate
    kept: Any = [None, *state.stack][: order["depth"] + 1][-1]
    try:
        state.teardown_exact(kept)
    except KeyboardInterrupt:
        raise
    except BaseException:
        return traceback.format_exc()
    return ""
