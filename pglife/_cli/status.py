"""``pglife status``: from findings to text."""

import collections
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from pglife._cli import folder, inquiry
from pglife._cli.inquiry import Findings
from pglife._cli.style import on_terminal, paint
from pglife._diagnostics import delays, pace
from pglife._diagnostics.rank_snapshot import Snapshot
from pglife._diagnostics.rows import activity, fold
from pglife._errors import UsageError
from pglife._rendezvous.roster import Member
from pglife._text import duration, name_ranks, one_line, printable, shown, table
from pglife._timing import timing

_MOST_LISTED = 3


def run(address: str | None, *, watch: bool, stacks: bool, as_json: bool) -> int:
    path = _folder_at(address)

    def found() -> str:
        if path:
            return json.dumps(folder.as_data(path)) if as_json else folder.as_text(path)
        jobs = [inquiry.job_at(address)] if address is not None else inquiry.local_jobs()
        if as_json:
            return json.dumps({"jobs": [as_data(job, stacks) for job in jobs]})
        return "\n\n".join(as_text(job, stacks) for job in jobs)

    def show() -> None:
        text = found() + "\n" * (watch and not as_json)
        print("\x1b[H\x1b[2J" * (watch and not as_json and on_terminal()) + text, flush=True)

    show()
    while watch:
        time.sleep(timing.status_refresh)
        try:
            show()
        except UsageError:
            break  # the job has ended
    return 0


def _folder_at(text: str | None) -> Path | None:
    if not (text and text.strip()):
        return None
    if os.path.isdir(path := os.path.expanduser(text.strip())):
        return Path(path).absolute()
    if os.sep in text and "://" not in text:
        raise UsageError(f"{shown(text)} is no folder. Give the one that a stage has as `resume`.")
    return None


def as_data(job: Findings, stacks: bool) -> dict[str, Any]:
    def of_rank(member: Member) -> dict[str, Any]:
        known = job.fresh.get(member.rank) or job.stale.get(member.rank) or Snapshot(rank=0)
        return {
            "rank": member.rank,
            "host": member.host,
            "pid": member.pid,
            "answered": member.rank in job.fresh,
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
            "condition": known.condition
            if member.rank in job.fresh
            else delays.silence_of(member.rank, job.fresh),
            "share_waiting": known.pace and known.pace.share,
            **({"stack": known.stack} if stacks else {}),
        }

    state = "frozen" if job.frozen else "meeting" if job.meeting else "running"
    summary = {"address": job.address, "command": job.command, "size": job.size, "state": state}
    slow = [attrs.asdict(found) for _, found in _paces(job) if found]
    stages = {stage.key: stage for each in job.fresh.values() for stage in each.stages}
    maps = [
        {"name": s.name, **attrs.asdict(tally), "seconds_left": tally.seconds_left(s.age)}
        for s, tally in ((stages[key], each) for key, each in job.tallies.items())
    ]
    return {**summary, "slow": slow, "maps": maps, "ranks": list(map(of_rank, job.members))}


def as_text(job: Findings, stacks: bool) -> str:
    title = f"job at {job.address}, {job.size} rank{'s' * (job.size > 1)}"
    lines = [paint(f"{title}: {one_line(job.command)}" if job.command else title, "bold")]
    if job.meeting:
        missing = set(range(job.size)) - {member.rank for member in job.members}
        return f"{lines[0]}\n  meeting: waits for {name_ranks(missing or [0])}"
    if job.frozen:
        lines.append("  its store does not answer: rank 0 or its launcher is stopped")
    lines += _stages(job)
    folded = _fold(job)
    rows = table([_row(job, ranks) for ranks in folded]).split("\n")
    is_odd = len(folded[0]) < len(folded[-1])
    lines += [paint(rows[0], "yellow") if is_odd else rows[0], *rows[1:]]
    for paces, slow in _paces(job):
        lines.append(f"  time spent waiting for other ranks: {pace.shares(paces)}")
        lines += [paint(f"  {slow}", "yellow")] if slow else []
    if stacks:
        alike = collections.defaultdict(list)
        for rank in (rank for ranks in folded for rank in ranks if rank in job.fresh):
            alike[job.fresh[rank].stack].append(rank)
        lines += [f"\n{name_ranks(ranks)}:\n{printable(stack)}" for stack, ranks in alike.items()]
    return "\n".join(lines)


def _paces(job: Findings) -> list[tuple[dict[int, pace.Pace], pace.Slow | None]]:
    """For each stage or part that has run long enough to tell."""
    alike: dict[str, dict[int, pace.Pace]] = collections.defaultdict(dict)
    for rank, snapshot in job.fresh.items():
        if snapshot.pace and snapshot.pace.is_telling:
            alike[snapshot.pace.space][rank] = snapshot.pace
    hosts = {member.rank: member.host for member in job.members}
    is_whole = len(job.fresh) == job.size  # or a silent rank may be the slow one
    return [
        (paces, pace.find_slow(paces, {r: hosts[r] for r in paces}) if is_whole else None)
        for paces in alike.values()
    ]


def _stages(job: Findings) -> list[str]:
    """Each open stage under the one around it, whose key is the start of its own."""
    found, inside = {}, collections.defaultdict(list)
    for rank, snapshot in job.fresh.items():
        for depth, stage in enumerate((each for each in snapshot.stages if each.is_stage), 1):
            found[stage.key] = depth, stage
            inside[stage.key].append(rank)
    return [
        f"{'  ' * depth}stage {shown(stage.name)}, attempt {stage.attempt}, open for "
        + duration(stage.age)
        + (f", on {name_ranks(inside[key])}" if len(inside[key]) < len(job.fresh) else "")
        + (f": {job.tallies[key].text(stage.age)}" if key in job.tallies else "")
        for key, (depth, stage) in sorted(found.items())
    ]


def _fold(job: Findings) -> list[list[int]]:
    folded = [ranks for ranks, _ in fold(job.fresh, job.fresh)]
    silent = [rank for rank in range(job.size) if rank not in job.fresh]
    return sorted([ranks for ranks, _ in fold(silent, job.stale)] + folded, key=len)


def _row(job: Findings, ranks: list[int]) -> tuple[str, ...]:
    members = [job.members[rank] for rank in ranks]
    who = name_ranks(ranks), _listed([each.host for each in members])
    pids = f"pid {_listed([str(each.pid) for each in members])}"
    if first := job.fresh.get(ranks[0]):
        doing = activity(first)
        if not first.doing:
            doing = "running" + f", after {first.last}" * bool(first.last)
            doing += f" ({first.condition})" * bool(first.condition)
        still = duration(max(job.fresh[rank].still for rank in ranks))
        return *who, pids, one_line(doing), still, one_line(first.place), one_line(first.source)
    why = " or ".join(dict.fromkeys(delays.silence_of(rank, job.fresh) for rank in ranks))
    if last := job.stale.get(ranks[0]):
        doing = f"busy; last seen {'in ' * bool(last.doing)}{activity(last)}"
        return *who, pids, doing, "", one_line(last.place), one_line(f"{last.source}  (now {why})")
    return *who, pids, f"busy: no answer, {why}", "", "", ""


def _listed(values: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(values))
    return one_line(",".join(distinct[:_MOST_LISTED]) + ",..." * (len(distinct) > _MOST_LISTED))
