"""The pytest plugin of `scripts/test-gpu`. It writes each outcome down as soon as it is known.

GPU_TESTS_OUTCOMES names the file, and no test starts after the Unix time GPU_TESTS_DEADLINE.
"""

import json
import os
import time

import pytest

OUT_OF_TIME = "the time was up"


def pytest_addoption(parser, pluginmanager):
    if not pluginmanager.has_plugin("pytest_timeout"):
        parser.addini("timeout", "has no effect without pytest-timeout")


def pytest_configure(config):
    if not config.pluginmanager.has_plugin("pytest_timeout"):
        config.addinivalue_line("markers", "timeout: has no effect without pytest-timeout")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder(os.environ["GPU_TESTS_OUTCOMES"]))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    if time.time() > float(os.environ["GPU_TESTS_DEADLINE"]):
        pytest.skip(OUT_OF_TIME)


class Recorder:
    """Writes a line for each test as it is collected, and another for each thing that it shows."""

    def __init__(self, path):
        self._path = path
        self._collected = set()

    def _write(self, test, outcome, **details):
        with open(self._path, "a") as file:
            print(json.dumps({"test": test, "outcome": outcome, **details}), file=file)

    def _note_collected(self, tests):
        for test in tests:
            if test not in self._collected:
                self._collected.add(test)
                self._write(test, "unfinished")

    def pytest_collection_finish(self, session):
        self._note_collected(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        self._note_collected(ids)

    def pytest_runtest_logreport(self, report):
        if report.skipped:
            reason = getattr(report, "wasxfail", None)
            if reason is None:
                reason = report.longrepr[2].removeprefix("Skipped: ")
            self._write(report.nodeid, "skipped", text=reason)
        elif report.failed:
            outcome = "failed" if report.when == "call" else "error"
            self._write(report.nodeid, outcome, text=report.longreprtext)
        elif report.when == "call":
            self._write(report.nodeid, "passed", **dict(report.user_properties))
