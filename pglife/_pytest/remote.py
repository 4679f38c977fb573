"""In the pytest process: sends each distributed test to a pool, and reports it as one test."""

import builtins
import contextlib
import math
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence

import pytest

from pglife._pytest import marker, results
from pglife._pytest.pool import Broken, Pool
from pglife._pytest.rank import GRACE

_MOST_POOLS = 4
_RELEASING = 60.0  # seconds for the fixtures of a class, module or session to tear down


class _Run:
    """One test on one pool."""

    def __init__(self, item: pytest.Function, chosen: marker.Options, pool: Pool) -> None:
        self.item, self.options, self.pool = item, chosen, pool
        self.began = time.monotonic()
        self.broken = False
        self._reports: list[tuple[int, pytest.TestReport]] = []
        self._patience = math.inf

    def reports(self) -> results.Reports:
        for rank, message in self.pool.messages("report")[len(self._reports) :]:
            report = results.decode(self.item.config, message["report"])
            self._reports.append((rank, report))
            if report.failed:  # the others stop by themselves, unless they hang in their own code
                waited = time.monotonic() - self.began
                self._patience = min(self._patience, math.ceil(waited + GRACE + 2))
        return self._reports

    def is_set_up(self) -> bool:
        return self.pool.all_sent("set up") or self.has_died_since_setup() or self.is_over()

    def has_died_since_setup(self) -> bool:
        """A death belongs to the dead rank's phase, however far the others have come."""
        set_up, done = ({rank for rank, _ in self.pool.messages(e)} for e in ("set up", "done"))
        return bool(self.pool.dead) and set(self.pool.dead) <= set_up - done

    def is_over(self) -> bool:
        done = self.pool.messages("done")
        if problem := next((f"rank {r}: {m['problem']}" for r, m in done if m["problem"]), ""):
            raise Broken(problem)
        self.reports()
        return len(done) == self.pool.size

    def wait(self, done: Callable[[], bool]) -> None:
        with self.guarded():
            self.pool.until(done, self.began, lambda: min(self.options.deadline, self._patience))

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Whatever interrupts a wait, as pytest-timeout does, leaves the ranks in mid-test."""
        try:
            yield
        except BaseException as error:
            self.broken = True
            _attach_output(self.item, self.pool)
            if not isinstance(error, Broken):
                raise
            failed = [(rank, each) for rank, each in self.reports() if each.failed]
            texts = [
                f"[rank {r}]\n{each.longreprtext}" for r, each in failed if results.is_own(each)
            ]
            text = "\n\n".join([f"pglife: {error}", *texts])
            raise pytest.fail.Exception(text, pytrace=False) from None


_RUN = pytest.StashKey[_Run]()


class Remote:
    def __init__(self, session: pytest.Session) -> None:
        self._config = session.config
        items = filter(marker.is_distributed, session.items)
        self._files = list(dict.fromkeys(str(item.path) for item in items))
        self._pools: list[Pool] = []  # the last was used last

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
        chosen = marker.options_of(item)
        warm = [] if chosen.isolate else [p for p in self._pools if p.size == chosen.world_size]
        pool = next((each for each in warm if each.is_alive() or each.can_renew), None)
        is_new = pool is None
        if pool is None:
            if len(self._pools) >= _MOST_POOLS:
                self._retire(self._pools[0], item)
            factory: pytest.TempPathFactory = vars(self._config)["_tmp_path_factory"]
            pool = Pool(self._config, chosen.world_size, factory.mktemp("pglife"))
        self._pools = [*(each for each in self._pools if each is not pool), pool]
        run = item.stash[_RUN] = _Run(item, chosen, pool)
        with run.guarded():
            if is_new:
                files = [str(item.path)] if chosen.isolate else self._files
                pool.start(files, may_fork=not chosen.isolate)
            elif not pool.is_alive():
                pool.dismiss(gently=False)
                pool.renew()
        pool.nodes, run.began = item.listchain()[:-1], time.monotonic()
        pool.send(do="run", test=marker.address(item))
        run.wait(run.is_set_up)
        if results.ends_in_setup(run.reports()) and not run.has_died_since_setup():
            _call(item)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if (run := item.stash.get(_RUN, None)) is None:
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
        __tracebackhide__ = True
        problems = []
        if run := item.stash.get(_RUN, None):
            if not run.broken:  # with --setup-only there was no call
                with contextlib.suppress(pytest.fail.Exception):
                    run.wait(run.is_over)
            _pass_on_details(run)
            run.pool.look_ahead()
            whole = all(message["whole"] for _, message in run.pool.messages("done"))
            if run.broken or run.options.isolate or not whole or results.spoils_pool(run.reports()):
                stays = nextitem is not None and run.pool.can_renew
                problems += self._retire(run.pool, item, gently=not run.broken, stays=stays)
        for pool in list(self._pools):
            if nextitem is None or not (pool.is_alive() or pool.can_renew):
                problems += self._retire(pool, item)
            elif pool.is_alive():
                problems += self._release(pool, item, nextitem.listchain())
        yield
        if problems:
            pytest.fail("\n".join(problems), pytrace=False)

    def _release(self, pool: Pool, item: pytest.Item, kept: Sequence[object]) -> list[str]:
        """Tear down the ranks' fixtures that belong to none of the ``kept`` nodes."""
        depth = sum(held is node for held, node in zip(pool.nodes, kept, strict=False))
        if depth == len(pool.nodes):
            return []
        pool.nodes = pool.nodes[:depth]
        pool.send(do="release", depth=depth)
        try:
            pool.until(lambda: pool.all_sent("done"), time.monotonic(), lambda: _RELEASING)
        except BaseException as error:
            self._retire(pool, item, gently=False)
            if isinstance(error, Broken):
                return [f"pglife: while fixtures were torn down, {error}"]
            raise
        _attach_output(item, pool)
        done = pool.messages("done")
        return [f"[rank {rank}] {said['problem']}" for rank, said in done if said["problem"]]

    def _retire(
        self, pool: Pool, item: pytest.Item, *, gently: bool = True, stays: bool = False
    ) -> list[str]:
        """``stays``: only its ranks end, and the next test forks new ones."""
        gently = gently and pool.is_alive()
        problems = self._release(pool, item, []) if gently else []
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
        """Pools are left only by a run that is cut short. They end before coverage is combined."""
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
    run = item.stash[_RUN]
    run.wait(run.is_over)
    _attach_output(item, run.pool)
    for rank, report in sorted(run.reports(), key=lambda each: each[0]):
        if report.when == "teardown":  # which holds the log of all three phases
            item.add_report_section(f"of rank {rank}", "log", report.caplog)


def _attach_output(item: pytest.Item, pool: Pool) -> None:
    for rank, stream, text in pool.output():
        item.add_report_section(f"of rank {rank}", stream, text)


def _pass_on_details(run: _Run) -> None:
    """Rank 0's recorded properties, and each distinct warning."""
    item = run.item
    for rank, report in run.reports():
        if rank == 0 and report.when == "teardown":
            item.user_properties.extend((name, value) for name, value in report.user_properties)
    warned = dict.fromkeys(tuple(said["warning"]) for _, said in run.pool.messages("warning"))
    for name, text, filename, line in warned:
        category = getattr(builtins, name, None) or UserWarning
        text = text if category.__name__ == name else f"{name}: {text}"
        warning = warnings.WarningMessage(category(text), category, filename, line)
        details = {"warning_message": warning, "when": "runtest", "location": None}
        item.ihook.pytest_warning_recorded.call_historic(kwargs={**details, "nodeid": item.nodeid})
