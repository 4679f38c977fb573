"""From findings to text: the cause, then ranks folded by place, then one remedy. Pure."""

import collections
from collections.abc import Iterable, Mapping, Sequence

import attrs

from pglife._diagnostics import advice, chains
from pglife._diagnostics.calls import Call, Term
from pglife._diagnostics.diagnosis import Deadlock
from pglife._diagnostics.failure import Failure
from pglife._diagnostics.snapshot import Snapshot, Snapshots, Stance
from pglife._errors import signal_name
from pglife._text import duration, name_ranks, one_line, shown, table

_MOST_ROWS = 12
_APART = Stance.FINISHED, Stance.BARRIER, Stance.STEP, Stance.ANY
_REQUESTS = "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGINT", "SIGXCPU"

Row = tuple[str, str, str]


def activity(snapshot: Snapshot) -> str:
    doing = snapshot.doing or snapshot.condition or "running"
    both = snapshot.context and snapshot.context != doing
    return one_line(f"{doing}, {snapshot.context}" if both else doing, 400)


def _row(snapshot: Snapshot | None) -> Row:
    if snapshot is None:
        return "busy or stopped: no answer", "", ""
    return activity(snapshot), one_line(snapshot.place), one_line(snapshot.source)


def _fold(rows: Mapping[int, Row]) -> list[tuple[list[int], Row]]:
    places = collections.defaultdict(list)
    for rank in sorted(rows):
        places[rows[rank]].append(rank)
    return sorted(((ranks, row) for row, ranks in places.items()), key=lambda each: len(each[0]))


def fold(ranks: Iterable[int], snapshots: Snapshots) -> list[tuple[list[int], Row]]:
    """Ranks in the same place together, the odd ones out first."""
    return _fold({rank: _row(snapshots.get(rank)) for rank in ranks})


def whereabouts(ranks: Iterable[int], snapshots: Snapshots) -> str:
    return _table(fold(ranks, snapshots))


def _table(folded: Sequence[tuple[list[int], Row]]) -> str:
    rows = [(name_ranks(ranks), *row) for ranks, row in folded]
    if len(rows) > _MOST_ROWS:
        hidden = [rank for ranks, _ in folded[_MOST_ROWS - 2 : -1] for rank in ranks]
        summary = (name_ranks(hidden), f"{len(rows) - _MOST_ROWS + 1} other places", "", "")
        rows[_MOST_ROWS - 2 : -1] = [summary]
    return table(rows)


def _in_call(snapshot: Snapshot, call: Call, *, whole: bool) -> Snapshot:
    """The rank, shown at a call that need not be the one that it waits in."""
    doing = call.describe() if whole else call.op.removesuffix("_coalesced")
    if call.thread:
        snapshot = attrs.evolve(snapshot, context=f"on thread {shown(call.thread)}")
    if call.place:
        snapshot = attrs.evolve(snapshot, place=call.place, source=call.source)
    elif whole and not call.is_pending:
        snapshot = attrs.evolve(snapshot, context="finished, and went on to")
    return attrs.evolve(snapshot, doing=doing) if whole or call.thread else snapshot


def deadlock(proof: Deadlock, snapshots: Snapshots, *, is_protected: bool = False) -> Failure:
    stuck = [snapshots[rank] for rank in proof.ranks]
    # A rank whose cleanup hangs has hidden the real cause.
    handler = next((each for each in stuck if each.handling), None)
    if handler and (handled := handler.handling):
        never = "Never sync in" if is_protected else "Leave syncing to the stage's exit, not to"
        note = (
            f"Rank {handler.rank} then waited for the others while it handled this. {never} "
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
    cause, term = "ranks wait for each other", proof.term
    whole = term not in (None, Term.OP)
    seen = {
        rank: _in_call(snapshots[rank], call, whole=whole) for rank, call in proof.calls.items()
    }
    seen = {**snapshots, **seen}
    culprits = _odd_ones(proof, seen)
    if term:
        cause = f"{_differing(term)} (number {proof.number} of the group)"
    elif any(each.stance is Stance.FINISHED for each in stuck):
        cause = "ranks wait for a rank that has left it"
    if term and whole:
        culprits = _minority({rank: call.value(term) for rank, call in proof.calls.items()})
    lines = [
        f"stage {shown(proof.stage.name)} cannot finish: {cause}",
        whereabouts(inside, seen),
        advice.for_deadlock(proof, snapshots, culprits, is_protected=is_protected),
    ]
    return Failure(
        kind="deadlock",
        stage=proof.stage.name,
        ranks=culprits,
        report="\n".join(lines),
        reporter=proof.ranks[0],
    )


def unproven(proof: Deadlock, snapshots: Snapshots) -> str:
    busy = next(snapshots[rank] for rank in proof.ranks if not snapshots[rank].alone)
    return (
        f"{name_ranks(proof.ranks).capitalize()} wait for each other. That is a deadlock, unless "
        f"{one_line(busy.companion)} of rank {busy.rank} ends it."
    )


def suspicion(proof: Deadlock, snapshots: Snapshots, *, is_protected: bool) -> Failure:
    """What a timeout will report, below a first line of its own."""
    found = deadlock(proof, snapshots, is_protected=is_protected)
    *rows, remedy = found.report.split("\n")[1:]
    return attrs.evolve(found, report="\n".join([*rows, unproven(proof, snapshots), remedy]))


def _odd_ones(proof: Deadlock, snapshots: Snapshots) -> list[int]:
    """The minority. In a tie, those that have left the common work; failing that, all of them."""

    def side(each: Snapshot) -> object:
        return each.through or each.is_training or _row(each)

    def oddness(each: Snapshot) -> tuple[int, ...]:
        call = proof.calls.get(each.rank)
        is_alone = each.through or (each.stance is Stance.BUFFER_SYNC and each.is_evaluating)
        kind = 0 if is_alone else 1 if each.stance in _APART else 2
        return votes[call.value(Term.OP)] if call else 0, sides[side(each)], kind

    stuck = {rank: snapshots[rank] for rank in proof.ends or proof.ranks}
    # A rank outside the proof counts if it has made the same call, or is further on in the same.
    alike = {r: s for r, s in snapshots.items() if r in stuck or s.through or s.is_training}
    sides = collections.Counter(map(side, alike.values()))
    at = {(call.owner, call.number) for call in proof.calls.values()}
    made = {r: c for r, s in snapshots.items() for c in s.calls if (c.owner, c.number) in at}
    ops = (each.value(Term.OP) for each in {**made, **proof.calls}.values() if not each.is_transfer)
    votes = collections.Counter(ops)
    least = min(map(oddness, stuck.values()))
    return sorted(rank for rank, each in stuck.items() if oddness(each) == least)


def _differing(term: Term) -> str:
    if term is Term.OP:
        return "ranks are in different collectives"
    return f"ranks gave one collective different {term.value}"


def _minority(values: Mapping[int, object]) -> list[int]:
    """In a tie, all of them."""
    counts = collections.Counter(value for value in values.values() if value is not None)
    least = min(counts.values(), default=0)
    return sorted(rank for rank, value in values.items() if counts[value] == least)


def odd_first(
    stage: str, cause: str, rows: Mapping[int, Row], values: Mapping[int, object], remedy: str
) -> Failure:
    """A mismatch, for which the ranks with the rarest of the ``values`` are blamed."""
    odd = _minority(values)
    folded = sorted(_fold(rows), key=lambda each: each[0][0] not in odd)
    report = f"stage {shown(stage)} cannot go on: {cause}\n{_table(folded)}\n{remedy}"
    return Failure(kind="mismatch", stage=stage, ranks=odd, report=report, reporter=odd[0])


def calls_differ(stage: str, term: Term, calls: Mapping[int, Call]) -> Failure:
    rows = {r: _row(_in_call(Snapshot(rank=r), call, whole=True)) for r, call in calls.items()}
    values = {rank: call.value(term) for rank, call in calls.items()}
    remedy = advice.FOR_TERM[term]
    if len({call.thread for call in calls.values()}) > 1:
        remedy = advice.FOR_THREADS
    return odd_first(stage, _differing(term), rows, values, remedy)


def timeout(
    stage: str,
    cause: str,
    ranks: Sequence[int],
    snapshots: Snapshots,
    *,
    missing: Sequence[int] = (),
    reporter: int,
    option: str = "timeout",
    is_protected: bool = False,
    suspected: Failure | None = None,
) -> Failure:
    """``missing`` are the ranks known to be late; without them, whom the reporter waits for."""
    chain = chain_of(ranks, snapshots, missing, reporter, option)
    stances = {rank: snapshots[rank].stance for rank in chain if rank in snapshots}
    finished = sorted(rank for rank in stances if stances[rank] is Stance.FINISHED)
    late = chains.ends(chain, snapshots) or missing or finished or sorted(chain)
    late = suspected.ranks if suspected else late
    if missing:  # some of them may only be waiting
        cause = cause.replace(name_ranks(missing), name_ranks(late), 1)
    lines = [
        f"stage {shown(stage)} timed out: {cause}",
        whereabouts(chain.union(ranks), snapshots),
        advice.for_timeout(late, snapshots, option, is_protected),
    ]
    lines[1:] = [suspected.report] if suspected else lines[1:]
    return Failure(
        kind="timeout", stage=stage, ranks=late, report="\n".join(lines), reporter=reporter
    )


def chain_of(
    ranks: Sequence[int], snapshots: Snapshots, missing: Sequence[int], reporter: int, option: str
) -> set[int]:
    waits = reporter in snapshots and snapshots[reporter].stance is not Stance.RUNNING
    start = missing or ([reporter] if waits and option == "timeout" else ranks)
    return chains.reached(start, ranks, snapshots)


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
    stage: str,
    ranks: Sequence[int],
    who: str,
    why: str,
    reporter: int,
    signal: int = 0,
    others: Snapshots | None = None,
) -> Failure:
    """``signal`` is the one that killed it, if that is known. ``others`` are survivors."""
    name = signal_name(signal)
    remedy = (
        "Look in that host's logs for a crash, the out-of-memory killer or a network fault, then "
        "start the job again."
    )
    posted = {
        rank: _in_call(each, attrs.evolve(each.calls[-1], is_pending=True), whole=True)
        for rank, each in (others or {}).items()
        if each.calls and each.stance is not Stance.RUNNING
    }
    rows = ""
    if posted and (name == "SIGABRT" or not signal):
        rows = f"The others had posted:\n{whereabouts(posted, posted)}\n"
        aborts = (
            "gloo aborts a process that is sent more than its tensor holds, so compare the sizes. "
            "PGLIFE_STRICT=1 does that before each call."
        )
        unsure = f"If that rank's output ends in gloo::EnforceNotMet: {aborts} If not: {remedy}"
        remedy = advice.two_threads(posted.values()) or (aborts if signal else unsure)
    elif name == "SIGKILL":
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
    report = f"stage {shown(stage)} lost {who}: {why}\n{rows}The job cannot go on. {remedy}"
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
