"""Asking ranks what they are doing.

A rank's watcher waits on its inbox. A question is a counter that has gone up, and an answer is a
snapshot that names the counters it saw, so it was taken after the question was asked. Its head is
short, and its body is read from only one of the ranks that have the same. In a large job the heads
are folded first, a page at a time.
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
    """The longest that a survey of so many ranks takes for that."""
    return timing.report_answers + size * timing.answers_per_rank


def for_answers(count: int) -> float:
    """The least that so many ranks take to answer."""
    return count * timing.answers_per_rank / 5


def for_folds(size: int) -> float:
    """After which a page that lacks some ranks will not get them."""
    return timing.folding + size * timing.answers_per_rank / 2


def ask(job: Job, ranks: Sequence[int], detail: Detail, within: float, **options: Any) -> Found:
    """A survey by one of the job's ranks."""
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
    """Fresh snapshots of those ``ranks`` that answer in time. ``patience`` bounds each call.

    Given the job's ``size``, it may take folds, whose times and paces hold for the ranks together.
    """
    asking = _Survey(store, clock, job, ranks, detail, patience, pause or clock.sleep)
    return asking.in_pages(size, within) if pages.is_most(len(ranks), size) else asking.each(within)


@attrs.define
class _Survey:
    store: Store
    clock: Clock
    job: str
    ranks: Sequence[int]
    detail: Detail
    patience: float
    pause: Callable[[float], object]
    number: int = 0  # of its question

    def each(self, within: float) -> Found:
        deadline = self.clock.monotonic() + within + len(self.ranks) * timing.answers_per_rank
        self._ask(*notify(self.job, self.ranks))
        return self._complete({}, deadline)

    def in_pages(self, size: int, within: float) -> Found:
        began, heads, wanted = self.clock.monotonic(), dict[int, Head](), set(self.ranks)
        self._ask()
        to_fold = ops.put(keys.to_fold(self.job), b"%d %d" % (self.detail, self.number))
        self.store.call(to_fold, *notify(self.job, self.ranks, size), within=self.patience)
        self.pause(for_answers(size))
        while wanted and self.clock.monotonic() < began + for_folds(size):
            self.pause(for_answers(size) / 4)
            heads |= (fresh := self._folded(wanted))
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
        """Read the answers of the other ranks, each from its own key."""
        interval = 0.001
        while len(answers) < len(self.ranks) and self.clock.monotonic() < deadline:
            silent = [rank for rank in self.ranks if rank not in answers]
            interval = min(2 * interval, timing.poll)
            self.pause(interval + for_answers(len(silent)) + slack)
            answers |= last_answers(self.store, self.job, silent, self.patience, self._is_fresh)
        return answers


def answer(job: Job, snapshot: Snapshot) -> list[ops.Op]:
    head, body = snapshot.encode()
    own = job.key, job.rank
    return [ops.put(keys.answer_body(*own), body), ops.put(keys.answer(*own), head)]


def conditions(asking: Callable[[Sequence[int], Detail], Found], ranks: Sequence[int]) -> Found:
    """Only the smallest question tells who is silent, since a busy rank is slow to answer this one.

    An answer may also have been replaced by one to a smaller question.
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
    heads = heads_of(store, job, ranks, patience)
    fresh = {rank: head for rank, head in heads.items() if is_fresh(head.answers)}
    return _with_bodies(store, job, fresh, patience)


def heads_of(store: Store, job: str, ranks: Sequence[int], patience: float) -> dict[int, Head]:
    found = store.call(*(ops.peek(keys.answer(job, rank)) for rank in ranks), within=patience)
    return {rank: Head.decode(data) for rank, data in zip(ranks, found, strict=True) if data}


def _with_bodies(store: Store, job: str, heads: Mapping[int, Head], patience: float) -> Found:
    alike: dict[str, list[int]] = collections.defaultdict(list)
    for rank, head in heads.items():
        alike[head.body].append(rank)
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
                answers |= {rank: heads[rank].on(body, rank) for rank in some}
                some.clear()
            else:
                some.pop()
    return dict(sorted(answers.items()))


def read_inbox(job: Job, within: float) -> tuple[int, ...]:
    """For a watcher that has been notified. Gives the latest question at each level of detail."""
    job.call(ops.delete(keys.inbox(job.key, job.rank)), within=within)  # first: votes may follow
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
        scope.failed.wait(BRIEFLY + 2 * job.size * timing.answers_per_rank)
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
        found = ask(job, plan.ranks, Detail.PLACE, timing.report_answers)
        if need and job.rank not in (behind := chains.behind(need, found)):
            cause, missing = cause.replace(name_ranks(missing), name_ranks(behind), 1), behind
        chain = report.chain_of(plan.ranks, found, missing, job.rank, option)
        if not chain <= set(plan.ranks):  # a rank waits on an outer group
            rest = sorted(set(range(job.size)).difference(plan.ranks))
            found |= ask(job, rest, Detail.PLACE, timing.report_answers)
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
        policy=job.policy,
        suspected=suspected,
    )
