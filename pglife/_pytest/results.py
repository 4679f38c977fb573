"""From the reports of every rank to one for each phase of the test."""

import collections
from collections.abc import Sequence
from typing import Any

import pytest

from pglife._text import name_ranks

Reports = Sequence[tuple[int, pytest.TestReport]]


def is_plain_pass(report: pytest.TestReport) -> bool:
    """Such a report says nothing that the pytest process needs, so a rank does not send it."""
    extra = report.sections or report.user_properties or hasattr(report, "wasxfail")
    return report.passed and not extra


def decode(config: pytest.Config, data: dict[str, Any]) -> pytest.TestReport:
    report: pytest.TestReport = config.hook.pytest_report_from_serializable(
        config=config, data=data
    )
    if isinstance(data["longrepr"], list):  # JSON has no tuples
        report.longrepr = tuple(data["longrepr"])
    return report


def _weight(report: pytest.TestReport) -> int:
    """A failure outranks an expected one, and that a skip."""
    return 3 if report.failed else 0 if report.passed else 1 + hasattr(report, "wasxfail")


def is_own(report: pytest.TestReport) -> bool:
    return not getattr(report, "victim", False)


def own(reports: Reports) -> Reports:
    """Without those that only echo another rank, unless nothing else went wrong."""
    real = [(rank, each) for rank, each in reports if is_own(each)]
    return real if any(map(_weight, (each for _, each in real))) else reports


def spoils_pool(reports: Reports) -> bool:
    return any(_weight(each) > 1 for _, each in own(reports))


def decisive(reports: Reports, when: str) -> Reports:
    """The reports that give this phase's outcome."""
    candidates = own(reports)
    if when != "teardown":
        # Setup and call are one on the ranks, where one may fail in each.
        body = [(rank, each) for rank, each in candidates if each.when != "teardown"]
        worst = max((_weight(each) for _, each in body), default=0)
        candidates = [(rank, each) for rank, each in body if _weight(each) == worst]
    candidates = [(rank, each) for rank, each in candidates if each.when == when]
    worst = max((_weight(each) for _, each in candidates), default=0)
    return sorted(
        ((r, each) for r, each in candidates if _weight(each) == worst), key=lambda x: x[0]
    )


def ends_in_setup(reports: Reports) -> bool:
    return any(not each.passed for _, each in decisive(reports, "setup"))


def merge(report: pytest.TestReport, chosen: Reports, size: int) -> None:
    """Give ``report`` the outcome of the ``chosen`` ones, labelled with their ranks."""
    report.outcome, report.longrepr = "passed", None
    vars(report).pop("wasxfail", None)
    if not chosen:
        return
    first = chosen[0][1]
    report.outcome, report.longrepr = first.outcome, first.longrepr
    if hasattr(first, "wasxfail"):
        report.wasxfail = first.wasxfail
    if not first.failed:
        return
    alike = collections.defaultdict(list)
    for rank, each in chosen:
        alike[each.longreprtext].append(rank)
    (text, label), *others = ((text, name_ranks(ranks)) for text, ranks in alike.items())
    failure: Any = first.longrepr
    if not hasattr(failure, "chain"):
        report.longrepr = "\n\n".join(f"[{who}] {what}" for what, who in [(text, label), *others])
        return
    from _pytest._code.code import ReprEntryNative

    failure.chain[0][0].reprentries.insert(0, ReprEntryNative([f"[{label} of {size}]\n"]))
    if failure.reprcrash:
        failure.reprcrash.message = f"[{label}] {failure.reprcrash.message}"
    for text, label in others:
        failure.addsection(f"{label} of {size}", text)
