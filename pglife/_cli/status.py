"""``pglife status``, which shows what each rank of a running job is doing.

``inquiry.py`` asks the job, and this module turns the findings into text or JSON. Given a folder,
the command lists its records (``folder.py``) and its jobs (``past_jobs.py``) instead.
"""

import collections
import json
import os
import time
from collections.abc import Sequence
from typing import Any

import attrs

from pglife._cli import folder, inquiry, past_jobs
from pglife._cli.inquiry import Findings
from pglife._cli.style import counted, on_terminal, paint
from pglife._diagnostics import delays, pace
from pglife._diagnostics.rank_snapshot import Snapshot
from pglife._diagnostics.rows import activity, fold
from pglife._errors import UsageError
from pglife._history import jobs as history
from pglife._rendezvous.roster import Member
from pglife._resume import listing, records
from pglife._storage.location import Location
from pglife._text import duration, name_ranks, one_line, printable, shown, table
from pglife._timing import timing

_MOST_LISTED = 3  # A row names no more hosts or pids than this.
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def run(address: str | None, *, watch: bool, stacks: bool, as_json: bool) -> int:
    """Show the job or folder at ``address``, or else all local jobs, and return the exit code."""
    path = _folder_at(address)

    def report() -> str:
        if path:
            return _of_folder(path, as_json=as_json)
        jobs = [inquiry.job_at(address)] if address is not None else inquiry.local_jobs()
        if as_json:
            return json.dumps({"jobs": [as_data(job, stacks) for job in jobs]})
        return "\n\n".join(as_text(job, stacks) for job in jobs)

    def show() -> None:
        text = report()
        if watch and not as_json:
            text += "\n"
            if on_terminal():
                text = _CLEAR_SCREEN + text
        print(text, flush=True)

    show()
    while watch:
        time.sleep(timing.status_refresh)
        try:
            show()
        except UsageError:
            break  # The job has ended.
    return 0


def _of_folder(path: Location, *, as_json: bool) -> str:
    """Describe the records in a folder, and the jobs that have used it."""
    try:
        found = history.all_in(path)
    except OSError as error:
        raise records.unusable(path, error) from None
    if as_json:
        return json.dumps(folder.as_data(path) | past_jobs.as_data(found))
    return "\n".join([folder.as_text(path), *past_jobs.as_lines(found)])


def _folder_at(text: str | None) -> Location | None:
    """Return the folder that the argument names, or None if it may be a job's address."""
    if not (text and text.strip()):
        return None
    text = text.strip()
    if text.lower().startswith("tcp://"):
        return None
    if os.sep in text or os.path.isdir(os.path.expanduser(text)):
        return listing.existing_folder(text, "FOLDER")
    return None


def as_data(job: Findings, stacks: bool) -> dict[str, Any]:
    """Return one job's findings for ``--json``."""
    if job.frozen:
        state = "frozen"
    elif job.meeting:
        state = "meeting"
    else:
        state = "running"
    return {
        "address": job.address,
        "command": job.command,
        "size": job.size,
        "state": state,
        "slow": [attrs.asdict(slow) for _, slow in _paces(job) if slow],
        "maps": _maps_as_data(job),
        "ranks": [_rank_as_data(job, member, stacks) for member in job.members],
    }


def _maps_as_data(job: Findings) -> list[dict[str, Any]]:
    stages = {stage.key: stage for each in job.fresh.values() for stage in each.stages}
    maps = []
    for key, tally in job.tallies.items():
        seconds_left = tally.seconds_left(stages[key].age)
        maps.append({"name": stages[key].name, **attrs.asdict(tally), "seconds_left": seconds_left})
    return maps


def _rank_as_data(job: Findings, member: Member, stacks: bool) -> dict[str, Any]:
    known = job.fresh.get(member.rank) or job.stale.get(member.rank) or Snapshot(rank=0)
    has_answered = member.rank in job.fresh
    data = {
        "rank": member.rank,
        "host": member.host,
        "pid": member.pid,
        "answered": has_answered,
        "stages": [
            {"name": each.name, "attempt": each.attempt, "part": each.part, "seconds": each.age}
            for each in known.stages
            if each.is_stage
        ],
        "waiting_in": known.doing or None,
        "last_collective": known.last or None,
        "seconds": known.still,
        "place": known.place,
        "source": known.source,
        "condition": known.condition if has_answered else delays.silence_of(member.rank, job.fresh),
        "share_waiting": known.pace and known.pace.share,
    }
    if stacks:
        data["stack"] = known.stack
    return data


def as_text(job: Findings, stacks: bool) -> str:
    """Return one job's findings for a reader. Ranks that are doing the same share a row."""
    title = f"job at {job.address}, {counted(job.size, 'rank')}"
    lines = [paint(f"{title}: {one_line(job.command)}" if job.command else title, "bold")]
    if job.meeting:
        missing = set(range(job.size)) - {member.rank for member in job.members}
        return f"{lines[0]}\n  meeting: waits for {name_ranks(missing or [0])}"
    if job.frozen:
        lines.append("  its store does not answer: rank 0 or its launcher is stopped")
    lines += _stage_lines(job)
    folded = _ranks_by_row(job)
    rows = table([_row(job, ranks) for ranks in folded]).split("\n")
    if len(folded[0]) < len(folded[-1]):  # The first row's ranks are the odd ones out.
        rows[0] = paint(rows[0], "yellow")
    lines += rows
    for paces, slow in _paces(job):
        lines.append(f"  time spent waiting for other ranks: {pace.shares(paces)}")
        if slow:
            lines.append(paint(f"  {slow}", "yellow"))
    if stacks:
        alike = collections.defaultdict(list)
        for ranks in folded:
            for rank in ranks:
                if rank in job.fresh:
                    alike[job.fresh[rank].stack].append(rank)
        lines += [f"\n{name_ranks(ranks)}:\n{printable(stack)}" for stack, ranks in alike.items()]
    return "\n".join(lines)


def _paces(job: Findings) -> list[tuple[dict[int, pace.Pace], pace.Slow | None]]:
    """Return the ranks' paces and the slow rank, if any, of each stage or part.

    One that has not run long enough to tell is left out.
    """
    alike: dict[str, dict[int, pace.Pace]] = collections.defaultdict(dict)
    for rank, snapshot in job.fresh.items():
        if snapshot.pace and snapshot.pace.is_telling:
            alike[snapshot.pace.space][rank] = snapshot.pace
    hosts = {member.rank: member.host for member in job.members}
    is_whole = len(job.fresh) == job.size  # Otherwise a silent rank may be the slow one.
    return [
        (paces, pace.find_slow(paces, {r: hosts[r] for r in paces}) if is_whole else None)
        for paces in alike.values()
    ]


def _stage_lines(job: Findings) -> list[str]:
    """Return a line for each open stage, indented under the stage around it."""
    found = {}
    inside = collections.defaultdict(list)
    for rank, snapshot in job.fresh.items():
        stages = [each for each in snapshot.stages if each.is_stage]
        for depth, stage in enumerate(stages, 1):
            found[stage.key] = depth, stage
            inside[stage.key].append(rank)
    lines = []
    # A stage's key begins with that of the stage around it, so this puts it after that one.
    for key, (depth, stage) in sorted(found.items()):
        line = f"{'  ' * depth}stage {shown(stage.name)}, attempt {stage.attempt}, open for "
        line += duration(stage.age)
        if len(inside[key]) < len(job.fresh):
            line += f", on {name_ranks(inside[key])}"
        if key in job.tallies:
            line += f": {job.tallies[key].text(stage.age)}"
        lines.append(line)
    return lines


def _ranks_by_row(job: Findings) -> list[list[int]]:
    """Group the ranks that are alike, with the smallest group first."""
    folded = [ranks for ranks, _ in fold(job.fresh, job.fresh)]
    silent = [rank for rank in range(job.size) if rank not in job.fresh]
    return sorted([ranks for ranks, _ in fold(silent, job.stale)] + folded, key=len)


def _row(job: Findings, ranks: list[int]) -> tuple[str, ...]:
    """Return the cells of one row: ranks, hosts, pids, activity, its duration, place and source."""
    members = [job.members[rank] for rank in ranks]
    who = name_ranks(ranks), _listed([each.host for each in members])
    pids = f"pid {_listed([str(each.pid) for each in members])}"
    if first := job.fresh.get(ranks[0]):
        doing = activity(first)
        if not first.doing:
            doing = "running"
            if first.last:
                doing += f", after {first.last}"
            if first.condition:
                doing += f" ({first.condition})"
        still = duration(max(job.fresh[rank].still for rank in ranks))
        return *who, pids, one_line(doing), still, one_line(first.place), one_line(first.source)
    why = " or ".join(dict.fromkeys(delays.silence_of(rank, job.fresh) for rank in ranks))
    if last := job.stale.get(ranks[0]):
        seen = f"in {activity(last)}" if last.doing else activity(last)
        doing = f"busy; last seen {seen}"
        return *who, pids, doing, "", one_line(last.place), one_line(f"{last.source}  (now {why})")
    return *who, pids, f"busy: no answer, {why}", "", "", ""


def _listed(values: Sequence[str]) -> str:
    """Return the first few distinct values, joined by commas."""
    distinct = list(dict.fromkeys(values))
    text = ",".join(distinct[:_MOST_LISTED])
    if len(distinct) > _MOST_LISTED:
        text += ",..."
    return one_line(text)
