"""Asking ranks what they are doing.

A rank's watcher waits on its inbox. A question is a counter that has gone up, and an answer is a
snapshot that names the counters it saw, so it was taken after the question was asked. Its head is
short, and its body is read from only one of the ranks that have the same.
"""

import collections
from collections.abc import Callable, Sequence

from pglife._core import keys, ops, stopping
from pglife._core.job import BRIEFLY, Job, notify
from pglife._core.ports import Clock, Store
from pglife._core.scope import Scope
from pglife._diagnostics import chains, report
from pglife._diagnostics.failure import Failure
from pglife._diagnostics.snapshot import Detail, Head, Need, Snapshot, body_digest
from pglife._text import duration, name_ranks

# Seconds that a report waits to hear where each rank is. With torch loaded, one garbage
# collection can hold a rank's watcher for half of that.
FOR_A_REPORT = 0.8
_EACH = 0.002  # seconds more for each rank that is asked
_TRIES = 3

Found = dict[int, Snapshot]


def for_a_report(size: int) -> float:
    """The longest that a survey of so many ranks takes for that."""
    return FOR_A_REPORT + size * _EACH


def survey(
    store: Store,
    clock: Clock,
    job: str,
    ranks: Sequence[int],
    detail: Detail,
    within: float,
    *,
    patience: float = BRIEFLY,
    pause: Callable[[float], object] | None = None,
) -> dict[int, Snapshot]:
    """Fresh snapshots of those ``ranks`` that answer in time. ``patience`` bounds each call."""
    deadline, interval = clock.monotonic() + within + len(ranks) * _EACH, 0.001
    asking = ops.add(keys.question(job, detail)), *notify(job, ranks)
    number, *_ = store.call(*asking, within=patience)
    answers: dict[int, Snapshot] = {}
    while len(answers) < len(ranks) and clock.monotonic() < deadline:
        silent = [rank for rank in ranks if rank not in answers]
        (pause or clock.sleep)((interval := min(2 * interval, 0.05)) + len(silent) * _EACH / 5)
        answers |= last_answers(store, job, silent, patience, lambda seen: seen[detail] >= number)
    return answers


def answer(job: Job, snapshot: Snapshot) -> list[ops.Op]:
    head, body = snapshot.encode()
    own = job.key, job.rank
    return [ops.put(keys.answer_body(*own), body), ops.put(keys.answer(*own), head)]


def conditions(ask: Callable[[Sequence[int], Detail], Found], ranks: Sequence[int]) -> Found:
    """``ask`` is a survey. A rank's answer may have been replaced by one to a smaller question."""
    found = ask(ranks, Detail.CONDITION)
    for _ in range(3):
        if lesser := [
            r for r, s in found.items() if s.detail < Detail.CONDITION and not s.is_farewell
        ]:
            found |= ask(lesser, Detail.CONDITION)
    return found


def last_answers(
    store: Store,
    job: str,
    ranks: Sequence[int],
    patience: float,
    is_fresh: Callable[[Sequence[int]], bool] = bool,
) -> dict[int, Snapshot]:
    found = store.call(*(ops.peek(keys.answer(job, rank)) for rank in ranks), within=patience)
    heads = {rank: Head.decode(data) for rank, data in zip(ranks, found, strict=True) if data}
    alike: dict[str, list[int]] = collections.defaultdict(list)
    for rank in (rank for rank, head in heads.items() if is_fresh(head.answers)):
        alike[heads[rank].body].append(rank)
    answers: dict[int, Snapshot] = {}
    for _ in range(_TRIES):  # a rank may have answered again meanwhile
        if not (alike := {digest: some for digest, some in alike.items() if some}):
            break
        peeks = (ops.peek(keys.answer_body(job, some[-1])) for some in alike.values())
        for (digest, some), data in zip(
            alike.items(), store.call(*peeks, within=patience), strict=True
        ):
            if data and body_digest(data) == digest:
                body = Snapshot.decode(data)
                answers |= {rank: heads[rank].on(body) for rank in some}
                some.clear()
            else:
                some.pop()
    return dict(sorted(answers.items()))


def read_inbox(job: Job, within: float) -> tuple[int, ...]:
    """For a watcher that has been notified. Gives the latest question at each level of detail."""
    job.call(ops.delete(keys.inbox(job.key, job.rank)), within=within)  # first: news may follow
    questions = (ops.peek(keys.question(job.key, detail)) for detail in Detail)
    stop, *asked = job.hear(ops.peek(keys.stop(job.key)), *questions, within=within)
    stopping.learn(job, stop)
    return tuple(int(each or 0) for each in asked)


def expire(
    job: Job,
    scope: Scope,
    cause: str,
    missing: Sequence[int] = (),
    option: str = "timeout",
    *,
    in_background: bool = False,
    need: Need | None = None,
    within: float = 0,
) -> None:
    """Fail the scope for being late, with where each rank is. One rank asks for them all.

    Of a wait ``in_background`` the answers say nothing, except that those ranks are not stopped.
    With a ``need``, they tell who is really ``missing``.
    """
    key, mine = keys.expiring(scope.key), b"%d" % job.rank
    scope.garbage.add(key)
    if job.call(ops.claim(key, mine), within=within) != [mine]:
        scope.failed.wait(BRIEFLY + 2 * job.size * _EACH)
    if scope.verdict or scope.failed.is_set():
        return
    job.fail(scope, lateness(job, scope, cause, missing, option, in_background, need), BRIEFLY)


def pass_deadline(job: Job, scope: Scope, within: float = 0) -> None:
    """If nobody could say so for a while, then the store's host has stood still."""
    plan, is_long_past = scope.plan, job.clock.monotonic() > scope.expires + BRIEFLY
    host = [0] * (is_long_past and not job.launchers_store and 0 in plan.ranks)
    cause = f"its deadline of {duration(plan.deadline or 0)} passed"
    expire(job, scope, cause, host, "deadline", within=within)


def lateness(
    job: Job,
    scope: Scope,
    cause: str,
    missing: Sequence[int] = (),
    option: str = "timeout",
    in_background: bool = False,
    need: Need | None = None,
) -> Failure:
    plan = scope.plan
    with job.reaching_store(BRIEFLY):
        found = survey(job.store, job.clock, job.key, plan.ranks, Detail.PLACE, FOR_A_REPORT)
        if need and job.rank not in (behind := chains.behind(need, found)):
            cause, missing = cause.replace(name_ranks(missing), name_ranks(behind), 1), behind
        chain = report.chain_of(plan.ranks, found, missing, job.rank, option)
        if not chain <= set(plan.ranks):  # a rank waits on an outer group
            rest = sorted(set(range(job.size)).difference(plan.ranks))
            found |= survey(job.store, job.clock, job.key, rest, Detail.PLACE, FOR_A_REPORT)
            chain = report.chain_of(plan.ranks, found, missing, job.rank, option)
        suspected = None
        if not (in_background or chains.ends(chain, found)):  # they all wait for each other
            (data,) = job.store.call(ops.peek(keys.suspicion(job.key)), within=BRIEFLY)
            suspected = data and Failure.decode(data)
    if in_background:
        missing = [rank for rank in plan.members if rank not in found] or plan.members
    return report.timeout(
        plan.name,
        cause,
        plan.ranks,
        found,
        missing=missing,
        reporter=job.rank,
        option=option,
        is_protected=job.is_protected,
        suspected=suspected,
    )
