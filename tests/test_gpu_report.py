"""The table that `scripts/test-gpu` prints must never claim more than the machine has shown."""

import time

import pytest

from tests.emulator import report

EXPERIMENTS = f"""
import pytest

pytestmark = pytest.mark.parametrize("backend", ["nccl"])

def test_it_holds(backend):
    pass

def test_it_is_wrong(backend):
    assert False

def test_it_crashes(backend):
    pytest.fail({report.NOT_TRIED!r}, pytrace=False)

def test_it_needs_more(backend):
    pytest.skip("needs 2 GPUs")

@pytest.mark.parametrize("answer", [True, False])
def test_whether_so(backend, answer, record_property):
    record_property("observed", answer)

def test_it_is_cut_off(backend):
    pytest.exit("interrupted")
"""


@pytest.fixture
def table(pytester, monkeypatch):
    def run(is_real, seconds=300):
        path = pytester.path / "outcomes"
        monkeypatch.setenv("GPU_TESTS_OUTCOMES", str(path))
        monkeypatch.setenv("GPU_TESTS_DEADLINE", str(time.time() + seconds))
        monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        monkeypatch.delenv("PYTEST_PLUGINS", raising=False)
        (pytester.path / report.EXPERIMENTS).write_text(EXPERIMENTS)
        pytester.inline_run("-p", "tests.emulator.outcomes")
        monkeypatch.undo()
        lines = report.lines_of_report(report.read(path), is_real)
        return [" ".join(line.split()) for line in lines]

    return run


def test_each_outcome_on_a_gpu_has_its_verdict(table):
    assert table(is_real=True)[1:8] == [
        "confirmed it holds",
        "REFUTED it is wrong",
        "could not try it crashes: it did not finish",
        "could not try it needs more: needs 2 GPUs",
        "observed: yes whether so (True)",
        "observed: no whether so (False)",
        "could not try it is cut off: it did not finish",
    ]


def test_the_emulator_confirms_nothing(table):
    lines = table(is_real=False)
    assert not any(line.startswith(("confirmed", "observed", "REFUTED")) for line in lines)
    assert "confirms nothing" in lines[-1]


def test_no_test_starts_after_the_deadline(table):
    assert all(line.endswith("the time was up") for line in table(is_real=True, seconds=-1)[1:8])
