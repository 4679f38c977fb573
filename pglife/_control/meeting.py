"""The one way in which ranks wait for each other: entry, exit, barriers, steps and votes.

Each rank signs a roll and counts itself, and the last writes the result that the rest wait for.
So a meeting costs each rank the same few requests, whatever the job's size.
"""

import contextlib
import hashlib
import json
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from pglife._control import places, report, survey
from pglife._control.job import BRIEFLY, Job, Scope, Waiting
from pglife._control.snapshot import Detail, Need
from pglife._store import wire
from pglife._text import duration, name_ranks, pack_ranks

Decide = Callable[[dict[int, str]], bytes]

GO, OBJECTED = b"go", b"go, but not all are willing"
_OBJECTION = 2**32  # rides on the count, which saves reading the roll
_TICK = 0.1
_SURVEY = 0.4  # seconds that a timeout's report waits to hear where each rank is


@attrs.frozen
class Meeting:
    key: str
    ranks: Sequence[int]

    @property
    def result(self) -> str:
        return f"{self.key}/result"

    def keys(self) -> list[str]:
        return [f"{self.key}/{name}" for name in ("first", "roll", "count", "result")]

    def need(self, owner: str, counter: str, number: int) -> Need:
        return Need(owner=owner, counter=counter, number=number, ranks=pack_ranks(self.ranks))


def patience(scope: Scope) -> float:
    """Non-members wait as long as the members live."""
    return scope.timeout if scope.members else math.inf


def arrive(
    job: Job,
    meeting: Meeting,
    within: float,
    offer: str = "",
    decide: Decide | bytes = GO,
    *,
    rank: int | None = None,
    objects: bool = False,
    discard: Sequence[str] = (),
    first: Sequence[str] = (),
) -> bytes | None:
    """Sign in, for ``rank`` if not for this one. The last to come gets the result at once.

    ``decide`` is the result, or works it out from the offers; it is ``OBJECTED`` instead if any
    rank ``objects``. The last rank also deletes ``discard``. Keys in ``first`` go before signing.
    """
    line = f"{job.rank if rank is None else rank} {offer}\n".encode()
    sign = (
        wire.append(f"{meeting.key}/roll", line),
        wire.add(f"{meeting.key}/count", 1 + objects * _OBJECTION),
    )
    tally = job.call(*map(wire.delete, first), *sign, within=within)[-1]
    objections, count = divmod(tally, _OBJECTION)
    if count < len(meeting.ranks):
        return None
    if callable(decide):
        offers = roll(job, meeting, within)
        if len(offers) < len(meeting.ranks):  # a lost rank was signed in more than once
            return None
        decide = decide(offers)
    claim = wire.claim(meeting.result, OBJECTED if objections else decide)
    return bytes(job.call(claim, *map(wire.delete, discard), within=within)[0])


def roll(job: Job, meeting: Meeting, within: float) -> dict[int, str]:
    """The offer of each rank that has come."""
    (data,) = job.call(wire.peek(f"{meeting.key}/roll"), within=within)
    lines = (line.partition(" ") for line in (data or b"").decode().splitlines())
    return {int(rank): offer for rank, _, offer in lines}


def compare(
    job: Job, key: str, text: str, within: float, news_of: Scope | None = None
) -> tuple[report.Side, report.Side] | None:
    """Both sides, if the first rank to come asked for something other than ``text``.

    The same round trip reads the verdict of ``news_of``.
    """
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
    mine: list[Any] = [digest, job.rank, text[:2000], *places.here()]
    news = [wire.peek(news_of.verdict)] if news_of else []
    data, *verdict = job.call(
        wire.claim(f"{key}/first", json.dumps(mine).encode()), *news, within=within
    )
    if news_of:
        job.learn(news_of, verdict[0])
    first = json.loads(data)
    return None if first[0] == digest else (report.Side(*first[1:]), report.Side(*mine[1:]))


@contextlib.contextmanager
def waiting(job: Job, what: Waiting) -> Iterator[None]:
    thread = threading.get_ident()
    outer = job.waits.get(thread)  # a signal handler can wait inside a wait
    job.waits[thread] = what
    try:
        yield
    finally:
        if outer:
            job.waits[thread] = outer
        else:
            del job.waits[thread]
        job.waited(what)


def await_result(
    job: Job,
    scope: Scope,
    meeting: Meeting,
    doing: str,
    need: Need | None,
    timeout: float,
    *,
    timed: Sequence[int] | None = None,
    meanwhile: Callable[[], None] = lambda: None,
) -> bytes:
    """Wait for the meeting's result, or raise the failure that ends the wait.

    ``scope`` fails if one of ``timed``, by default any rank, is missing after ``timeout``.
    """
    what = Waiting(doing=doing, key=meeting.result, need=need)
    deadline = what.began + timeout
    with waiting(job, what), job.reaching_store(timeout):
        with job.store.watch(meeting.result, lambda: job.failure) as watch:
            while not watch.arrived(max(0, min(_TICK, deadline - time.monotonic()))):
                job.check()
                meanwhile()
                if time.monotonic() >= deadline:
                    came = roll(job, meeting, BRIEFLY)
                    if missing := [rank for rank in timed or meeting.ranks if rank not in came]:
                        cause = f"waited {duration(timeout)} for {name_ranks(missing)} ({doing})"
                        expire(job, scope, cause, missing)
                    deadline = math.inf
        return bytes(job.store.ask(wire.peek(meeting.result), max(timeout, BRIEFLY)))


def expire(job: Job, scope: Scope, cause: str, missing: Sequence[int] = ()) -> None:
    """Fail the scope for being late, with where each rank is. One rank asks for them all."""
    key, mine = f"{scope.key}/expiring", b"%d" % job.rank
    scope.litter.add(key)
    if job.call(wire.claim(key, mine), within=BRIEFLY) != [mine] and scope.failed.wait(BRIEFLY):
        return
    with job.reaching_store(BRIEFLY):
        snapshots = survey.survey(job.store, job.key, scope.ranks, Detail.PLACE, _SURVEY)
    failure = report.timeout(
        scope.name, cause, scope.ranks, snapshots, missing=missing, reporter=job.rank
    )
    job.fail(scope, failure, BRIEFLY)
