"""A survey asks ranks what they are doing. This module has both sides, and the report of a timeout.

A rank's watcher waits on its inbox. A question is a count that has gone up. An answer is a snapshot
that names the counts it saw, so it is known to have been taken after the question was asked.

An answer has a short head, and a body that is read from only one of the ranks that have the same.
In a large job the heads are folded first, a page at a time.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from pglife._core import keys, ops, pages, stopping
from pglife._core.inbox import notify
from pglife._core.job import BRIEFLY, Job
from pglife._core.ports import Clock, Store
from pglife._core.scope import Scope
from pglife._diagnostics import chains, folds, report
from pglife._diagnostics.failure import Failure
from pglife._diagnostics.rank_snapshot import Detail, Head, Need, Snapshot, body_digest
from pglife._text import duration, name_ranks
from pglife._timing import timing

_TRIES = 3

Found = dict[int, Snapshot]


def for_a_report(size: int) -> float:
    """Return the most seconds that a survey for a report takes, in a job of this size."""
    return timing.report_answers + size * timing.answers_per_rank


def for_answers(count: int) -> float:
    """Return the fewest seconds in which so many ranks can answer."""
    return count * timing.answers_per_rank / 5


def for_folds(size: int) -> float:
    """Return the seconds after which a fold that lacks some ranks will not get them."""
    return timing.folding + size * timing.answers_per_rank / 2


def ask(job: Job, ranks: Sequence[int], detail: Detail, within: float, **options: Any) -> Found:
    """Make a survey from one of the job's own ranks. ``survey`` has the options."""
    return survey(job.store, job.clock, job.key, ranks, detail, within, size=job.size, **options)


def survey(
    store: Store,
    clock: Clock,
    job: str,
    ranks: Sequence[int],
    detail: Detail,
    within: float,
    *,
    size: int = 0,
    patience: float = BRIEFLY,
    pause: Callable[[float], object] | None = None,
) -> Found:
    """Return fresh snapshots of those ``ranks`` that answer in time.

    ``patience`` bounds each call of the store, and ``pause`` stands in for sleeping. Given the
    job's ``size``, this may take folds, whose times and paces hold for their ranks together.
    """
    asking = _Survey(store, clock, job, ranks, detail, patience, pause or clock.sleep)
    if pages.is_most(len(ranks), size):
        return asking.in_pages(size, within)
    return asking.each(within)


@attrs.define
class _Survey:
    """One survey, from its question to its last answer."""

    store: Store
    clock: Clock
    job: str
    ranks: Sequence[int]
    detail: Detail
    patience: float
    pause: Callable[[float], object]
    number: int = 0  # the count of its question

    def each(self, within: float) -> Found:
        """Wake each rank, and read each rank's own answer."""
        deadline = self.clock.monotonic() + within + len(self.ranks) * timing.answers_per_rank
        self._ask(*notify(self.job, self.ranks))
        return self._complete({}, deadline)

    def in_pages(self, size: int, within: float) -> Found:
        """Wake all ranks, read the pages' folds, and then the answers that those lack."""
        began = self.clock.monotonic()
        heads: dict[int, Head] = {}
        wanted = set(self.ranks)
        self._ask()
        to_fold = ops.put(keys.to_fold(self.job), b"%d %d" % (self.detail, self.number))
        self.store.call(to_fold, *notify(self.job, self.ranks, size), within=self.patience)
        self.pause(for_answers(size))
        while wanted and self.clock.monotonic() < began + for_folds(size):
            self.pause(for_answers(size) / 4)
            fresh = self._folded(wanted)
            heads |= fresh
            wanted -= fresh.keys()
        answers = _with_bodies(self.store, self.job, heads, self.patience)
        deadline = began + within + size * timing.answers_per_rank
        return self._complete(answers, deadline, for_answers(size // 4))

    def _ask(self, *waking: ops.Op) -> None:
        question = ops.add(keys.question(self.job, self.detail))
        self.number, *_ = self.store.call(question, *waking, within=self.patience)

    def _is_fresh(self, seen: Sequence[int]) -> bool:
        return seen[self.detail] >= self.number

    def _folded(self, ranks: set[int]) -> dict[int, Head]:
        peeks = (ops.peek(keys.fold(self.job, page)) for page in set(map(pages.first, ranks)))
        found = map(folds.decode, filter(None, self.store.call(*peeks, within=self.patience)))
        heads = {rank: head for page in found for rank, head in page.items()}
        return {r: head for r, head in heads.items() if r in ranks and self._is_fresh(head.answers)}

    def _complete(self, answers: Found, deadline: float, slack: float = 0) -> Found:
        """Read the answers of the ranks that ``answers`` lacks, each from its own key."""
        interval = 0.001
        while len(answers) < len(self.ranks) and self.clock.monotonic() < deadline:
            silent = [rank for rank in self.ranks if rank not in answers]
            interval = min(2 * interval, timing.poll)
            self.pause(interval + for_answers(len(silent)) + slack)
            answers |= last_answers(self.store, self.job, silent, self.patience, self._is_fresh)
        return answers


def answer(job: Job, snapshot: Snapshot) -> list[ops.Op]:
    """Return the requests that publish this rank's snapshot."""
    head, body = snapshot.encode()
    own = job.key, job.rank
    return [ops.put(keys.answer_body(*own), body), ops.put(keys.answer(*own), head)]


def conditions(asking: Callable[[Sequence[int], Detail], Found], ranks: Sequence[int]) -> Found:
    """Survey the ranks in the most detail that each can give.

    The smallest question comes first, since only that tells who is silent: a busy rank is slow to
    answer the largest. It is asked several times, because the answer to another survey may replace
    its own.
    """
    found = asking(ranks, Detail.PLACE)
    for _ in range(4):
        if lesser := [
            r for r, s in found.items() if s.detail < Detail.CONDITION and not s.is_farewell
        ]:
            found |= asking(lesser, Detail.CONDITION)
    return found


def last_answers(
    store: Store,
    job: str,
    ranks: Sequence[int],
    patience: float,
    is_fresh: Callable[[Sequence[int]], bool] = bool,
) -> Found:
    """Read the snapshots that these ranks have published, without asking for new ones."""
    heads = heads_of(store, job, ranks, patience)
    fresh = {rank: head for rank, head in heads.items() if is_fresh(head.answers)}
    return _with_bodies(store, job, fresh, patience)


def heads_of(store: Store, job: str, ranks: Sequence[int], patience: float) -> dict[int, Head]:
    found = store.call(*(ops.peek(keys.answer(job, rank)) for rank in ranks), within=patience)
    return {rank: Head.decode(data) for rank, data in zip(ranks, found, strict=True) if data}


def _with_bodies(store: Store, job: str, heads: Mapping[int, Head], patience: float) -> Found:
    """Complete the heads to snapshots, reading each distinct body once."""
    alike: dict[str, list[int]] = collections.defaultdict(list)
    for rank, head in heads.items():
        alike[head.body].append(rank)
    answers: dict[int, Snapshot] = {}
    for _ in range(_TRIES):  # A rank may have answered again meanwhile.
        alike = {digest: some for digest, some in alike.items() if some}
        if not alike:
            break
        peeks = (ops.peek(keys.answer_body(job, some[-1])) for some in alike.values())
        for (digest, some), data in zip(
            alike.items(), store.call(*peeks, within=patience), strict=True
        ):
            if data and body_digest(data) == digest:
                body = Snapshot.decode(data)
                answers |= {rank: heads[rank].on(body, rank) for rank in some}
                some.clear()
            else:
                some.pop()
    return dict(sorted(answers.items()))


def read_inbox(job: Job, within: float) -> tuple[int, ...]:
    """Catch up after a watcher has been woken, and return the latest question at each detail."""
    # The key goes first, so that whatever happens after the reading wakes the watcher again.
    job.call(ops.delete(keys.inbox(job.key, job.rank)), within=within)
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

    The answers say nothing of a wait ``in_background``, except that those ranks are not stopped.
    With a ``need``, they tell which ranks are really ``missing``.
    """
    key = keys.expiring(scope.key)
    mine = b"%d" % job.rank
    scope.written_keys.add(key)
    if job.call(ops.claim(key, mine), within=within) != [mine]:
        scope.failed.wait(BRIEFLY + 2 * job.size * timing.answers_per_rank)
    if scope.verdict or scope.failed.is_set():
        return
    job.fail(scope, lateness(job, scope, cause, missing, option, in_background, need), BRIEFLY)


def pass_deadline(job: Job, scope: Scope, within: float = 0) -> None:
    """Fail the scope because its deadline has passed."""
    plan = scope.plan
    # If no rank could say so for a while, then the store's host has stood still.
    is_long_past = job.clock.monotonic() > scope.expires + BRIEFLY
    host = [0] if is_long_past and not job.launchers_store and 0 in plan.ranks else []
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
    """Survey the ranks, and return the failure that says who is late.

    ``expire`` has the arguments.
    """
    plan = scope.plan
    with job.reaching_store(BRIEFLY):
        found = ask(job, plan.ranks, Detail.PLACE, timing.report_answers)
        if need and job.rank not in (behind := chains.behind(need, found)):
            cause = cause.replace(name_ranks(missing), name_ranks(behind), 1)
            missing = behind
        chain = report.chain_of(plan.ranks, found, missing, job.rank, option)
        if not chain <= set(plan.ranks):  # A rank waits on an outer group.
            rest = sorted(set(range(job.size)).difference(plan.ranks))
            found |= ask(job, rest, Detail.PLACE, timing.report_answers)
            chain = report.chain_of(plan.ranks, found, missing, job.rank, option)
        suspected = None
        if not (in_background or chains.ends(chain, found)):  # They all wait for each other.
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
        policy=job.policy,
        suspected=suspected,
    )
