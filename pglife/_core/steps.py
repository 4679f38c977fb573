"""What the members of a stage do together in its body: barriers, votes, new groups and models.

Every member must take each of these steps. So a rank that begins one and does not finish it fails
the stage.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import attrs

from pglife._core import blame, entry, keys, ops, voting
from pglife._core.barrier import GO, LATE, Barrier, Decide, decision_in, offers_in, sign, wait
from pglife._core.comparing import compare, digest_of, first_value
from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._core.tree import Step
from pglife._diagnostics import report
from pglife._diagnostics.rank_snapshot import Activity
from pglife._errors import StageError
from pglife._text import shown


@contextlib.contextmanager
def all_or_nothing(job: Job, scope: Scope) -> Iterator[None]:
    """Fail the scope if the block raises, since the members would be out of step for good."""
    job.check()
    try:
        yield
    except BaseException as error:
        blame.interrupt(job, scope, error)
        raise


@attrs.frozen
class Among:
    """The ranks that take a step together, and the prefix of the step's keys."""

    space: str
    ranks: Sequence[int]


def numbered(
    scope: Scope,
    series: str,
    number: int | str,
    among: Among | None = None,
    decide: Decide | bytes = GO,
) -> Barrier:
    """Return one barrier of a series, which by default is among the scope's members."""
    among = among or Among(scope.plan.space, scope.plan.members)
    return Barrier(keys.step(among.space, series, number), among.ranks, decide)


def gather(
    job: Job,
    scope: Scope,
    series: str,
    doing: str,
    offer: str = "",
    decide: Decide | bytes = GO,
    *,
    activity: Activity = Activity.WAITING,
    timeout: float | None = None,
    among: Among | None = None,
) -> str:
    """Meet at the series' current barrier, and return what its last rank decides from all offers.

    The caller has counted the barrier in ``scope.counts``. The last rank also deletes the keys of
    the barrier before. ``entry.gather`` does the same outside a body.
    """
    number = scope.counts[series]
    timeout = timeout or scope.plan.timeout
    current = numbered(scope, series, number, among, decide)
    previous = numbered(scope, series, number - 1, among)
    spent = [previous.first, *previous.keys()]
    scope.written_keys.update(current.keys(job.rank))
    result = sign(job, current, timeout, offer, discard=spent)
    if not result:
        need = current.need((among or scope.plan).space, series, number)
        limits = [(timeout, current.ranks)]
        result = wait(job, scope, current, doing, need, limits, activity=activity, loops_of=scope)
    if (
        result == entry.WITHDRAWN
    ):  # The rank that withdrew has failed the stage, and deleted nothing.
        job.hear(within=job.grace)
        job.check()
    else:
        scope.written_keys.difference_update(spent)
    return decision_in(result)


def _fail_as_mismatch(
    job: Job, scope: Scope, cause: str, sides: Sequence[report.Side], remedy: str
) -> None:
    job.fail(scope, report.mismatch(scope.plan.name, cause, sides, remedy))
    job.check()


def barrier(job: Job, scope: Scope, name: str | None, timeout: float) -> None:
    """Wait for the members, as ``Stage.barrier`` does."""
    doing = "barrier" if name is None else f"barrier {shown(name)}"
    with all_or_nothing(job, scope):
        current = numbered(scope, "barrier", scope.count("barrier"))
        sides, _ = compare(job, scope, current.first, f"barrier({name!r})", timeout)
        if sides:
            remedy = "Every member must reach the same barriers, in the same order."
            _fail_as_mismatch(job, scope, "ranks are at different barriers", sides, remedy)
        gather(job, scope, "barrier", doing, activity=Activity.BARRIER, timeout=timeout)


def any_of(job: Job, scope: Scope, flag: bool) -> bool:
    """Return whether the flag is true on any member, as ``Stage.any`` does."""
    votes = [voting.ANY] if flag else []
    return bool(tell(job, scope, "any", "any()", votes, Activity.ANY))


def tell(
    job: Job,
    scope: Scope,
    series: str,
    doing: str,
    votes: Sequence[str] = (),
    activity: Activity = Activity.WAITING,
) -> voting.Votes:
    """Meet the members over their direct connections, and return the votes of them all."""
    with all_or_nothing(job, scope):
        number = scope.count(series)
        step = Step(
            job=job, scope=scope, series=series, number=number, activity=activity, doing=doing
        )
        return step.meet(votes) or frozenset()


# Loops


def shortest(job: Job, scope: Scope, length: int | None) -> int | None:
    """Return the least of the lengths that the members know, or None if none knows its own."""

    def least(offers: dict[int, str]) -> str:
        return min(filter(None, offers.values()), key=int, default="")

    with all_or_nothing(job, scope):
        scope.count("length")
        offer = "" if length is None else str(length)
        result = gather(job, scope, "length", "lockstep", offer, least)
    return int(result) if result else None


def gather_for_keep(job: Job, scope: Scope, offer: str, decide: Decide) -> str:
    """Gather the members' offers as a ``keep`` loop begins or ends, and return the decision."""
    with all_or_nothing(job, scope):
        scope.count("keep")
        return gather(job, scope, "keep", "lockstep", offer, decide)


def common_digest(offers: dict[int, str]) -> str:
    """Return the offer that all ranks have made, or else a digest of the different offers."""
    distinct = sorted(set(offers.values()))
    return distinct[0] if len(distinct) == 1 else digest_of(" ".join(distinct))


def any_member(job: Job, scope: Scope, flag: bool) -> bool:
    """Return whether the flag is true on any member, as a ``keep`` loop begins or ends."""
    offer = "yes" if flag else ""
    return bool(gather_for_keep(job, scope, offer, lambda offers: max(offers.values())))


# New groups


def same_group(job: Job, scope: Scope, name: str, ranks: Sequence[int], timeout: float) -> Barrier:
    """Fail the stage if an earlier member gave this new group other ranks. This never waits."""
    gate = Barrier(keys.step(scope.plan.space, "group", name), ranks)
    with all_or_nothing(job, scope):
        _require_same_ranks(job, scope, gate, timeout)
    return gate


def _require_same_ranks(job: Job, scope: Scope, gate: Barrier, timeout: float) -> None:
    sides, _ = compare(
        job, scope, gate.first, f"new_group of job ranks {list(gate.ranks)}", timeout
    )
    if sides:
        cause = "ranks asked for different subgroups in one call"
        remedy = "Every member must make every group, with the same ranks and in the same order."
        _fail_as_mismatch(job, scope, cause, sides, remedy)


def gate(
    job: Job,
    scope: Scope,
    name: str,
    ranks: Sequence[int],
    number: int | None,
    timeout: float,
    shortage: str = "",
) -> None:
    """Wait until all of a new group's ranks are about to connect, which then takes moments.

    ``number`` counts the call among the stage's ``new_group`` calls, if every member makes it.
    ``shortage`` is what this rank has too few of to make the group.
    """
    gate = same_group(job, scope, name, ranks, timeout)
    need = gate.need(scope.plan.space, "new_group", number) if number else None
    scope.written_keys.update(gate.keys(job.rank))

    def meet() -> bytes:
        result = sign(job, gate, timeout, votes=voting.shortage(job.rank, shortage))
        return result or wait(job, scope, gate, "new_group", need, [(timeout, ranks)])

    with all_or_nothing(job, scope):
        result = entry.go_ahead(job, scope, gate, meet)
    _, votes = voting.split(result)
    entry.require_headroom(scope, votes)


def gate_or_give_up(
    job: Job, scope: Scope, name: str, ranks: Sequence[int], number: int | None, timeout: float
) -> list[int]:
    """Do as ``gate`` does, but after ``timeout`` return the missing ranks, and fail nothing.

    This rank stays signed in. So one that comes later goes on to connect, and times out in torch.
    If the store is lost, that too is left to torch.
    """
    gate = Barrier(keys.step(scope.plan.space, "group", name), ranks)
    need = gate.need(scope.plan.space, "new_group", number) if number else None
    scope.written_keys.update(gate.keys(job.rank))
    missing: list[int] = []

    def meet() -> bytes:
        try:
            _require_same_ranks(job, scope, gate, timeout)
            result = sign(job, gate, timeout)
            limits = [(timeout, ranks)]
            result = result or wait(job, scope, gate, "new_group", need, limits, may_give_up=True)
            if result == LATE:
                missing.extend(sorted(set(ranks).difference(offers_in(job, gate, timeout))))
        except StageError:
            if job.failure:
                raise
            return GO
        return result

    with all_or_nothing(job, scope):
        entry.go_ahead(job, scope, gate, meet)
    return missing


def first_call(
    job: Job, scope: Scope, owner: Scope, key: str, ranks: Sequence[int], doing: str, timeout: float
) -> None:
    """Wait until the ranks have all come to a call in which a group of ``owner`` connects them.

    The backend would wait for them just as long, and nothing could interrupt it.
    """
    gate = Barrier(key, ranks)
    owner.written_keys.update(gate.keys(job.rank))

    def meet() -> bytes:
        return sign(job, gate, timeout) or wait(job, scope, gate, doing, None, [(timeout, ranks)])

    with all_or_nothing(job, scope):
        entry.go_ahead(job, scope, gate, meet)


# Models


def same_model(job: Job, scope: Scope, tensors: Sequence[str]) -> None:
    """Fail the stage if the members' tensors differ. Each is a name, a NUL and what must agree."""
    job.check()
    key = keys.step(scope.plan.space, "model", scope.count("model"))
    timeout = scope.plan.timeout
    mine = [line.replace("\n", " ") for line in tensors]
    text = "\n".join([str(job.rank), *mine])
    first, _ = first_value(job, scope, key, text.encode()[: ops.MAX_VALUE], timeout)
    rank, *theirs = first.decode(errors="replace").split("\n")
    was_cut_off = len(first) == ops.MAX_VALUE
    pair = None if was_cut_off else _first_difference(theirs, mine)
    if pair is None:
        # Without a barrier, the first member would go on before a later one has found a difference.
        barrier(job, scope, "ddp()", timeout)
        return
    sides = [
        report.Side(who, line.replace("\0", ": "))
        for who, line in zip((int(rank), job.rank), pair, strict=True)
    ]
    remedy = "DDP needs the same parameters and buffers on every member. Build them the same way."
    _fail_as_mismatch(job, scope, "the ranks' models differ", sides, remedy)


def _first_difference(theirs: Sequence[str], mine: Sequence[str]) -> tuple[str, str] | None:
    """Return the first two tensors that differ in more than their names."""
    for one, other in itertools.zip_longest(theirs, mine, fillvalue="no more tensors"):
        if one.rpartition("\0")[2] != other.rpartition("\0")[2]:
            return one, other
    return None
