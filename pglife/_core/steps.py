"""What the members of a stage do together in its body: barriers, and making groups and models."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import attrs

from pglife._core import blame, entry, keys, ops, voting
from pglife._core.barrier import (
    GO,
    LATE,
    Barrier,
    Decide,
    compare,
    digest_of,
    offers_in,
    sign,
    wait,
)
from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._core.tree import Step
from pglife._diagnostics import report
from pglife._diagnostics.rank_snapshot import Activity
from pglife._errors import StageError
from pglife._text import shown


@contextlib.contextmanager
def all_or_nothing(job: Job, scope: Scope) -> Iterator[None]:
    """A rank that has signed in and stops waiting puts the members out of step for good."""
    job.check()
    try:
        yield
    except BaseException as error:
        blame.interrupt(job, scope, error)
        raise


@attrs.frozen
class Among:
    """The ranks that take a step together, and the prefix of its keys."""

    space: str
    ranks: Sequence[int]


def numbered(
    scope: Scope,
    series: str,
    number: int | str,
    among: Among | None = None,
    decide: Decide | bytes = GO,
) -> Barrier:
    among = among or Among(scope.plan.space, scope.plan.members)
    return Barrier(keys.step(among.space, series, number), among.ranks, decide)


def meet_next(
    job: Job,
    scope: Scope,
    series: str,
    doing: str,
    offer: str = "",
    decide: Decide | bytes = GO,
    activity: Activity = Activity.WAITING,
    *,
    timeout: float | None = None,
    among: Among | None = None,
) -> bytes:
    """Hold the series' current barrier, which deletes the keys of the one before."""
    number, timeout = scope.counts[series], timeout or scope.plan.timeout
    current = numbered(scope, series, number, among, decide)
    previous = numbered(scope, series, number - 1, among)
    spent = [previous.first, *previous.keys()]
    scope.garbage.update(current.keys(job.rank))
    if not (result := sign(job, current, timeout, offer, discard=spent)):
        need = current.need((among or scope.plan).space, series, number)
        limits = [(timeout, current.ranks)]
        result = wait(job, scope, current, doing, need, limits, activity=activity, loops_of=scope)
    if result != entry.WITHDRAWN:  # whose writer deletes nothing
        scope.garbage.difference_update(spent)
    return result


def _differ(job: Job, scope: Scope, cause: str, sides: Sequence[report.Side], remedy: str) -> None:
    job.fail(scope, report.mismatch(scope.plan.name, cause, sides, remedy))
    job.check()


def barrier(job: Job, scope: Scope, name: str | None, timeout: float) -> None:
    doing = "barrier" if name is None else f"barrier {shown(name)}"
    with all_or_nothing(job, scope):
        current = numbered(scope, "barrier", scope.count("barrier"))
        if sides := compare(job, scope, current, f"barrier({name!r})", timeout)[0]:
            remedy = "Every member must reach the same barriers, in the same order."
            _differ(job, scope, "ranks are at different barriers", sides, remedy)
        meet_next(job, scope, "barrier", doing, activity=Activity.BARRIER, timeout=timeout)


def any_of(job: Job, scope: Scope, flag: bool) -> bool:
    return bool(tell(job, scope, "any", "any()", [voting.ANY] * flag, Activity.ANY))


def tell(
    job: Job,
    scope: Scope,
    series: str,
    doing: str,
    votes: Sequence[str] = (),
    activity: Activity = Activity.WAITING,
) -> voting.Votes:
    """The members meet without the store, and learn each other's votes."""
    with all_or_nothing(job, scope):
        number = scope.count(series)
        step = Step(
            job=job, scope=scope, series=series, number=number, activity=activity, doing=doing
        )
        return step.meet(votes) or frozenset()


def same_group(job: Job, scope: Scope, name: str, ranks: Sequence[int], timeout: float) -> Barrier:
    """Fail the stage if an earlier member gave this new group other ranks. Waits for nobody."""
    gate = Barrier(keys.step(scope.plan.space, "group", name), ranks)
    with all_or_nothing(job, scope):
        _require_same_ranks(job, scope, gate, timeout)
    return gate


def _require_same_ranks(job: Job, scope: Scope, gate: Barrier, timeout: float) -> None:
    if sides := compare(job, scope, gate, f"new_group of job ranks {list(gate.ranks)}", timeout)[0]:
        remedy = "Every member must make every group, with the same ranks and in the same order."
        _differ(job, scope, "ranks asked for different subgroups in one call", sides, remedy)


def gate(
    job: Job,
    scope: Scope,
    name: str,
    ranks: Sequence[int],
    number: int | None,
    timeout: float,
    shortage: str = "",
) -> None:
    """Wait until all of a new group's ranks are about to connect, which then takes moments."""
    gate = same_group(job, scope, name, ranks, timeout)
    need = gate.need(scope.plan.space, "new_group", number) if number else None
    scope.garbage.update(gate.keys(job.rank))

    def meet() -> bytes:
        result = sign(job, gate, timeout, votes=voting.shortage(job.rank, shortage))
        return result or wait(job, scope, gate, "new_group", need, [(timeout, ranks)])

    with all_or_nothing(job, scope):
        result = entry.go_ahead(job, scope, gate, meet)
    entry.require_headroom(scope, voting.split(result)[1])


def gate_or_give_up(
    job: Job, scope: Scope, name: str, ranks: Sequence[int], number: int | None, timeout: float
) -> list[int]:
    """Do as ``gate`` does, but after ``timeout`` return the missing ranks, and fail nothing.

    This rank stays signed in. So one that comes later goes on to connect, and times out in torch.
    If the store is lost, that too is left to torch.
    """
    gate = Barrier(keys.step(scope.plan.space, "group", name), ranks)
    need = gate.need(scope.plan.space, "new_group", number) if number else None
    scope.garbage.update(gate.keys(job.rank))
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
    owner.garbage.update(gate.keys(job.rank))

    def meet() -> bytes:
        return sign(job, gate, timeout) or wait(job, scope, gate, doing, None, [(timeout, ranks)])

    with all_or_nothing(job, scope):
        entry.go_ahead(job, scope, gate, meet)


def same_model(job: Job, scope: Scope, tensors: Sequence[str]) -> None:
    """Fail the stage if the members' tensors differ. Each is a name, a NUL and what must agree."""
    job.check()
    key, timeout = keys.step(scope.plan.space, "model", scope.count("model")), scope.plan.timeout
    scope.garbage.add(key)
    text = "\n".join([str(job.rank), *(line.replace("\n", " ") for line in tensors)])
    (first,) = job.call(ops.claim(key, text.encode()[: ops.MAX_VALUE]), within=timeout)
    rank, *theirs = first.decode(errors="replace").split("\n")
    mine = text.split("\n")[1:]
    if len(first) == ops.MAX_VALUE or (pair := first_difference(theirs, mine)) is None:
        barrier(job, scope, "ddp()", timeout)  # or the first to come would not hear the rest
        return
    sides = [
        report.Side(who, line.replace("\0", ": "))
        for who, line in zip((int(rank), job.rank), pair, strict=True)
    ]
    remedy = "DDP needs the same parameters and buffers on every member. Build them the same way."
    _differ(job, scope, "the ranks' models differ", sides, remedy)


def first_difference(theirs: Sequence[str], mine: Sequence[str]) -> tuple[str, str] | None:
    for index in range(max(len(theirs), len(mine))):
        a, b = (side[index] if index < len(side) else "no more tensors" for side in (theirs, mine))
        if a.rpartition("\0")[2] != b.rpartition("\0")[2]:
            return a, b
    return None


def merged(job: Job, scope: Scope, word: str) -> str:
    """One word for those of all the members, which is theirs if they have the same."""

    def merge(offers: dict[int, str]) -> str:
        first, *more = sorted(set(offers.values()))
        return digest_of(" ".join([first, *more])) if more else first

    return decided(job, scope, word, merge)


def decided(job: Job, scope: Scope, offer: str, decide: Callable[[dict[int, str]], str]) -> str:
    """What one member makes of the offers of all, as a loop that keeps begins or ends."""

    def result_of(offers: dict[int, str]) -> bytes:
        return GO + decide(offers).encode()  # An empty result would mean that there is none yet.

    with all_or_nothing(job, scope):
        scope.count("keep")
        result = meet_next(job, scope, "keep", "lockstep", offer, result_of)
    return result.removeprefix(GO).decode()


def shortest(job: Job, scope: Scope, length: int | None) -> int | None:
    """The least of the lengths that the members know."""

    def least(offers: dict[int, str]) -> bytes:
        return b"%d" % min((int(offer) for offer in offers.values() if offer), default=-1)

    with all_or_nothing(job, scope):
        scope.count("length")
        offer = "" if length is None else str(length)
        result = meet_next(job, scope, "length", "lockstep", offer, least)
    return None if int(result) < 0 else int(result)
