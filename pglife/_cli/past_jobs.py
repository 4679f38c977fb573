"""The part of ``pglife status FOLDER`` that lists the jobs which have used the folder."""

from collections.abc import Sequence
from typing import Any

import attrs

from pglife._cli.style import counted, paint
from pglife._history import events, jobs, reports
from pglife._history.jobs import PastJob
from pglife._text import duration, one_line, printable, table

_MOST_LISTED = 20  # The text has only the newest jobs.
_MOST_LINES = 40  # A longer report loses its middle, which is part of a traceback.


def as_data(found: Sequence[PastJob]) -> dict[str, Any]:
    return {
        "jobs": [attrs.asdict(each) for each in found],
        "seconds_lost": _seconds_lost(found),
        "hosts_at_fault": jobs.hosts_at_fault(found),
    }


def as_lines(found: Sequence[PastJob]) -> list[str]:
    """Return a table of the jobs, the last failure's report, and what the jobs have in common."""
    if not found:
        return []
    title = counted(len(found), "job")
    if len(found) > _MOST_LISTED:
        title += f", of which these are the last {_MOST_LISTED}"
    lines = ["", paint(title, "bold"), table([_cells(each) for each in found[-_MOST_LISTED:]])]
    if seconds := _seconds_lost(found):
        lines.append(f"Time lost to work that had no record: {duration(seconds)}")
    for host, count in jobs.hosts_at_fault(found).items():
        lines.append(paint(f"Host {one_line(host)} has been at fault in {count} jobs.", "yellow"))
    failed = [each for each in found if each.report]
    return lines + (_report_lines(failed[-1]) if failed else [])


def _seconds_lost(found: Sequence[PastJob]) -> float:
    return sum(each.seconds_lost or 0.0 for each in found)


def _cells(job: PastJob) -> tuple[str, ...]:
    summary = " ".join(job.note.split())
    if job.report and job.state == jobs.FAILED:
        summary = job.report.cause
    elif job.failures and not summary:
        summary = f"after {counted(job.failures, 'failure')}"
    return (
        one_line(events.for_people(job.started)),
        one_line(job.state),
        duration(events.seconds_of(job.ended) - events.seconds_of(job.started)),
        counted(job.size, "rank"),
        one_line(job.script),
        one_line(summary, 300),
    )


def _report_lines(job: PastJob) -> list[str]:
    report = job.report
    assert report
    text = printable(report.text, 64_000).split("\n")
    if len(text) > _MOST_LINES:
        text[_MOST_LINES // 4 : -_MOST_LINES * 3 // 4] = ["  [...]"]
    return [
        "",
        paint(f"The last failure, at {one_line(events.for_people(report.time))}", "bold"),
        *text,
        *printable(job.note).splitlines(),
        one_line(f"Can a restart help: {report.restart}, {report.restart_reason}."),
        f"The stacks are in {one_line(f'{job.report_path}/{reports.AS_TEXT}', 1000)}",
    ]
