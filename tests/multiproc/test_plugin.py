"""The pytest plugin, through pytester and real ranks."""

import re
import signal
import sys
import textwrap
import xml.etree.ElementTree as ET

import pytest

from tests.support import leaks
from tests.support.jobs import torchrun

HEADER = """
import logging, os, sys, threading, time, unittest, warnings
from pathlib import Path
import pytest, torch, torch.distributed as dist
import pglife

def note(text):
    with open("notes", "a") as file:
        file.write(f"{text}\\n")
"""


@pytest.fixture
def project(pytester, jobs):
    def run(source, *arguments, **files):
        files = {"test_it": source, **files}
        pytester.makepyfile(**{n: HEADER + textwrap.dedent(text) for n, text in files.items()})
        command = [sys.executable, "-m", "pytest", f"--basetemp={jobs.folder}/temp", "-rA"]
        process = jobs.command([*command, *arguments], cwd=pytester.path, spares=24, COLUMNS=200)
        return pytest.RunResult(process.wait(250), process.output.splitlines(), [], 0)

    return run


def notes(pytester):
    return (pytester.path / "notes").read_text().splitlines()


ORDINARY = """
@pytest.mark.pglife(world_size=[1, 2])
def test_sum(pglife_stage, tmp_path):
    value = torch.ones(1)
    dist.all_reduce(value)
    assert value.item() == pglife_stage.size
    (tmp_path / str(pglife_stage.rank)).touch()
    dist.barrier()
    assert len(os.listdir(tmp_path)) == pglife_stage.size

@pytest.fixture(scope="session")
def session():
    yield
    note("session down")

@pytest.fixture(scope="module")
def module(session):
    note("module up")
    yield
    dist.barrier()
    note("module down")

@pytest.fixture
def group():
    yield dist.group.WORLD
    dist.barrier()

@pytest.mark.pglife(timeout=44)
class TestClass:
    @pytest.mark.parametrize("argument", [threading.Lock(), lambda: 1], ids=["lock", "lambda"])
    def test_fixtures(self, group, module, argument, monkeypatch, capsys, caplog, record_property):
        assert group is pglife.current().group
        assert group._get_backend(torch.device("cpu")).options._timeout.seconds == 44
        monkeypatch.setenv("X", "1")
        print("out")
        logging.warning("logged")
        assert (capsys.readouterr().out, caplog.messages) == ("out\\n", ["logged"])
        record_property("rank", dist.get_rank())
        note(f"pid {os.getpid()}")

@pytest.mark.pglife
class TestUnit(unittest.TestCase):
    def test_size(self):
        self.assertEqual(dist.get_world_size(), 2)

def test_a_finalizer_runs_inside_the_stage(pglife_stage, request):
    request.addfinalizer(pglife_stage.barrier)

@pytest.mark.xfail("not dist.is_initialized()", strict=True)
def test_marks_are_evaluated_in_the_ranks(pglife_stage): ...

def test_ordinary_tests_join_no_group():
    assert not dist.is_initialized() and "X" not in os.environ

def test_one_rank_skips(pglife_stage):
    if pglife_stage.rank:
        pytest.skip("not here")
    dist.barrier()

@pytest.mark.skipif(True, reason="never")
def test_skipped(pglife_stage): ...

@pytest.mark.pglife(backend="nccl", world_size=64)
def test_gpus(): ...

def test_stages_of_its_own(pglife_stage):
    with pytest.raises(pglife.StageMismatchError), pglife.stage(str(pglife_stage.rank)):
        pass
    with pglife.stage("more"):
        warnings.warn("careful", DeprecationWarning)
        note(f"pid {os.getpid()}")

@pytest.mark.pglife(world_size=0)
def test_zero(): ...
@pytest.mark.pglife(worldsize=2)
def test_misspelt(): ...
@pytest.mark.pglife(2)
def test_positional(): ...
@pytest.mark.pglife(deadline=-1)
def test_negative(): ...
async def test_async(pglife_stage): ...

def test_deselected(pglife_stage):
    assert False
"""


def test_ordinary_pytest_features_on_one_warm_pool(project, pytester):
    later = """
    def test_later(pglife_stage):
        note("next module")
        note(f"pid {os.getpid()}")
    """
    result = project(ORDINARY, "--junitxml=junit.xml", "-k", "not deselected", test_later=later)
    result.assert_outcomes(passed=10, skipped=3, errors=5, deselected=1)
    for line in (
        "pglife: world_size=0 is not a whole number of 1 or more*",
        "*no option 'worldsize'. Did you mean 'world_size'?",
        "*got 2 without a name*",
        "*deadline=-1 is not a positive*",
        "*'test_async' is async*",
        "*DeprecationWarning: careful",
        "PASSED test_it.py::test_sum?world_size=2?",
        "SKIPPED * not here",
        "SKIPPED * needs 64 GPU(s) for NCCL*",
    ):
        result.stdout.fnmatch_lines([line])
    events = [line for line in notes(pytester) if not line.startswith("pid")]
    order = ("module up", "module down", "next module", "session down")
    assert events == [each for each in order for _ in range(2)]
    assert len({line for line in notes(pytester) if line.startswith("pid")}) == 2
    report = ET.parse(pytester.path / "junit.xml")
    assert len(report.findall(".//testcase")) == 18
    assert [each.get("value") for each in report.findall(".//property")] == ["0", "0"]


def test_a_failure_is_the_culprits_and_later_tests_get_new_ranks(project, pytester):
    source = """
    @pytest.fixture(scope="module", autouse=True)
    def module():
        yield
        note("down")

    def test_fails(pglife_stage):
        print("hello from", pglife_stage.rank)
        sys.poison = True
        if pglife_stage.rank == 0:
            pytest.skip("outranked")
        assert [pglife_stage.rank] == [0]

    def test_clean(pglife_stage):
        assert not hasattr(sys, "poison")

    @pytest.mark.xfail(raises=KeyError, strict=True)
    def test_expected(pglife_stage):
        if pglife_stage.rank:
            raise KeyError
        dist.barrier()
    """
    result = project(source)
    result.assert_outcomes(failed=1, passed=1, xfailed=1)
    result.stdout.fnmatch_lines(
        [
            "?rank 1 of 2?",
            "E *assert ?1? == ?0?",
            "*Captured stdout of rank 0*",
            "hello from 0",
            "*Captured stdout of rank 1*",
            "hello from 1",
            "FAILED test_it.py::test_fails - ?rank 1? assert ?1? == ?0?",
        ]
    )
    assert notes(pytester) == ["down"] * 4
    again = project(source, "--lf", "-x", "-s")
    again.assert_outcomes(failed=1)
    assert "hello from" in again.stdout.str()
    assert "Captured" not in again.stdout.str()


def test_crashes_hangs_and_deadlocks_fail_one_test_each(project, pytester):
    pytester.makeini("[pytest]\npglife_deadline = 2s")
    result = project(
        """
        def test_crash(pglife_stage):
            if pglife_stage.rank:
                print("last words")
                os.kill(os.getpid(), 9)

        def test_hang(pglife_stage):
            import ctypes
            if pglife_stage.rank:
                ctypes.PyDLL(None).sleep(100)
            dist.barrier()

        @pytest.mark.pglife(deadline=60)
        def test_deadlock(pglife_stage, tmp_path):
            if pglife_stage.rank:
                dist.barrier()

        @pytest.mark.pglife(deadline=60)
        @pytest.mark.parametrize("waiter", [1])
        def test_deadlock_with_no_fixture(pglife_stage, waiter):
            if pglife_stage.rank == waiter:
                dist.barrier()

        @pytest.mark.pglife(world_size=1, deadline=60)
        def test_fails_at_the_exit(pglife_stage):
            pair = torch.nn.Linear(1, 1)
            pair.unused = torch.nn.Parameter(torch.ones(1))
            sys.kept = pglife_stage.ddp(pair)
            sys.kept(torch.ones(1)).backward()

        @pytest.mark.pglife(world_size=1, deadline=60)
        def test_goes_on(): ...
        """
    )
    result.assert_outcomes(failed=5, passed=1)
    result.stdout.fnmatch_lines(
        [
            "pglife: rank 1 was killed by SIGKILL",
            "last words",
            "pglife: ranks 0-1 did not finish within 2 s*",
            "rank 0:",
            "    dist.barrier()",
            "rank 1:",
            "    ctypes.PyDLL(None).sleep(100)",
            "E *DeadlockError*",
            "E *rank 0 *end of the test*",
            "E *DeadlockError*",
            "E *rank 0 *finished*",
            "E *UsageError: These parameters got no gradient*unused*",
        ]
    )


def test_fixtures_that_fail_on_one_rank(project):
    result = project(
        """
        @pytest.fixture(scope="module")
        def bad_setup():
            assert dist.get_rank() == 0, "in setup"

        @pytest.fixture(scope="class")
        def bad_teardown():
            yield
            assert dist.get_rank() == 0, "in teardown"

        class TestClass:
            def test_teardown(self, pglife_stage, bad_teardown): ...

        def test_setup(pglife_stage, bad_setup):
            dist.barrier()
        """
    )
    result.assert_outcomes(passed=1, errors=2)
    result.stdout.fnmatch_lines(["*ERROR at teardown*", "?rank 1? Traceback*", "*: in teardown"])
    result.stdout.fnmatch_lines(["*ERROR at setup*", "?rank 1 of 2?", "E *: in setup"])


@pytest.mark.parametrize("level", [[], ["--log-level=INFO"]], ids=["default", "log-level"])
def test_logs_are_captured_as_in_an_ordinary_test(project, pytester, level):
    source = """
    logger = logging.getLogger("own")

    @pytest.fixture(params=[False, True, False])
    def propagate(request):
        logger.propagate = request.param
        logging.warning("in setup")

    class Ordinary:
        def test_once(self, propagate, caplog):
            logger.warning("in call")
            logging.info("detail")
            note((caplog.messages, len(caplog.get_records("setup"))))
            logging.basicConfig(force=True, stream=sys.stdout)  # which removes pytest's handlers

    class TestHere(Ordinary): ...
    @pytest.mark.pglife(world_size=1)
    class TestInARank(Ordinary): ...
    class TestHereAgain(Ordinary): ...
    """
    result = project(source, *level)
    result.assert_outcomes(passed=9)
    result.stdout.fnmatch_lines(["*Captured log of rank 0*", "WARNING * in setup"])
    found = notes(pytester)
    assert found[1] == str((["in call", "detail"] if level else ["in call"], 1))
    assert found == found[:3] * 3


def test_isolate_and_pytest_timeout(project, pytester):
    result = project(
        """
        pytestmark = pytest.mark.pglife(world_size=1)
        def test_first(): note(os.getpid())
        @pytest.mark.pglife(isolate=True)
        def test_isolated(): note(os.getpid())
        def test_third(): note(os.getpid())
        @pytest.mark.timeout(1, func_only=True)
        def test_timeout(): time.sleep(100)
        """
    )
    result.assert_outcomes(passed=3, failed=1)
    result.stdout.fnmatch_lines(["*Timeout*1*"])
    first, isolated, third = notes(pytester)
    assert first == third != isolated


def test_xdist_and_coverage(project, pytester):
    pytester.makepyfile(subject="def pick(rank):\n    if rank:\n        return 1\n    return 0\n")
    source = """
    @pytest.mark.parametrize("number", range(2))
    def test_pick(pglife_stage, number):
        import subject
        assert subject.pick(pglife_stage.rank) == pglife_stage.rank
    """
    for workers in ("0", "2"):
        result = project(source, "-n", workers, "--cov=subject")
        result.assert_outcomes(passed=2)
        result.stdout.fnmatch_lines(["subject.py * 100%"])


def test_under_torchrun_it_uses_the_ranks_that_are_there(jobs):
    source = """
    def test_launched(pglife_stage, tmp_path):
        note(f"{os.environ['TORCHELASTIC_RUN_ID']} {tmp_path}")

    def test_fails(pglife_stage):
        assert pglife_stage.rank == 0
        dist.barrier()

    @pytest.mark.pglife(world_size=[1, 2, 3])
    def test_sizes(pglife_stage):
        note(f"size {dist.get_world_size()}")
    """
    (jobs.folder / "test_it.py").write_text(HEADER + textwrap.dedent(source))
    report = "import os, pytest; pytest.main(['--junitxml=junit' + os.environ['RANK']])"
    jobs.output_of(torchrun(2, "--no-python", sys.executable, "-c", report))
    for rank in range(2):
        suite = ET.parse(jobs.folder / f"junit{rank}").find("testsuite")
        assert [suite.get(n) for n in ("tests", "failures", "errors", "skipped")] == list("5101")
    first, second, *sizes = (jobs.folder / "notes").read_text().splitlines()
    assert first == second
    assert sizes == ["size 1", "size 2", "size 2"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ending_pytest_leaves_no_rank(jobs, number):
    source = "def test_slow(pglife_stage):\n    note(os.getpid())\n    time.sleep(100)\n"
    (jobs.folder / "test_it.py").write_text(HEADER + source)
    (path := jobs.folder / "notes").touch()
    process = jobs.command([sys.executable, "-m", "pytest"])
    leaks.until(lambda: len(path.read_text().split()) == 2, lambda: process.output)
    process.signal(number)
    assert process.wait() == (2 if number == signal.SIGINT else -number)
    leaks.until(lambda: not any(map(leaks.is_alive, path.read_text().split())), "the ranks' end")


def test_other_projects_get_no_torch_and_only_two_names(pytester):
    pytester.makepyfile("import sys\ndef test_light(tmp_path): assert 'torch' not in sys.modules")
    pytester.runpytest_subprocess("-W", "error", timeout=60).assert_outcomes(passed=1)
    markers = pytester.runpytest_subprocess("--markers", timeout=60).stdout.str()
    assert re.findall(r"mark\.(pglife\w*)", markers) == ["pglife"]
    fixtures = pytester.runpytest_subprocess("--fixtures", "-v", timeout=60).stdout.str()
    assert re.findall(r"^(\w+) -- \S*pglife/_pytest", fixtures, re.MULTILINE) == ["pglife_stage"]
