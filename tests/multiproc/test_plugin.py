"""The pytest plugin, through pytester and real ranks."""

import re
import shutil
import signal
import sys
import xml.etree.ElementTree as ET

import pytest

from tests.support import leaks
from tests.support.jobs import PROGRAMS, torchrun


def place(folder, **files):
    """Copy each of ``tests/programs/plugin`` under the name that it is given."""
    for name, source in files.items():
        shutil.copy(PROGRAMS / f"plugin/{source}.py", folder / f"{name}.py")


@pytest.fixture
def project(pytester, jobs):
    def run(source, *arguments, **files):
        place(pytester.path, test_it=source, **files)
        command = [sys.executable, "-m", "pytest", f"--basetemp={jobs.folder}/temp", "-rA"]
        process = jobs.command([*command, *arguments], cwd=pytester.path, spares=24, COLUMNS=200)
        code = process.wait(250)
        print(process.output)  # for the report, if an assertion about it fails
        return pytest.RunResult(code, process.output.splitlines(), [], 0)

    return run


def notes(pytester):
    return (pytester.path / "notes").read_text().splitlines()


def test_ordinary_pytest_features_on_one_warm_pool(project, pytester):
    result = project(
        "ordinary",
        "--junitxml=junit.xml",
        "-Werror::pytest.PytestWarning",
        "-k",
        "not deselected",
        test_later="later_module",
    )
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
    result = project("one_rank_fails")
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
    again = project("one_rank_fails", "--lf", "-x", "-s")
    again.assert_outcomes(failed=1)
    assert "hello from" in again.stdout.str()
    assert "Captured" not in again.stdout.str()


def test_crashes_hangs_and_deadlocks_fail_one_test_each(project, pytester):
    pytester.makeini("[pytest]\npglife_deadline = 2s")
    result = project("crashes_and_hangs")
    result.assert_outcomes(failed=6, passed=1)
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
    result = project("failing_fixtures")
    result.assert_outcomes(passed=1, errors=2)
    result.stdout.fnmatch_lines(["*ERROR at teardown*", "?rank 1? Traceback*", "*: in teardown"])
    result.stdout.fnmatch_lines(["*ERROR at setup*", "?rank 1 of 2?", "E *: in setup"])


@pytest.mark.extended
@pytest.mark.parametrize("level", [[], ["--log-level=INFO"]], ids=["default", "log-level"])
def test_logs_are_captured_as_in_an_ordinary_test(project, pytester, level):
    result = project("logs", *level)
    result.assert_outcomes(passed=9)
    result.stdout.fnmatch_lines(["*Captured log of rank 0*", "WARNING * in setup"])
    found = notes(pytester)
    assert found[1] == str((["in call", "detail"] if level else ["in call"], 1))
    assert found == found[:3] * 3


@pytest.mark.extended
def test_isolate_and_pytest_timeout(project, pytester):
    result = project("isolation")
    result.assert_outcomes(passed=3, failed=1)
    result.stdout.fnmatch_lines(["*Timeout*1*"])
    first, isolated, third = notes(pytester)
    assert first == third != isolated


@pytest.mark.extended
@pytest.mark.parametrize("held", ["nothing", "a thread", "a file"])
def test_ranks_are_forks_unless_collecting_leaves_what_they_cannot_share(project, pytester, held):
    (pytester.path / "holds").write_text(held)
    project("forked", conftest="inattentive").assert_outcomes(passed=2, failed=2)
    collectors, ranks, draws = zip(*map(str.split, notes(pytester)), strict=True)
    assert (len(set(collectors)), len(set(ranks)), len(set(draws))) == (
        1 if held == "nothing" else 3,
        3,
        1,
    )
    assert len(list(pytester.path.glob("exit after it *"))) == 2
    assert not any(map(leaks.is_alive, collectors + ranks))


@pytest.mark.extended
def test_xdist_and_coverage(project, pytester):
    for workers in ("0", "2"):
        result = project("covered", "-n", workers, "--cov=subject", subject="subject")
        result.assert_outcomes(passed=2)
        result.stdout.fnmatch_lines(["subject.py * 100%"])


@pytest.mark.extended
def test_under_torchrun_it_uses_the_ranks_that_are_there(jobs):
    place(jobs.folder, test_it="launched", job="report_by_rank")
    jobs.output_of(torchrun(2, "job.py"))
    for rank in range(2):
        suite = ET.parse(jobs.folder / f"junit{rank}").find("testsuite")
        assert [suite.get(n) for n in ("tests", "failures", "errors", "skipped")] == list("5101")
    first, second, *sizes = (jobs.folder / "notes").read_text().splitlines()
    assert first == second
    assert sizes == ["size 1", "size 2", "size 2"]


@pytest.mark.extended
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ending_pytest_leaves_no_rank(jobs, number):
    place(jobs.folder, test_it="slow")
    (path := jobs.folder / "notes").touch()
    process = jobs.command([sys.executable, "-m", "pytest"])
    leaks.until(lambda: len(path.read_text().split()) == 2, lambda: process.output)
    # Between a test's phases, Ctrl-C can land where pytest itself fails to print it.
    leaks.until(lambda: leaks.state_of(process.pid) == "S", "pytest to wait for the ranks")
    process.signal(number)
    assert process.wait() == (2 if number == signal.SIGINT else -number)
    leaks.until(lambda: not any(map(leaks.is_alive, path.read_text().split())), "the ranks' end")


def test_other_projects_get_no_torch_and_only_two_names(pytester):
    place(pytester.path, test_it="no_torch")
    pytester.runpytest_subprocess("-W", "error", timeout=60).assert_outcomes(passed=1)
    markers = pytester.runpytest_subprocess("--markers", timeout=60).stdout.str()
    assert re.findall(r"mark\.(pglife\w*)", markers) == ["pglife"]
    fixtures = pytester.runpytest_subprocess("--fixtures", "-v", timeout=60).stdout.str()
    assert re.findall(r"^(\w+) -- \S*pglife/_pytest", fixtures, re.MULTILINE) == ["pglife_stage"]
