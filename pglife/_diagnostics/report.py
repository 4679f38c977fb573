"""Writes the report of each kind of failure.

A report gives the cause in its first line, then a table of where the ranks are, then one remedy.
"""

from collections.abc import Mapping, Sequence

import attrs

from pglife._diagnostics import advice, chains
from pglife._diagnostics.calls import Call, Term
from pglife._diagnostics.clues import Clues
from pglife._diagnostics.culprits import minority, odd_ones
from pglife._diagnostics.diagnosis import Deadlock
from pglife._diagnostics.divergence import first_difference
from pglife._diagnostics.failure import Failure
from pglife._diagnostics.rank_snapshot import Activity, Snapshot, Snapshots
from pglife._diagnostics.rows import Row, as_table, fold_rows, in_call, row_of, whereabouts
from pglife._diagnostics.rules.calls import FOR_TERM, FOR_THREADS
from pglife._diagnostics.rules.evidence import Death, Stuck
from pglife._errors import signal_name
from pglife._policy import STAGES, Policy
from pglife._text import duration, name_ranks, one_line, shown, table

_STOP_SIGNALS = "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGINT", "SIGXCPU"
_GLOO_ABORTS = (
    "gloo aborts a process that is sent more than its tensor holds, and prints gloo::EnforceNotMet."
)


def deadlock(proof: Deadlock, snapshots: Snapshots, policy: Policy = STAGES) -> Failure:
    """Report a proven deadlock, or the exception that one of its ranks is still handling."""
    stuck = [snapshots[rank] for rank in proof.ranks]
    inside = [
        rank
        for rank, each in snapshots.items()
        if any(stage.key == proof.stage.key for stage in each.stages)
    ]
    # A rank whose cleanup hangs has hidden the real cause.
    for each in stuck:
        if each.handling:
            rows = whereabouts(inside, snapshots)
            note = _note_on_cleanup(each, policy)
            return attrs.evolve(each.handling, report=f"{each.handling.report}\n{rows}\n{note}")
    term = proof.term
    arguments_differ = term not in (None, Term.OP)
    seen = dict(snapshots)
    for rank, call in proof.calls.items():
        seen[rank] = in_call(snapshots[rank], call, whole=arguments_differ)
    if term:
        cause = f"{_differing(term)} (number {proof.number} of the group)"
    elif any(each.activity is Activity.FINISHED for each in stuck):
        cause = "ranks wait for a rank that has left it"
    else:
        cause = "ranks wait for each other"
    if term and arguments_differ:
        culprits = minority({rank: call.value(term) for rank, call in proof.calls.items()})
    else:
        culprits = odd_ones(proof, seen)
    lines = [
        f"stage {shown(proof.stage.name)} cannot finish: {cause}",
        whereabouts(inside, seen),
        *first_difference(inside, seen),
        advice.for_deadlock(Stuck(proof, snapshots, culprits, policy)),
    ]
    return Failure(
        kind="deadlock",
        stage=proof.stage.name,
        ranks=culprits,
        report="\n".join(lines),
        reporter=proof.ranks[0],
    )


def _note_on_cleanup(handler: Snapshot, policy: Policy) -> str:
    """Say what a rank did while it handled its own exception, so that the others never heard."""
    if not policy.leaves_together and handler.activity is Activity.FINISHED:
        return f"Rank {handler.rank} then left the job, while the others waited for it."
    never = policy.instead_of_syncing
    return (
        f"Rank {handler.rank} then waited for the others while it handled this. {never} "
        "a `finally` or `except` block."
    )


def unproven(proof: Deadlock, snapshots: Snapshots) -> str:
    """Say that ranks wait for each other, and which thread may yet end that."""
    busy = next(snapshots[rank] for rank in proof.ranks if not snapshots[rank].alone)
    return (
        f"{name_ranks(proof.ranks).capitalize()} wait for each other. That is a deadlock, unless "
        f"{one_line(busy.companion)} of rank {busy.rank} ends it."
    )


def suspicion(proof: Deadlock, snapshots: Snapshots, policy: Policy) -> Failure:
    """Report an unproven deadlock, as a timeout will show it below a first line of its own."""
    found = deadlock(proof, snapshots, policy)
    *rows, remedy = found.report.split("\n")[1:]
    return attrs.evolve(found, report="\n".join([*rows, unproven(proof, snapshots), remedy]))


def _differing(term: Term) -> str:
    if term is Term.OP:
        return "ranks are in different collectives"
    return f"ranks gave one collective different {term.value}"


def odd_first(
    stage: str, cause: str, rows: Mapping[int, Row], values: Mapping[int, object], remedy: str
) -> Failure:
    """Report a mismatch, for which the ranks with the rarest of the ``values`` are blamed."""
    odd = minority(values)
    folded = sorted(fold_rows(rows), key=lambda each: each[0][0] not in odd)
    report = f"stage {shown(stage)} cannot go on: {cause}\n{as_table(folded)}\n{remedy}"
    return Failure(kind="mismatch", stage=stage, ranks=odd, report=report, reporter=odd[0])


def calls_differ(stage: str, term: Term, calls: Mapping[int, Call]) -> Failure:
    """Report calls that were compared before their launch, and that differ in ``term``."""
    rows = {
        rank: row_of(in_call(Snapshot(rank=rank), call, whole=True)) for rank, call in calls.items()
    }
    values = {rank: call.value(term) for rank, call in calls.items()}
    remedy = FOR_TERM[term]
    if len({call.thread for call in calls.values()}) > 1:
        remedy = FOR_THREADS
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
    policy: Policy = STAGES,
    suspected: Failure | None = None,
) -> Failure:
    """Report that the limit ``option`` has passed, and blame the end of the chain of waits.

    ``missing`` are the ranks that are known to be late. Without them, the chain starts at the
    reporter if that waits, and otherwise at all of ``ranks``. ``suspected`` is an unproven
    deadlock, which takes the place of the table and the remedy.
    """
    chain = chain_of(ranks, snapshots, missing, reporter, option)
    activities = {rank: snapshots[rank].activity for rank in chain if rank in snapshots}
    finished = sorted(rank for rank in activities if activities[rank] is Activity.FINISHED)
    late = chains.ends(chain, snapshots) or missing or finished or sorted(chain)
    if suspected:
        late = suspected.ranks
    if missing:  # Some of them may only be waiting.
        cause = cause.replace(name_ranks(missing), name_ranks(late), 1)
    lines = [f"stage {shown(stage)} timed out: {cause}"]
    if suspected:
        lines.append(suspected.report)
    else:
        lines.append(whereabouts(chain.union(ranks), snapshots))
        lines += first_difference(chain.union(ranks), snapshots)
        lines.append(advice.for_timeout(late, snapshots, option, policy))
    return Failure(
        kind="timeout", stage=stage, ranks=late, report="\n".join(lines), reporter=reporter
    )


def chain_of(
    ranks: Sequence[int], snapshots: Snapshots, missing: Sequence[int], reporter: int, option: str
) -> set[int]:
    """Return the ranks that a timeout concerns: those it starts from, and all they wait for."""
    waits = reporter in snapshots and snapshots[reporter].activity is not Activity.RUNNING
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
    """Report requests that differ. Without ``blamed``, the rank of every side is blamed."""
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
    last_clues: Clues | None = None,
) -> Failure:
    """Report the loss of ranks, or of the launcher's store if ``ranks`` is empty.

    ``signal`` is the one that killed the process, if that is known. ``others`` are survivors,
    and ``last_clues`` are what the first lost rank had put in the store.
    """
    name = signal_name(signal)
    remedy = (
        "Look in that host's logs for a crash, the out-of-memory killer or a network fault, then "
        "start the job again."
    )
    posted = _posted(others or {}, ranks, is_abort=name == "SIGABRT")
    rows = ""
    if posted and (name == "SIGABRT" or not signal):
        rows = f"The others had posted:\n{whereabouts(posted, posted)}\n"
        aborts = advice.for_abort(Death(ranks[0], last_clues, others or {}))
        unsure = f"{_GLOO_ABORTS} If it did: {aborts} If not: {remedy}"
        remedy = f"{_GLOO_ABORTS} {aborts}" if signal else unsure
    elif name == "SIGKILL":
        remedy = (
            "That comes from the out-of-memory killer, a scheduler or a person. Look in that "
            "host's logs, then start the job again."
        )
    elif name in _STOP_SIGNALS:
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
    if signal:
        why += f": it was killed by {name}"
    report = f"stage {shown(stage)} lost {who}: {why}\n{rows}The job cannot go on. {remedy}"
    return Failure(kind="lost", stage=stage, ranks=ranks, report=report, reporter=reporter)


def _posted(others: Snapshots, lost: Sequence[int], *, is_abort: bool) -> dict[int, Snapshot]:
    """Return the survivors, each shown in its call and with its last send to the lost rank.

    A call can finish on one rank and abort another, so after an abort the last call of a survivor
    that has gone on counts too.
    """
    found = {}
    for rank, each in others.items() if lost else ():
        is_waiting = bool(each.calls) and each.activity is not Activity.RUNNING
        recent = each.clues.recent
        sends = [call for call in recent if call.is_p2p and call.ranks == str(lost[0])]
        earlier = sends or [call for call in recent if not call.is_p2p]
        if not (is_waiting or (is_abort and earlier)):
            continue
        call = each.calls[-1] if is_waiting else earlier[-1]
        seen = in_call(each, attrs.evolve(call, is_pending=True), whole=True)
        if not is_waiting:
            seen = attrs.evolve(seen, context="its last call; now at")
        elif sends and sends[-1].describe() != call.describe():
            seen = attrs.evolve(seen, context=f"after {sends[-1].describe()}")
        found[rank] = seen
    return found


def silent_store(
    stage: str, ranks: Sequence[int], who: str, seconds: float, reporter: int
) -> Failure:
    """Report that the process which hosts the store has not answered for so long."""
    report = (
        f"stage {shown(stage)} timed out: no answer in {duration(seconds)} from {who}\n"
        "That process is stopped, or its host is cut off. The job cannot go on."
    )
    return Failure(kind="timeout", stage=stage, ranks=ranks, report=report, reporter=reporter)


def left(stage: str, rank: int, who: str, how: str, ranks: Sequence[int]) -> Failure:
    """Report a clean exit in the middle of what ``ranks`` do together.

    The rank that left prints nothing, so another is the reporter.
    """
    report = f"stage {shown(stage)} cannot go on: rank {rank} ({who}) left the job\n{how}"
    reporter = next((each for each in ranks if each != rank), rank)
    return Failure(kind="mismatch", stage=stage, ranks=[rank], report=report, reporter=reporter)


def cut(cause: Failure, owner: str) -> Failure:
    """Return what a group of the outer stage ``owner`` raises, once ``cause`` has cut it."""
    note = (
        f"A group of stage {shown(owner)} was in use then, and had to be aborted. It cannot be "
        "used again, so open a new stage or group."
    )
    return attrs.evolve(cause, report=f"{cause.report}\n{note}", origin=0)


def shortage(lacking: Mapping[int, str]) -> str:
    """Say that ranks cannot afford another group. ``lacking`` has what each would run out of."""
    what = lacking[min(lacking)]
    limit = "`ulimit -n`" if what == "descriptors" else "`ulimit -u`, or the container's `pids.max`"
    return (
        f"job {name_ranks(rank for rank in lacking if lacking[rank] == what)} would run out of "
        f"{what} in making another process group. Raise {limit}, or end some groups first."
    )
