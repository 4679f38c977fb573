"""Reads the jobs that have used a folder from their histories. This imports no torch."""

import collections
import contextlib
import itertools
import json
import time
from collections.abc import Iterator, Sequence

import attrs

from pglife._diagnostics.failure import CRASHED
from pglife._errors import UsageError
from pglife._history import events, job_folder, last_words, reports
from pglife._history.events import Event
from pglife._history.reports import Report
from pglife._os import processes
from pglife._storage.location import Location
from pglife._timing import timing

# These are the states of a job.
RUNNING = "running"
FINISHED = "finished"
STOPPED = "stopped"
FAILED = "failed"
VANISHED = "vanished"

_MOST_PRIVATE = 50  # The private folder keeps so many jobs.


@attrs.frozen(kw_only=True)
class PastJob:
    """One job, as ``pglife status --json`` gives it."""

    name: str
    path: str
    script: str
    size: int
    state: str
    started: str
    ended: str  # the time of its last sign of life, if it has not said that it ends
    restart: str  # whether starting it again can help
    seconds_lost: float | None  # the work since its last record, or None if it has used no `resume`
    note: str  # what else is known of its end
    failures: int
    report_path: str | None  # the folder of its last failure
    report: Report | None

    @property
    def has_crashed(self) -> bool:
        """Return whether it has vanished in a crash, with no rank left to write a report."""
        return self.state == VANISHED and CRASHED in self.note


def all_in(folder: Location) -> list[PastJob]:
    """Return the jobs that have used the folder, the oldest first."""
    found: list[PastJob] = []
    for path in job_folder.jobs_in(folder):
        with contextlib.suppress(KeyError, TypeError, ValueError):  # It has been altered.
            if job := _read(path):
                found.append(job)
    found.sort(key=lambda job: job.started)
    for index, (earlier, job) in enumerate(itertools.pairwise(list(found)), 1):
        if job.has_crashed and (job.note, job.script) == (earlier.note, earlier.script):
            found[index] = attrs.evolve(job, restart=reports.NO)
    return found


def hosts_at_fault(jobs: Sequence[PastJob]) -> dict[str, int]:
    """Return each host that has been at fault in several jobs, with their number.

    What has failed twice at the same step is no host's fault.
    """
    found = [job.report for job in jobs if job.report and job.report.may_be_a_hosts_fault]
    repeated = {each.fingerprint for each in found if each.restart == reports.NO}
    blaming = (each for each in found if each.fingerprint not in repeated)
    counts = collections.Counter(host for report in blaming for host in report.hosts)
    return {host: count for host, count in counts.most_common() if count > 1}


def failure_before(job: Location) -> Report | None:
    """Return the report of the failure that has ended the job before this one, if one has."""
    others = [each for each in job_folder.jobs_in(job.parent.parent) if each != job]
    with contextlib.suppress(KeyError, TypeError, ValueError):
        # Names tell the order of jobs only to the second.
        newest = [each for each in others if each.name[:16] == others[-1].name[:16]]
        earlier = max(filter(None, map(_read, newest)), key=lambda each: each.started)
        return earlier.report if earlier.state == FAILED else None
    return None


def prune_private(folder: Location) -> None:
    """Delete the oldest jobs in the private folder, unless they are still running."""
    for job in job_folder.jobs_in(folder)[:-_MOST_PRIVATE]:
        if not any(each.is_alive for each in last_words.all_in(job)):
            with contextlib.suppress(OSError):  # Another job may be doing the same.
                job.remove_tree()


def _read(path: Location) -> PastJob | None:
    latest = _latest(path)
    by_kind = collections.defaultdict(list)
    found = sorted([*_events_in(path), *latest.get("events", ())], key=lambda each: each["time"])
    for event in found:
        by_kind[event["event"]].append(event)
    if not by_kind[events.START]:
        return None
    start = by_kind[events.START][-1]
    ends = [each for each in by_kind[events.END] if each["world"] >= start["world"]]
    # A protected script's rank 0 may finish before another rank fails.
    end = max(ends, key=lambda each: each["state"] == FAILED, default=None)
    last_sign = max(found[-1]["time"], latest.get("time", ""))
    if end:
        state = end["state"]
    elif _is_live(start, last_sign):
        state = RUNNING
    else:
        state = STOPPED if by_kind[events.SIGNAL] else VANISHED

    names = [each["report"] for each in by_kind[events.FAILURE] if each["report"]]
    if end and end.get("report"):
        names.append(end["report"])
    report_path = path / names[-1] if names else None
    report = reports.read(report_path) if report_path else None
    restart = {FINISHED: reports.NO, STOPPED: reports.YES, VANISHED: reports.YES}
    if report:
        restart[FAILED] = report.restart
    return PastJob(
        name=path.name,
        path=str(path),
        script=start["script"],
        size=start["size"],
        state=state,
        started=by_kind[events.START][0]["time"],
        ended=last_sign,
        restart=restart.get(state, reports.UNKNOWN),
        seconds_lost=0.0 if state in (RUNNING, FINISHED) else _seconds_lost(found, last_sign),
        note=_note(path, state, by_kind, found[-1]),
        failures=len(set(names)),
        report_path=str(report_path) if report else None,
        report=report,
    )


def _events_in(path: Location) -> Iterator[Event]:
    """Yield the events of all ranks. A line that a kill or a full disk has cut short is none."""
    for name in path.names():
        if name.startswith("events") and name.endswith(".jsonl"):
            with contextlib.suppress(FileNotFoundError):
                for line in (path / name).read().splitlines():
                    with contextlib.suppress(ValueError):
                        yield json.loads(line)


def _latest(path: Location) -> Event:
    try:
        return dict(json.loads((path / job_folder.LATEST).read()))
    except (FileNotFoundError, ValueError):
        return {}


def _is_live(start: Event, last_sign: str) -> bool:
    """Return whether rank 0 lives. On another host, only its last sign of life can tell."""
    if start["system"] == processes.system_id():
        return bool(processes.start_of(start["pid"]) == start["process_start"])
    return time.time() - events.seconds_of(last_sign) < 6 * timing.history_beat


def _seconds_lost(found: Sequence[Event], last_sign: str) -> float | None:
    """Return the time from the last record, or from the first stage with ``resume``, to the end."""
    saves = [each["taken"] for each in found if each["event"] == events.SAVE]
    stages = [each for each in found if each["event"] == events.STAGE_START and each["resume"]]
    if not (saves or stages):
        return None
    # The time that it takes to skip a stage is no work.
    ends = [
        e["time"] for e in found if e["event"] == events.STAGE_END and e["outcome"] == "skipped"
    ]
    since = max([*saves, *ends, *(each["time"] for each in stages[:1])])
    return max(0.0, events.seconds_of(last_sign) - events.seconds_of(since))


def _note(path: Location, state: str, by_kind: dict[str, list[Event]], last: Event) -> str:
    """Return what is known of a job's end, besides a report."""
    if by_kind[events.SIGNAL]:
        return str(by_kind[events.SIGNAL][-1]["text"])
    if last["event"] == events.STALL:
        return f"At {events.for_people(last['time'])}, {last['text']}"
    if state == STOPPED and by_kind[events.STOP]:
        return str(by_kind[events.STOP][-1]["text"])
    if state != VANISHED:
        return ""
    with contextlib.suppress(OSError, UsageError):
        left = last_words.all_in(job_folder.private() / job_folder.JOBS / path.name)
        for words in sorted(left, key=lambda each: not each.dump):
            if evidence := words.evidence(0):
                return f"Rank {words.rank} is gone. {evidence}"
    return ""
