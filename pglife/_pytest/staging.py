"""The stage around each distributed test. This runs in every rank, pooled or launched."""

import contextlib
import re
from collections.abc import Generator
from pathlib import Path
from types import TracebackType

import attrs
import pytest

from pglife._api.handle import Stage, handle_of
from pglife._core import blame
from pglife._core.scope import Scope
from pglife._diagnostics import places
from pglife._diagnostics.failure import cause_of
from pglife._errors import PeerFailedError, PglifeError, StageError
from pglife._groups.stage_groups import plan_stage
from pglife._options.options import Request
from pglife._options.validation import LONGEST_TEXT
from pglife._pytest import marker
from pglife._world.process import process
from pglife._world.runtime import Runtime

_END_BARRIER = "end of the test"


@attrs.define
class _StagedTest:
    """The state of one test's stage, which is stored on pytest's item."""

    request: Request
    number: int
    has_fixtures: bool  # The test has fixtures of its own, whose teardown needs the stage.
    entered: bool = False  # The entry has been tried, whether or not it succeeded.
    open: tuple[Runtime, Scope] | None = None
    error: BaseException | None = None  # the exception with which the stage is to be left


_TEST = pytest.StashKey[_StagedTest]()


class StagingRunner:
    """The plugin that opens a test's stage before its own fixtures, and closes it after them."""

    folder: Path  # the same on every rank

    def __init__(self) -> None:
        self.tests = 0  # the number of distributed tests that have begun

    def request_for(self, item: pytest.Function) -> Request:
        """Return the request for the test's stage."""
        chosen = marker.options_of(item)
        return Request(
            kind="stage",
            name=item.name[:LONGEST_TEXT],
            backend=chosen.backend,
            timeout=chosen.timeout,
            reuse=True,
        )

    def begin(self, item: pytest.Function) -> None:
        """Prepare a test, and order its fixtures so that the stage opens at the right point."""
        self.tests += 1
        item.stash[_TEST] = _StagedTest(self.request_for(item), self.tests, _has_fixtures(item))
        # Fixtures of a wider scope come first, and so belong to the world.
        definitions = item._fixtureinfo.name2fixturedefs
        names = [name for name in item.fixturenames if name != marker.FIXTURE]
        wide = [
            name
            for name in names
            if definitions.get(name) and definitions[name][-1].scope != "function"
        ]
        item.fixturenames = [*wide, marker.FIXTURE, *(name for name in names if name not in wide)]

    def enter(self, item: pytest.Item) -> Stage:
        """Enter the test's stage unless that has been done, and return it."""
        test = item.stash[_TEST]
        if not test.entered:
            test.entered = True
            planned: list[tuple[Runtime, Scope]] = []
            process.enter(plan_stage, test.request, planned.append)
            test.open = planned[-1]
            runtime, _ = test.open
            is_strict = marker.given(item).get("strict")
            if is_strict is not None:
                runtime.strictness.switch(is_strict)
                item.addfinalizer(lambda: runtime.strictness.switch(bool(runtime.settings.strict)))
            item.addfinalizer(lambda: self.leave(item))
        assert test.open is not None
        return handle_of(*test.open)

    def leave(self, item: pytest.Item) -> None:
        """Leave the test's stage, if it is open."""
        __tracebackhide__ = True
        test = item.stash[_TEST]
        opened, test.open = test.open, None
        error, test.error = test.error, None
        if opened:
            runtime, scope = opened
            # After an error, pytest has its report already.
            with contextlib.suppress(PglifeError) if error else contextlib.nullcontext():
                runtime.leave(scope, error)

    def shared_folder(self, item: pytest.Item) -> Path:
        """Return the test's ``tmp_path``, which is the same on every rank."""
        name = re.sub(r"[^A-Za-z0-9]", "_", item.name)[:30]
        path = self.folder / f"{name}{item.stash[_TEST].number}"
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        return path

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if not (isinstance(item, pytest.Function) and marker.is_distributed(item)):
            return (yield)
        if not _is_skipped(item):
            self.begin(item)
        try:
            return (yield)
        except BaseException as error:
            instead = self._fail(item, error)
            if instead is error:
                raise
        raise instead

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        test = item.stash.get(_TEST, None)
        if test is None or test.open is None:
            return (yield)
        try:
            yield
            if caught := getattr(item, "_excinfo", None):  # unittest puts its failures there.
                raise caught.pop(0).value
            # The ranks meet here, so that a peer's failure is not left to the teardown.
            if not test.has_fixtures:
                self.leave(item)
            elif test.open:
                stage = handle_of(*test.open)
                if stage.member:
                    stage.barrier(_END_BARRIER)
            return None
        except BaseException as error:
            instead = self._fail(item, error)
            if instead is error:
                raise
        raise instead

    def _fail(self, item: pytest.Item, error: BaseException) -> BaseException:
        """Stop the other ranks now, before any fixture's teardown, and return what to report."""
        test = item.stash.get(_TEST, None)
        if test is None:
            return error
        # The stage takes a clean sys.exit() for success, and pytest does not.
        test.error = RuntimeError(repr(error)) if blame.is_success(error) else error
        if not test.entered:
            with contextlib.suppress(PglifeError):
                self.enter(item)
        failure = cause_of(error)
        if test.open and test.open[1].plan.ranks:
            runtime, scope = test.open
            job = runtime.job
            blame.declare(job, scope, test.error)
            failure = scope.failure
            assert failure is not None  # The stage cannot have succeeded without this rank.
            own = blame.own_exception(job, scope, error, failure)
            if own and not isinstance(own, PeerFailedError):
                return error
        elif not isinstance(error, StageError):
            return error
        if failure is None:
            return error
        if failure.is_a(pytest.skip.Exception):
            reason = f"rank {failure.ranks[0]} skipped: {failure.message}"
            return marker.skipped(reason, _SkippedElsewhere)
        return failure.error().with_traceback(_outside_pglife(error.__traceback__))


class _SkippedElsewhere(pytest.skip.Exception):  # type: ignore[name-defined,misc]
    """Another rank has skipped the test."""


def _has_fixtures(item: pytest.Function) -> bool:
    """Return whether the test may have fixtures of its own, besides the stage."""
    found = item._fixtureinfo
    return "request" in found.argnames or any(
        each.scope == "function"
        and each.argname != marker.FIXTURE
        and each.func.__name__ != "get_direct_param_fixture_func"  # a parametrized argument
        for definitions in found.name2fixturedefs.values()
        for each in definitions
    )


def _outside_pglife(trace: TracebackType | None) -> TracebackType | None:
    """Return the traceback as far as the user's last frame. The error's report says the rest."""
    last = None
    link = trace
    while link:
        if places.is_users(link.tb_frame.f_code):
            last = link
        link = link.tb_next
    if last is None:
        return None
    last.tb_next = None
    return trace


def _is_skipped(item: pytest.Item) -> bool:
    from _pytest.skipping import evaluate_skip_marks

    return evaluate_skip_marks(item) is not None


def is_victim(error: BaseException) -> bool:
    """Return whether the error only says that another rank failed, which that rank reports."""
    stack = places.stack_of_traceback(error.__traceback__)
    if isinstance(error, StageError) and not any(places.is_users(code) for code, _ in stack):
        return True
    return isinstance(error, PeerFailedError | _SkippedElsewhere)


def world_is_whole() -> bool:
    """Return whether the world can serve another test.

    It must be open, with no stage left open in it, no failure, no cut and no request to stop.
    """
    runtime = process.runtime
    if runtime is None or runtime.open_stage or runtime.job.stop_signal:
        return False
    return not (runtime.job.failure or runtime.job.stack[0].cuts)
