"""From findings to text: the cause, then ranks folded by place, then one remedy. Pure."""

import collections
from collections.abc import Iterable, Sequence

import attrs

from pglife._diagnostics.diagnosis import Deadlock
from pglife._diagnostics.failure import Failure
from pglife._diagnostics.snapshot import Snapshot, Snapshots, Stance
from pglife._errors import signal_name
from pglife._text import duration, name_ranks, one_line, shown, table

_MOST_ROWS = 12
_APART = {Stance.BUFFER_SYNC: 0, Stance.FINISHED: 1, Stance.BARRIER: 1}
_LOCKSTEP = (
    "If ranks hold different numbers of batches, iterate with "
    "`for batch in stage.lockstep(loader)`."
)
_JOIN = (
    "If ranks hold different numbers of batches, put the loop under `with model.join():`, or "
    "iterate with `for batch in pglife.current().lockstep(loader)`."
)
_SAME_ORDER = "Every member must make the same collective calls, in the same order."
_REQUESTS = "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGINT", "SIGXCPU"

Row = tuple[str, str, str]


def activity(snapshot: Snapshot) -> str:
    doing = snapshot.doing or "running"
    both = snapshot.context and snapshot.context != doing
    return one_line(f"{doing}, {snapshot.context}" if both else doing)


def _row(snapshot: Snapshot | None) -> Row:
    if snapshot is None:
        return "busy or stopped: no answer", "", ""
    return activity(snapshot), one_line(snapshot.place), one_line(snapshot.source)


def fold(ranks: Iterable[int], snapshots: Snapshots) -> list[tuple[list[int], Row]]:
    """Ranks in the same place together, the odd ones out first."""
    places = collections.defaultdict(list)
    for rank in sorted(ranks):
        places[_row(snapshots.get(rank))].append(rank)
    return sorted(((ranks, row) for row, ranks in places.items()), key=lambda each: len(each[0]))


def whereabouts(ranks: Iterable[int], snapshots: Snapshots) -> str:
    folded = fold(ranks, snapshots)
    rows = [(name_ranks(ranks), *row) for ranks, row in folded]
    if len(rows) > _MOST_ROWS:
        hidden = [rank for ranks, _ in folded[_MOST_ROWS - 2 : -1] for rank in ranks]
        summary = (name_ranks(hidden), f"{len(rows) - _MOST_ROWS + 1} other places", "", "")
        rows[_MOST_ROWS - 2 : -1] = [summary]
    return table(rows)


def deadlock(proof: Deadlock, snapshots: Snapshots, *, is_protected: bool = False) -> Failure:
    stuck = [snapshots[rank] for rank in proof.ranks]
    # A rank whose cleanup hangs has hidden the real cause.
    handler = next((each for each in stuck if each.handling), None)
    if handler and (handled := handler.handling):
        advice = "Never sync in" if is_protected else "Leave syncing to the stage's exit, not to"
        note = (
            f"Rank {handler.rank} then waited for the others while it handled this. {advice} "
            "a `finally` or `except` block."
        )
        if is_protected and handler.stance is Stance.FINISHED:
            note = f"Rank {handler.rank} then left the job, while the others waited for it."
        rows = whereabouts(proof.ranks, snapshots)
        return attrs.evolve(handled, report=f"{handled.report}\n{rows}\n{note}")
    inside = [
        rank
        for rank, each in snapshots.items()
        if any(stage.key == proof.stage.key for stage in each.stages)
    ]
    cause = "ranks wait for each other"
    if proof.number is not None:
        cause = f"ranks are in different collectives (number {proof.number} of the group)"
    elif any(each.stance is Stance.FINISHED for each in stuck):
        cause = "ranks wait for a rank that has left it"
    culprits = _odd_ones(proof.ranks, snapshots)
    lines = [
        f"stage {shown(proof.stage.name)} cannot finish: {cause}",
        whereabouts(inside, snapshots),
        _remedy(stuck, _JOIN if is_protected else _LOCKSTEP),
    ]
    return Failure(
        kind="deadlock",
        stage=proof.stage.name,
        ranks=culprits,
        report="\n".join(lines),
        reporter=proof.ranks[0],
    )


def _odd_ones(ranks: Sequence[int], snapshots: Snapshots) -> list[int]:
    """The minority. In a tie, those that have left the common work; failing that, all of them."""

    def oddness(group: list[int]) -> tuple[int, int]:
        return len(group), _APART.get(snapshots[group[0]].stance, 2)

    groups = [group for group, _ in fold(ranks, snapshots)]
    least = min(map(oddness, groups))
    return sorted(rank for group in groups if oddness(group) == least for rank in group)


def _remedy(stuck: Sequence[Snapshot], uneven: str) -> str:
    def ranks(chosen: Iterable[Snapshot]) -> str:
        return name_ranks(each.rank for each in chosen).capitalize()

    if advice := next((each.advice for each in stuck if each.advice), ""):
        return one_line(advice, 2000)
    training = [each for each in stuck if each.stance is Stance.BACKWARD]
    others = [each for each in stuck if each.stance is not Stance.BACKWARD]
    if syncing := [each for each in stuck if each.stance is Stance.BUFFER_SYNC]:
        return (
            f"{ranks(syncing)} called a DDP model alone, and its forward broadcasts buffers. To "
            f"evaluate on some ranks only, call `model.module`. {uneven}"
        )
    if training and others:
        return f"{ranks(others)} left the loop first. {uneven}"
    if left := [each for each in stuck if each.stance is Stance.FINISHED]:
        return f"{ranks(left)} left without making that call. {_SAME_ORDER} {uneven}"
    if any(each.stance is Stance.TRANSFER for each in stuck):
        return (
            "A send waits for its recv, and a recv for its send. Reorder them, or use isend/irecv."
        )
    return f"{_SAME_ORDER} Look for a branch that only some ranks take."


def timeout(
    stage: str,
    cause: str,
    ranks: Sequence[int],
    snapshots: Snapshots,
    *,
    missing: Sequence[int] = (),
    reporter: int,
    option: str = "timeout",
) -> Failure:
    """``missing`` are the ranks known to be late; without them, those that are not waiting."""
    waiting = {rank for rank, each in snapshots.items() if each.stance is not Stance.RUNNING}
    finished = [
        rank for rank in ranks if rank in waiting and snapshots[rank].stance is Stance.FINISHED
    ]
    late = missing or [rank for rank in ranks if rank not in waiting] or finished or ranks
    lines = [
        f"stage {shown(stage)} timed out: {cause}",
        whereabouts(ranks, snapshots),
        f"{name_ranks(late).capitalize()} did not get there in time. If that is only slow, raise "
        f"`{option}`, or give one rank's long work a stage of its own with `ranks=[...]`.",
    ]
    return Failure(
        kind="timeout", stage=stage, ranks=late, report="\n".join(lines), reporter=reporter
    )


@attrs.frozen
class Side:
    """What one rank asked for, where all must ask for the same."""

    rank: int
    text: str
    place: str = ""
    source: str = ""


def mismatch(stage: str, cause: str, sides: Sequence[Side], remedy: str, *blamed: int) -> Failure:
    ordered = sorted(sides, key=lambda side: side.rank)
    rows = [
        (f"rank {side.rank}", one_line(side.text, 400), one_line(side.place), one_line(side.source))
        for side in ordered
    ]
    return Failure(
        kind="mismatch",
        stage=stage,
        ranks=blamed or [side.rank for side in ordered],
        report=f"stage {shown(stage)} cannot go on: {cause}\n{table(rows)}\n{remedy}",
        reporter=ordered[0].rank,
    )


def lost(
    stage: str, ranks: Sequence[int], who: str, why: str, reporter: int, signal: int = 0
) -> Failure:
    """``signal`` is the one that killed it, if that is known."""
    name = signal_name(signal)
    remedy = (
        "Look in that host's logs for a crash, the out-of-memory killer or a network fault, then "
        "start the job again."
    )
    if name == "SIGKILL":
        remedy = (
            "That comes from the out-of-memory killer, a scheduler or a person. Look in that "
            "host's logs, then start the job again."
        )
    elif name in _REQUESTS:
        remedy = (
            "To have all ranks stop together at that signal, give the stage `resume=` or "
            f"`stop_on={name!r}`."
        )
    elif not ranks:
        remedy = (
            "Look in the launcher's output. torchrun dies of a signal, such as SIGUSR1, that "
            "--signals-to-handle does not list."
        )
    elif signal:
        remedy = "Look in that rank's output for the cause, then start the job again."
    why += f": it was killed by {name}" if signal else ""
    report = f"stage {shown(stage)} lost {who}: {why}\nThe job cannot go on. {remedy}"
    return Failure(kind="lost", stage=stage, ranks=ranks, report=report, reporter=reporter)


def silent_store(
    stage: str, ranks: Sequence[int], who: str, seconds: float, reporter: int
) -> Failure:
    report = (
        f"stage {shown(stage)} timed out: no answer in {duration(seconds)} from {who}\n"
        "That process is stopped, or its host is cut off. The job cannot go on."
    )
    return Failure(kind="timeout", stage=stage, ranks=ranks, report=report, reporter=reporter)


def left(stage: str, rank: int, who: str, how: str, ranks: Sequence[int]) -> Failure:
    """A clean exit in the middle of what ``ranks`` do together. That rank prints nothing."""
    report = f"stage {shown(stage)} cannot go on: rank {rank} ({who}) left the job\n{how}"
    reporter = next((each for each in ranks if each != rank), rank)
    return Failure(kind="mismatch", stage=stage, ranks=[rank], report=report, reporter=reporter)


def cut(cause: Failure, owner: str) -> Failure:
    """What a group raises that ``cause`` has cost an outer stage."""
    note = (
        f"A group of stage {shown(owner)} was in use then, and had to be aborted. It cannot be "
        "used again, so open a new stage or group."
    )
    return attrs.evolve(cause, report=f"{cause.report}\n{note}", origin=0)
