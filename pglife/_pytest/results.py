"""Merging the ranks' reports of a test into one report for each of its phases."""

import collections
import enum
from collections.abc import Sequence
from typing import Any

import pytest

from pglife._text import name_ranks

Reports = Sequence[tuple[int, pytest.TestReport]]  # each report with its rank


class _Severity(enum.IntEnum):
    """The outcomes of a report. Where ranks differ, the highest is the test's."""

    PASSED = 0
    SKIPPED = 1
    EXPECTED_FAILURE = 2
    FAILED = 3


def is_plain_pass(report: pytest.TestReport) -> bool:
    """Return whether the report says nothing but that it passed. A rank does not send those."""
    extra = report.sections or report.user_properties or hasattr(report, "wasxfail")
    return report.passed and not extra


def decode(config: pytest.Config, data: dict[str, Any]) -> pytest.TestReport:
    """Rebuild a report that a rank has sent as JSON."""
    report: pytest.TestReport = config.hook.pytest_report_from_serializable(
        config=config, data=data
    )
    if isinstance(data["longrepr"], list):  # JSON has no tuples.
        report.longrepr = tuple(data["longrepr"])
    return report


def _severity(report: pytest.TestReport) -> _Severity:
    if report.failed:
        return _Severity.FAILED
    if report.passed:
        return _Severity.PASSED
    return _Severity.EXPECTED_FAILURE if hasattr(report, "wasxfail") else _Severity.SKIPPED


def _most_severe(reports: Reports) -> Reports:
    worst = max((_severity(each) for _, each in reports), default=_Severity.PASSED)
    return [(rank, each) for rank, each in reports if _severity(each) is worst]


def is_own(report: pytest.TestReport) -> bool:
    """Return whether the report is the rank's own, and no mere echo of another rank's failure."""
    return not getattr(report, "victim", False)


def without_victims(reports: Reports) -> Reports:
    """Return the reports without those that only echo another rank, unless nothing else failed."""
    real = [(rank, each) for rank, each in reports if is_own(each)]
    return real if any(_severity(each) > _Severity.PASSED for _, each in real) else reports


def spoils_pool(reports: Reports) -> bool:
    """Return whether the test has failed, even as expected, so that its ranks must be replaced."""
    return any(_severity(each) > _Severity.SKIPPED for _, each in without_victims(reports))


def decisive(reports: Reports, when: str) -> Reports:
    """Return the reports that decide the outcome of the phase ``when``, in the order of ranks."""
    candidates = without_victims(reports)
    if when != "teardown":
        # Setup and call are judged together, since one rank may fail in each.
        candidates = _most_severe(
            [(rank, each) for rank, each in candidates if each.when != "teardown"]
        )
    candidates = _most_severe([(rank, each) for rank, each in candidates if each.when == when])
    return sorted(candidates, key=lambda pair: pair[0])


def ends_in_setup(reports: Reports) -> bool:
    """Return whether the test failed or was skipped in its setup, so that it has no call."""
    return any(not each.passed for _, each in decisive(reports, "setup"))


def merge(report: pytest.TestReport, chosen: Reports, size: int) -> None:
    """Give ``report`` the outcome of the ``chosen`` ones, labelled with their ranks."""
    report.outcome = "passed"
    report.longrepr = None
    vars(report).pop("wasxfail", None)
    if not chosen:
        return
    first = chosen[0][1]
    report.outcome = first.outcome
    report.longrepr = first.longrepr
    if hasattr(first, "wasxfail"):
        report.wasxfail = first.wasxfail
    if not first.failed:
        return
    alike = collections.defaultdict(list)
    for rank, each in chosen:
        alike[each.longreprtext].append(rank)
    labelled = [(name_ranks(ranks), text) for text, ranks in alike.items()]
    failure: Any = first.longrepr
    if not hasattr(failure, "chain"):  # The failure is plain text, with no traceback.
        report.longrepr = "\n\n".join(f"[{label}] {text}" for label, text in labelled)
        return
    from _pytest._code.code import ReprEntryNative

    # The first failure keeps its traceback, and the others follow it as sections of text.
    (label, _), *others = labelled
    failure.chain[0][0].reprentries.insert(0, ReprEntryNative([f"[{label} of {size}]\n"]))
    if failure.reprcrash:
        failure.reprcrash.message = f"[{label}] {failure.reprcrash.message}"
    for label, text in others:
        failure.addsection(f"{label} of {size}", text)
