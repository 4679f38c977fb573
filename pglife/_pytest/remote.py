"""The runner in the pytest process, which sends each distributed test to a pool of ranks.

It replaces the test's setup and call with waits for the ranks, and reports them as one test.
"""

import builtins
import contextlib
import math
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence

import pytest

from pglife._pytest import marker, results
from pglife._pytest.pool import BrokenPool, Pool
from pglife._pytest.rank import GRACE

_MOST_POOLS = 4
_TEARING_DOWN = 60.0  # seconds for the fixtures of a class, module or session to tear down


class _TestRun:
    """One test while it runs on a pool."""

    def __init__(self, item: pytest.Function, chosen: marker.MarkerOptions, pool: Pool) -> None:
        self.item = item
        self.options = chosen
        self.pool = pool
        self.began = time.monotonic()
        self.broken = False  # This is true once a wait has been cut short, in mid-test.
        self._reports: list[tuple[int, pytest.TestReport]] = []
        self._patience = math.inf  # A failure on any rank sets this shorter deadline.

    def reports(self) -> results.Reports:
        """Return the reports that the ranks have sent so far."""
        for rank, message in self.pool.messages("report")[len(self._reports) :]:
            report = results.decode(self.item.config, message["report"])
            self._reports.append((rank, report))
            if report.failed:  # The others stop by themselves, unless they hang in their own code.
                waited = time.monotonic() - self.began
                self._patience = min(self._patience, math.ceil(waited + GRACE + 2))
        return self._reports

    def is_set_up(self) -> bool:
        """Return whether the wait for the test's setup is over, for better or worse."""
        return self.pool.all_sent("set up") or self.has_died_since_setup() or self.is_over()

    def has_died_since_setup(self) -> bool:
        """Return whether ranks have died, and all of them after their own setup.

        A death belongs to the dead rank's phase, however far the others have come.
        """
        set_up = {rank for rank, _ in self.pool.messages("set up")}
        done = {rank for rank, _ in self.pool.messages("done")}
        return bool(self.pool.dead) and set(self.pool.dead) <= set_up - done

    def is_over(self) -> bool:
        """Return whether every rank is done. This raises if one could not run the test."""
        done = self.pool.messages("done")
        for rank, message in done:
            if message["problem"]:
                raise BrokenPool(f"rank {rank}: {message['problem']}")
        self.reports()  # A new failure among them shortens the wait.
        return len(done) == self.pool.size

    def wait(self, done: Callable[[], bool]) -> None:
        """Wait until ``done()`` is true. A death or the deadline fails the test."""
        with self.guarded():
            self.pool.until(done, self.began, lambda: min(self.options.deadline, self._patience))

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Mark the run as broken after any exception, and turn a broken pool into a failed test.

        Whatever interrupts a wait, as pytest-timeout does, leaves the ranks in mid-test.
        """
        try:
            yield
        except BaseException as error:
            self.broken = True
            _attach_output(self.item, self.pool)
            if not isinstance(error, BrokenPool):
                raise
            texts = [
                f"[rank {rank}]\n{report.longreprtext}"
                for rank, report in self.reports()
                if report.failed and results.is_own(report)
            ]
            text = "\n\n".join([f"pglife: {error}", *texts])
            raise pytest.fail.Exception(text, pytrace=False) from None


_RUN = pytest.StashKey[_TestRun]()


class RemoteRunner:
    """The plugin that owns the pools, and runs each distributed test on one of its size."""

    def __init__(self, session: pytest.Session) -> None:
        self._config = session.config
        items = filter(marker.is_distributed, session.items)
        self._files = list(dict.fromkeys(str(item.path) for item in items))
        self._pools: list[Pool] = []  # The one that was used most recently comes last.

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if isinstance(item, pytest.Function) and marker.is_distributed(item):
            # Here the test has no fixtures and no body: they run in the ranks.
            vars(item).update(
                setup=lambda: self._set_up(item), runtest=lambda: _call(item), teardown=lambda: None
            )
        return (yield)

    def _set_up(self, item: pytest.Function) -> None:
        """Find or start a pool, send it the test, and wait until the ranks have set it up."""
        chosen = marker.options_of(item)
        pool = None if chosen.isolate else self._usable_pool(chosen.world_size)
        is_new = pool is None
        if pool is None:
            if len(self._pools) >= _MOST_POOLS:
                self._retire(self._pools[0], item)
            factory: pytest.TempPathFactory = vars(self._config)["_tmp_path_factory"]
            pool = Pool(self._config, chosen.world_size, factory.mktemp("pglife"))
        self._pools = [*(each for each in self._pools if each is not pool), pool]
        run = item.stash[_RUN] = _TestRun(item, chosen, pool)
        with run.guarded():
            if is_new:
                files = [str(item.path)] if chosen.isolate else self._files
                pool.start(files, may_fork=not chosen.isolate)
            elif not pool.is_alive():
                pool.dismiss(gently=False)
                pool.renew()
        pool.nodes = item.listchain()[:-1]
        run.began = time.monotonic()  # The pool's start does not count against the deadline.
        pool.send(do="run", test=marker.address(item))
        run.wait(run.is_set_up)
        if results.ends_in_setup(run.reports()) and not run.has_died_since_setup():
            _call(item)  # pytest will not call the test, so wait for the ranks here.

    def _usable_pool(self, size: int) -> Pool | None:
        """Return a pool of this size whose ranks are alive or can be renewed, if there is one."""
        for pool in self._pools:
            if pool.size == size and (pool.is_alive() or pool.can_renew):
                return pool
        return None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Give the report the ranks' outcome, unless this process has a failure of its own."""
        report = yield
        run = item.stash.get(_RUN, None)
        if run is None:
            return report
        if not (call.excinfo or run.broken or run.has_died_since_setup()):
            results.merge(report, results.decisive(run.reports(), call.when), run.pool.size)
        if call.when == "teardown":
            del item.stash[_RUN]
        return report

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, None, None]:
        """End ranks that the test has spoilt, and tear down fixtures that are no longer needed."""
        __tracebackhide__ = True
        problems = []
        if run := item.stash.get(_RUN, None):
            if not run.broken:  # With --setup-only, no call has waited for the ranks.
                with contextlib.suppress(pytest.fail.Exception):
                    run.wait(run.is_over)
            _pass_on_details(run)
            run.pool.preload_slow_imports()
            whole = all(message["whole"] for _, message in run.pool.messages("done"))
            if run.broken or run.options.isolate or not whole or results.spoils_pool(run.reports()):
                stays = nextitem is not None and run.pool.can_renew
                problems += self._retire(run.pool, item, gently=not run.broken, stays=stays)
        for pool in list(self._pools):
            if nextitem is None or not (pool.is_alive() or pool.can_renew):
                problems += self._retire(pool, item)
            elif pool.is_alive():
                problems += self._tear_down_fixtures(pool, item, nextitem.listchain())
        yield
        if problems:
            pytest.fail("\n".join(problems), pytrace=False)

    def _tear_down_fixtures(
        self, pool: Pool, item: pytest.Item, staying: Sequence[object]
    ) -> list[str]:
        """Tear down the ranks' fixtures but those of the ``staying`` nodes. Return any errors."""
        # Both lists are paths from the session inwards, so this counts the nodes that they share.
        depth = sum(held is node for held, node in zip(pool.nodes, staying, strict=False))
        if depth == len(pool.nodes):
            return []
        pool.nodes = pool.nodes[:depth]
        pool.send(do="release", depth=depth)
        try:
            pool.until_all_sent("done", _TEARING_DOWN)
        except BaseException as error:
            self._retire(pool, item, gently=False)
            if isinstance(error, BrokenPool):
                return [f"pglife: while fixtures were torn down, {error}"]
            raise
        _attach_output(item, pool)
        done = pool.messages("done")
        return [
            f"[rank {rank}] {message['problem']}" for rank, message in done if message["problem"]
        ]

    def _retire(
        self, pool: Pool, item: pytest.Item, *, gently: bool = True, stays: bool = False
    ) -> list[str]:
        """End a pool, and return any errors from the teardown of its fixtures.

        With ``stays``, only its ranks end, and the next test forks new ones.
        """
        gently = gently and pool.is_alive()
        problems = self._tear_down_fixtures(pool, item, []) if gently else []
        if pool in self._pools:
            _attach_output(item, pool)
            if stays:
                pool.dismiss(gently=gently)
            else:
                self._pools.remove(pool)
                pool.close(gently=gently)
        return problems

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        """Close the pools that a run has left by being cut short, before coverage is combined."""
        gently = True
        try:
            return (yield)
        except KeyboardInterrupt:
            gently = False
            raise
        finally:
            while self._pools:
                pool = self._pools.pop()
                pool.close(gently=gently and pool.is_alive())


def _call(item: pytest.Item) -> None:
    """Wait until the ranks have finished the test, and attach their output and logs to it."""
    run = item.stash[_RUN]
    run.wait(run.is_over)
    _attach_output(item, run.pool)
    for rank, report in sorted(run.reports(), key=lambda each: each[0]):
        if report.when == "teardown":  # This report holds the log of all three phases.
            item.add_report_section(f"of rank {rank}", "log", report.caplog)


def _attach_output(item: pytest.Item, pool: Pool) -> None:
    for rank, stream, text in pool.output():
        item.add_report_section(f"of rank {rank}", stream, text)


def _pass_on_details(run: _TestRun) -> None:
    """Pass rank 0's recorded properties, and each distinct warning, on to this session."""
    item = run.item
    for rank, report in run.reports():
        if rank == 0 and report.when == "teardown":
            item.user_properties.extend((name, value) for name, value in report.user_properties)
    warned = dict.fromkeys(tuple(message["warning"]) for _, message in run.pool.messages("warning"))
    for name, text, filename, line in warned:
        category = getattr(builtins, name, None) or UserWarning
        if category.__name__ != name:
            text = f"{name}: {text}"
        warning = warnings.WarningMessage(category(text), category, filename, line)
        details = {"warning_message": warning, "when": "runtest", "location": None}
        item.ihook.pytest_warning_recorded.call_historic(kwargs={**details, "nodeid": item.nodeid})
